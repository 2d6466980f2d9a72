"""Compare uqnb's chains of thought on GSM8K with lm-eval's `generate_until`, under the same rendered prompts."""

import argparse
import gc

from compare import PEER_PYTHON, run_worker

import uqnb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
parser.add_argument("-n", type=int, default=32, help="the number of test problems")
parser.add_argument("--batch-size", type=int, default=8, help="lm-eval's batch size")
arguments = parser.parse_args()

lm = uqnb.load_model(arguments.model, device="cpu")
report = uqnb.evaluate(lm, "gsm8k", arguments.n, reasoning="cot")
task, items = report.measurement.experiment, report.measurement.dataset.get_row_items(report.rows)
prompts, limits = zip(*task.get_context_requirements(lm, items), strict=True)
rows = report.examples
del lm, report  # The peer needs the memory.
gc.collect()

job = {
    "work": "report",
    "model": arguments.model,
    "pairs": [(prompts[0], "0")],  # The job needs one pair to score.
    "prompts": prompts,
    "generation": {"until": list(task.stop), "max_gen_toks": min(limits), "do_sample": False},
    "batch_sizes": [arguments.batch_size],
}
peer_texts = run_worker(PEER_PYTHON, "peers.py", job)["texts"]

for item, row, peer_text in zip(items, rows.itertuples(), peer_texts, strict=True):
    grade = "correct" if row.generation_correct else "undecided" if row.undecided else "incorrect"
    notes = f"{', truncated' * row.cut_off}, {'same text' if row.generation == peer_text else 'DIFFERENT TEXT'}"
    print(f"{row.rank + 1}. gold {item.answers[0]}, extracted {row.prediction!r}: {grade}{notes}")
    print(f"   …{row.generation[-160:]!r}")
    if row.generation != peer_text:
        print(f"   uqnb: {row.generation!r}\n   lm-eval: {peer_text!r}")
print(f"The same generation on {(rows.generation == peer_texts).sum()} of {len(rows)} problems")
print(f"{rows.generation_correct.sum()} correct, {rows.undecided.sum()} undecided, {rows.cut_off.sum()} truncated")
