"""The n-grams of a tokenised sentence."""

from collections.abc import Iterator, Sequence

Sentence = Sequence[str]
NGram = tuple[str, ...]


def ngrams(sentence: Sentence, n: int) -> Iterator[NGram]:
    return zip(*(sentence[start:] for start in range(n)), strict=False)
