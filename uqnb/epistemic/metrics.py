"""Selective-prediction metrics: how well an uncertainty score tells a model when to abstain.

Recall is the fraction of questions that are answered. Precision is the fraction of those answers that are correct.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from .. import stats
from ..errors import InputError, create_unknown_name_error
from .scores import SCORES, direction, get_grade_column

RECALLS = np.arange(1, 101) / 100


@dataclass(frozen=True)
class PrecisionRecall:
    """One score's metrics, each with a bootstrap confidence interval over questions."""

    curve: pd.DataFrame  # Columns: recall, precision, low, high.
    area: stats.Estimate  # Under the curve.
    auroc: stats.Estimate  # For detecting incorrect answers.
    rejection_ratio: stats.Estimate  # The area, rescaled so that a random order is 0 and the best order is 1.


def precision_recall(scored: pd.DataFrame, score: str, confidence: float = 0.95) -> PrecisionRecall:
    """Evaluate the column `score` against the grades of the answers that the score serves."""
    ranks, correct = _get_ranks_and_grades(scored, score)
    order = np.lexsort([correct, ranks])  # The resamples must not depend on the order of the rows.
    metrics = _estimate_metrics(tuple(ranks[order].tolist()), tuple(correct[order].tolist()), confidence)
    return replace(metrics, curve=metrics.curve.copy())


def precision_recall_table(
    panels: Mapping[str, pd.DataFrame], confidence: float = 0.95, scores: Iterable[str] | None = None
) -> pd.DataFrame:
    """Return a long table of curves, with the columns panel, score, recall, precision, low, high and n.

    `scores` names the columns to evaluate. The default is every registered score that a panel has.
    """
    names = list(scores or ())
    curves = {
        (title, score): precision_recall(scored, score, confidence).curve.assign(n=len(scored))
        for title, scored in panels.items()
        for score in names or [name for name in SCORES if name in scored]
    }
    return pd.concat(curves, names=["panel", "score", None]).reset_index(["panel", "score"]).reset_index(drop=True)


def auroc_difference(scored: pd.DataFrame, first: str, second: str, confidence: float = 0.95) -> stats.Estimate:
    """Return the AUROC of `first` minus the AUROC of `second`, with a paired bootstrap interval."""
    return _estimate_difference(_compute_auroc, scored, first, second, confidence)


def area_difference(scored: pd.DataFrame, first: str, second: str, confidence: float = 0.95) -> stats.Estimate:
    """Return the paired difference in area under the precision–recall curve, which also reflects accuracy."""
    return _estimate_difference(_compute_area, scored, first, second, confidence)


def _get_ranks_and_grades(scored: pd.DataFrame, score: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's dense rank, from 0 for the most confident, and its grade.

    A column NAME that is not a registered score is graded by `NAME_correct`, or else by `correct`.
    """
    if score not in scored:
        raise create_unknown_name_error("score", score, [name for name in SCORES if name in scored] or SCORES)
    grade_column = next((name for name in (f"{score}_correct", get_grade_column(score)) if name in scored), "correct")
    if scored.empty or grade_column not in scored:
        raise InputError(
            f"Evaluating score={score!r} needs at least one graded row. Give every question a gold answer."
        )
    uncertainty = direction(score) * stats.validate_scores(f"The column {score!r}", scored[score])
    correct = stats.validate_grades(f"The column {grade_column!r}", scored[grade_column])
    return np.unique(uncertainty, return_inverse=True)[1], correct


def _compute_precisions(ranks: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Return the precision after answering the 1 to n most confident questions. Arrays are [resamples, n].

    No threshold can separate tied questions, so each counts with the accuracy of its tie group.
    """
    resample_count, n = ranks.shape
    groups = (ranks + n * np.arange(resample_count)[:, None]).ravel()
    sizes = np.bincount(groups, minlength=ranks.size)
    accuracies = np.bincount(groups, correct.ravel(), minlength=ranks.size) / np.maximum(sizes, 1)
    return np.repeat(accuracies, sizes).reshape(ranks.shape).cumsum(1) / np.arange(1, n + 1)


def _compute_area(ranks: np.ndarray, correct: np.ndarray) -> np.ndarray:
    return _compute_precisions(ranks, correct).mean(1)


def _compute_auroc(ranks: np.ndarray, correct: np.ndarray) -> np.ndarray:
    return stats.compute_auroc(ranks, np.logical_not(correct))


def _compute_metrics(ranks: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Return, for each resample, the precision at each of `RECALLS`, then the area, AUROC and rejection ratio."""
    n, precisions, auroc = ranks.shape[1], _compute_precisions(ranks, correct), _compute_auroc(ranks, correct)
    area, accuracy = precisions.mean(1), correct.mean(1)
    # In the best order, precision is 1 for the r correct answers, and then r / (r + 1), r / (r + 2), …
    harmonic_numbers = np.append(0, np.cumsum(1 / np.arange(1, n + 1)))
    best_area = accuracy * (1 + harmonic_numbers[n] - harmonic_numbers[correct.sum(1)])
    rejection_ratio = (area - accuracy) / np.where(np.isnan(auroc), np.nan, best_area - accuracy)
    return np.column_stack([precisions[:, np.ceil(RECALLS * n - 1e-9).astype(int) - 1], area, auroc, rejection_ratio])


@lru_cache(maxsize=64)  # A figure and its table request the same resamples.
def _estimate_metrics(sorted_ranks: tuple[int, ...], grades: tuple[bool, ...], confidence: float) -> PrecisionRecall:
    ranks, correct = np.array(sorted_ranks), np.array(grades)
    (values,) = _compute_metrics(ranks[None], correct[None])
    if correct.all() or not correct.any():
        bounds, note = np.full((2, len(values)), np.nan), f"every answer is {'correct' if grades[0] else 'incorrect'}"
    else:
        bounds, note = np.array(stats.bootstrap(_compute_metrics, ranks, correct, confidence=confidence)), ""
    *points, area, auroc, rejection_ratio = np.column_stack([values, *bounds]).tolist()
    curve = pd.DataFrame(np.column_stack([RECALLS, points]), columns=["recall", "precision", "low", "high"])
    estimates = [stats.Estimate(value, low, high, note) for value, low, high in (area, auroc, rejection_ratio)]
    return PrecisionRecall(curve, *estimates)


def _estimate_difference(
    metric: Callable[..., np.ndarray], scored: pd.DataFrame, first: str, second: str, confidence: float
) -> stats.Estimate:
    def compute_difference(*columns: np.ndarray) -> np.ndarray:
        return metric(*columns[:2]) - metric(*columns[2:])

    columns = np.array([*_get_ranks_and_grades(scored, first), *_get_ranks_and_grades(scored, second)])
    columns = columns[:, np.lexsort(columns)]
    value = float(compute_difference(*columns[:, None])[0])
    if np.isnan(value):
        return stats.Estimate(value, note="the answers are all correct or all incorrect")
    low, high = stats.bootstrap(compute_difference, *columns, confidence=confidence)
    return stats.Estimate(value, float(low), float(high))
