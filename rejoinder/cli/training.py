"""`run`, `pretrain`, `train` and `learn`."""

from pathlib import Path
from typing import Annotated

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
    Rewards,
    Seeds,
    Sets,
    checked,
    merged,
    typed,
)
from rejoinder.cli.output import quoted, say, say_json
from rejoinder.errors import Collapsed, RejoinderError
from rejoinder.settings.learn import LearnSettings
from rejoinder.settings.overrides import assignments
from rejoinder.settings.pretrain import PretrainSettings, Size
from rejoinder.settings.train import TrainSettings

_PRETRAIN, _TRAIN, _LEARN = PretrainSettings(), TrainSettings(), LearnSettings()


def run(
    recipe: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="RECIPE")] = None,
    corpus: str | None = None,
    out: Path | None = None,
    reward: Rewards = (),
    sets: Sets = (),
    size: Size | None = None,
    seed: int | None = None,
    seeds: Seeds = (),
    max_tokens: int | None = None,
    context_turns: int | None = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
    reading: Reading = READING,
) -> None:
    """Pretrain, tune and evaluate an agent. Repeat an interrupted command to continue it.

    Args:
        recipe: controllable, self-play, either of those with -lm, negotiation, kawano-2019, li-2016, or a
            TOML file. By default, controllable for a labelled corpus and self-play otherwise.
            Change a stage with --set tuned.steps=100.
        corpus: dailydialog, dealornodeal, or a file, folder or archive. By default a synthetic,
            model-written one: starter, or bargains for negotiation.
        out: The folder for the models; by default, under runs/.
        size: By default, tiny below 400,000 training tokens and small above.
        seed: For every stage.
        max_tokens: Replies are cut off at this length.
        context_turns: How many earlier turns the models read.
    """
    from rejoinder.cli.results import comparison
    from rejoinder.experiments.report import REPORT
    from rejoinder.experiments.run import run

    results = run(
        recipe,
        corpus,
        out,
        changes=assignments(sets),
        reward=reward,
        size=size,
        reading=reading,
        device=device,
        overwrite=overwrite,
        seed=seed,
        seeds=seeds,
        max_tokens=max_tokens,
        context_turns=context_turns,
    )
    folder = Path(results["directory"])
    models = [quoted(folder / entry["stage"]) for entry in results["models"]]
    if json:
        say_json(results)
    else:
        say("", comparison(results, brief=True), "", f"The full report is {folder / REPORT}. Next:")
        task = f" --task {quoted(name)}" if (name := results["job"]["settings"].get("task")) else ""
        say(f"  rejoinder chat {models[-1]}{task}", f"  rejoinder simulate {models[-1]}{task} --dialogues 3")
        say(f"  rejoinder evaluate {' '.join(models)}{task}", f"  tensorboard --logdir {quoted(folder)}")
    if results["failures"]:
        raise Collapsed("\n".join(results["failures"]))


def _as_trained(settings: TrainSettings, start: Path) -> str:
    """The options with which `evaluate` plays the task from the side that was learnt."""
    partner = next(iter(settings.partner), start if settings.role or settings.past_selves else None)
    options = {"task": settings.task, "role": settings.role, "partner": partner} if settings.task else {}
    return "".join(f" --{name} {quoted(value)}" for name, value in options.items() if value)


def pretrain(
    out: Path,
    corpus: str = "starter",
    init: Path | None = None,
    settings: Flat[PretrainSettings] = _PRETRAIN,
    sets: Sets = (),
    config: Config = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    reading: Reading = READING,
) -> None:
    """Train a model on a corpus by maximum likelihood. Repeat an interrupted command to continue it.

    Args:
        out: The model's folder.
        corpus: starter (synthetic and model-written), dailydialog, or a file, folder or archive.
        init: Adapt this model to the corpus, in place of starting afresh: a model's folder, or hf:NAME.
    """
    settings, _ = merged(settings, config, sets)
    from rejoinder.jobs.pretrain import pretrain
    from rejoinder.reports.dashboard import kept_figures

    model = pretrain(corpus, out, settings, reading=reading, init=init, device=device, overwrite=overwrite)
    unit = "a token of its own" if model.card.base else "a word"
    perplexity = kept_figures(out, model.card).get("perplexity", float("nan"))
    say(f"Saved {out}. Its validation perplexity is {perplexity:.2f} {unit}. Next:")
    say(f"  rejoinder chat {quoted(out)}", f"  rejoinder evaluate {quoted(out)}")


def train(
    model: ModelPath,
    out: Path,
    settings: Flat[TrainSettings] = _TRAIN,
    seeds: Seeds = (),
    corpus: OtherCorpus = None,
    sets: Sets = (),
    config: Config = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    reading: Reading = READING,
) -> None:
    """Improve a model by policy gradient on a reward mixture. Repeat an interrupted command to continue it.

    Args:
        out: The new model's folder.
    """
    settings, named = merged(settings, config, sets)
    settings.refuse_idle(named)
    from rejoinder.jobs.train import train, train_each_seed

    if seeds:
        if "seed" in named:
            raise RejoinderError("Give --seed or --seeds, not both.")
        options = {"corpus": corpus, "reading": typed(reading), "device": device, "overwrite": overwrite}
        folders = " ".join(
            quoted(each.directory) for each in train_each_seed(model, out, settings, seeds, **options)
        )
        return say(
            f"Saved a model for each seed in {out}. Next:",
            f"  rejoinder evaluate {quoted(model)} {folders}{_as_trained(settings, model)}",
        )
    tuned = train(
        model, out, settings, corpus=corpus, reading=typed(reading), device=device, overwrite=overwrite
    )
    say(f"Saved {out}, from update {tuned.card.steps_kept} of {settings.steps}. Next:")
    say(
        f"  rejoinder evaluate {quoted(model)} {quoted(out)}{_as_trained(settings, model)}",
        f"  tensorboard --logdir {quoted(out)}",
    )


def learn(
    model: ModelPath,
    logs: Path,
    out: Path,
    settings: Flat[LearnSettings] = _LEARN,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Improve a model on logged conversations: preference pairs, or replies with scores.

    Args:
        logs: JSON Lines with "prompt", "chosen" and "rejected", or dialogues whose replies have a "reward".
        out: The new model's folder.
    """
    settings = checked(settings)
    from rejoinder.jobs.learn import learn

    tuned = learn(model, logs, out, settings, device=device, overwrite=overwrite)
    say(f"Saved {out}, from update {tuned.card.steps_kept} of {settings.steps}. Next:")
    say(f"  rejoinder evaluate {quoted(model)} {quoted(out)}")
