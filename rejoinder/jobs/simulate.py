"""The `simulate` job: dialogues between one or two speakers, streamed a batch at a time."""

from collections.abc import Generator, Sequence
from typing import Any

import torch

from rejoinder.agents.partners import script_of
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogues import chat_messages, scored_dialogues
from rejoinder.jobs.environments import PartnerSource, open_partner, speaker_for
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.devices import choose_device, mixed_precision, precision_for
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import log, progress
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.simulate import SimulateSettings
from rejoinder.settings.train import takes_prompt
from rejoinder.storage.mixtures import build_mixture, stored_mixture
from rejoinder.storage.model import Model, ModelSource, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus, Reading

DIALOGUES = 100
BATCH, BATCH_TURNS = 512, 20_000
"""A batch holds at most this many dialogues, and this many turns."""
PLAIN_TERMS = ("length=0", "repetition=0", "turn-repetition=0")


@checks_arguments
def simulate(
    model: ModelSource,
    partner: PartnerSource | None = None,
    settings: SimulateSettings | None = None,
    decoding: Decoding = SAMPLE,
    *,
    openers: str | Sequence[str] | None = None,
    corpus: CorpusSource | None = None,
    reading: Reading = None,
    device: str | torch.device = "auto",
) -> Generator[dict[str, Any], None, None]:
    """Yields the records of a dialogue file. `model` answers the opener; `partner`, or `model` again, is the
    other side. Under torchrun the batches are shared out, and every rank yields all of them in order."""
    settings, decoding = (settings or SimulateSettings()).changed(), decoding.changed()
    settings.refuse_idle(own_openers=openers is not None, prompted=takes_prompt(partner))
    ranks.join(where := choose_device(str(device)))
    model, openers = open_model(model, where), None if openers is None else listed(openers)
    source = ModelCorpus(model, corpus, reading)
    other = model if partner is None else open_partner(partner, model.policy.device)
    # The script is for whoever takes labels; if nobody does, checking it against `model` says so.
    takers = [who for who in (model, other) if isinstance(who, Model) and who.labels] or [model]
    scripts = {id(who): script_of(settings.acts, who.labels) for who in takers}
    speakers = [
        speaker_for(who, decoding, scripts.get(id(who), ()), source if who is model else None, prompt)
        for who, prompt in ((model, None), (other, settings.partner_prompt))
    ]
    if openers is not None and not all(map(tokenise, openers or [""])):
        raise RejoinderError("There must be at least one opener, and none may be empty.")
    count = settings.dialogues or (DIALOGUES if openers is None else len(openers))
    firsts = openers or _openers(source, settings, count)
    mixture = _mixture(source, settings.reward)
    rule = settings.stop if settings.early_stop else "none"
    size = max(1, min(BATCH, BATCH_TURNS // settings.turns))
    batches = range(0, count, size)
    # Decided by the whole job, so that a dialogue is the same whichever rank plays it.
    precision = precision_for(count, settings.precision)
    with progress("simulation", count, unit="dialogue") as bar:
        for first in range(0, len(batches), ranks.count()):
            records: list[dict[str, Any]] = []
            for start in batches[first + ranks.rank() :][:1]:
                texts = [firsts[index % len(firsts)] for index in range(start, min(start + size, count))]
                with mixed_precision(model.policy.device, precision):
                    random = random_for(settings.seed, "dialogues", start)
                    played = scored_dialogues(model, speakers, mixture, texts, settings.turns, rule, random)
                records = [
                    {"id": str(number), **dialogue} for number, dialogue in enumerate(played, start + 1)
                ]
            for record in records:  # the model is the assistant
                texts = [turn["text"] for turn in record["turns"]]
                record["messages"] = chat_messages(texts, ("assistant", "user")[len(texts) % 2])
            for part in ranks.gather(records):
                yield from part
                bar.update(len(part))


def _openers(source: ModelCorpus, settings: SimulateSettings, count: int) -> list[str]:
    random = random_for(settings.seed, "openers")
    if source.is_here:
        examples = source.data.split(settings.split)
        return examples.split.texts(random.permutation(examples.openers)[: min(count, 10_000)])
    log.info("The model's corpus is not here, so it makes up its own openers.")
    return [text for text, _ in source.model.replies([[]] * min(count, 10_000), seed=random)]


def _mixture(source: ModelCorpus, rewards: Sequence[str]) -> Mixture:
    if not rewards:
        mixture, unscored = stored_mixture(source)
        if unscored:
            log.info("Not scored, unless you name them with --reward: %s.", ", ".join(unscored))
        if mixture.terms:
            return mixture
    return build_mixture(parse_terms(rewards or PLAIN_TERMS), source)
