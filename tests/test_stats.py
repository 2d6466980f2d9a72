import numpy as np
import pytest
import scipy.stats

from uqnb import stats
from uqnb.errors import InputError


@pytest.mark.parametrize(("success_count", "n", "low", "high"), [(0, 300, 0, 0.01264), (68, 100, 0.58337, 0.76331)])
def test_wilson_matches_reference_values(success_count, n, low, high):
    assert stats.wilson(np.arange(n) < success_count)[:3] == pytest.approx((success_count / n, low, high), abs=1e-5)


def test_mean_matches_scipy_bootstrap():
    values = np.random.default_rng(0).exponential(size=300)
    expected = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    assert stats.mean(values)[1:3] == pytest.approx(expected, abs=0.01)


def test_format_explains_missing_interval():
    assert f"{stats.mean([0, 0, 0]):.1f}" == "0.0 (no interval: every item has the same value)"
    assert f"{stats.spearman([0, 0, 0, 0], [1, 2, 3, 4])}" == "undefined (one of the two does not vary)"


def test_spearman_gives_exact_pvalue():
    assert stats.spearman([1, 2, 3, 4], [1, 4, 9, 16])[:2] == pytest.approx((1, 2 / 24))


@pytest.mark.parametrize("probabilities", [(0.3, 0.35, 0.05, 0.3), (0.002, 0.02, 0.01, 0.968), (0.6, 0.05, 0.05, 0.3)])
def test_paired_gap_covers_true_gap(probabilities):
    """`probabilities` are those of four outcomes: both correct, only the first, only the second, and neither."""
    tables = np.random.default_rng(0).choice(4, (400, 100), p=probabilities)
    gaps = [stats.paired_gap(table <= 1, table % 2 == 0) for table in tables]
    assert np.mean([gap.low <= probabilities[1] - probabilities[2] <= gap.high for gap in gaps]) >= 0.93


def test_paired_gap_narrows_but_never_collapses():
    correct = np.arange(100) < 50
    same, unrelated = stats.paired_gap(correct, correct), stats.paired_gap(correct, np.arange(100) % 2)
    assert 0 < same.high < unrelated.high / 3
    assert unrelated.high == pytest.approx(1.96 * np.sqrt(0.5 / 100), abs=0.005)


def test_spearman_is_undefined_with_nan():
    assert f"{stats.spearman([1, 2, 3], [1, float('nan'), 2]):.2f}" == "undefined (a value is undefined)"


def test_compute_auroc_matches_pair_counts_with_ties():
    rng = np.random.default_rng(0)
    scores, is_positive = rng.integers(4, size=(5, 30)), rng.random((5, 30)) < 0.4
    expected = [
        np.mean([(high > low) + (high == low) / 2 for high in row[mask] for low in row[~mask]])
        for row, mask in zip(scores, is_positive, strict=True)
    ]
    assert stats.compute_auroc(scores, is_positive) == pytest.approx(expected)
    assert stats.compute_auroc(scores / 3 - 5, is_positive) == pytest.approx(expected)
    with pytest.raises(InputError, match="no NaN, got nan"):
        stats.compute_auroc([0.5, np.nan], [True, False])
    assert np.isnan(stats.compute_auroc(scores[0], np.ones(30, bool)))


@pytest.mark.parametrize("value", [float("nan"), None, 0.05, "no"])
def test_wilson_rejects_non_boolean_value(value):
    with pytest.raises(InputError, match=f"successes must .* got {value!r}"):
        stats.wilson([value, True])


def test_estimate_prints_value_and_interval():
    assert str(stats.wilson(np.arange(100) < 68)) == "0.68 [0.58, 0.76]"
