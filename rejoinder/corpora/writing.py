"""A corpus back out as a dialogue file of cleaned text."""

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TextIO

import numpy as np

from rejoinder.corpora.cleaning import strip_markup
from rejoinder.corpora.corpus import Corpus
from rejoinder.errors import RejoinderError


@dataclass(frozen=True)
class ModelLabels:
    """A label set that a model assigned. It replaces any set of the same name."""

    name: str
    names: Sequence[str]
    indices: Mapping[str, np.ndarray]
    """By split, [turns] indices into `names`; -1 for a turn without one. Empty splits may be left out."""


def write_corpus(corpus: Corpus, handle: TextIO, labels: ModelLabels | None = None) -> int:
    """Writes one dialogue a line, and returns how many. Loading the file gives the same splits back."""
    count = 0
    for split in corpus.splits:
        for record in dialogue_records(corpus, split, labels):
            for turn in record["turns"]:
                if strip_markup(turn["text"]) != turn["text"]:
                    # Somebody wrote about markup, and loading must not strip it.
                    turn["text"] = html.escape(turn["text"], quote=False)
            handle.write(json.dumps(record, ensure_ascii=False).encode(errors="replace").decode() + "\n")
            count += 1
    return count


def dialogue_records(
    corpus: Corpus, name: str, labels: ModelLabels | None = None
) -> Iterator[dict[str, Any]]:
    """The dialogues of one split, as the JSON objects of a dialogue file."""
    split = corpus.splits[name]
    if len(split.speakers) == 0:
        return
    columns: dict[str, tuple[Sequence[str], np.ndarray]]
    columns = {key: (names, split.labels[key]) for key, names in corpus.label_names.items()}
    marked = list(corpus.model_labelled)
    if labels is not None:
        if len(labels.indices[name]) != len(split.speakers):
            raise ValueError(f"{name} has {len(split.speakers)} turns but {len(labels.indices[name])} labels")
        columns[labels.name] = (labels.names, labels.indices[name])
        marked = sorted({*marked, labels.name})
    for key in columns.keys() & {"text", "speaker", "weight"}:
        raise RejoinderError(f'A label set named "{key}" cannot be written to a dialogue file.')
    for index, (start, end) in enumerate(pairwise(split.dialogue_offsets.tolist())):
        turns, members = [], np.arange(start, end)
        speakers = split.speaker_names(members)
        for turn, speaker, text in zip(range(start, end), speakers, split.texts(members), strict=True):
            named = {
                key: names[column[turn]] for key, (names, column) in columns.items() if column[turn] >= 0
            }
            weight = {} if split.trainable is None or split.trainable[turn] else {"weight": 0}
            turns.append({"speaker": speaker, "text": text, **named, **weight})
        briefs = {who: brief for who, brief in zip(speakers, split.briefs(members), strict=True) if brief}
        more = {key: value for key, value in (("model_labelled", marked), ("briefs", briefs)) if value}
        more |= split.games[index] if split.games else {}
        yield {"id": split.ids[index] if split.ids else str(index + 1), "split": name, **more, "turns": turns}
