"""The records of Parquet files and of Hugging Face data sets, which are both Arrow tables."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rejoinder.corpora import files
from rejoinder.corpora.dialogue import SPLIT_SPELLINGS
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.records import Table
from rejoinder.corpora.readers.sheets import check_size
from rejoinder.errors import RejoinderError

_BATCH_ROWS = 256


def parquet_table(file: File) -> Table:
    return Table(f"{file.place}, row", enumerate(_parquet_rows(file), 1))


def _parquet_rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(file.data()))
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        largest, size = max((group.total_byte_size for group in groups), default=0), 0
        check_size(file, len(table.schema_arrow), largest)
        # Each row could repeat one value as large as its whole group.
        rows = min(_BATCH_ROWS, files.MAX_FILE_BYTES // max(1, largest))
        for batch in table.iter_batches(rows, use_threads=False):
            # Even a column of nulls, which takes no bytes here, costs a cell for each row in Python.
            size += batch.nbytes + batch.num_rows * batch.num_columns
            check_size(file, batch.num_columns, size)
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise RejoinderError(f"{file.place}: is not a readable Parquet file: {error}") from error


def open_dataset(name: str) -> Any:
    """A folder, a name on the hub, or either followed by `:CONFIGURATION`."""
    if not name.strip():
        raise RejoinderError("hf: needs the name of a data set or a folder after it, as in hf:owner/name.")
    try:
        import datasets
    except ImportError as error:
        raise RejoinderError(
            f"hf:{name} needs the datasets library. Install it with: pip install 'rejoinder[datasets]'"
        ) from error
    path, _, configuration = (name, "", "") if Path(name).exists() else name.partition(":")
    try:
        if any(Path(path, mark).is_file() for mark in ("dataset_dict.json", "state.json")):
            return datasets.load_from_disk(path)
        return datasets.load_dataset(path, configuration or None, trust_remote_code=False)
    except Exception as error:  # The library passes on whatever its network and file readers raise.
        raise RejoinderError(f"hf:{name}: cannot be loaded: {error.__cause__ or error}") from error


def dataset_tables(name: str, parts: Mapping[str, Any]) -> Iterator[Table]:
    """One table for each split. A lone split is usually called "train" for want of a name, and is divided."""
    for split, dataset in parts.items():
        words = [word for word in re.findall("[a-z]+", str(split).lower()) if word in SPLIT_SPELLINGS]
        given = SPLIT_SPELLINGS[words[0]] if words and len(parts) > 1 else None
        place = f"{name}, split {split}, row" if split else f"{name}, row"
        yield Table(place, enumerate(_dataset_rows(dataset), 1), given)


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    features = dataset.features
    # Decoding these needs other libraries, and they hold no text.
    media = [key for key in features if re.search(r"\b(?:Image|Audio|Video|Pdf)\(", repr(features[key]))]
    classes = {
        key: names
        for key, feature in features.items()
        if (names := getattr(getattr(feature, "feature", feature), "names", None))
    }
    for row in dataset.remove_columns(media).with_format(None):
        yield row | {key: _class_names(row[key], names) for key, names in classes.items()}


def _class_names(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_class_names(item, names) for item in value]
    return names[value] if value is not None and value >= 0 else None
