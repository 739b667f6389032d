"""Who can take a side in a dialogue. Turns cross between partners as text, so any two can talk."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import torch

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError, unknown
from rejoinder.runtime.plugins import FAULTS, describe
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.model import MOST_CONTEXT_TURNS


class Partner(Protocol):
    """`context` and the replies are in the ids of `vocabulary`, which need not be the partner's own."""

    @property
    def labels(self) -> Sequence[str]: ...

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        """`context`, asking for the label that this partner will use next."""

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances: ...


class PolicyPartner:
    """A policy. If it takes labels, they come from `script`, in a cycle, or from its next-label model."""

    def __init__(
        self,
        policy: Policy,
        decoding: Decoding = SAMPLE,
        script: Sequence[str] = (),
        backward: Policy | None = None,
    ) -> None:
        self.policy, self.decoding, self.backward, self.labels = policy, decoding, backward, policy.labels
        self.script = [label_index(name, self.labels) for name in script] if self.labels else []

    def _heard(self, context: Context, vocabulary: Vocabulary) -> Context:
        if vocabulary is self.policy.vocabulary:
            return context
        return context.recent(MOST_CONTEXT_TURNS).converted(vocabulary, self.policy.vocabulary)

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        if not self.labels:
            return context.asking(ABSENT)
        if self.script:
            script = torch.tensor(self.script, device=context.device)
            return context.asking(script[(context.turn - 1) % len(script)])
        noise = torch.from_numpy(random.random(len(context))).to(context.device)
        return context.asking(choose_labels(self.policy, self._heard(context, vocabulary), noise).label)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        replies = generate(
            self.policy, self._heard(context, vocabulary), self.decoding, random, self.backward
        )
        return vocabulary.convert(replies, self.policy.vocabulary)


class FunctionPartner:
    """Any function from the turns so far, oldest first, to the next one."""

    labels: Sequence[str] = ()

    def __init__(self, function: Callable[[list[str]], str]) -> None:
        self.function = function

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        return context.asking(ABSENT)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        with torch.autocast(context.device.type, enabled=False):
            return vocabulary.encode(map(self._answer, context.texts(vocabulary)), context.device)

    def _answer(self, history: list[str]) -> str:
        try:
            reply = self.function(list(history))
        except FAULTS as error:
            raise RejoinderError(
                f"The partner raised {describe(error)}, answering {history[-1:]}."
            ) from error
        if not isinstance(reply, str) or not reply.strip():
            raise RejoinderError(f"The partner must return text, but gave {reply!r:.80} for {history[-1:]}.")
        return reply


def label_index(name: str, labels: Sequence[str]) -> int:
    if not labels:
        raise RejoinderError(f"This model takes no label, so it cannot be asked for {name!r}.")
    folded = [label.casefold() for label in labels]
    if not isinstance(name, str) or name.strip().casefold() not in folded:
        raise unknown("label", str(name), labels)
    return labels.index(name) if name in labels else folded.index(name.strip().casefold())


def script_of(acts: Iterable[str], labels: Sequence[str]) -> tuple[str, ...]:
    """Checked labels, from names that may also be joined by commas."""
    names = [name for act in acts for name in ([act] if act in labels else act.split(","))]
    return tuple(labels[label_index(name, labels)] for name in names)
