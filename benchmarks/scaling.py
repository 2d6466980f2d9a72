"""Measure how uqnb's time and peak memory grow at ten times the items. Run this with uqnb's Python."""

import sys
from dataclasses import replace

from cases import PYTHIA, SMOL, Case
from compare import build_job, run_worker

CASES = [
    Case("scores", SMOL.format("135M"), "triviaqa", 50, examples="none"),
    Case("report", PYTHIA.format("70m"), "boolq", 100),
]

for case in CASES:
    for n in (case.n, 10 * case.n):
        result = run_worker(sys.executable, "ours.py", build_job(replace(case, n=n)))
        print(f"{case.work}, {n} items: {result['seconds']:.1f} s, {result['peak'] / 1e9:.2f} GB", flush=True)
