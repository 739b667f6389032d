"""A few dialogues from the same openers, before and after tuning, with each turn's reward terms."""

from dataclasses import dataclass, field, replace
from math import isnan

import torch

from rejoinder.errors import RejoinderError
from rejoinder.evaluation.samples import shown_turns
from rejoinder.rewards.mixture import Mixture
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.storage.model import SUPERVISED, Model
from rejoinder.storage.stored_rewards import IdleWorkshop
from rejoinder.storage.workshop import Workshop

DIALOGUES, TURNS = 3, 4


@dataclass
class Turn:
    text: str
    label: str | None = None
    terms: dict[str, float] = field(default_factory=dict)


@dataclass
class Transcripts:
    decode: str
    weights: dict[str, float]
    unscored: list[str]
    """Terms that would need a plug-in, a missing corpus or a helper's training."""
    columns: dict[str, list[list[Turn]]]


def transcripts(model: Model) -> Transcripts:
    workshop, job = IdleWorkshop(model), model.card.job
    weights = {name: term["weight"] for name, term in job.get("terms", {}).items()}
    mixture, unscored = workshop.stored_mixture()
    speakers = {"": model}
    if SUPERVISED in model.card.files:
        speakers = {"Before tuning": replace(model, policy=model.supervised()), "After": model}
    # Self-play is tuned to stop greedy decoding from looping; single replies are tuned as they are sampled.
    greedy, openers = job["settings"].get("env") == "dialogue", _openers(workshop)
    columns = {title: _talk(speaker, openers, greedy, mixture) for title, speaker in speakers.items()}
    return Transcripts("greedy" if greedy else "sampled", weights, unscored, columns)


def _openers(workshop: Workshop) -> list[str]:
    try:
        examples = workshop.data.split("validation")
    except RejoinderError:
        return [text for text, _ in workshop.model.replies([[]] * DIALOGUES, seed=0)]
    answers = examples.replies[examples.position[examples.replies] == 1]
    chosen = shown_turns(examples, answers, DIALOGUES) - 1
    return workshop.vocabulary.texts(examples.utterances(chosen))


@torch.no_grad()
def _talk(model: Model, openers: list[str], greedy: bool, mixture: Mixture) -> list[list[Turn]]:
    dialogues, labels = [[Turn(opener)] for opener in openers], model.labels or (None,)
    for time in range(TURNS):
        histories = [[turn.text for turn in dialogue] for dialogue in dialogues]
        acts = [labels[(row + time) % len(labels)] for row in range(len(dialogues))]
        texts = [text for text, _ in model.replies(histories, acts, GREEDY if greedy else SAMPLE, time)]
        asked = model.context(histories, acts), model.vocabulary.encode(texts, model.policy.device)
        scores = {name: values.tolist() for name, values in mixture(*asked).terms.items()}
        for row, dialogue in enumerate(dialogues):
            terms = {name: values[row] for name, values in scores.items() if not isnan(values[row])}
            dialogue.append(Turn(texts[row], acts[row], terms))
    return dialogues
