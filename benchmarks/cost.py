"""Time generation alone and with forced choice and gold log-probability, and write data/metric_cost.csv."""

from pathlib import Path

import pandas as pd
from compare import describe_processor
from worker import time_call

import uqnb
from uqnb import data
from uqnb.protocol.task import STOP_SEQUENCES, Task

MODEL, REPEAT_COUNT = "EleutherAI/pythia-70m", 2
TASKS = {"BoolQ": ("boolq", 100), "GSM8K": ("gsm8k", 32)}


def measure_seconds(function, *arguments) -> float:
    """Return the shortest time of `REPEAT_COUNT` calls, each with an empty prefix cache."""
    durations = []
    for _ in range(REPEAT_COUNT):
        lm.prefix_runner.clear_cache()
        durations.append(time_call(function, *arguments)[0])
    return round(min(durations), 2)


lm = uqnb.load_model(MODEL, device="cpu")
lm.generate(["Warm up"], 2, STOP_SEQUENCES)
rows = []
for title, (name, item_count) in TASKS.items():
    task, items = Task.from_benchmark(data.BENCHMARKS[name]), data.BENCHMARKS[name].get_items()[:item_count]
    prompts = task.build_prompts(lm, items, task.generation_cue)
    generation_seconds = measure_seconds(lm.generate, prompts, task.max_new_tokens, STOP_SEQUENCES)
    all_seconds = measure_seconds(task.measure_items, lm, items)
    rows.append({"task": title, "n": item_count, "generation_seconds": generation_seconds, "all_seconds": all_seconds})
table = pd.DataFrame(rows).assign(model=MODEL, processor=describe_processor())
table.to_csv(Path(__file__).parents[1] / "data/metric_cost.csv", index=False)
print(table.to_markdown(index=False))
