"""A language model that scores replies by the user's rubric."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor

from rejoinder.agents.api import ChatServer, Messages, UnusableAnswer
from rejoinder.agents.pretrained.hub import current_revision, load_pretrained
from rejoinder.agents.pretrained.template import Template
from rejoinder.corpora.files import read_lines
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Resources
from rejoinder.rewards.reading import Encoded, Exchange, ExchangeReward, fitted, in_batches, padded, window_of
from rejoinder.runtime.files import digest
from rejoinder.runtime.terminal import log
from rejoinder.settings.base import Count

INSTRUCTIONS = 'Here is a conversation.\n{turns}\n\nB replies: "{reply}"\n\nRubric: {rubric}\n{question}'
YES_OR_NO = "Does B's reply meet the rubric? Answer Yes or No."
RATING = "Rate B's reply by the rubric, from 1 (worst) to {scale} (best). Answer with one digit only."
LEAST_SHARE = 0.01
"""A local judge that gives the allowed answers less of its probability is not answering the question."""


@dataclass
class Judge(ExchangeReward):
    """A language model, hf:NAME or api:NAME, reads the last `turns` and says whether the reply meets the
    `rubric`, or the one in `file`. With a `scale`, it rates from 1 to that, which small models do badly. A
    local model's score is the mean under its next-token probabilities; `temperature` and `max_tokens` are
    for a server. It judges at most `batch` replies at once."""

    model: str
    rubric: str | None = None
    file: str | None = None
    scale: Annotated[int, Ge(2), Le(9)] | None = None
    turns: Count = 6
    batch: Count = 16
    temperature: Annotated[float, Ge(0), Le(2)] = 0
    max_tokens: Count = 32

    range = "0 to 1"
    bounds = (0.0, 1.0)

    def __post_init__(self) -> None:
        kind, _, self.name = self.model.partition(":")
        if kind not in ("hf", "api"):
            raise RejoinderError(f"The judge's model must be hf:NAME or api:NAME, not {self.model!r}.")
        text = "\n".join(read_lines(Path(self.file).expanduser())) if self.file else self.rubric or ""
        if not text.strip() or (self.file and self.rubric):
            raise RejoinderError('The judge needs one rubric: rubric="Is it polite?", or file=rubric.txt.')
        if kind == "hf" and (self.temperature, self.max_tokens) != (Judge.temperature, Judge.max_tokens):
            raise RejoinderError(
                "The judge's temperature and max_tokens would do nothing: they need api:NAME."
            )
        self.text, self.server = text.strip(), ChatServer(self.name) if kind == "api" else None
        self.revision = None if self.server else current_revision(self.name)
        self.source = digest([self.text, self.revision])

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        if not self.server:
            answers = list("123456789"[: self.scale]) if self.scale else ["No", "Yes"]
            self.local = LocalJudge(self.name, self.revision, answers)

    def question(self, exchange: Exchange) -> Messages:
        """Each turn is put on one line, so that no reply can lay itself out as a part of the instructions."""
        turns = [f"{'AB'[role == 'assistant']}: {' '.join(text.split())}" for role, text in exchange.chat]
        question = RATING.format(scale=self.scale) if self.scale else YES_OR_NO
        parts = {"turns": "\n".join(turns), "reply": " ".join(exchange.reply.split())}
        return [("user", INSTRUCTIONS.format(rubric=self.text, question=question, **parts))]

    def scores(self, exchanges: list[Exchange], device: torch.device) -> list[float]:
        if self.server:
            return self.server.answers(
                list(map(self.question, exchanges)),
                [0] * len(exchanges),
                partial(read_score, self.scale),
                self.batch,
                temperature=self.temperature,
                max_completion_tokens=self.max_tokens,
            )
        local = self.local
        rows = [
            fitted(exchange, lambda cut: local.encode(self.question(cut)), local.window, self.model)
            for exchange in exchanges
        ]
        return in_batches(rows, self.batch, partial(local.scores, device))


def read_score(scale: int | None, answer: str) -> float:
    """From 0 to 1. Only a clear verdict counts: any other number might be a count, or an item of a list."""
    answer = re.sub(r"<think>.*?(</think>|$)|[*_`\"]", "", answer, flags=re.S).strip()
    if scale is None:
        if not (verdict := re.match(r"(?:answer: *)?(yes|no) *(?:[.,!:;(–—]|- |$)", answer, re.I | re.M)):
            raise UnusableAnswer("Yes or No")
        return float(verdict[1].lower() == "yes")
    number, of_scale = r"(?<![\d.-])(\d+(?:\.\d+)?)", rf" ?(?:/|out of) ?{scale}\b"
    named = rf"(?i:score|rating)(?: is| of|:) *{number}(?![\d/-]|\.\d| ?(?:/|out of|to) ?\d)"
    found = re.findall(rf"\A{number}(?:\.? *$| \()", answer, re.M) or [
        *re.findall(number + of_scale, answer),
        *re.findall(named, answer),
    ]
    if len(ratings := set(map(float, found))) != 1 or not 1 <= min(ratings) <= scale:
        raise UnusableAnswer(f"one digit from 1 to {scale}")
    return (ratings.pop() - 1) / (scale - 1)


class LocalJudge:
    """The mean score under a model's probabilities for `answers`, worst first, from one forward pass."""

    def __init__(self, name: str, revision: str | None, answers: Sequence[str]) -> None:
        self.network, tokeniser, self.name, _ = load_pretrained(name, revision=revision)
        self.template, self.window = Template(tokeniser), window_of(self.network, tokeniser)
        self.answers, self.warned = answers, False
        spellings = [[self.template.encode(space + answer) for answer in answers] for space in ("", " ")]
        # What all answers begin with, such as SentencePiece's space before a digit, belongs to the prompt.
        self.lead = _shared_start(spellings[0])
        firsts = {
            tuple(ids[len(self.lead)] for ids in spelling)
            for spelling in spellings
            if _shared_start(spelling) == self.lead and min(map(len, spelling)) > len(self.lead)
        }
        self.tokens = torch.tensor(sorted(row for row in firsts if len(set(row)) == len(answers)))
        """[spellings, answers]"""
        if not len(self.tokens):
            raise RejoinderError(f"hf:{name} cannot judge: its tokens do not tell {'/'.join(answers)} apart.")

    def encode(self, question: Messages) -> Encoded:
        return {"input_ids": self.template.prompt(question) + self.lead}

    def scores(self, device: torch.device, rows: list[Encoded]) -> Tensor:
        inputs = padded(rows, 0, device)
        last = inputs["attention_mask"].sum(1) - 1
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            inputs["logits_to_keep"], last = last.unique(return_inverse=True)
        logits = self.network.to(device)(**inputs, use_cache=False).logits[torch.arange(len(rows)), last]
        log_probs = logits.float().log_softmax(1)[:, self.tokens].logsumexp(1)
        if (share := log_probs.exp().sum(1).mean().item()) < LEAST_SHARE and not self.warned:
            self.warned = True
            log.warning(
                "The judge hf:%s gives %s only %.2g%% of its probability, so its scores mean little.",
                *(self.name, "/".join(self.answers), 100 * share),
            )
        return log_probs.softmax(1) @ torch.linspace(0, 1, len(self.answers), device=device)


def _shared_start(rows: list[list[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
