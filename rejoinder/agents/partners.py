"""Who can take a side in a dialogue. Turns cross between partners as text, so any two can talk."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
import torch

from rejoinder.agents.api import ChatServer, Messages, spoken
from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError, unknown
from rejoinder.runtime.plugins import FAULTS, describe
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.model import MOST_CONTEXT_TURNS

SERVER_TOKENS = 64
"""A server's reply is cut off at this length, unless the decoding sets another."""
OPENING = "(Begin the conversation.)"
"""Many chat templates insist that the user speaks first, so this stands before a server's own opener."""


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


class ServerPartner:
    """An api: model, which answers a batch by concurrent requests. `prompt` is its system prompt."""

    labels: Sequence[str] = ()

    def __init__(self, server: ChatServer, prompt: str | None = None, decoding: Decoding = SAMPLE) -> None:
        self.server, self.system = server, [("system", prompt)] if prompt else []
        # The protocol has no beam search, and no top-k.
        self.sampling = {
            "temperature": decoding.temperature if decoding.decode == "sample" else 0,
            "max_completion_tokens": decoding.max_tokens or SERVER_TOKENS,
        } | ({"top_p": decoding.top_p} if decoding.top_p < 1 else {})

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        return context.asking(ABSENT)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        chats = [[*self.system, *user_first(chat)] for chat in as_messages(context, vocabulary)]
        seeds = random.integers(2**30, size=len(chats)).tolist()
        answers = self.server.answers(chats, seeds, spoken, None, **self.sampling)
        return vocabulary.encode(answers, context.device)


def as_messages(context: Context, vocabulary: Vocabulary) -> list[Messages]:
    """Each row's turns, with whoever replies now as the assistant. Turns in a row by one side are joined."""
    chats = []
    for texts, slots, speakers in zip(
        context.texts(vocabulary), context.history.tolist(), context.speakers.tolist(), strict=True
    ):
        sides = [side for side, slot in zip(speakers, slots, strict=True) if slot != ABSENT]
        runs = groupby(zip(sides, texts, strict=True), key=lambda turn: turn[0])
        chats.append(
            [(("assistant", "user")[side], "\n".join(text for _, text in run)) for side, run in runs]
        )
    return chats


def user_first(chat: Messages) -> Messages:
    return chat if chat and chat[0][0] == "user" else [("user", OPENING), *chat]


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
