"""`make bench`: time uqnb and a peer on each case, in separate processes, and compare their outputs."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
from cases import CASES, Case

from uqnb import data
from uqnb.epistemic.prompts import EXAMPLES, PaperPrompts
from uqnb.errors import create_unknown_name_error
from uqnb.protocol.task import STOP_SEQUENCES, Task

BENCHMARK_DIRECTORY = Path(__file__).parent
PEER_PYTHON = BENCHMARK_DIRECTORY / ".venv/bin/python"
OVERHEAD_CASE = "overhead"  # random_weights.py, which has both sides in one process


def build_job(case: Case) -> dict:
    """Return the case with its items, and the exact prompts that uqnb builds from them."""
    prompts = PaperPrompts(EXAMPLES[case.examples])
    if case.work == "curve":
        question, *responses = case.source.split("|")
        texts = (prompts.build_answer_prompt(None, data.Item(question), responses[1:] * t) for t in range(case.n))
        pairs = [(text, prompts.format_response(response)) for text in texts for response in responses]
        return asdict(case) | {"pairs": pairs}
    benchmark = data.BENCHMARKS[case.source]
    items = benchmark.get_items()[case.start : case.start + case.n]
    job = asdict(case) | {"items": list(map(asdict, items))}
    if case.work == "sampling":
        return job | {
            "messages": [f"{item.question}\nSolve the problem step by step." for item in items],
            "generation": {"max_new_tokens": 256, "temperature": 0.9, "num_return_sequences": 10},
        }
    if case.work == "scores":
        return job | {
            "prompts": [prompts.build_answer_prompt(None, item) for item in items],
            "verifications": [prompts.build_verification_prompt(None, item, "{response}") for item in items],
        }
    task = Task.from_benchmark(benchmark)
    scoring_prompts = zip(task.build_prompts(None, items, task.scoring_cue), items, strict=True)
    return job | {
        "pairs": [(prompt, f" {text}") for prompt, item in scoring_prompts for text in task.choices or item.answers],
        "prompts": task.build_prompts(None, items, task.generation_cue),
        "generation": {"until": STOP_SEQUENCES, "max_gen_toks": task.max_new_tokens, "do_sample": False},
    }


def run_worker(python: Path | str, script: str, job: dict) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        (job_path := Path(directory, "job.json")).write_text(json.dumps(job))
        command, environment = [python, BENCHMARK_DIRECTORY / script, job_path], {"UQNB_RESULTS": directory}
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{script} failed:\n{process.stderr[-3000:]}")
        return json.loads(job_path.read_text())


def describe_processor() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor()
    return "{model name} (family {cpu family}, model {model})".format_map(fields)


def compare_cases(names: list[str]) -> None:
    rows, peer_results = [], {}
    for name in names:
        case, job = CASES[name], build_job(CASES[name])
        peer_case = replace(case, scores=())  # The peer computes the same three scores, whichever uqnb computes.
        peer = peer_results[peer_case] = peer_results.get(peer_case) or run_worker(PEER_PYTHON, "peers.py", job)
        ours = run_worker(sys.executable, "ours.py", job | {"peer": peer})
        rows.append(
            {
                "Case": name,
                "Items": case.n,
                "Peer, s": f"{peer['seconds']:.1f}",
                "Its batch sizes": peer["batch_sizes"],
                "uqnb, s": f"{ours['seconds']:.1f}",
                "Ratio": f"{peer['seconds'] / ours['seconds']:.1f}×",
                "FLOP floor, s": f"{ours['floor']:.1f}",
                "Peak GB, peer / uqnb": f"{peer['peak'] / 1e9:.1f} / {ours['peak'] / 1e9:.1f}",
                "Agreement": ours["agreement"],
            }
        )
        print(rows[-1], peer["trials"], file=sys.stderr, flush=True)
    hardware = f"{ours['capability']}, {ours['threads']} threads, {ours['flop_rate'] / 1e9:.0f} GFLOP/s"
    print(f"{describe_processor()}, {hardware}, float32\n")
    print(pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True), flush=True)


if __name__ == "__main__":
    known_names = [*CASES, OVERHEAD_CASE]
    selected_names = sys.argv[1:] or known_names
    if unknown_names := set(selected_names) - set(known_names):
        sys.exit(str(create_unknown_name_error("case", unknown_names.pop(), known_names)))
    if case_names := [name for name in selected_names if name in CASES]:
        compare_cases(case_names)
    if OVERHEAD_CASE in selected_names:
        subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "random_weights.py", "--tiny"], check=True)
