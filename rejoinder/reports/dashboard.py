"""What TensorBoard shows of a finished model: its settings, its word vectors and its evaluation."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard.summary import hparams, image

from rejoinder.corpora.vocabulary import SPECIALS
from rejoinder.evaluation.glossary import SECTIONS
from rejoinder.metrics.diversity import variety_rows
from rejoinder.runtime.board import postscript, read_curves
from rejoinder.runtime.files import write_together
from rejoinder.runtime.outputs import CARD
from rejoinder.runtime.terminal import plain, table
from rejoinder.runtime.workspace import adopt_new_events
from rejoinder.storage.model import Card, Model, read_card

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


def log_model(model: Model) -> None:
    """Adds the HParams row and the projector's words to the events in the model's directory."""
    adopt_new_events(model.directory)
    step, curves = model.card.steps_kept, read_curves(model.directory)
    with postscript(model.directory, "model") as board:
        # Given a list of columns, TensorBoard would use one run's for all. Without, it takes their union.
        _, start, end = hparams(dict(_settings(model.card)), {})
        for summary in (start, end):
            board.add(summary)
        for tag, curve in curves.items():
            if tag.startswith("validation/"):
                kept = step if step in curve else max(curve)
                board.scalars({tag.replace("validation/", "final/"): curve[kept]}, step)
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

    for entry in results["models"]:
        # A stored result names the folders as they were when it was made.
        staged = "directory" in results and "stage" in entry
        directory = Path(results["directory"], entry["stage"]) if staged else Path(entry["model"])
        if not (directory / CARD).exists():
            continue
        step = read_card(directory).steps_kept
        beam = f", with a beam of {results['beam']}" if "beam" in results else ""
        lines = [f"{results['pairs']:,} replies of the {results['split']} split{beam}"]
        with postscript(directory, "evaluation") as board:
            for section, figures in SECTIONS.items():
                for figure in figures:
                    if figure.headline and (value := entry.get(figure.key)) is not None:
                        board.scalars({f"evaluation/{figure.key}": value}, step)
                        lines.append(f"{f'{section}: {figure.title}':<56}{value:>10.{figure.digits}f}")
            board.text("evaluation/summary", "\n".join(lines), step)
            for way in (way for way in ("sampled", "beam") if entry.get(f"variety_{way}")):
                board.text(
                    f"evaluation/variety_{way}", table(variety_rows(entry[f"variety_{way}"]), left=3), step
                )
            if report := entry.get("labels_any"):
                picture = charts.pixels(charts.confusion(report))
                board.add(image("evaluation/confusion", picture, dataformats="HWC"), step)
