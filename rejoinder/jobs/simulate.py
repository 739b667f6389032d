"""The `simulate` job: dialogues between one or two speakers, streamed a batch at a time."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch

from rejoinder.agents.decoding import precision_for
from rejoinder.agents.partners import script_of
from rejoinder.corpora.cleaning import label_key
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.envs.checked_task import CheckedTask
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogues import chat_messages, scored_dialogues
from rejoinder.jobs.games import GAMES_AT_ONCE, TaskSource, decoding_for, evenly, open_task, play, seated
from rejoinder.jobs.partners import PartnerSource, Speaker, open_partner, speaker_for
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.devices import choose_device, mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import log, progress
from rejoinder.settings.decoding import SAMPLE, Decoding, DecodingOptions, options_of
from rejoinder.settings.simulate import SimulateSettings
from rejoinder.settings.train import takes_prompt
from rejoinder.storage.mixtures import build_mixture, stored_mixture
from rejoinder.storage.model import Model, ModelSource, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus, Reading

DIALOGUES = 100
BATCH, BATCH_TURNS = 512, 20_000
"""A batch holds at most this many dialogues, and this many turns."""
PLAIN_TERMS = ("length=0", "repetition=0", "turn-repetition=0")


Records = list[dict[str, Any]]
Job = tuple[int, int, Callable[[range], Records]]
"""How many dialogues there are, how many make a batch, and what plays those of some numbers."""


@checks_arguments
def simulate(
    model: ModelSource,
    partner: PartnerSource | None = None,
    settings: SimulateSettings | None = None,
    decoding: DecodingOptions = SAMPLE,
    *,
    openers: str | Sequence[str] | None = None,
    task: TaskSource | None = None,
    corpus: CorpusSource | None = None,
    reading: Reading = None,
    device: str | torch.device = "auto",
) -> Generator[dict[str, Any], None, None]:
    """Yields the records of a dialogue file. `model` answers the opener, or takes its role in the task;
    `partner`, or `model` again, is the other side. Under torchrun the batches are shared out, and every rank
    yields all of them in order."""
    settings = (settings or SimulateSettings()).changed()
    task, settings = task or settings.task, settings.changed(task=task and str(task))
    settings.refuse_idle(own_openers=openers is not None, prompted=takes_prompt(partner))
    if task and openers is not None:
        raise RejoinderError("--openers would do nothing: a task's games start from its scenarios.")
    ranks.join(where := choose_device(str(device)))
    source = ModelCorpus(open_model(model, where), corpus, reading, None if task else settings.role)
    other = None if partner is None else open_partner(partner, source.model.policy.device)
    if task:
        count, size, played = _games(open_task(task, source), source, other, settings, decoding)
    else:
        firsts = None if openers is None else listed(openers)
        count, size, played = _dialogues(source, other, settings, Decoding.of(options_of(decoding)), firsts)
    batches = range(0, count, size)
    with progress("simulation", count, unit="dialogue") as bar:
        for first in range(0, len(batches), ranks.count()):
            records: Records = []
            for start in batches[first + ranks.rank() :][:1]:
                numbers = range(start, min(start + size, count))
                records = [
                    {"id": str(number + 1), **each}
                    for number, each in zip(numbers, played(numbers), strict=True)
                ]
            for part in ranks.gather(records):
                yield from part
                bar.update(len(part))


def _games(
    task: CheckedTask,
    source: ModelCorpus,
    other: Speaker | None,
    settings: SimulateSettings,
    decoding: DecodingOptions,
) -> Job:
    model, scenarios = source.model, task.scenarios(settings.split)
    how = decoding_for(task, decoding)
    players = seated(task, model, other, settings, how, settings.partner_prompt)
    count, order = (
        settings.dialogues or len(scenarios),
        list(evenly(scenarios, len(scenarios), settings.seed)),
    )
    mixture = build_mixture(parse_terms(settings.reward), source) if settings.reward else None

    def played(numbers: range) -> Records:
        chosen = [scenarios[order[number % len(order)]] for number in numbers]
        return play(
            task,
            chosen,
            model,
            players,
            (settings.seed, numbers.start),
            precision_for(model.policy, how, count, settings.precision),
            mixture,
        )

    return count, GAMES_AT_ONCE, played


def _dialogues(
    source: ModelCorpus,
    partner: Speaker | None,
    settings: SimulateSettings,
    decoding: Decoding,
    openers: list[str] | None,
) -> Job:
    model, other = source.model, partner or source.model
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
    firsts, mixture = openers or _openers(source, settings, count), _mixture(source, settings.reward)
    rule = settings.stop if settings.early_stop else "none"
    names = {"A": _other_side(source, other), "B": source.role} if source.role else {}

    def played(numbers: range) -> Records:
        texts, random = (
            [firsts[number % len(firsts)] for number in numbers],
            random_for(settings.seed, "dialogues", numbers.start),
        )
        # Decided by the whole job, so that a dialogue is the same whichever rank plays it.
        precision = precision_for(model.policy, decoding, count, settings.precision)
        with mixed_precision(model.policy.device, precision):
            records = scored_dialogues(model, speakers, mixture, texts, settings.turns, rule, random)
        for record in records:  # the model is the assistant
            said = [turn["text"] for turn in record["turns"]]
            record["messages"] = chat_messages(said, ("assistant", "user")[len(said) % 2])
            for turn in record["turns"] if names else ():
                turn["speaker"] = names[turn["speaker"]]
        return records

    return count, max(1, min(BATCH, BATCH_TURNS // settings.turns)), played


def _other_side(source: ModelCorpus, other: Speaker) -> str:
    """The name of whoever the model's role talks to."""
    if isinstance(other, Model) and other.card.role == source.role:
        log.warning("%s has learnt only to be %s, yet it plays the other side.", other.directory, source.role)
    names = source.corpus.speaker_names if source.is_here else ()
    others = [name for name in names if label_key(name) != label_key(str(source.role))]
    return others[0] if len(others) == 1 else "partner"


def _openers(source: ModelCorpus, settings: SimulateSettings, count: int) -> list[str]:
    random = random_for(settings.seed, "openers")
    if source.is_here:
        examples = source.data.split(settings.split)
        return examples.split.texts(random.permutation(examples.first_heard)[: min(count, 10_000)])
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
