"""Where episodes start."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.metrics.endings import CAPS, Endings, Stop
from rejoinder.settings.decoding import GREEDY


class Drawn(NamedTuple):
    context: Context
    references: Utterances
    """The real reply to each row; of length 0 where there is none."""


class Prompts(Protocol):
    def draw(self, count: int, random: np.random.Generator) -> Drawn: ...


class CorpusPrompts:
    """The contexts of `turns`. A share `random_labels` asks for any of `labels` labels, not the real one."""

    def __init__(
        self, examples: Examples, turns: np.ndarray, labels: int = 0, random_labels: float = 0.0
    ) -> None:
        self.examples, self.turns, self.labels, self.random_labels = examples, turns, labels, random_labels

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

    def __init__(self, policy: Policy, corpus: CorpusPrompts, share: float) -> None:
        self.policy, self.corpus, self.share = policy, corpus, share
        self.endings = Endings(policy.vocabulary)
        self.going: Context | None = None

    def draw(self, count: int, random: np.random.Generator) -> Drawn:
        own, examples = max(1, round(count * self.share)), self.corpus.examples
        kept = [] if self.going is None else [self.going[:own]]
        openers = examples.draw(examples.openers, own - sum(map(len, kept)), random, run=1)
        context = Context.cat([*kept, Context.after(examples.utterances(openers))])
        context = choose_labels(self.policy, context, torch.from_numpy(random.random(own)).to(context.device))
        replies = generate(self.policy, context, GREEDY)
        alive = (self.endings(context, replies, "strict") == Stop.GOING) & (context.turn < CAPS["strict"])
        self.going = context.then(replies)[alive].recent(CAPS["strict"])
        rest = self.corpus.draw(count - own, random)
        blank = Utterances.blank(own, 1, context.device)
        return Drawn(Context.cat([context, rest.context]), Utterances.cat([blank, rest.references]))

    def state_dict(self) -> dict[str, Any]:
        return {} if self.going is None else vars(self.going) | {"pool": vars(self.going.pool)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            pool, rows = Utterances(**state["pool"]), {key: state[key] for key in state if key != "pool"}
            self.going = Context(pool, **rows).to(self.policy.device)
