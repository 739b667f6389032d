"""`sweep`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import tyro

from rejoinder.cli.options import (
    READING,
    Config,
    Device,
    Flat,
    Json,
    ModelPath,
    OtherCorpus,
    Overwrite,
    Reading,
    Sets,
    merged,
    typed,
)
from rejoinder.cli.output import quoted, say, say_json
from rejoinder.errors import RejoinderError
from rejoinder.runtime.terminal import table
from rejoinder.settings.overrides import assignments, tidied
from rejoinder.settings.sweep import SweepSettings
from rejoinder.settings.train import TrainSettings

_SWEEP, _TRAIN = SweepSettings(), TrainSettings()


def sweep(
    model: ModelPath,
    out: Path,
    settings: Annotated[SweepSettings, tyro.conf.arg(name="")] = _SWEEP,
    training: Flat[TrainSettings] = _TRAIN,
    corpus: OtherCorpus = None,
    sets: Sets = (),
    config: Config = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
    reading: Reading = READING,
) -> None:
    """Tune a model on every mixture of the given weights, and rank the mixtures on the validation split.

    List the weights to try, as in --reward length=0,0.5,1 --reward reuse=1,2 --seeds 0 1. All of `train`'s
    options apply. Repeat the command to continue it, or with more weights or seeds to extend it.

    Args:
        out: The folder for the trials.
    """
    values = asdict(settings)
    own = tuple(pair for pair in sets if tidied(assignments([pair])).keys() <= values.keys())
    settings = settings.of(values | tidied(assignments(own)))
    training, named = merged(training, config, tuple(pair for pair in sets if pair not in own))
    training.refuse_idle(named)
    from rejoinder.experiments.sweep import sweep as run_sweep

    results = run_sweep(
        model,
        out,
        training,
        settings,
        corpus=corpus,
        reading=typed(reading),
        device=device,
        overwrite=overwrite,
    )
    if json:
        say_json(results)
    else:
        _print(results, out)
    if not results["chosen"]:
        raise RejoinderError(
            f"Every mixture had a trial that failed or collapsed; the logs are in {out / 'logs'}."
        )


def _print(results: dict[str, Any], out: Path) -> None:
    from rejoinder.evaluation.ranking import NOTHING_WON, ranking_rows

    corpus = "starter (synthetic and model-written)" if results["corpus"] == "starter" else results["corpus"]
    seeds = f": the mean of {count} seeds, and their range" if (count := len(results["seeds"])) > 1 else ""
    say("", f"{corpus}, {results['split']} split{seeds}.", "", table(ranking_rows(results)))
    say(f"Ranked by {', '.join(results['rank_by'])}.")
    say(
        "In brackets are 95% intervals."
        + " † marks a figure that was also rewarded." * bool(results["trained_on"])
    )
    say("A mixture is on the Pareto front if no other is as good on all of these and better on one.")
    for mixture in results["mixtures"]:
        for trial in mixture["trials"]:
            if trial["status"] != "finished":
                say(f"{trial['name']} {trial['status']}: {trial['cause']}")
    if results["chosen"] and not results["won"]:
        say("", NOTHING_WON, f"The curves are in {quoted(out / 'report.html')}.")
    elif chosen := results["chosen"]:
        model = quoted(out / chosen["model"])
        say("", "To train the chosen mixture:", f"  {chosen['command']}", "", "Next:")
        say(f"  rejoinder evaluate {quoted(out / 'start')} {model}", f"  rejoinder chat {model}")
        say(f"  tensorboard --logdir {quoted(out)}", f"  open {quoted(out / 'report.html')} in a browser")
