"""A few dialogues from the same openers, before and after tuning, with each turn's reward terms."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rejoinder.agents.partners import PolicyPartner
from rejoinder.agents.policy import Policy
from rejoinder.envs.prompts import CorpusPrompts, Openers, OwnPrompts
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogues import scored_dialogues
from rejoinder.evaluation.samples import shown_contexts
from rejoinder.metrics.endings import CAPS
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.mixtures import stored_mixture
from rejoinder.storage.model import Model
from rejoinder.storage.provenance import ModelCorpus
from rejoinder.trainers.memory import fill_memory

DIALOGUES, TURNS = 3, 4


@dataclass
class Transcripts:
    decode: str
    label_set: str | None
    weights: dict[str, float]
    unscored: list[str]
    """Terms that would need a plug-in, a missing corpus or a helper's training."""
    columns: dict[str, list[dict[str, Any]]]


def transcripts(model: Model) -> Transcripts:
    source, job = ModelCorpus(model), model.card.job
    weights = {name: term["weight"] for name, term in job.get("terms", {}).items()}
    policies = (
        {"Before tuning": model.supervised(), "After": model.policy} if model.is_tuned else {"": model.policy}
    )
    # Self-play is tuned to stop greedy decoding from looping; single replies are tuned as they are sampled.
    greedy, openers, columns = job["settings"].get("env") == "dialogue", _openers(source), {}
    turns, rule = (CAPS["strict"], "strict") if greedy else (TURNS, "none")
    for title, policy in policies.items():
        mixture, unscored = stored_mixture(source)
        if any(term.reward.remembers for term in mixture.terms):
            _fill_memory(mixture, policy, source, TrainSettings.of(job["settings"]))
        speaker = PolicyPartner(policy, GREEDY if greedy else SAMPLE, () if greedy else model.labels)
        columns[title] = scored_dialogues(
            model, [speaker] * 2, mixture, openers, turns, rule, random_for("show")
        )
    return Transcripts("greedy" if greedy else "sampled", model.card.label_set, weights, unscored, columns)


def _fill_memory(mixture: Mixture, policy: Policy, source: ModelCorpus, settings: TrainSettings) -> None:
    """With this policy's replies, to the kind of prompts that it was tuned on."""
    random, model = random_for("memory"), source.model
    given: CorpusPrompts | Openers
    try:
        train = source.data.split("train") if source.is_here else None
    except RejoinderError:
        train = None
    if train:
        given = CorpusPrompts(train, train.replies, len(policy.labels), settings.random_labels)
    else:
        made_up = [text for text, _ in model.replies([[]] * policy.batch_rows, seed=0)]
        given = Openers(model.vocabulary.encode(made_up, policy.device), len(policy.labels))
    prompts = OwnPrompts(policy, given, settings.own_prompts) if settings.own_prompts else given
    with mixed_precision(policy.device):
        fill_memory(mixture, policy, prompts, settings.decoding, settings.samples, 10**9, random)


def _openers(source: ModelCorpus) -> list[str]:
    with suppress(RejoinderError):
        if source.is_here:
            examples = source.data.split("validation")
            return examples.vocabulary.texts(
                shown_contexts(examples.context(examples.openers + 1), DIALOGUES).last()
            )
    return [text for text, _ in source.model.replies([[]] * DIALOGUES, seed=0)]
