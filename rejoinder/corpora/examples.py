"""A corpus split as (context, reply) examples in a model's ids.

An example is named by the index of its reply among the split's turns. Batches keep runs of consecutive
turns together, so that the turns they share are encoded once.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from hashlib import blake2b
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rejoinder.corpora.cleaning import label_key
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.splitting import bare_dialogues, bare_spellings
from rejoinder.corpora.tokeniser import is_word, tokenise
from rejoinder.corpora.utterances import END, PAD, TURN_LIMIT, Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.runtime.devices import indices_on
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.model import MOST_CONTEXT_TURNS

RUN = 16
"""Longer dialogues are shuffled in runs of this many turns, so that no batch is all one dialogue."""


class Batch(NamedTuple):
    context: Context
    replies: Utterances

    def rows(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.context[rows].recent(self.context.slots), self.replies[rows].trimmed())


def digests(values: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(blake2b(value, digest_size=8).digest() for value in values), "<i8")


def pair_digests(pairs: Iterable[tuple[str, str]]) -> np.ndarray:
    """What `Examples.pairs` would be for these texts of a turn and its reply."""
    return digests(b"\n".join(b"".join(bare_spellings(tokenise(text))) for text in pair) for pair in pairs)


class Examples:
    def __init__(
        self,
        corpus: Corpus,
        split: str,
        vocabulary: Vocabulary,
        label_set: str | None = None,
        labels: Sequence[str] = (),
        device: torch.device | str = "cpu",
        role: str | None = None,
    ) -> None:
        """`labels` are the model's, from `label_set`; a turn with any other label counts as unlabelled.
        Given a `role`, the other speakers' turns are only context."""
        self.corpus, self.split, self.vocabulary = corpus, corpus.splits[split], vocabulary
        self.device, self._named = torch.device(device), (split, label_set, labels)
        self.role = role
        self._tokens, self._offsets = vocabulary.encode_split(corpus, self.split)
        starts = np.asarray(self.split.dialogue_offsets)
        self.sizes = np.diff(self._offsets)
        """[turns]: tokens in each turn, without END."""
        self.position = np.arange(len(self.sizes)) - np.repeat(starts[:-1], np.diff(starts))
        """[turns]: each turn's place in its dialogue."""
        self.labels = np.full(len(self.sizes), ABSENT)
        if label_set is not None and label_set in corpus.label_names:
            own = [labels.index(name) if name in labels else ABSENT for name in corpus.label_names[label_set]]
            self.labels = np.array([*own, ABSENT])[self.split.labels[label_set]]
        self.dialogue = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        """[turns]: each turn's dialogue."""
        trainable = self.split.trainable
        self.turns = np.arange(len(self.sizes)) if trainable is None else np.flatnonzero(trainable)
        """Those to learn from: all but the turns that are only context."""
        self.replies = self.split.replies()
        self.openers = np.flatnonzero(self.position == 0)
        self._speaks = speaks = np.ones(len(self.sizes), bool)
        if role is not None and self.split.speaker_ids is not None:
            named = np.array([label_key(name) == label_key(role) for name in self.split.speaker_table])
            self._speaks = speaks = named[self.split.speaker_ids]
            self.turns, self.replies = self.turns[speaks[self.turns]], self.replies[speaks[self.replies]]
        self._briefed = self.split.brief_ids is not None and bool(self.split.brief_ids.any())
        self._private_ids = lru_cache(1 << 15)(vocabulary.ids_of)

    @property
    def first_heard(self) -> np.ndarray:
        """The turns to start simulated dialogues from: the openers or, given a role, the first turn of each
        dialogue that it answered."""
        if self.role is None:
            return self.openers
        answers = self.replies[self.split.speakers[self.replies] != self.split.speakers[self.replies - 1]]
        return answers[np.unique(self.dialogue[answers], return_index=True)[1]] - 1

    def in_ids_of(self, vocabulary: Vocabulary) -> "Examples":
        if vocabulary is self.vocabulary:
            return self
        split, label_set, labels = self._named
        return Examples(self.corpus, split, vocabulary, label_set, labels, self.device, self.role)

    def utterances(self, turns: np.ndarray) -> Utterances:
        sizes = np.minimum(self.sizes[turns], TURN_LIMIT - 1)
        columns = np.arange(sizes.max(initial=0) + 1)
        inside = columns < sizes[:, None]
        tokens = np.where(columns == sizes[:, None], END, PAD)
        tokens[inside] = self._tokens[(self._offsets[turns, None] + columns)[inside]]
        ids, lengths = indices_on(self.device, tokens, sizes + 1)
        return Utterances(ids, lengths).with_text(self.split.texts(turns))

    def context(self, turns: np.ndarray, slots: int = MOST_CONTEXT_TURNS) -> Context:
        """What came before each of `turns`, asking for the label that it really had."""
        return self._context(turns, turns, slots)

    def _context(self, turns: np.ndarray, ends: np.ndarray, slots: int) -> Context:
        """The dialogue up to each of `ends`, as the speaker of each of `turns` knew it."""
        position = self.position[turns] + ends - turns
        ago = np.arange(max(1, min(slots, position.max(initial=0))), 0, -1)
        earlier = np.where(ago <= position[:, None], ends[:, None] - ago, ABSENT)
        used = np.unique(earlier[earlier != ABSENT])
        history = np.where(earlier == ABSENT, ABSENT, np.searchsorted(used, earlier))
        speakers = self.split.speakers[earlier] != self.split.speakers[turns, None]
        rows = (history, speakers, self.labels[turns], position)
        context = Context(self.utterances(used), *indices_on(self.device, *rows))
        if self.split.brief_ids is None or not self._briefed:
            return context
        briefs, which = np.unique(self.split.brief_ids[turns], return_inverse=True)
        told = self._private([self.split.brief_table[index] for index in briefs.tolist()])
        index = indices_on(self.device, np.where(briefs[which] > 0, len(used) + which, ABSENT))[0]
        return replace(context, pool=Utterances.cat([context.pool, told]), brief=index)

    def _private(self, texts: list[str]) -> Utterances:
        return Utterances.of(map(self._private_ids, texts), self.device).with_text(texts)

    @cached_property
    def chosen(self) -> dict[int, str]:
        """Each speaker's private choice, or only the role's, under the last turn that it spoke."""
        found, bounds = dict[int, str](), pairwise(self.split.dialogue_offsets.tolist())
        for game, (start, end) in zip(self.split.games, bounds, strict=False):
            last = dict(zip(self.split.speaker_names(np.arange(start, end)), range(start, end), strict=True))
            found |= {last[who]: text for who, text in game.get("chosen", {}).items() if text and who in last}
        return {turn: text for turn, text in found.items() if self._speaks[turn]}

    def choices(self, turns: np.ndarray, slots: int = MOST_CONTEXT_TURNS) -> Batch | None:
        """The private choices that go with `turns`, as replies to the whole talk."""
        if not self.chosen or not (last := [turn for turn in turns.tolist() if turn in self.chosen]):
            return None
        context = self._context(np.array(last), self.split.dialogue_offsets[self.dialogue[last] + 1], slots)
        return Batch(context.choosing(self.vocabulary), self._private([self.chosen[turn] for turn in last]))

    def batch(self, turns: np.ndarray, slots: int = MOST_CONTEXT_TURNS) -> Batch:
        return Batch(self.context(turns, slots), self.utterances(turns))

    def shuffled(self, turns: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """`turns` with their runs in random order."""
        run = np.cumsum(self.position % RUN == 0)[turns]
        return turns[np.argsort(random.permutation(run.max(initial=0) + 1)[run], kind="stable")]

    def in_batches(self, turns: np.ndarray, tokens: int) -> list[np.ndarray]:
        """`turns`, in order, cut into batches of about `tokens` reply tokens."""
        batch = np.cumsum(self.sizes[turns] + 1) // tokens
        return np.split(turns, np.flatnonzero(np.diff(batch)) + 1) if len(turns) else []

    def at_most(self, turns: np.ndarray, count: int) -> np.ndarray:
        """A fixed sample of `turns`, in order."""
        return np.sort(self.shuffled(turns, random_for("sample"))[:count])

    def draw(self, turns: np.ndarray, count: int, random: np.random.Generator, run: int = 4) -> np.ndarray:
        """`count` of `turns`, each equally likely, in short consecutive runs."""
        starts = random.integers(len(turns), size=-(-count // run))
        return turns[(starts[:, None] + np.arange(run)).ravel()[:count] % len(turns)]

    def counts(self) -> np.ndarray:
        """[vocabulary]: how often each id occurs, END included."""
        counts = np.bincount(self._tokens, minlength=len(self.vocabulary))
        counts[END] = len(self.sizes)
        return counts[: len(self.vocabulary)]

    @cached_property
    def word_counts(self) -> np.ndarray:
        """[turns]: words in each turn, without punctuation."""
        words = np.array([is_word(word) for word in self.corpus.words], dtype=bool)[self.split.tokens]
        return np.diff(np.concatenate([[0], np.cumsum(words)])[self.split.turn_offsets])

    @cached_property
    def keys(self) -> list[bytes]:
        """For each turn, a value that is equal for equal text, ignoring case, spacing and punctuation."""
        return list(chain.from_iterable(bare_dialogues(self.split, bare_spellings(self.corpus.words))))

    @cached_property
    def pairs(self) -> np.ndarray:
        """[turns]: a digest of each turn's key together with that of the turn before it."""
        return digests(b"\n".join(pair) for pair in pairwise([b"", *self.keys]))

    def unseen_openers(self, train: "Examples") -> np.ndarray:
        """The distinct first turns that open no dialogue of `train`."""
        seen = {train.keys[turn] for turn in train.openers.tolist()}
        firsts = {self.keys[turn]: turn for turn in reversed(self.openers.tolist())}
        return np.array(sorted(turn for key, turn in firsts.items() if key not in seen), dtype=np.int64)

    def commonest_replies(self, count: int, label: int | None = None) -> np.ndarray:
        """One turn for each of the commonest replies, ignoring punctuation."""
        turns = (self.replies if label is None else self.replies[self.labels[self.replies] == label]).tolist()
        example = {self.keys[turn]: turn for turn in reversed(turns)}
        tally = Counter(self.keys[turn] for turn in turns if self.keys[turn])
        return np.array([example[key] for key, _ in tally.most_common(count)], dtype=np.int64)
