"""`report`."""

from pathlib import Path
from typing import Annotated

import tyro

from rejoinder.cli.options import Overwrite, Table
from rejoinder.cli.output import is_first, say


def report(
    directories: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DIR [DIR ...]")],
    out: Path = Path("report.html"),
    overwrite: Overwrite = False,
    table: Table = None,
) -> None:
    """Write one self-contained HTML page of results, learning curves and transcripts. It trains nothing.

    Args:
        directories: Folders that `run`, `sweep`, `train` or `pretrain` wrote, or folders of those.
        out: The page.
    """
    from rejoinder.experiments.report import stored_table, write_report

    if table:
        return say(stored_table(directories, table))
    if is_first():
        write_report(directories, out, overwrite)
    say(f"Wrote {out}. Open it in a browser.")
