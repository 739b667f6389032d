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
    """Of the runs, sweeps and models in those folders. Nothing is trained, and no plug-in imported."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from rejoinder.corpora.loading import SYNTHETIC
    from rejoinder.envs.games import outcome_text
    from rejoinder.reports.contents import folders_in, sections_of, seeds_table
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
        sections = sections_of(
            folders_in([Path(directory).expanduser() for directory in listed(directories)])
        )
        refuse_inside(
            out, [corpus_path(card.corpus.name) for section in sections for card in section.cards.values()]
        )
        page = templates.get_template("page.html").render(
            sections=sections,
            seeds=seeds_table(sections),
            version=version("rejoinder"),
            synthetic=SYNTHETIC,
            outcome_text=outcome_text,
        )
        handle.write(plain(page))


def stored_table(directories: Sequence[Path], kind: str) -> str:
    """The evaluations that the runs in those folders stored, as one table in the format `kind`."""
    from rejoinder.evaluation.tables import exported
    from rejoinder.reports.contents import folders_in, pooled, stored_results

    evaluations = []
    for folder in folders_in(directories):
        if not (results := stored_results(folder)[0]):
            raise RejoinderError(
                f"{folder} holds no evaluation of its present models. Use `rejoinder evaluate --table`."
            )
        evaluations.append(results)
    if not (together := pooled(evaluations)):
        raise RejoinderError("Name at least one run, and only runs that were measured on the same examples.")
    return exported(together, kind)
