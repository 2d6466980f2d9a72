"""What both sides of a comparison share. A job arrives in a JSON file, and its result replaces it."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def time_call(function: Callable, *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_job_file(run_job: Callable[[dict], dict]) -> None:
    path = Path(sys.argv[1])
    path.write_text(json.dumps(run_job(json.loads(path.read_text()))))
