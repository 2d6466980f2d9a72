"""Time a BoolQ report through llama-server, beside lm-eval on the same server: python benchmarks/server.py MODEL.gguf

Each side gets a fresh server with its default settings. Run `make bench ONLY=curve` first, for the peers' environment.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cases import CASES
from compare import PEER_PYTHON, build_job, describe_processor, run_worker
from worker import time_call

import uqnb
from uqnb import data, protocol

ITEM_COUNT = 32


@contextmanager
def start_server(path: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(["llama-server", "-m", path, "--port", str(port)], stdout=log, stderr=log)
        try:
            while "listening on" not in (output := Path(log.name).read_text()):
                if process.poll() is not None:
                    sys.exit(output[-2000:])
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


(path,) = sys.argv[1:]
with start_server(path) as url:
    job = build_job(replace(CASES["boolq"], n=ITEM_COUNT)) | {"work": "server", "url": url}
    peer = run_worker(PEER_PYTHON, "peers.py", job)
with start_server(path) as url, tempfile.TemporaryDirectory() as os.environ["UQNB_RESULTS"]:
    measurement = protocol.metrics(
        uqnb.load_model("timed", base_url=url), "boolq", ITEM_COUNT, chat=False, method="paper"
    )
    seconds, rows = time_call(measurement.rows)

texts = data.join_text(rows, "boolq", ["generation"]).generation
equal_count = sum(ours.strip() == theirs.strip() for ours, theirs in zip(texts, peer["texts"], strict=True))
print(
    f"{describe_processor()}: lm-eval {peer['seconds']:.1f} s, uqnb {seconds:.1f} s, {peer['seconds'] / seconds:.1f}×"
)
print(f"The same greedy text on {equal_count} of {ITEM_COUNT}.")
print(f"lm-eval got {len(peer['logprobs'])} of the {2 * ITEM_COUNT} scores.")
