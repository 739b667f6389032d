"""The `report` job: one HTML page that needs no network and runs no script."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rejoinder.errors import RejoinderError
from rejoinder.runtime.files import new_file
from rejoinder.runtime.terminal import plain

REPORT = "report.html"


def write_report(directories: Sequence[str | Path], out: str | Path, overwrite: bool = False) -> None:
    """A section for each folder of a run, a sweep or a model. Nothing is trained, and no plug-in imported."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from rejoinder.reports.contents import section_of

    if not directories:
        raise RejoinderError("Name at least one folder that run, sweep, train or pretrain wrote.")
    templates = Environment(
        loader=PackageLoader("rejoinder.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with new_file(Path(out), overwrite) as handle:
        sections = [section_of(Path(directory).expanduser()) for directory in directories]
        page = templates.get_template("page.html").render(sections=sections, version=version("rejoinder"))
        handle.write(plain(page))
