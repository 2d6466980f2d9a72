"""Compare `doubt` with lm-polygraph's estimators on the same model and questions, and write two tables to data/.

Run `make bench ONLY=curve` first, which creates the peers' environment.
"""

import os
import tempfile

import pandas as pd
from compare import BENCHMARK_DIRECTORY, describe_processor, run_worker
from worker import time_call

import uqnb
from uqnb import data
from uqnb.epistemic.prompts import HINTED
from uqnb.grading import extract_answer

MODEL, DTYPE, N = "HuggingFaceTB/SmolLM2-360M-Instruct", "bfloat16", 300
DATA_DIRECTORY = BENCHMARK_DIRECTORY.parent / "data"

questions = data.load("triviaqa")[:N]
examples = "".join(f"Q: {example.question}\nA: {example.answer}\n\n" for example in HINTED)
job = {"model": MODEL, "dtype": DTYPE, "questions": questions.question.tolist()}
job["prompts"] = [f"{examples}Q: {question}\nA:" for question in questions.question]
peer = run_worker(BENCHMARK_DIRECTORY / ".venv/bin/python", "peer_estimators.py", job)
peer_correct = [
    uqnb.grade(extract_answer(text, row.question), row.answer, row.question)
    for text, row in zip(peer["texts"], questions.itertuples(), strict=True)
]

with tempfile.TemporaryDirectory() as os.environ["UQNB_RESULTS"]:
    lm = uqnb.load_model(MODEL, dtype=DTYPE, device="cpu")
    seconds, scored = time_call(lambda: uqnb.ask(lm, "triviaqa", n=N, scores=["doubt"]))

scores = pd.DataFrame({"id": scored.id, "doubt": scored.doubt, "correct": scored.correct, "peer_correct": peer_correct})
scores.join(pd.DataFrame(peer["scores"])).to_csv(DATA_DIRECTORY / "peer_scores.csv", index=False, float_format="%.6g")
times = pd.Series({"doubt": seconds} | peer["seconds"], name="seconds").rename_axis("estimator").round(1).reset_index()
times.assign(model=MODEL, dtype=DTYPE, processor=describe_processor()).to_csv(
    DATA_DIRECTORY / "peer_seconds.csv", index=False
)
print(times.to_markdown(index=False))
