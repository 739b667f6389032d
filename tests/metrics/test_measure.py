import math

import numpy as np
import pytest

from rejoinder.errors import RejoinderError
from rejoinder.metrics.measure import average, mean_of, perplexity_of


def test_subsets_by_mask_or_index():
    measure = mean_of([1, 2, 9])
    assert measure.value == 4
    assert measure.subset(np.array([True, False, True])).value == 5
    assert measure.subset([1, 2]).value == 5.5


def test_no_items_give_no_value():
    assert mean_of([]).value is None
    assert mean_of([1]).subset([]).value is None
    assert mean_of([1]).subset([False]).value is None


def test_perplexity_weighs_tokens_not_items():
    measure = perplexity_of([math.log(16), 3 * math.log(1)], [1, 3])
    assert measure.value == pytest.approx(2)


def test_average_is_the_mean_of_figures_not_the_figure_of_pooled_runs():
    runs = [perplexity_of(np.log([2, 8]), [1, 1]), perplexity_of(np.log([4, 64]), [1, 1])]
    assert average(runs).value == pytest.approx((4 + 16) / 2)
    assert average(runs).subset([1]).value == pytest.approx((8 + 64) / 2)
    assert average([average(runs), mean_of([0, 4])]).value == pytest.approx(6)


def test_unequal_sizes_are_refused():
    with pytest.raises(RejoinderError, match="2 items in run 1 and 1 items in run 2"):
        average([mean_of([1, 2]), mean_of([1])])
    with pytest.raises(RejoinderError, match="1 likelihoods and 2 token counts"):
        perplexity_of([1.0], [1, 2])
    with pytest.raises(RejoinderError, match="no runs"):
        average([])
