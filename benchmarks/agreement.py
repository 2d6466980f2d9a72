"""Compare the shipped Pythia-1B rows on lm-eval's BoolQ prompt with lm-eval's own task, item by item."""

import numpy as np
from compare import BENCHMARK_DIRECTORY, run_worker

import uqnb
from uqnb import data

MODEL, ITEM_COUNT = "EleutherAI/pythia-1b", 300
LM_EVAL_PROMPT = "{passage}\nQuestion: {question}?\nAnswer:"

report = uqnb.evaluate(MODEL, "boolq", ITEM_COUNT, prompt=LM_EVAL_PROMPT, choices=["yes", "no"], top_tokens=50)
rows = data.join_text(report.rows, "boolq")
items = rows[["passage", "question"]].assign(label=1 - rows.gold_choice).to_dict("records")
job = {"work": "harness", "model": MODEL, "items": items}
peer = run_worker(BENCHMARK_DIRECTORY / ".venv/bin/python", "peers.py", job)

max_difference = abs(np.stack(rows.choice_logprobs)[:, ::-1] - peer["logprobs"]).max()
print(f"Accuracy: uqnb {rows.forced_choice_correct.mean():.2%}, lm-eval {np.mean(peer['correct']):.2%}")
print(f"The same grade on {(rows.forced_choice_correct == peer['correct']).sum()} of {ITEM_COUNT} items")
print(f"The largest difference in a log-probability is {max_difference:.0e}")
