"""Guards against a policy that says the same thing everywhere."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, mode
from typing import Any

from rejoinder.corpora.tokeniser import is_word
from rejoinder.errors import RejoinderError
from rejoinder.metrics.measure import Measure, ratio_of
from rejoinder.metrics.ngrams import Sentence, ngrams

FEWEST_REPLIES = 30
"""With fewer replies than this, a label's variety is shown but not judged."""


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


def commonest_phrase(replies: Sequence[Sentence]) -> tuple[str, float]:
    """The three words in a row, ignoring punctuation, that most replies hold, and the share that do."""
    worded = (list(filter(is_word, reply)) for reply in replies)
    tally = Counter(gram for words in worded for gram in dict.fromkeys(ngrams(words, 3)))
    return next(((" ".join(gram), count / len(replies)) for gram, count in tally.most_common(1)), ("", 0.0))


def variety(runs: Sequence[Sequence[Sentence]], real: Sequence[Sentence]) -> dict[str, Any]:
    """Stock phrases and distinct-2 in one label's replies, as the mean over `runs`, beside those of the real
    replies. All are cut to the same number of replies, on which both figures depend."""
    size = min(len(real), *map(len, runs))
    runs, (real_phrase, real_share) = [run[:size] for run in runs], commonest_phrase(real[:size])
    phrases, shares = zip(*map(commonest_phrase, runs), strict=True)
    return {
        "replies": size,
        "phrase": mode(phrases),
        "phrase_share": fmean(shares),
        "distinct_2": fmean(distinct(run, 2) for run in runs),
        "real_phrase": real_phrase,
        "real_phrase_share": real_share,
        "real_distinct_2": distinct(real[:size], 2),
    }


def variety_by_label(
    names: Sequence[str],
    asked: Sequence[int],
    runs: Sequence[Sequence[Sentence]],
    real_labels: Sequence[int],
    real: Sequence[Sentence],
) -> dict[str, dict[str, Any]]:
    """`variety` for each label that has replies of both kinds. Pooled figures hide a label's stock phrase."""
    own: dict[int, list[int]] = defaultdict(list)
    theirs: dict[int, list[int]] = defaultdict(list)
    for rows, labels in ((own, asked), (theirs, real_labels)):
        for row, label in enumerate(labels):
            rows[label].append(row)
    return {
        name: variety(
            [[run[row] for row in own[label]] for run in runs], [real[row] for row in theirs[label]]
        )
        for label, name in enumerate(names)
        if own[label] and theirs[label]
    }


def variety_rows(by_label: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """`variety_by_label` as a table with a heading."""
    heading = [
        "label",
        "commonest three words",
        "of real replies",
        "replies",
        "share",
        "real",
        "distinct-2",
        "real",
    ]
    return [heading] + [
        [label, row["phrase"], row["real_phrase"], f"{row['replies']:,}"]
        + [f"{row[key]:.1%}" for key in ("phrase_share", "real_phrase_share")]
        + [f"{row[key]:.3f}" for key in ("distinct_2", "real_distinct_2")]
        for label, row in by_label.items()
    ]


def reuse(dialogues: Sequence[Sequence[Sentence]]) -> Measure:
    """The share of replies that also occur in another dialogue, ignoring punctuation; an item a dialogue."""
    worded = [[tuple(filter(is_word, reply)) for reply in dialogue] for dialogue in dialogues]
    dialogues_with = Counter(reply for dialogue in worded for reply in set(dialogue))
    reused = [sum(dialogues_with[reply] > 1 for reply in dialogue) for dialogue in worded]
    return ratio_of(reused, [len(dialogue) for dialogue in worded])
