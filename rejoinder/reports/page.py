"""The `report` job: one HTML page that needs no network and runs no script."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rejoinder.errors import RejoinderError
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.outputs import new_file, refuse_inside
from rejoinder.runtime.terminal import plain

REPORT = "report.html"


@checks_arguments
def write_report(
    directories: str | Path | Sequence[str | Path], out: str | Path, overwrite: bool = False
) -> None:
    """A section for each folder of a run, a sweep or a model. Nothing is trained, and no plug-in imported."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from rejoinder.reports.contents import section_of
    from rejoinder.storage.provenance import corpus_path

    if not directories:
        raise RejoinderError("Name at least one folder that run, sweep, train or pretrain wrote.")
    templates = Environment(
        loader=PackageLoader("rejoinder.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with new_file(
        out := Path(out).expanduser(), overwrite, lambda text: " · rejoinder</title>" in text
    ) as handle:
        sections = [section_of(Path(directory).expanduser()) for directory in listed(directories)]
        refuse_inside(
            out, [corpus_path(card.corpus.name) for section in sections for card in section.cards.values()]
        )
        page = templates.get_template("page.html").render(sections=sections, version=version("rejoinder"))
        handle.write(plain(page))
