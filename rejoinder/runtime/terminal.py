"""Progress on stderr, and users' text made safe to print."""

import logging
import sys
import unicodedata
from typing import Any

from tqdm import tqdm

log = logging.getLogger("rejoinder")


def plain(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive the terminal."""
    return "".join(
        ascii(c)[1:-1] if c not in "\n\t" and unicodedata.category(c) in ("Cc", "Cs") else c for c in text
    )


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
