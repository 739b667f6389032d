"""What is in a corpus, and what happened to it on the way in."""

from collections import Counter
from dataclasses import asdict
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.splitting import bare_dialogues, bare_spellings
from rejoinder.corpora.tokeniser import is_word
from rejoinder.corpora.writing import dialogue_records

_COMMON_REPLIES = 10
_SAMPLE_DIALOGUES = 3
_SAMPLE_TURNS = 6


def describe(corpus: Corpus, label: str | None = None) -> dict[str, Any]:
    """A JSON object. Its counts are of what was kept; "read" and "notes" account for the rest."""
    splits = corpus.splits.values()
    label_sets = {key: _label_counts(corpus, key) for key in corpus.label_names}
    label = label or ("act" if "act" in label_sets else None)
    letters = bare_spellings(corpus.words)
    spoken = {name: list(bare_dialogues(split, letters)) for name, split in corpus.splits.items()}
    samples = islice(dialogue_records(corpus, "train"), _SAMPLE_DIALOGUES)
    return {
        "name": corpus.name,
        "dialogues": sum(len(split.dialogue_offsets) - 1 for split in splits),
        "utterances": sum(len(split.speakers) for split in splits),
        "tokens": sum(len(split.tokens) for split in splits),
        "distinct_tokens": len(corpus.words),
        "label": label,
        "labels": label_sets.get(label or "", {}),
        "label_sets": label_sets,
        "model_labelled": list(corpus.model_labelled),
        "splits": {
            name: {
                "dialogues": len(split.dialogue_offsets) - 1,
                "utterances": len(split.speakers),
                "tokens": len(split.tokens),
            }
            for name, split in corpus.splits.items()
        },
        "utterance_tokens": _spread([split.turn_offsets for split in splits]),
        "dialogue_turns": _spread([split.dialogue_offsets for split in splits]),
        "unknown_word_rate": _unknown_rate(corpus),
        "test_overlap": _overlap(spoken["train"], spoken["test"]),
        "common_replies": _common_replies(corpus, spoken),
        "samples": [{**sample, "turns": sample["turns"][:_SAMPLE_TURNS]} for sample in samples],
        **asdict(corpus.report),
    }


def _label_counts(corpus: Corpus, key: str) -> dict[str, int]:
    names = corpus.label_names[key]
    column = np.concatenate([split.labels[key] for split in corpus.splits.values()])
    return dict(zip(names, np.bincount(column[column >= 0], minlength=len(names)).tolist(), strict=True))


def _spread(offsets: list[np.ndarray]) -> dict[str, float]:
    lengths = np.concatenate([np.diff(values) for values in offsets])
    return {
        "mean": round(float(lengths.mean()), 2),
        "median": float(np.median(lengths)),
        "p95": round(float(np.percentile(lengths, 95)), 2),
        "max": int(lengths.max()),
    }


def _unknown_rate(corpus: Corpus) -> float | None:
    """The share of held-out tokens that training never shows. A capped vocabulary can only raise it."""
    seen = np.zeros(len(corpus.words), bool)
    seen[corpus.splits["train"].tokens] = True
    held_out = np.concatenate([corpus.splits[name].tokens for name in ("validation", "test")])
    return float(1 - seen[held_out].mean()) if len(held_out) else None


def _overlap(train: list[tuple[bytes, ...]], test: list[tuple[bytes, ...]]) -> dict[str, int]:
    pairs = [pair for turns in test for pair in pairwise(turns)]
    shared_pairs = set(pairs).intersection(pair for turns in train for pair in pairwise(turns))
    shared_dialogues = set(test).intersection(train)
    return {
        "dialogues": len(test),
        "dialogues_in_train": sum(turns in shared_dialogues for turns in test),
        "pairs": len(pairs),
        "pairs_in_train": sum(pair in shared_pairs for pair in pairs),
    }


def _common_replies(corpus: Corpus, spoken: dict[str, list[tuple[bytes, ...]]]) -> dict[str, int]:
    """Each is spelled as it first occurs."""
    counts = Counter(reply for split in spoken.values() for turns in split for reply in turns[1:] if reply)
    common = dict(counts.most_common(_COMMON_REPLIES))
    spellings: dict[bytes, str] = {}
    for name, dialogues in spoken.items():
        split = corpus.splits[name]
        for turn, reply in enumerate(chain.from_iterable(dialogues)):
            if reply in common and reply not in spellings:
                tokens = split.tokens[split.turn_offsets[turn] : split.turn_offsets[turn + 1]]
                spellings[reply] = " ".join(filter(is_word, (corpus.words[token] for token in tokens)))
    return {spellings[reply]: count for reply, count in common.items()}
