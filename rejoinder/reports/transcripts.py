"""A few dialogues from the same openers, before and after tuning, with each turn's reward terms."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rejoinder.agents.partners import PolicyPartner
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogues import scored_dialogues
from rejoinder.evaluation.samples import shown_contexts
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.storage.mixtures import stored_mixture
from rejoinder.storage.model import Model
from rejoinder.storage.provenance import ModelCorpus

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
    (mixture, unscored), openers = stored_mixture(source), _openers(source)
    policies = (
        {"Before tuning": model.supervised(), "After": model.policy} if model.is_tuned else {"": model.policy}
    )
    # Self-play is tuned to stop greedy decoding from looping; single replies are tuned as they are sampled.
    greedy, columns = job["settings"].get("env") == "dialogue", {}
    for title, policy in policies.items():
        speaker = PolicyPartner(policy, GREEDY if greedy else SAMPLE, model.labels)
        columns[title] = scored_dialogues(
            model, [speaker] * 2, mixture, openers, TURNS, "none", random_for("show")
        )
    return Transcripts("greedy" if greedy else "sampled", model.card.label_set, weights, unscored, columns)


def _openers(source: ModelCorpus) -> list[str]:
    with suppress(RejoinderError):
        if source.is_here:
            examples = source.data.split("validation")
            return examples.vocabulary.texts(
                shown_contexts(examples.context(examples.openers + 1), DIALOGUES).last()
            )
    return [text for text, _ in source.model.replies([[]] * DIALOGUES, seed=0)]
