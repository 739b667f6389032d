"""What TensorBoard shows of a finished model: its settings, its word vectors and its evaluation."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard.summary import hparams, image

from rejoinder.corpora.vocabulary import SPECIALS
from rejoinder.envs.games import game_text
from rejoinder.evaluation.glossary import sections
from rejoinder.metrics.diversity import variety_rows
from rejoinder.runtime.board import postscript, read_curves
from rejoinder.runtime.files import digest, remove, write_together
from rejoinder.runtime.outputs import CARD, event_files
from rejoinder.runtime.terminal import plain, table
from rejoinder.runtime.workspace import adopt_new_events
from rejoinder.storage.model import WEIGHTS, Card, Model, read_card

PROJECTED_WORDS = 2000
PROJECTOR_FILES = ("projector/vectors.tsv", "projector/words.tsv", "projector_config.pbtxt")
PROJECTOR = """embeddings {
  tensor_name: "words"
  tensor_path: "projector/vectors.tsv"
  metadata_path: "projector/words.tsv"
}
"""
# The projector escapes nothing, so markup is spelled with look-alikes.
HARMLESS = str.maketrans({"<": "‹", ">": "›", "&": "＆", '"': "”", "\t": "␣", "\n": "␣", " ": "␣"})


def kept_figures(directory: Path, card: Card) -> dict[str, float]:
    """The validation figures of the weights that were kept."""
    reviewed = (
        item for item in read_curves(directory).items() if item[0].startswith(("validation/", "pretraining/"))
    )
    return {
        tag.partition("/")[2]: curve[card.steps_kept] for tag, curve in reviewed if card.steps_kept in curve
    }


def summary_folder(directory: Path, card: Card) -> Path:
    """A finished model's row in HParams is a run of its own. So it shows only the kept weights' figures, and
    a new model gets a new name, for a running TensorBoard never forgets a run's first settings."""
    return directory / f"final-{digest([card.job, card.files[WEIGHTS]])[:8]}"


def remove_summaries(directory: Path, but: Path | None = None) -> None:
    for folder in (folder for folder in directory.glob("final-" + "[0-9a-f]" * 8) if folder != but):
        for path in event_files(folder):
            remove(path)
        with suppress(OSError):
            folder.rmdir()


def log_model(model: Model) -> None:
    """Adds the HParams row and the projector's words to the events in the model's directory."""
    adopt_new_events(model.directory)
    card = read_card(model.directory)
    remove_summaries(model.directory, but=(folder := summary_folder(model.directory, card)))
    with postscript(folder, "model") as board:
        # Given a list of columns, TensorBoard would use one run's for all. Without, it takes their union.
        _, start, end = hparams(dict(_settings(card)), {})
        for summary in (start, end):
            board.add(summary)
        board.scalars(
            {f"final/{name}": value for name, value in kept_figures(model.directory, card).items()},
            card.steps_kept,
        )
    _project(model)


def _settings(card: Card) -> Iterator[tuple[str, str | float | bool]]:
    # The table opens on the first five columns that differ, in ASCII order: a capital puts the weights there.
    for name, term in card.job.get("terms", {}).items():
        yield f"Weight/{name}", term["weight"]
    yield "command", card.job["command"]
    yield "collapsed", "yes" if card.collapse else "no"
    for name, value in ({"seed": card.job["seed"]} | card.job["settings"]).items():
        if value is not None and value != []:
            yield name, " ".join(map(str, value)) if isinstance(value, list | tuple) else value


def _project(model: Model) -> None:
    if (weights := model.policy.word_vectors()) is None or model.vocabulary is not model.words:
        return
    words, vectors = model.words.words[:PROJECTED_WORDS], io.BytesIO()
    np.savetxt(vectors, weights.detach()[len(SPECIALS) :][: len(words)].float().cpu().numpy(), "%.3f", "\t")
    lines = "".join(plain(word).translate(HARMLESS) + "\n" for word in words)
    contents = (vectors.getvalue(), lines.encode(), PROJECTOR.encode())
    write_together(
        {model.directory / name: content for name, content in zip(PROJECTOR_FILES, contents, strict=True)}
    )


def log_evaluation(results: dict[str, Any]) -> None:
    """Adds each model's headline figures and confusion matrix to its events, in place of earlier ones."""
    from rejoinder.reports import charts  # matplotlib takes half a second that training need not

    for number, entry in enumerate(results["models"]):
        # A stored result names the folders as they were when it was made.
        staged = "directory" in results and "stage" in entry
        directory = Path(results["directory"], entry["stage"]) if staged else Path(entry["model"])
        if not (directory / CARD).exists():
            continue
        step = (card := read_card(directory)).steps_kept
        beam = f", with a beam of {results['beam']}" if "beam" in results else ""
        lines = [f"{results['pairs']:,} replies of the {results['split']} split{beam}"]
        with postscript(summary_folder(directory, card), "evaluation") as board:
            if task := results.get("task"):
                board.text("evaluation/games", "\n\n".join(map(game_text, task["samples"][number])), step)
            for section, figures in sections(results).items():
                for figure in figures:
                    if figure.headline and (value := entry.get(figure.key)) is not None:
                        # Figures that do not compare get columns of their own.
                        width = f"_{results['beam']}" if figure.key.endswith("_beam") else ""
                        board.scalars({f"{results['split']}_split/{figure.key}{width}": value}, step)
                        lines.append(f"{f'{section}: {figure.title}':<56}{figure.shown(value):>10}")
            board.text("evaluation/summary", "\n".join(lines), step)
            for way in (way for way in ("sampled", "beam") if entry.get(f"variety_{way}")):
                board.text(
                    f"evaluation/variety_{way}", table(variety_rows(entry[f"variety_{way}"]), left=3), step
                )
            if report := entry.get("labels_any"):
                picture = charts.pixels(charts.confusion(report))
                board.add(image("evaluation/confusion", picture, dataformats="HWC"), step)
