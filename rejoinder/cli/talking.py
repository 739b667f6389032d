"""`generate` and `simulate`."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import tyro

from rejoinder.cli.options import (
    READING,
    Device,
    Flat,
    Json,
    ModelPath,
    OtherCorpus,
    Overwrite,
    Reading,
    Rewards,
    checked,
    for_reranking,
    typed,
)
from rejoinder.cli.output import corpora_of, json_lines_file, say, say_json, write_records
from rejoinder.errors import RejoinderError
from rejoinder.settings.base import Seeded
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.simulate import SimulateSettings

_SIMULATE = SimulateSettings()


def generate(
    model: ModelPath,
    input: Path,
    out: Path | None = None,
    decoding: Flat[Decoding] = SAMPLE,
    seed: int = 0,
    samples: int = 1,
    reward: Rewards = (),
    corpus: OtherCorpus = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    reading: Reading = READING,
) -> None:
    """Reply to each line of a JSON Lines file.

    Args:
        input: Lines such as {"context": ["Any plans?"], "act": "question"}; the act is optional.
        out: Gets each line back, in order, with a "reply". By default, standard output.
        seed: Decides the samples.
        samples: Draw this many replies to each line, and add them as "replies". With --reward, write the
            best and the worst as a preference pair instead.
    """
    decoding, seed = checked(decoding), Seeded.of({"seed": seed}).seed
    if not 1 + bool(reward) <= samples <= 1000 or (samples > 1 and decoding.decode != "sample"):
        raise RejoinderError(
            "--samples is from 1 to 1,000; above 1 it needs --decode sample, and --reward needs it above 1."
        )
    from rejoinder.jobs.scoring import answer
    from rejoinder.runtime.terminal import log
    from rejoinder.storage.model import load_model
    from rejoinder.storage.provenance import ModelCorpus

    source = ModelCorpus(
        load_model(model, device),
        corpus,
        typed(reading) if reward else for_reranking(corpus, reading, decoding),
    )
    with json_lines_file(
        out,
        overwrite,
        ("chosen", "score_chosen") if reward else ("reply",),
        input,
        *corpora_of(model, corpus),
    ) as handle:
        count = write_records(answer(source, input, decoding, seed, samples, reward), handle)
    log.info("Wrote %s pairs." if reward else "Replied to %s lines.", f"{count:,}")


def simulate(
    model: ModelPath,
    partner: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="PARTNER")] = None,
    out: Path | None = None,
    openers: Path | None = None,
    show: int = 3,
    settings: Flat[SimulateSettings] = _SIMULATE,
    decoding: Flat[Decoding] = SAMPLE,
    corpus: OtherCorpus = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
    reading: Reading = READING,
) -> None:
    """Let a model talk to itself or to a partner. MODEL, as speaker B, answers the opener, or plays --task.

    Args:
        partner: Speaker A: a model's folder, hf:NAME, api:NAME, or file.py:function of the turns so far.
        out: A dialogue file to write, with each turn's reward terms and each dialogue's stop reason.
        openers: A text file with one first turn a line; by default they come from the corpus.
        show: How many transcripts to print.
    """
    settings, decoding = checked(settings, own_openers=openers is not None), checked(decoding)
    from rejoinder.corpora.files import read_lines
    from rejoinder.envs.games import game_text
    from rejoinder.evaluation.simulation_summary import Summary
    from rejoinder.jobs.simulate import simulate
    from rejoinder.runtime import ranks
    from rejoinder.runtime.devices import choose_device

    # Before rank 0 can refuse `out`, or the others would wait for it to arrive.
    ranks.join(choose_device(device))
    summary = Summary()
    shown: list[dict[str, Any]] = []
    firsts = None if openers is None else read_lines(openers)

    def noted(dialogues: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for dialogue in dialogues:
            summary.add(dialogue)
            if len(shown) < show:
                shown.append(dialogue)
            yield dialogue

    dialogues = simulate(
        model,
        partner,
        settings,
        typed(decoding),
        openers=firsts,
        corpus=corpus,
        reading=typed(reading),
        device=device,
    )
    # Closing ends the progress bar, so that an error gets a line of its own.
    with closing(dialogues):
        if out is None:
            for _ in noted(dialogues):
                pass
        else:
            with json_lines_file(
                out, overwrite, ("id", "stop", "turns"), openers, *corpora_of(model, corpus)
            ) as handle:
                write_records(noted(dialogues), handle)
    if json:
        return say_json(summary.figures())
    for dialogue in shown:
        if settings.task:
            say(game_text(dialogue), "")
        else:
            say(*map(_turn, dialogue["turns"]), f"   [ended: {dialogue['stop']}]", "")
    figures = summary.figures()
    say(
        "{dialogues:,} dialogues, {replies_per_dialogue:.1f} replies each".format(**figures)
        + (f", written to {out}" if out else ""),
        "Ended by: " + ", ".join(f"{name} {count:,}" for name, count in figures["stops"].items()),
        "Distinct-1 {distinct_1:.3f}, distinct-2 {distinct_2:.3f}, "
        "dull {dull_rate:.1%}, reused {reuse:.1%}".format(**figures),
    )
    means = {
        f"Mean reward of {speaker}'s turns": own for speaker, own in figures["rewards_by_speaker"].items()
    }
    means |= {"Mean outcome": figures.get("outcomes"), "Figures": figures.get("figures")}
    for title, values in means.items():
        if values:
            say(f"{title}: " + ", ".join(f"{name} {mean:.3f}" for name, mean in values.items()))


def _turn(turn: dict[str, Any]) -> str:
    labels = [
        f"[{value}] " for key, value in turn.items() if key not in ("speaker", "text", "reward", "terms")
    ]
    return f"{turn['speaker']}: {''.join(labels)}{turn['text']}"
