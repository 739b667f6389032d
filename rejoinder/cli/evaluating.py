"""`evaluate` and `ratings`."""

from pathlib import Path
from typing import Annotated

import tyro

from rejoinder.cli.options import (
    READING,
    Device,
    Flat,
    Json,
    OtherCorpus,
    Overwrite,
    Reading,
    Table,
    checked,
    typed,
)
from rejoinder.cli.output import corpora_of, say, say_json
from rejoinder.errors import RejoinderError
from rejoinder.settings.base import Seeded
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.evaluate import EvaluateSettings, SplitName

_EVALUATE, _BEAM = EvaluateSettings(), Decoding("beam")
Models = Annotated[
    tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="MODEL [MODEL ...]", help="Folders, or hf:NAME.")
]


def evaluate(
    models: Models,
    settings: Flat[EvaluateSettings] = _EVALUATE,
    corpus: OtherCorpus = None,
    device: Device = "auto",
    json: Json = False,
    table: Table = None,
    reading: Reading = READING,
) -> None:
    """Measure models on the same examples with the same judges, and test each against the first."""
    (settings := settings.changed()).warn_idle()
    if json and table:
        raise RejoinderError("Choose one of --json and --table.")
    from rejoinder.cli.results import comparison
    from rejoinder.evaluation.tables import exported
    from rejoinder.jobs.evaluate import evaluate

    results = evaluate(models, settings, corpus=corpus, reading=typed(reading), device=device)
    say_json(results) if json else say(exported(results, table) if table else comparison(results))


def export_ratings(
    models: Models,
    out: Path,
    per_act: int = 30,
    split: SplitName = "test",
    decoding: Flat[Decoding] = _BEAM,
    seed: int = 0,
    corpus: OtherCorpus = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    reading: Reading = READING,
) -> None:
    """Write a blind, shuffled sheet of the models' replies for people to rate, and its key.

    Args:
        out: The CSV sheet. The key goes beside it, as NAME.key.json; keep it from the raters.
        per_act: Replies for each act and model.
        split: Where the contexts come from.
        seed: Decides the contexts and the order.
    """
    decoding, seed = checked(decoding), Seeded.of({"seed": seed}).seed
    if per_act < 1 or not models or decoding.rerank:
        raise RejoinderError("Name at least one model, with --per-act of at least 1 and without --rerank.")
    from rejoinder.evaluation.rating import rating_items
    from rejoinder.evaluation.sheets import export_sheet
    from rejoinder.runtime.outputs import refuse_inside
    from rejoinder.storage.model import load_model
    from rejoinder.storage.provenance import ModelCorpus

    loaded, key = [load_model(model, device) for model in dict.fromkeys(models)], out.with_suffix(".key.json")
    refuse_inside(out, [path for model in models for path in corpora_of(model, corpus)])
    items = rating_items(
        loaded, ModelCorpus(loaded[0], corpus, typed(reading)), split, per_act, decoding, seed
    )
    export_sheet(items, out, key, seed, overwrite)
    say(f"Wrote {len(items)} replies to {out}. Give each rater a copy, and keep {key} from them.")


def score_ratings(sheets: tyro.conf.Positional[list[Path]], key: Path, json: Json = False) -> None:
    """Score filled-in sheets into Tables 4 and 5 of Kawano et al. 2019.

    Args:
        sheets: One for each rater, as CSV or xlsx.
        key: The NAME.key.json that was exported with the sheet.
    """
    from rejoinder.evaluation.sheets import score_sheets
    from rejoinder.runtime.terminal import table

    found = score_sheets(sheets, key)
    if json:
        return say_json(found)
    if found["raters"]["naturalness"]:
        rows = [
            [name, *(f"{m['naturalness'][score]:.2f}" for score in "210")]
            for name, m in found["models"].items()
        ]
        say(
            f"Naturalness, by the vote of {found['raters']['naturalness']} (Table 4)",
            table([["model", "+2", "+1", "+0"], *rows]),
            "",
        )
    if found["raters"]["act"]:
        rows = [["model", "accuracy", "weighted F1", "accuracy, usable", "weighted F1, usable"]]
        for name, model in found["models"].items():
            figures = [
                (model[part] or {}).get(figure)
                for part in ("control", "control_usable")
                for figure in ("accuracy", "weighted_f1")
            ]
            rows.append([name, *("-" if figure is None else f"{figure:.4f}" for figure in figures)])
        say("Control (Table 5); usable leaves out the replies voted 0", table(rows))
