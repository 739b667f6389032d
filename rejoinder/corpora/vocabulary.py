"""Words to ids and back.

A word that the model does not know gets a guest id, at or above `len(vocabulary)`. Networks read every
guest as the unknown word, but rewards and transcripts still see the real text.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.tokeniser import detokenise, is_word, tokenise
from rejoinder.corpora.utterances import TURN_LIMIT, UNKNOWN, Utterances

SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        """`words` come commonest first, which the adaptive softmax relies on for its speed."""
        self.words = tuple(words)
        self._spelling = [*SPECIALS, *self.words]
        self._ids = {word: index for index, word in enumerate(self._spelling) if index >= len(SPECIALS)}
        self._is_word = torch.arange(len(SPECIALS)) == UNKNOWN

    @classmethod
    def fit(cls, corpus: Corpus, max_words: int, known: Sequence[str] = ()) -> "Vocabulary":
        """The commonest training words, after those already `known`."""
        counts = np.bincount(corpus.splits["train"].tokens, minlength=len(corpus.words)).tolist()
        ranked = sorted((-count, word) for word, count in zip(corpus.words, counts, strict=True) if count)
        return cls(dict.fromkeys([*known, *(word for _, word in ranked[:max_words])]))

    def __len__(self) -> int:
        return len(SPECIALS) + len(self.words)

    def __deepcopy__(self, memo: object) -> "Vocabulary":
        # Copies of a policy must agree on guest ids.
        return self

    def ids(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word) or self._admit(word) for word in words]

    def _admit(self, word: str) -> int:
        self._ids[word] = len(self._spelling)
        self._spelling.append(word)
        return self._ids[word]

    def encode(self, texts: Iterable[str], device: torch.device | str = "cpu") -> Utterances:
        return Utterances.of((self.ids(tokenise(text)[:TURN_LIMIT]) for text in texts), device)

    def spell(self, utterances: Utterances) -> list[list[str]]:
        spelling = self._spelling
        return [[spelling[index] for index in row] for row in utterances.ids()]

    def texts(self, utterances: Utterances) -> list[str]:
        """Readable text, which tokenises back to the same words."""
        return [detokenise(words) for words in self.spell(utterances)]

    def convert(self, utterances: Utterances, other: "Vocabulary") -> Utterances:
        """Utterances in `other`'s ids, carried over word by word."""
        if other is self:
            return utterances
        return Utterances.of(map(self.ids, other.spell(utterances)), utterances.tokens.device)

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
