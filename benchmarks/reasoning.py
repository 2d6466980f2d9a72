"""Compare `doubt` with plain self-consistency on chains of thought for GSM8K. A rerun resumes from the records."""

import argparse

import numpy as np

import uqnb
from uqnb import epistemic, stats

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("n", nargs="?", type=int, default=150, help="How many of the first test problems to use.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--dtype", default="float32")
arguments = parser.parse_args()
K = 5


def compute_self_consistency(row):
    """Return the fraction of the samples that give the most frequent answer."""
    has_answer = np.array([bool(answer) for answer in row["samples"]])
    return np.bincount(row["sample_clusters"], has_answer * row["sample_counts"]).max() / K


model = uqnb.Checkpoint(arguments.model, dtype=arguments.dtype)
scored = uqnb.ask(model, "gsm8k", K, n=arguments.n, reasoning="cot", chat=True, keep_samples=True)
scored["inconsistency"] = 1 - scored.apply(compute_self_consistency, axis="columns")

print(f"{model.label} in {arguments.dtype}, on {len(scored)} GSM8K problems, with k = {K} and 95% confidence intervals")
print(f"Accuracy: {stats.wilson(scored.correct)}; greedy: {stats.wilson(scored.t0_correct)}")
print(f"Undecided: {scored.undecided.sum()} responses")
print(f"Truncated: {scored.cut_off_samples.sum()} of {K * len(scored)} samples")
for label, column in (("doubt", "doubt"), ("self-consistency", "inconsistency")):
    print(f"AUROC of {label}: {epistemic.precision_recall(scored, column).auroc:.3f}")
print(f"doubt minus self-consistency, paired: {epistemic.auroc_difference(scored, 'doubt', 'inconsistency'):+.3f}")
