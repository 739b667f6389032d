"""Guards against a policy that says the same thing everywhere."""

from collections import Counter
from collections.abc import Sequence

from rejoinder.corpora.tokeniser import is_word
from rejoinder.errors import RejoinderError
from rejoinder.metrics.measure import Measure, ratio_of
from rejoinder.metrics.ngrams import Sentence, ngrams


def distinct(replies: Sequence[Sentence], n: int) -> float:
    """Distinct n-grams over generated tokens. It falls with sample size, so compare equal samples."""
    if n < 1:
        raise RejoinderError(f"Distinct-n needs n of at least 1, not {n}.")
    tokens = sum(map(len, replies))
    return len({gram for reply in replies for gram in ngrams(reply, n)}) / tokens if tokens else 0.0


def commonest_share(replies: Sequence[Sentence]) -> tuple[tuple[str, ...], float]:
    """The most frequent reply, the earliest of any tie, and its share of all replies."""
    if not replies:
        return (), 0.0
    [(reply, count)] = Counter(map(tuple, replies)).most_common(1)
    return reply, count / len(replies)


def reuse(dialogues: Sequence[Sequence[Sentence]]) -> Measure:
    """The share of replies that also occur in another dialogue, ignoring punctuation; an item a dialogue."""
    worded = [[tuple(filter(is_word, reply)) for reply in dialogue] for dialogue in dialogues]
    dialogues_with = Counter(reply for dialogue in worded for reply in set(dialogue))
    reused = [sum(dialogues_with[reply] > 1 for reply in dialogue) for dialogue in worded]
    return ratio_of(reused, [len(dialogue) for dialogue in worded])
