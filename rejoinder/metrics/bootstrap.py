"""Bootstrap intervals and paired tests over the items of a Measure.

A resample is a row of counts, one per item, so a block of resamples is one matrix product.
"""

from functools import lru_cache

import numpy as np

from rejoinder.errors import RejoinderError
from rejoinder.metrics.measure import Measure, check_paired

_BLOCK_CELLS = 1 << 20


def interval(measure: Measure, seed: int = 0, resamples: int = 1000) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.percentile(_resampled(measure, seed, resamples), [2.5, 97.5])
    return float(low), float(high)


def paired_p_value(a: Measure, b: Measure, seed: int = 0, resamples: int = 1000) -> float:
    """Two-sided, for two systems on the same items. It is at least 1 / (resamples + 1)."""
    check_paired({"items of one system": len(a.rows), "of the other": len(b.rows)})
    differences = _resampled(a, seed, resamples) - _resampled(b, seed, resamples)
    observed = a.combine(a.rows.sum(axis=0)) - b.combine(b.rows.sum(axis=0))
    # Centred on the observed difference, the resamples show what chance alone would do.
    # Counting the less extreme ones keeps a NaN from looking significant.
    less_extreme = np.count_nonzero(np.abs(differences - observed) < abs(observed) * (1 - 1e-9))
    return (resamples - int(less_extreme) + 1) / (resamples + 1)


def _resampled(measure: Measure, seed: int, resamples: int) -> np.ndarray:
    """The figure in each resample. Equal seeds and item counts draw the same items."""
    items = len(measure.rows)
    if items < 1 or resamples < 1:
        raise RejoinderError(f"Cannot bootstrap {items} items with {resamples} resamples.")
    rows = measure.rows.astype(np.float64)
    block = max(1, _BLOCK_CELLS // items)
    figures: list[float] = []
    for start in range(0, resamples, block):
        counts = _counts(items, min(block, resamples - start), seed, start)
        figures.extend(map(measure.combine, counts.astype(np.float64) @ rows))
    return np.array(figures)


# Drawing costs more than summing, and the figures of one evaluation all draw alike.
@lru_cache(maxsize=32)
def _counts(items: int, resamples: int, seed: int, start: int) -> np.ndarray:
    """[resamples, items]: how often each item is drawn. The mean is 1, so a byte holds it."""
    drawn = np.random.default_rng([seed, start]).integers(items, size=(resamples, items))
    drawn += items * np.arange(resamples)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).astype(np.uint8).reshape(drawn.shape)
