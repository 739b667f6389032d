"""Text to ids and back. Each policy has a vocabulary of its own, and turns pass between them as text."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from rejoinder.corpora.corpus import Corpus, Split
from rejoinder.corpora.dialogue import CHOOSE
from rejoinder.corpora.tokeniser import detokenise, is_word, tokenise
from rejoinder.corpora.utterances import PAD, TURN_LIMIT, UNKNOWN, Utterances

SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")


class Vocabulary(ABC):
    """Ids 0 to 3 are padding, the unknown token, the start token and the end token."""

    @abstractmethod
    def __len__(self) -> int:
        """How many ids there are, the first four included."""

    @abstractmethod
    def ids_of(self, text: str) -> list[int]:
        """Without a start or an end token."""

    @abstractmethod
    def text_of(self, ids: list[int]) -> str: ...

    def __deepcopy__(self, memo: object) -> "Vocabulary":
        # Copies of a policy share one vocabulary, and so can share batches.
        return self

    def encode(self, texts: str | Iterable[str], device: torch.device | str = "cpu") -> Utterances:
        texts = [texts] if isinstance(texts, str) else list(texts)
        ids = {text: self.ids_of(text) for text in dict.fromkeys(texts)}
        return Utterances.of(map(ids.__getitem__, texts), device).with_text(texts)

    def texts(self, utterances: Utterances) -> list[str]:
        """Each row as it was written or, if a policy sampled it, as its ids read."""
        pairs = zip(utterances.given_texts(), utterances.ids(), strict=True)
        return [self.text_of(ids) if text is None else text for text, ids in pairs]

    def spell(self, utterances: Utterances) -> list[list[str]]:
        """Each row's words and punctuation marks, which are the same whatever the vocabulary."""
        return [tokenise(text) for text in self.texts(utterances)]

    def convert(self, utterances: Utterances, source: "Vocabulary") -> Utterances:
        """`utterances`, which are in the ids of `source`, in these ids."""
        if source is self:
            return utterances
        own = self._converted(utterances, source)
        # A reply that was cut off stays without its end token.
        lengths = (own.lengths - (~utterances.ended).long()).clamp(min=1)
        return Utterances(own.tokens, lengths, own.written)

    def _converted(self, utterances: Utterances, source: "Vocabulary") -> Utterances:
        return self.encode(source.texts(utterances), utterances.tokens.device)

    def encode_split(self, corpus: Corpus, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all its turns end to end, and the offsets [turns + 1] between them."""
        turns = [self.ids_of(text) for text in split.texts(np.arange(len(split.speakers)))]
        return np.fromiter(chain.from_iterable(turns), np.int32), np.cumsum([0, *map(len, turns)])


class WordVocabulary(Vocabulary):
    """Lower-cased words and punctuation marks: the ids of our own networks, of rewards and of judges.

    A word that it does not hold gets an out-of-vocabulary id, at or above its length. Networks read all of
    those as the unknown word, but rewards can still tell them apart.
    """

    def __init__(self, words: Iterable[str]) -> None:
        """`words` come commonest first, which the adaptive softmax relies on for its speed."""
        self.words = tuple(words)
        self._spelling = [*SPECIALS, *self.words]
        self._ids = {word: index for index, word in enumerate(self._spelling) if index >= len(SPECIALS)}
        self._is_word = torch.arange(len(SPECIALS)) == UNKNOWN

    @classmethod
    def fit(
        cls, corpus: Corpus, max_words: int, known: Sequence[str] = (), private: bool = False
    ) -> "WordVocabulary":
        """The commonest training words, after those already `known`. With `private`, those of briefs and
        choices count too."""
        train = corpus.splits["train"]
        counts = Counter(dict(zip(corpus.words, np.bincount(train.tokens).tolist(), strict=False)))
        for text, times in _private_texts(train).items() if private else ():
            counts.update(dict.fromkeys(tokenise(text), times))
        ranked = sorted((-count, word) for word, count in counts.items() if count)
        return cls(dict.fromkeys([*known, *(word for _, word in ranked[:max_words])]))

    def __len__(self) -> int:
        return len(SPECIALS) + len(self.words)

    def ids(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word) or self._add_unknown(word) for word in words]

    def _add_unknown(self, word: str) -> int:
        self._ids[word] = len(self._spelling)
        self._spelling.append(word)
        return self._ids[word]

    def ids_of(self, text: str) -> list[int]:
        return self.ids(tokenise(text)[:TURN_LIMIT])

    def text_of(self, ids: list[int]) -> str:
        return detokenise(self._spelling[index] for index in ids)

    def spell(self, utterances: Utterances) -> list[list[str]]:
        spelling = self._spelling
        return [[spelling[index] for index in row] for row in utterances.ids()]

    def _converted(self, utterances: Utterances, source: Vocabulary) -> Utterances:
        if not isinstance(source, WordVocabulary):
            return super()._converted(utterances, source)
        # The same words as by way of text, and much sooner.
        own = Utterances.of(map(self.ids, source.spell(utterances)), utterances.tokens.device)
        return Utterances(own.tokens, own.lengths, utterances.written)

    def encode_split(self, corpus: Corpus, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """The corpus's cache holds these words already."""
        return np.array(self.ids(corpus.words), dtype=np.int32)[split.tokens], split.turn_offsets

    def word_mask(self, utterances: Utterances) -> Tensor:
        """[rows, width], true at words: not at punctuation, END or padding."""
        if unseen := self._spelling[len(self._is_word) :]:
            self._is_word = torch.cat([self._is_word, torch.tensor([is_word(word) for word in unseen])])
        table = self._is_word.to(utterances.tokens.device)
        return table[utterances.tokens * utterances.mask]

    def bare(self, utterances: Utterances) -> list[tuple[int, ...]]:
        """Each row's word ids without punctuation: equal for replies that say the same."""
        rows = (utterances.tokens * self.word_mask(utterances)).tolist()
        return [tuple(filter(None, row)) for row in rows]

    def stable_ids(self, utterances: Utterances) -> Tensor:
        """[rows, width] on the CPU, the same in every process: out-of-vocabulary ids, which are given out in
        order of arrival, are replaced by hashes of their words."""
        tokens = utterances.tokens.masked_fill(~utterances.mask, PAD).cpu()
        unknown = tokens >= len(self)
        hashes = [zlib.crc32(self._spelling[index].encode()) for index in tokens[unknown].tolist()]
        return tokens.masked_scatter(unknown, tokens.new_tensor(hashes))


def _private_texts(split: Split) -> Counter[str]:
    texts = Counter(
        f"{CHOOSE} {text}" for game in split.games for text in game.get("chosen", {}).values() if text
    )
    if split.brief_ids is not None:
        texts.update(dict(zip(split.brief_table, np.bincount(split.brief_ids).tolist(), strict=False)))
    return texts
