"""One spelling for each label and speaker of a table."""

import unicodedata

from rejoinder.corpora.readers.dailydialog import ACTS, EMOTIONS
from rejoinder.corpora.readers.fields import Columns, Record, scalar


class Spellings(dict[tuple[str, str | None], str | None]):
    """By kind and name. Names that differ only in case, width or a final stop are one label or speaker."""

    def __init__(self) -> None:
        usual = (("act", ACTS), ("emotion", EMOTIONS))
        self._first = {(kind, name): name for kind, names in usual for name in names}

    def __missing__(self, key: tuple[str, str | None]) -> str | None:
        name = unicodedata.normalize("NFKC", key[1] or "")
        self[key] = self._first.setdefault((key[0], name.lower().removesuffix(".") or name), name) or None
        return self[key]

    def labels(self, record: Record, columns: Columns) -> dict[str, str]:
        labels = {}
        for kind, key in columns.labels.items():
            if key in record and (name := self[kind, scalar(record[key])]):
                labels[kind] = name
        return labels
