"""Confidence intervals and hypothesis tests."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.stats import PermutationMethod, binomtest, pearsonr, rankdata

from .errors import InputError, require_fraction

RESAMPLE_COUNT = 2000
MAX_BATCH_ELEMENTS = 2**19  # resamples × items that are held in memory at once
NUMBER_TYPES = (int, float, np.number, np.bool_)


class Estimate(NamedTuple):
    """A value with its confidence interval. An undefined number is NaN, and `note` gives the reason."""

    value: float
    low: float = math.nan
    high: float = math.nan
    note: str = ""

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        if math.isnan(self.value):
            return f"undefined ({self.note})"
        if math.isnan(self.low):
            return f"{self.value:{spec}} (no interval: {self.note})"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)

    @property
    def sign(self) -> int:
        """1 if the interval is above zero, -1 if it is below, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    def to_dict(self) -> dict[str, float | str | None]:
        """Return the fields for JSON, with None in place of NaN."""
        return {name: value if value == value else None for name, value in self._asdict().items()}


class Correlation(NamedTuple):
    rho: float
    pvalue: float
    note: str = ""

    def __format__(self, spec: str) -> str:
        return f"undefined ({self.note})" if self.note else f"{self.rho:{spec}} (p = {self.pvalue:.3f})"


def validate_grades(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as a boolean array. A plain cast would count NaN and "no" as True."""
    array = np.asarray(values)
    for value in () if array.dtype == bool else array.ravel().tolist():
        if not isinstance(value, NUMBER_TYPES) or value not in (0, 1):
            raise InputError(
                f"{name} must contain only True and False, got {value!r:.80}. Every question needs a gold answer and "
                "a boolean grade."
            )
    return array.astype(bool)


def validate_scores(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as a numeric array without NaN. Strings would sort as text, and NaN as the largest score."""
    array = np.asarray(values)
    is_numeric = array.dtype.kind in "iuf"
    for value in (array[np.isnan(array)] if is_numeric else array.ravel()).tolist():
        if not isinstance(value, NUMBER_TYPES) or math.isnan(value):
            raise InputError(f"{name} must contain only numbers, and no NaN, got {value!r:.80}. Fix or drop that row.")
    return array if is_numeric else array.astype(float)


def wilson(successes: ArrayLike, confidence: float = 0.95) -> Estimate:
    """Return the fraction of True values, with its Wilson interval."""
    require_fraction("confidence", confidence, example=0.95)
    successes = validate_grades("successes", successes)
    if not successes.size:
        return Estimate(math.nan, note="no items")
    test = binomtest(int(successes.sum()), successes.size)
    low, high = test.proportion_ci(confidence, "wilson")
    return Estimate(float(test.statistic), float(low), float(high))


def bootstrap(
    statistic: Callable[..., np.ndarray], *columns: ArrayLike, confidence: float = 0.95, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the percentile bounds of `statistic`, which reduces the last axis of each resampled column.

    Resamples on which `statistic` is NaN are excluded.
    """
    require_fraction("confidence", confidence, example=0.95)
    arrays = [np.asarray(column) for column in columns]
    item_count, rng = len(arrays[0]), np.random.default_rng(seed)
    batch_size = max(1, MAX_BATCH_ELEMENTS // item_count)
    index_batches = (
        rng.integers(item_count, size=(min(batch_size, RESAMPLE_COUNT - start), item_count))
        for start in range(0, RESAMPLE_COUNT, batch_size)
    )
    values = np.concatenate([statistic(*(array[indices] for array in arrays)) for indices in index_batches])
    low, high = np.nanquantile(values, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
    return low, high


def mean(values: ArrayLike, confidence: float = 0.95) -> Estimate:
    """Return the mean, with a bootstrap interval. For a paired comparison, pass the differences."""
    values = np.asarray(values, float)
    if not values.size:
        return Estimate(math.nan, note="no items")
    if (values == values[0]).all():
        return Estimate(float(values[0]), note="every item has the same value")
    low, high = bootstrap(lambda resamples: resamples.mean(-1), values, confidence=confidence)
    return Estimate(float(values.mean()), float(low), float(high))


def paired_gap(first: ArrayLike, second: ArrayLike, confidence: float = 0.95) -> Estimate:
    """Return the first rate minus the second, on the same items, with Newcombe's interval.

    It combines the two Wilson intervals through the correlation of the outcomes, so it keeps its
    coverage where a bootstrap interval collapses: when few items differ, or none.
    """
    first, second = validate_grades("first", first), validate_grades("second", second)
    first_rate, second_rate = wilson(first, confidence), wilson(second, confidence)
    std_product = first.std() * second.std()
    covariance = (first & second).mean() - first_rate.value * second_rate.value
    if covariance > 0:
        covariance = max(0, covariance - 0.5 / first.size)  # Newcombe's continuity correction
    phi = covariance / std_product if std_product else 0

    def combine_margins(u: float, v: float) -> float:
        return math.sqrt(max(0, u * u - 2 * phi * u * v + v * v))

    gap = first_rate.value - second_rate.value
    lower_margin = combine_margins(first_rate.value - first_rate.low, second_rate.high - second_rate.value)
    upper_margin = combine_margins(first_rate.high - first_rate.value, second_rate.value - second_rate.low)
    return Estimate(gap, gap - lower_margin, gap + upper_margin)


def compute_auroc(scores: ArrayLike, is_positive: ArrayLike) -> np.ndarray:
    """Return the AUROC along the last axis. A tie counts as one half, and a single class gives NaN."""
    ranks, is_positive = np.broadcast_arrays(
        validate_scores("scores", scores), validate_grades("is_positive", is_positive)
    )
    item_count = ranks.shape[-1]
    # Scores that are already ranks are counted directly: sorting every resample would double a bootstrap's time.
    if ranks.dtype.kind != "i" or ranks.min() < 0 or ranks.max() >= item_count:
        ranks = rankdata(ranks, "dense", axis=-1).astype(int) - 1
    bins = (ranks.reshape(-1, item_count) + np.arange(0, ranks.size, item_count)[:, None]).ravel()
    positive_counts = np.bincount(bins, is_positive.ravel(), ranks.size).reshape(ranks.shape)
    negative_counts = np.bincount(bins, minlength=ranks.size).reshape(ranks.shape) - positive_counts
    pair_count = positive_counts.sum(-1) * negative_counts.sum(-1)
    u_statistic = (positive_counts * (negative_counts.cumsum(-1) - negative_counts / 2)).sum(-1)
    return u_statistic / np.where(pair_count, pair_count, np.nan)


def auroc(scores: ArrayLike, positive: ArrayLike, confidence: float = 0.95) -> Estimate:
    """Return the probability that a positive item scores above a negative one, with a bootstrap interval."""
    scores, positive = validate_scores("scores", scores), validate_grades("positive", positive)
    if positive.all() or not positive.any():
        return Estimate(math.nan, note="the items are of one class")
    low, high = bootstrap(compute_auroc, scores, positive, confidence=confidence)
    return Estimate(float(compute_auroc(scores, positive)), float(low), float(high))


def compute_rank_correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return Spearman's ρ along the last axis, or NaN where `x` or `y` is constant."""
    x_ranks, y_ranks = (rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2 for values in (x, y))
    norm_product = np.sqrt((x_ranks**2).sum(-1) * (y_ranks**2).sum(-1))
    return (x_ranks * y_ranks).sum(-1) / np.where(norm_product, norm_product, np.nan)


def spearman(x: ArrayLike, y: ArrayLike) -> Correlation:
    """Return Spearman's ρ with a two-sided permutation p-value, which is exact up to seven points."""
    x_ranks, y_ranks = rankdata(x), rankdata(y)
    if np.isnan([x_ranks, y_ranks]).any():
        return Correlation(math.nan, math.nan, "a value is undefined")
    if len(set(x_ranks)) < 2 or len(set(y_ranks)) < 2:
        return Correlation(math.nan, math.nan, "one of the two does not vary")
    test = pearsonr(x_ranks, y_ranks, method=PermutationMethod(rng=0))
    return Correlation(float(test.statistic), float(test.pvalue))
