import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from rejoinder.errors import RejoinderError
from rejoinder.metrics.control import confusion, control_report

NAMES = ["inform", "question", "directive", "commissive"]


@pytest.mark.filterwarnings("ignore:A single label")
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_report_matches_scikit_learn(pairs):
    asked, judged = np.array(pairs).T
    report = json.loads(json.dumps(control_report(confusion(asked, judged, 4), NAMES), allow_nan=False))
    assert report["confusion"] == metrics.confusion_matrix(asked, judged, labels=range(4)).tolist()
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(asked, judged))
    assert report["majority"] == pytest.approx(max(np.mean(asked == label) for label in range(4)))
    for kind in ("macro", "weighted"):
        assert report[f"{kind}_f1"] == pytest.approx(metrics.f1_score(asked, judged, average=kind))
    *scores, support = metrics.precision_recall_fscore_support(
        asked, judged, labels=range(4), zero_division=0
    )
    for figure, expected in zip(
        ("precision", "recall", "f1", "share"), (*scores, support / len(pairs)), strict=True
    ):
        assert [report["labels"][name][figure] for name in NAMES] == pytest.approx(expected)


def test_no_replies_give_no_figures():
    report = control_report(confusion(np.array([]), np.array([]), 4), NAMES)
    assert [report[name] for name in ("accuracy", "macro_f1", "weighted_f1", "majority")] == [None] * 4


def test_narrow_ids_do_not_overflow():
    ids = np.array([41], dtype=np.int8)
    assert confusion(ids, ids, 42)[41, 41] == 1


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_label_out_of_range_is_named(bad):
    with pytest.raises(RejoinderError, match=f"judged label of item 1 is {bad}"):
        confusion(np.array([0, 1]), np.array([0, bad]), 4)
