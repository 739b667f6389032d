"""What TensorBoard shows of a finished model: its settings, its word vectors and its evaluation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard.summary import hparams, image

from rejoinder.corpora.vocabulary import SPECIALS
from rejoinder.evaluation.glossary import SECTIONS
from rejoinder.runtime.board import postscript, read_curves
from rejoinder.runtime.files import new_file, replacing
from rejoinder.runtime.terminal import plain
from rejoinder.storage.model import CARD, Card, Model, read_card

PROJECTED_WORDS = 2000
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


@torch.no_grad()
def _project(model: Model) -> None:
    words = model.vocabulary.words[:PROJECTED_WORDS]
    vectors = model.policy.output.embedding.table()[len(SPECIALS) :][: len(words)]
    with replacing(model.directory / "projector") as folder:
        folder.mkdir(exist_ok=True)
        np.savetxt(folder / "vectors.tsv", vectors.float().cpu().numpy(), "%.3f", "\t")
        lines = "".join(plain(word).translate(HARMLESS) + "\n" for word in words)
        (folder / "words.tsv").write_text(lines, encoding="utf-8", newline="")
    with new_file(model.directory / "projector_config.pbtxt", overwrite=True) as handle:
        handle.write(PROJECTOR)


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
                        lines.append(f"{f'{section}: {figure.title}':<40}{value:>10.{figure.digits}f}")
            board.text("evaluation/summary", "\n".join(lines), step)
            if report := entry.get("labels_any"):
                picture = charts.pixels(charts.confusion(report))
                board.add(image("evaluation/confusion", picture, dataformats="HWC"), step)
