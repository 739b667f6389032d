"""Who can take a side in a dialogue. Turns cross between partners as text, so any two can talk."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch

from rejoinder.agents.api import ChatServer, Messages, UnusableAnswer, spoken
from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.picking import likeliest_choices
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
PICK = "(The conversation is over. Make your private choice, and answer with its number alone.)"

Choices = Sequence[Sequence[str]]


class Partner(Protocol):
    """`context` and the replies are in the ids of `vocabulary`, which need not be the partner's own."""

    @property
    def labels(self) -> Sequence[str]: ...

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        """`context`, asking for the label that this partner will use next."""

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances: ...

    def choose(
        self, context: Context, vocabulary: Vocabulary, choices: Choices, random: np.random.Generator
    ) -> list[str]:
        """Once the talk is over: one of each row's `choices`."""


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
        noise = torch.from_numpy(random.random(len(context)).astype(np.float32)).to(context.device)
        return context.asking(choose_labels(self.policy, self._heard(context, vocabulary), noise).label)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        replies = generate(
            self.policy, self._heard(context, vocabulary), self.decoding, random, self.backward
        )
        return vocabulary.convert(replies, self.policy.vocabulary)

    def choose(
        self, context: Context, vocabulary: Vocabulary, choices: Choices, random: np.random.Generator
    ) -> list[str]:
        asked = self._heard(context, vocabulary).choosing(self.policy.vocabulary)
        return likeliest_choices(self.policy, asked, choices)


class FunctionPartner:
    """Any function from the turns so far, oldest first, to the next one. If it has such parameters, it gets
    its `brief`, and as `mine` whether it spoke each turn. To make a pick it is called with `choices` too,
    and returns one of them."""

    labels: Sequence[str] = ()

    def __init__(self, function: Callable[..., str]) -> None:
        self.function, self.parameters = function, set()
        with suppress(ValueError, TypeError):
            self.parameters = set(inspect.signature(function).parameters)

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        return context.asking(ABSENT)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        return vocabulary.encode(self._answers(context, vocabulary), context.device)

    def choose(
        self, context: Context, vocabulary: Vocabulary, choices: Choices, random: np.random.Generator
    ) -> list[str]:
        if "choices" not in self.parameters:
            raise RejoinderError(
                "This task ends in a pick, so the partner must be a function (history, brief, choices=None)."
            )
        return self._answers(context, vocabulary, choices)

    def _answers(self, context: Context, vocabulary: Vocabulary, choices: Choices = ()) -> list[str]:
        columns = (context.texts(vocabulary), context.briefs(vocabulary), (context.speakers == 0).tolist())
        with torch.autocast(context.device.type, enabled=False):
            return [self._answer(*row) for row in zip(*columns, choices or [()] * len(context), strict=True)]

    def _answer(self, history: list[str], brief: str, mine: list[bool], choices: Sequence[str]) -> str:
        known = {"brief": brief, "mine": mine[len(mine) - len(history) :]}
        given: dict[str, Any] = {name: value for name, value in known.items() if name in self.parameters}
        try:
            reply = self.function(list(history), **given | ({"choices": list(choices)} if choices else {}))
        except FAULTS as error:
            raise RejoinderError(
                f"The partner raised {describe(error)}, answering {history[-1:]}."
            ) from error
        if not isinstance(reply, str) or not reply.strip() or (choices and reply not in choices):
            wanted = "one of its choices" if choices else "text"
            raise RejoinderError(
                f"The partner must return {wanted}, but gave {reply!r:.80} for {history[-1:]}."
            )
        return reply


class ServerPartner:
    """An api: model, which answers a batch by concurrent requests. `prompt` is its system prompt."""

    labels: Sequence[str] = ()

    def __init__(self, server: ChatServer, prompt: str | None = None, decoding: Decoding = SAMPLE) -> None:
        self.server, self.prompt = server, prompt
        # The protocol has no beam search, and no top-k.
        self.sampling = {
            "temperature": decoding.temperature if decoding.decode == "sample" else 0,
            "max_completion_tokens": decoding.max_tokens or SERVER_TOKENS,
        } | ({"top_p": decoding.top_p} if decoding.top_p < 1 else {})

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        return context.asking(ABSENT)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        seeds = random.integers(2**30, size=len(context)).tolist()
        answers = self.server.answers(self._chats(context, vocabulary), seeds, spoken, None, **self.sampling)
        return vocabulary.encode(answers, context.device)

    def _chats(self, context: Context, vocabulary: Vocabulary) -> list[Messages]:
        told = ("\n\n".join(filter(None, (self.prompt, brief))) for brief in context.briefs(vocabulary))
        return [
            [("system", text)] * bool(text) + user_first(chat)
            for text, chat in zip(told, as_messages(context, vocabulary), strict=True)
        ]

    def choose(
        self, context: Context, vocabulary: Vocabulary, choices: Choices, random: np.random.Generator
    ) -> list[str]:
        """A server gives no likelihoods, so it is asked for a number."""
        chats, seeds = self._chats(context, vocabulary), random.integers(2**30, size=len(context)).tolist()
        picks: dict[int, str] = {}
        for count in dict.fromkeys(map(len, choices)):
            rows = [row for row, offered in enumerate(choices) if len(offered) == count]
            asked = [_asked_to_pick(chats[row], choices[row]) for row in rows]
            numbers = self.server.answers(
                asked, [seeds[row] for row in rows], partial(_number, count), None, **self.sampling
            )
            picks |= {row: choices[row][number - 1] for row, number in zip(rows, numbers, strict=True)}
        return [picks[row] for row in range(len(choices))]


def _asked_to_pick(chat: Messages, choices: Sequence[str]) -> Messages:
    question = "\n".join([PICK, *(f"{number}. {text}" for number, text in enumerate(choices, 1))])
    if chat[-1][0] == "user":
        return [*chat[:-1], ("user", f"{chat[-1][1]}\n\n{question}")]
    return [*chat, ("user", question)]


def _number(most: int, answer: str) -> int:
    if not ((found := re.match(r"\W*(\d{1,4})\b", answer)) and 1 <= int(found[1]) <= most):
        raise UnusableAnswer(f"a number from 1 to {most}")
    return int(found[1])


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
