"""A stock phrase for one label is seen by the figures, the guard and the audit, and paid less by rewards."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from toys import toy_examples, toy_policy

import rejoinder
from rejoinder import Context, Term, TextReward
from rejoinder.metrics.control import confusion, control_report
from rejoinder.metrics.diversity import commonest_phrase, variety_by_label
from rejoinder.rewards.base import Resources
from rejoinder.rewards.overuse import Catchphrase, Overuse
from rejoinder.trainers.collapse import Health, diagnose


def test_the_commonest_phrase_counts_replies_and_ignores_punctuation():
    replies = [text.split() for text in ("ok , here you go .", "here , you go", "a b c a b c a b c", "no")]
    assert commonest_phrase(replies) == ("here you go", 0.5)
    assert commonest_phrase([["no"]]) == ("", 0.0)


def test_each_label_stands_beside_equally_many_real_replies():
    own = [["x", "y", "z"]] * 6 + [[f"w{i}", "b", "c"] for i in range(4)]
    real = [[f"r{i}", "s", "t"] for i in range(8)]
    found = variety_by_label("abc", [0] * 6 + [1] * 4, [own], [0] * 3 + [1] * 5, real)
    assert {name: row["replies"] for name, row in found.items()} == {"a": 3, "b": 4}
    figures = [
        found["a"][key] for key in ("phrase_share", "real_phrase_share", "distinct_2", "real_distinct_2")
    ]
    assert figures == pytest.approx([1, 1 / 3, 2 / 9, 4 / 9])


def test_the_guard_names_a_labels_stock_phrase():
    row = {"replies": 40, "phrase": "here you go", "phrase_share": 0.05, "real_phrase_share": 0.05}
    first = Health(30, 0.4, 0.1, "Ok", 0, {"commissive": row})

    def faults(**changes):
        return diagnose(first, replace(first, labels={"commissive": row | changes}), 0.5)

    assert "60% of the replies asked to be commissive hold 'here you go'" in faults(phrase_share=0.6)[0]
    assert faults(phrase_share=0.2) == faults(phrase_share=0.6, replies=5) == []


def test_evaluate_shows_each_label(cli, finished_run):
    entry = json.loads((finished_run / "results.json").read_text())["models"][1]
    rows = [row for row in entry["variety_sampled"].values() if row["replies"] >= 30]
    assert entry["phrase_share_sampled"] == max(row["phrase_share"] for row in rows)
    assert entry["variety_beam"].keys() == entry["variety_any"].keys() == entry["labels_any"]["labels"].keys()
    out = cli("evaluate", finished_run / "tuned", "--measure", "replies", "--runs", 1, "--pairs", 100).out
    assert out.count("of real replies") == 2


class Cue(rejoinder.Reward):
    """Pays for opening as the label's commonest reply does, as a classifier that leans on cues would."""

    needs = ("corpus",)

    def prepare(self, resources):
        train = resources.train
        self.cues = torch.cat(
            [train.utterances(train.commonest_replies(1, label)).tokens[:, 0] for label in range(4)]
        )

    def __call__(self, context, replies):
        return (replies.tokens[:, 0].cpu() == self.cues[context.label.cpu()]).float()


def test_the_audit_tries_a_phrase_for_each_label_and_names_near_cheats(ncm):
    cheats = {cheat["kind"] for cheat in rejoinder.audit(ncm, Term("cue", 1, Cue()))["cheats"]}
    assert cheats >= {"a stock phrase for each label", "a stock prefix for each label"}
    nearly = TextReward(lambda history, reply: 0.2 * reply.endswith((".", "?")) + 9 * (len(history) % 2))
    assert "shuffled" in [
        cheat["kind"] for cheat in rejoinder.audit(ncm, Term("n", 1, nearly))["near_cheats"]
    ]


@pytest.mark.parametrize("reward", [Overuse(memory=10), Catchphrase(n=2, memory=10, free=0.2)], ids=type)
def test_the_penalties_equal_their_formulas(reward):
    train = toy_examples(policy := toy_policy())
    words = policy.vocabulary
    reward.prepare(Resources(words, 2, train))

    def tally(replies, labels):
        pairs = zip(words.spell(replies), labels, strict=True)
        return Counter(
            key for said, label in pairs for key in [label, *((label, *gram) for gram in grams(said))]
        )

    def grams(said):
        return list(pairwise(["<s>", *said, "</s>"]))

    real, own = tally(train.utterances(train.replies), train.labels[train.replies].tolist()), Counter()
    for texts in (["red green", "red green blue", "gold"], ["red green", "mauve", "red green"]):
        reward.observe(words.encode(texts), torch.tensor([0, 0, 1]))
        own = Counter({key: 0.7 * count for key, count in own.items()}) + tally(
            words.encode(texts), [0, 0, 1]
        )
    asked = [("red green", 0), ("red green", 1), ("teal mauve", 0), ("pink", 1)]
    expected = []
    for text, label in asked:
        seen = own[label]
        uses = [(own[label, *gram], real[label, *gram] / real[label] * seen) for gram in grams(text.split())]
        if isinstance(reward, Overuse):
            expected.append(
                -np.mean([max(0, math.log((1 + a) / (1 + b))) / math.log1p(seen) for a, b in uses])
            )
        else:
            expected.append(-max(max(0, a / seen - max(0.2, b / seen)) for a, b in uses))
    context = Context.of([["red"]] * 4, words).asking(torch.tensor([label for _, label in asked]))
    assert reward(context, words.encode([text for text, _ in asked])).tolist() == pytest.approx(
        expected, abs=1e-5
    )
    assert expected[0] < expected[3]


def test_the_report_of_a_thousand_labels_stays_small_and_adds_up():
    asked, judged = np.random.default_rng(0).integers(1000, size=(2, 30_000))
    report = control_report(confusion(asked, judged, 1000), [f"label {i}" for i in range(1000)])
    assert len(json.dumps(report, indent=1)) < 200_000 and len(report["labels"]) == 1000
    shares = [report["labels"][name]["share"] * 30_000 for name in report["confusion_labels"]]
    assert [sum(row) for row in report["confusion"]] == pytest.approx(shares)
