"""A leave-one-out policy update for the textbook model, doing all that the self-play recipe asks for."""

import copy
from collections import Counter
from collections.abc import Sequence
from math import log1p

import torch
from torch import Tensor

from benchmarks.baseline import (
    END,
    PAD,
    START,
    Histories,
    History,
    Sampling,
    Textbook,
    Turn,
    descend,
    unpadded,
)
from rejoinder.metrics.endings import DULL_REPLIES, MOST_OVERLAP
from rejoinder.rewards.mixture import Mixture
from rejoinder.settings.train import TrainSettings

KNOWN = ("turn-repetition", "reuse", "repetition", "length", "stock-phrases", "coherence")


class TextbookUpdate:
    def __init__(
        self,
        model: Textbook,
        settings: TrainSettings,
        mixture: Mixture,
        words: set[int],
        bank: Sequence[History],
    ) -> None:
        """Of `mixture`, only weights and options are read. `words` are the ids that are not punctuation,
        and `bank` holds the contexts that coherence contrasts with."""
        self.model, self.settings, self.words, self.bank = model, settings, words, bank
        self.terms = {term.name: term for term in mixture.terms}
        if (
            self.terms.keys() - KNOWN
            or ("coherence" in self.terms and self.terms["coherence"].reward.backward)
            or (settings.algorithm, settings.turns, settings.entropy) != ("rloo", 1, 0)
        ):
            raise ValueError("The self-play recipe now does work that the baseline does not.")
        self.frozen = copy.deepcopy(model).eval().to(model.device)  # `to` lays cuDNN's weights out again
        self.optimiser = torch.optim.Adam(model.parameters(), settings.learning_rate, fused=True)
        self.how = Sampling(settings.temperature, settings.shortlist)
        self.dull = set(mixture.vocabulary.bare(mixture.vocabulary.encode(DULL_REPLIES)))
        self.counts: Counter[tuple[int, ...]] = Counter()

    def __call__(
        self, own: list[History], others: list[History], real: tuple[Histories, Tensor], greedy_steps: int
    ) -> list[Turn]:
        """`own` are the dialogues that greedy self-play continues, and `others` the corpus's prompts."""
        model, settings = self.model.eval(), self.settings
        self.frozen.precision = model.precision
        with torch.no_grad(), model.autocast():
            greedy = unpadded(model.reply(own, greedy_steps, Sampling(greedy=True)))
            pairs = zip(own, greedy, strict=True)
            self.going = [[*history, turn] for history, turn in pairs if not self._dry(history, turn)]
            histories = [history for history in own + others for _ in range(settings.samples)]
            batch = model.collate(histories)
            replies = model.write(model.encode(batch), settings.max_tokens, self.how)
            said = unpadded(replies)
            terms = self.rewards(histories, batch, replies)
            reward = sum(self.terms[name].weight * values for name, values in terms.items())
            reference = self.frozen.log_probs(batch, replies, self.how).sum(1)
        with model.autocast():
            scores = model.log_probs(batch, replies, self.how).sum(1)
            returns = (reward + settings.kl * (reference - scores.detach())).view(-1, settings.samples)
            advantages = returns - (returns.sum(1, keepdim=True) - returns) / (settings.samples - 1)
            advantages = advantages.flatten() / advantages.square().mean().sqrt().clamp(min=1e-3)
            likelihood = model.train().log_probs(*real).sum(1).mean()
        descend(model, self.optimiser, -(advantages * scores).mean() - settings.supervised * likelihood)
        self.observe(said)
        return said

    def rewards(self, histories: list[History], batch: Histories, replies: Tensor) -> dict[str, Tensor]:
        pairs, terms = list(zip(histories, unpadded(replies), strict=True)), {}
        for name in self.terms:
            if name == "coherence":
                terms[name] = self._coherence(histories, batch, replies)
            else:
                terms[name] = torch.tensor([self._plain(name, *pair) for pair in pairs]).to(replies.device)
        return terms

    def observe(self, replies: list[Turn]) -> None:
        if "reuse" in self.terms:
            reuse = self.terms["reuse"].reward
            kept = max(0.0, 1 - len(replies) / reuse.memory)
            self.counts = Counter({gram: count * kept for gram, count in self.counts.items()})
            for reply in replies:
                self.counts.update(_grams([START] * (reuse.n - 1) + reply, reuse.n))

    def _plain(self, name: str, history: History, reply: Turn) -> float:
        options = self.terms[name].reward
        if name == "turn-repetition":
            return min(0.0, options.above - self._overlap(history, reply)) / (1 - options.above)
        if name == "reuse":
            grams = _grams([START] * (options.n - 1) + reply, options.n)
            return -sum(min(1.0, log1p(self.counts[g]) / log1p(options.memory)) for g in grams) / len(grams)
        if name == "repetition":
            grams = _grams([token for token in reply if token != END], options.n)
            return len(set(grams)) / len(grams) - 1 if grams else 0.0
        if name == "length":
            return min(len(self._bare(reply)), options.words) / options.words
        return -float(self._bare(reply) in options.stock)

    def _coherence(self, histories: list[History], batch: Histories, replies: Tensor) -> Tensor:
        options, frozen = self.terms["coherence"].reward, self.frozen
        others = []
        for offset in range(options.negatives):
            negatives = [self.bank[(sum(history[-1]) + offset) % len(self.bank)] for history in histories]
            others.append(frozen.log_probs(frozen.collate(negatives), replies).sum(1))
        margin = frozen.log_probs(batch, replies).sum(1) - torch.stack(others).amax(0)
        return options.forward * (margin / (replies != PAD).sum(1)).clamp(-options.clip, options.clip)

    def _bare(self, turn: Turn) -> tuple[int, ...]:
        return tuple(token for token in turn if token in self.words)

    def _overlap(self, history: History, reply: Turn) -> float:
        own, turns = self.words.intersection(reply), map(self.words.intersection, history)
        return max(len(own & turn) / max(len(own), len(turn)) if own or turn else 1.0 for turn in turns)

    def _dry(self, history: History, reply: Turn) -> bool:
        return self._bare(reply) in self.dull or self._overlap(history, reply) > MOST_OVERLAP


def _grams(tokens: Turn, n: int) -> list[tuple[int, ...]]:
    return list(zip(*(tokens[start:] for start in range(n)), strict=False))
