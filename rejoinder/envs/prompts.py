"""Where episodes start."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rejoinder.agents.partners import PolicyPartner
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.conversation import Conversation
from rejoinder.metrics.endings import CAPS
from rejoinder.settings.decoding import GREEDY


class Drawn(NamedTuple):
    context: Context
    references: Utterances
    """The real reply to each row; of length 0 where there is none."""


class Prompts(Protocol):
    def draw(self, count: int, random: np.random.Generator) -> Drawn: ...


class Openers:
    """First turns to answer, each asking for any of `labels` labels. They need no corpus."""

    def __init__(self, turns: Utterances, labels: int = 0) -> None:
        self.turns, self.labels = turns, labels

    def openers(self, count: int, random: np.random.Generator) -> Utterances:
        return self.turns[torch.from_numpy(random.integers(len(self.turns), size=count))]

    def draw(self, count: int, random: np.random.Generator) -> Drawn:
        context = Context.after(self.openers(count, random))
        if self.labels:
            context = context.asking(torch.from_numpy(random.integers(self.labels, size=count)))
        return Drawn(context, Utterances.blank(count, 1, context.device))


class CorpusPrompts:
    """The contexts of `turns`. A share `random_labels` asks for any of `labels` labels, not the real one."""

    def __init__(
        self, examples: Examples, turns: np.ndarray, labels: int = 0, random_labels: float = 0.0
    ) -> None:
        self.examples, self.turns, self.labels, self.random_labels = examples, turns, labels, random_labels

    def openers(self, count: int, random: np.random.Generator) -> Utterances:
        return self.examples.utterances(self.examples.draw(self.examples.openers, count, random, run=1))

    def draw(self, count: int, random: np.random.Generator) -> Drawn:
        context, real = self.examples.batch(self.examples.draw(self.turns, count, random))
        if not self.labels:
            return Drawn(context.asking(ABSENT), real)
        chosen = torch.from_numpy(random.random(count) < self.random_labels).to(context.device)
        labels = torch.from_numpy(random.integers(self.labels, size=count)).to(context.device)
        labels = torch.where(chosen | (context.label == ABSENT), labels, context.label)
        return Drawn(
            context.asking(labels), Utterances(real.tokens, real.lengths * (labels == context.label))
        )


class OwnPrompts:
    """Mixes in the states that the policy reaches by talking to itself greedily.

    Sampled dialogues seldom loop, so training on them rarely visits the states where greedy decoding does.
    This keeps some greedy dialogues going, one turn a draw, and starts each afresh once it has run dry.
    """

    def __init__(self, policy: Policy, others: CorpusPrompts | Openers, share: float) -> None:
        self.policy, self.others, self.share = policy, others, share
        self.going: Context | None = None

    def draw(self, count: int, random: np.random.Generator) -> Drawn:
        own = max(1, round(count * self.share))
        kept = [] if self.going is None else [self.going[:own]]
        openers = Context.after(self.others.openers(own - sum(map(len, kept)), random))
        talk = Conversation(Context.cat([*kept, openers]), self.policy.vocabulary, "strict")
        context = talk.take_turn(PolicyPartner(self.policy, GREEDY), random).context
        self.going = talk.context[talk.context.turn <= CAPS["strict"]].recent(CAPS["strict"])
        rest = self.others.draw(count - own, random)
        blank = Utterances.blank(own, 1, context.device)
        return Drawn(Context.cat([context, rest.context]), Utterances.cat([blank, rest.references]))

    def state_dict(self) -> dict[str, Any]:
        if self.going is None:
            return {}
        return vars(self.going) | {"pool": vars(self.going.pool) | {"written": self.going.pool.given_texts()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            pool = Utterances(state["pool"]["tokens"], state["pool"]["lengths"])
            if texts := state["pool"].get("written"):
                pool = pool.with_text(texts)
            self.going = replace(Context(**state), pool=pool).to(self.policy.device)
