"""Paper A's estimators, on arrays. Logarithms are natural."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import comb, entr, rel_entr

from ..errors import InputError, require_between

NORMALIZATION_TOLERANCE = 1e-4
ROUNDING_ERROR = 1e-14


def cluster_probabilities(logprobs: ArrayLike, clusters: ArrayLike) -> np.ndarray:
    """Sum the strings' probabilities by cluster and normalize them, along the last axis (Algorithm 3, steps 3, 4)."""
    logprobs, clusters = np.asarray(logprobs, float), np.asarray(clusters)
    weights = np.exp(logprobs - logprobs.max(-1, keepdims=True))
    masses = weights @ (clusters[:, None] == np.arange(clusters.max() + 1))
    return masses / masses.sum(-1, keepdims=True)


def entropy(p: ArrayLike) -> float:
    """Return the Shannon entropy of the distribution `p`, in nats."""
    return float(entr(_validate_distributions("p", p)).sum())


def mutual_information(p: ArrayLike, conditional: ArrayLike, gamma1: float = 0.0, gamma2: float = 0.0) -> float:
    """Return Σ joint ln[(joint + gamma1) / (product of marginals + gamma2)] (Algorithm 3, step 5).

    `p[i]` is the probability of cluster i. `conditional[i][t]` is the probability of cluster t when the
    representative of cluster i is the hint.
    """
    require_between("gamma1", gamma1, 0)
    require_between("gamma2", gamma2, 0)
    p, conditional = _validate_distributions("p", p), _validate_distributions("Each row of conditional", conditional)
    if p.ndim != 1 or conditional.ndim != 2 or len(conditional) != len(p):
        raise InputError(f"conditional must have a row for each entry of p, got shapes {conditional.shape}, {p.shape}.")
    joint = p[:, None] * conditional
    support = joint > 0  # 0 ln 0 is 0.
    # The product of two tiny marginals can underflow where the joint probability does not.
    denominator = np.maximum(np.outer(p, joint.sum(0))[support] + gamma2, np.finfo(float).tiny)
    information = float(joint[support] @ (np.log(joint[support] + gamma1) - np.log(denominator)))
    return 0.0 if abs(information) < ROUNDING_ERROR else information  # Rounding must not break ties at zero.


def estimate_information_from_counts(p: ArrayLike, counts: ArrayLike) -> float:
    """Estimate mutual information from sample counts, indexed by [hint, cluster of the next answer].

    With few samples, equal distributions have different counts, which biases the estimate upward. The jackknife
    removes most of that bias. A hint whose counts are all zero carries no information, and is excluded.
    """
    table = np.asarray(counts, float)
    weights, table = np.asarray(p, float)[table.sum(1) > 0], table[table.sum(1) > 0]
    if len(table) < 2:
        return 0.0
    hint_probabilities = weights / weights.sum()

    def compute_plug_in_estimate(sample_counts: np.ndarray) -> float:
        conditional = sample_counts / sample_counts.sum(1, keepdims=True)
        return float(hint_probabilities @ rel_entr(conditional, hint_probabilities @ conditional).sum(1))

    estimate, bias = compute_plug_in_estimate(table), 0.0
    for hint, cluster in zip(*np.nonzero(table), strict=True):
        if (sample_count := table[hint].sum()) > 1:
            leave_one_out = table.copy()
            leave_one_out[hint, cluster] -= 1
            change = compute_plug_in_estimate(leave_one_out) - estimate
            bias += (sample_count - 1) * table[hint, cluster] / sample_count * change
    return float(np.clip(estimate - bias, 0, entropy(hint_probabilities)))


def estimate_pair_agreement(cluster_sizes: ArrayLike, sample_count: int) -> float:
    """Estimate the probability that two samples give the same answer, with half a pair added to each outcome.

    `cluster_sizes` excludes the blank samples, which agree with nothing. `sample_count` includes them.
    """
    return float((comb(cluster_sizes, 2).sum() + 0.5) / (comb(sample_count, 2) + 1))


def _validate_distributions(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as an array, if each vector along its last axis is a probability distribution."""
    array = np.asarray(values, float)
    if not ((array >= 0).all() and (abs(array.sum(-1) - 1) < NORMALIZATION_TOLERANCE).all()):
        raise InputError(f"{name} must hold non-negative probabilities that sum to 1, got {array}.")
    return array
