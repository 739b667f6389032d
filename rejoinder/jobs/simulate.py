"""The `simulate` job: dialogues between one or two speakers, streamed a batch at a time."""

from collections.abc import Generator, Sequence
from math import isnan
from pathlib import Path
from typing import Any

import torch

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.errors import RejoinderError
from rejoinder.jobs.environments import PartnerSource, open_partner, script_of, speaker_for
from rejoinder.metrics.endings import Stop
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import choose_device, mixed_precision, precision_for
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import log, progress
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.simulate import SimulateSettings
from rejoinder.storage.model import Model, load_model
from rejoinder.storage.stored_rewards import IdleWorkshop
from rejoinder.storage.workshop import Workshop

DIALOGUES = 100
BATCH, BATCH_TURNS = 512, 20_000
"""A batch holds at most this many dialogues, and this many turns."""
PLAIN_TERMS = ("length=0", "repetition=0", "turn-repetition=0")


def simulate(
    model: Model | str | Path,
    partner: PartnerSource | None = None,
    settings: SimulateSettings | None = None,
    decoding: Decoding = SAMPLE,
    *,
    openers: Sequence[str] | None = None,
    corpus: Corpus | str | Path | None = None,
    reading: CorpusSettings | None = None,
    device: str = "auto",
) -> Generator[dict[str, Any], None, None]:
    """Yields the records of a dialogue file. `model` answers the opener; `partner`, or `model` again, is the
    other side. Under torchrun the batches are shared out, and every rank yields all of them in order."""
    settings, decoding = (settings or SimulateSettings()).changed(), decoding.changed()
    ranks.join(where := choose_device(device))
    model = model if isinstance(model, Model) else load_model(model, where)
    other = model if partner is None else open_partner(partner, model.policy.device)
    # The script is for whoever takes labels; if nobody does, checking it against `model` says so.
    takers = [who for who in (model, other) if isinstance(who, Model) and who.labels] or [model]
    scripts = {id(who): script_of(settings.acts, who.labels) for who in takers}
    speakers = [speaker_for(who, decoding, scripts.get(id(who), ())) for who in (model, other)]
    workshop = Workshop(model, corpus, reading)
    if openers is not None and not all(map(tokenise, openers or [""])):
        raise RejoinderError("There must be at least one opener, and none may be empty.")
    count = settings.dialogues or (DIALOGUES if openers is None else len(openers))
    firsts = openers or _openers(workshop, settings, count)
    mixture = workshop.mixture(settings.reward) if settings.reward else _own_mixture(workshop)
    size = max(1, min(BATCH, BATCH_TURNS // settings.turns))
    batches = range(0, count, size)
    # Decided by the whole job, so that a dialogue is the same whichever rank plays it.
    precision = precision_for(count, settings.precision)
    with progress("simulation", count, unit="dialogue") as bar:
        for first in range(0, len(batches), ranks.count()):
            records = []
            for start in batches[first + ranks.rank() :][:1]:
                texts = [firsts[index % len(firsts)] for index in range(start, min(start + size, count))]
                with mixed_precision(model.policy.device, precision):
                    records = _play(model, speakers, mixture, texts, start, settings)
            for part in ranks.gather(records):
                yield from part
                bar.update(len(part))


def _openers(workshop: Workshop, settings: SimulateSettings, count: int) -> list[str]:
    model, random = workshop.model, random_for(settings.seed, "openers")
    if workshop.has_corpus:
        examples = workshop.data.split(settings.split)
        return model.vocabulary.texts(
            examples.utterances(random.permutation(examples.openers)[: min(count, 10_000)])
        )
    log.info("The model's corpus is not here, so it makes up its own openers.")
    context = model.context([[]] * min(count, 10_000))
    context = choose_labels(
        model.policy, context, torch.from_numpy(random.random(len(context))).to(context.device)
    )
    return model.vocabulary.texts(generate(model.policy, context, SAMPLE, random))


def _own_mixture(workshop: Workshop) -> Mixture:
    mixture, unscored = IdleWorkshop(workshop.model).stored_mixture()
    if unscored:
        log.info("Not scored, unless you name them with --reward: %s.", ", ".join(unscored))
    return mixture if mixture.terms else workshop.mixture(PLAIN_TERMS)


@torch.no_grad()
def _play(
    model: Model,
    speakers: Sequence[Partner],
    mixture: Mixture,
    openers: list[str],
    start: int,
    settings: SimulateSettings,
) -> list[dict[str, Any]]:
    vocabulary, random = model.vocabulary, random_for(settings.seed, "dialogues", start)
    rule = settings.stop if settings.early_stop else "none"
    env = DialogueEnv(mixture, None, len(openers), model.policy.max_tokens, turns=settings.turns, rule=rule)
    env.reset(options={"context": Context.after(vocabulary.encode(openers, model.policy.device))})
    dialogues: list[list[dict[str, Any]]] = [[{"speaker": "A", "text": text}] for text in openers]
    while len(env.rows):
        side = len(env.spoken) % 2
        speaker, rows = speakers[side], env.rows.tolist()
        context = speaker.direct(env.context, vocabulary, random)
        # The rewards know only the first model's labels.
        env.context = context if speaker.labels == model.labels else context.asking(ABSENT)
        env.step(speaker.speak(context, vocabulary, random))
        _, _, replies, scored = env.spoken[-1]
        assert scored is not None
        terms = {name: values.tolist() for name, values in scored.terms.items()}
        columns = zip(
            rows, vocabulary.texts(replies), context.label.tolist(), scored.total.tolist(), strict=True
        )
        for index, (row, text, label, total) in enumerate(columns):
            turn: dict[str, Any] = {"speaker": "BA"[side], "text": text}
            if label != ABSENT:
                turn[model.card.label_set if model.labels and model.card.label_set else "act"] = (
                    speaker.labels[label]
                )
            applied = {
                name: round(values[index], 4) for name, values in terms.items() if not isnan(values[index])
            }
            dialogues[row].append(turn | {"reward": round(total, 4), "terms": applied})
    return [
        {"id": str(start + row + 1), "stop": Stop(stop).name.lower(), "turns": turns}
        for row, (stop, turns) in enumerate(zip(env.stops.tolist(), dialogues, strict=True))
    ]
