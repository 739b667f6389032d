"""Progress on stderr, and users' text made safe to print."""

import logging
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

log = logging.getLogger("rejoinder")


def plain(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive the terminal."""
    return "".join(
        ascii(c)[1:-1] if c not in "\n\t" and unicodedata.category(c) in ("Cc", "Cs") else c for c in text
    )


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


def progress(name: str, total: int, initial: int = 0, unit: str = "step") -> "tqdm[Any]":
    """A bar with the time left. It follows the logger's level, so library callers get none unasked."""
    return tqdm(
        desc=name,
        total=total,
        initial=initial,
        unit=unit,
        dynamic_ncols=True,
        smoothing=0.05,
        # A log file gets a line now and then, not ten a second.
        mininterval=0.2 if sys.stderr.isatty() else 20,
        maxinterval=60,
        disable=not log.isEnabledFor(logging.INFO),
    )
