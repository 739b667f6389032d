"""How often replies carry the label that was asked for, according to a judge."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rejoinder.errors import RejoinderError
from rejoinder.metrics.measure import check_paired

MATRIX_LABELS = 50


def confusion(asked: np.ndarray, judged: np.ndarray, labels: int) -> np.ndarray:
    """Counts [asked, judged], from label ids. The matrices of several runs add up."""
    check_paired({"requested labels": len(asked), "judged labels": len(judged)})
    asked, judged = np.asarray(asked, dtype=np.int64), np.asarray(judged, dtype=np.int64)
    for kind, ids in (("requested", asked), ("judged", judged)):
        for item in np.flatnonzero((ids < 0) | (ids >= labels)):
            raise RejoinderError(f"The {kind} label of item {item} is {ids[item]}, not 0 to {labels - 1}.")
    return np.bincount(asked * labels + judged, minlength=labels * labels).reshape(labels, labels)


def control_report(matrix: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """JSON-ready figures for a confusion matrix; the overall ones are None when it is empty.

    "majority" is the accuracy of always giving the label most asked for, and "share" is of the requests.
    A label that was neither asked for nor given stays out of macro-F1. Of very many labels, "confusion"
    has only those most asked for, and a last column for all the others.
    """
    check_paired({"label names": len(names), "rows of the confusion matrix": len(matrix)})
    right, asked, judged = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)
    total = asked.sum()
    share, f1 = _fraction(asked, total), _fraction(2 * right, asked + judged)
    by_label = {
        "precision": _fraction(right, judged),
        "recall": _fraction(right, asked),
        "f1": f1,
        "share": share,
    }
    kept = np.sort(np.argsort(-asked, kind="stable")[:MATRIX_LABELS])
    part = matrix[np.ix_(kept, kept)]
    return {
        "accuracy": float(right.sum() / total) if total else None,
        "macro_f1": float(f1[asked + judged > 0].mean()) if total else None,
        "weighted_f1": float(f1 @ share) if total else None,
        "majority": float(share.max()) if total else None,
        "labels": {
            name: {figure: float(values[label]) for figure, values in by_label.items()}
            for label, name in enumerate(names)
        },
        "confusion_labels": [names[label] for label in kept],
        "confusion": (
            np.column_stack([part, asked[kept] - part.sum(1)]) if len(kept) < len(names) else part
        ).tolist(),
    }


def _fraction(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.zeros(len(parts)), where=wholes > 0)
