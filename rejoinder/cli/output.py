"""Printing results. Users' text is never read as markup or as terminal codes."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rejoinder.errors import RejoinderError


def is_first() -> bool:
    """Under torchrun, only rank 0 prints and writes."""
    return int(os.environ.get("RANK", 0)) == 0


def say(*lines: str) -> None:
    from rejoinder.runtime.terminal import plain

    if is_first():
        print(plain("\n".join(lines)))


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=1))


def quoted(path: str | Path) -> str:
    return shlex.quote(str(path))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first row is the heading, and the first `left` columns are text. A row of one cell is a title."""
    from rich.cells import cell_len

    widths = [max(cell_len(row[column]) for row in rows if len(row) > 1) for column in range(len(rows[0]))]

    def line(row: Sequence[str]) -> str:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)]
        cells = [
            cell + pads[column] if column < left else pads[column] + cell for column, cell in enumerate(row)
        ]
        return "  ".join(cells).rstrip()

    return "\n".join([line(rows[0]), "-" * (sum(widths) + 2 * len(widths) - 2), *map(line, rows[1:])])


@contextmanager
def json_lines_file(out: Path | None, overwrite: bool) -> Iterator[TextIO]:
    """Standard output if there is no `out`."""
    from rejoinder.runtime.files import new_file

    if out is not None and out.suffix.lower() in (".gz", ".zip", ".csv", ".tsv", ".xlsx"):
        raise RejoinderError(
            f"{out}: the output is uncompressed JSON Lines; give a name that ends in .jsonl."
        )
    if not is_first():
        with Path(os.devnull).open("w") as nowhere:
            yield nowhere
    elif out is None:
        yield sys.stdout
    else:
        with new_file(out, overwrite) as handle:
            yield handle


def write_records(records: Iterable[dict[str, Any]], handle: TextIO) -> int:
    count = 0
    for record in records:
        # A terminal gets ASCII, in which no control character survives; a lone surrogate stays an escape.
        line = json.dumps(record, ensure_ascii=handle is sys.stdout)
        handle.write(line.encode(errors="backslashreplace").decode() + "\n")
        count += 1
    return count
