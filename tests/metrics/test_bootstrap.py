import tracemalloc

import numpy as np
import pytest
from scipy import stats

from rejoinder.errors import RejoinderError
from rejoinder.metrics.bootstrap import interval, paired_p_value
from rejoinder.metrics.measure import average, mean_of, perplexity_of


def test_interval_of_a_mean_matches_the_normal_one():
    values = np.random.default_rng(0).normal(size=3000)
    error = stats.sem(values)
    expected = stats.norm.interval(0.95, values.mean(), error)
    assert interval(mean_of(values), resamples=3000) == pytest.approx(expected, abs=0.15 * error)


def test_interval_of_a_perplexity_matches_scipy():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 20, 200)
    losses = counts * rng.uniform(2, 5, 200)
    expected = stats.bootstrap(
        (losses, counts),
        lambda loss, count, axis: np.exp(loss.sum(axis) / count.sum(axis)),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert interval(perplexity_of(losses, counts), resamples=5000) == pytest.approx(expected, rel=0.01)


def test_repeating_a_run_does_not_narrow_its_interval():
    run = mean_of(np.random.default_rng(0).normal(size=50))
    assert interval(average([run] * 5)) == pytest.approx(interval(run))


def test_the_seed_decides_the_resamples():
    run = mean_of(np.random.default_rng(0).normal(size=50))
    assert interval(run, seed=1) == interval(run, seed=1) != interval(run, seed=2)


@pytest.mark.parametrize("gain", [0.02, -0.1])
def test_p_value_matches_the_paired_t_test(gain):
    rng = np.random.default_rng(0)
    a, noise = rng.normal(scale=50, size=400), rng.normal(size=400)
    b = a + gain + noise - noise.mean()
    found = paired_p_value(mean_of(a), mean_of(b), resamples=4000)
    assert found == pytest.approx(stats.ttest_rel(a, b).pvalue, abs=0.02)
    assert found == paired_p_value(mean_of(b), mean_of(a), resamples=4000)


def test_p_value_limits():
    values = np.arange(30.0)
    assert paired_p_value(mean_of(values), mean_of(values)) == 1
    assert paired_p_value(mean_of(values), mean_of(values + 1)) == 1 / 1001
    assert paired_p_value(mean_of(values), mean_of(values * np.nan)) == 1


def test_memory_does_not_grow_with_items_times_resamples():
    measure = mean_of(np.arange(100_000))
    tracemalloc.start()
    interval(measure, resamples=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6


def test_bad_input():
    with pytest.raises(RejoinderError, match="0 items"):
        interval(mean_of([]))
    with pytest.raises(RejoinderError, match="2 items of one system and 1 of the other"):
        paired_p_value(mean_of([1, 2]), mean_of([1]))
