"""Downloads, their failures, and the whole Pythia grid, against a mock Hub."""

import json
import shutil
from itertools import product
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import tiny_models
from commands import run_command, run_python
from mocks import MockHubHandler, serve_mock_hub

from uqnb.execution.jobs import collect_measurements
from uqnb.protocol import PYTHIA_SIZES

ROOT = Path(__file__).parents[1]
GRID_PARAMETERS = """
n = examples_n = 3
sizes = example_sizes = ["70m", "160m"]
steps = [44000, 90000, 143000]
examples = [0]
control_sizes = lambada_sizes = []"""
REVISIONS = ["step1000", "step10000", "step44000", "step90000", "main"]
# Both runs share one process, since importing torch takes longer than measuring.
MEASURE_TWICE = """import os, shutil, sys
from huggingface_hub import snapshot_download
from uqnb.cli import main
def run_measure():
    sys.argv = ["uqnb", "measure", "--delete"]
    try: main()
    except SystemExit as exit: print(f"exit: {exit.code}\\n---")
snapshot_download("EleutherAI/pythia-70m")
run_measure()
os.replace("intact.safetensors", "served/EleutherAI/pythia-160m/step44000/model.safetensors")
shutil.rmtree("home/hub/models--EleutherAI--pythia-160m")
run_measure()"""
LOAD_MODELS = """import sys, time, uqnb
from huggingface_hub import constants, file_download
time.sleep = lambda seconds: None
for name in sys.argv[1:]:
    timeout = 0.3 if name.startswith(("silent/", "stalled/")) else 300
    constants.HF_HUB_ETAG_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = file_download._ETAG_RETRY_TIMEOUT = timeout
    try: uqnb.load_model(name)
    except uqnb.UqnbError as error: print(error)"""


@pytest.fixture
def hub_environment(tmp_path):
    with serve_mock_hub(tmp_path / "served", tmp_path / "home") as environment:
        yield environment | {"HF_HUB_ETAG_TIMEOUT": 300}


@pytest.mark.shipped
@pytest.mark.parametrize(("number", "task"), [("03", "boolq"), ("04", "gsm8k"), ("09", "boolq"), ("09", "gsm8k")])
def test_collect_measurements_finds_whole_pythia_grid(number, task):
    measurements = collect_measurements(next(ROOT.glob(f"notebooks/{number}_*.ipynb")))
    models = [measurement.model for measurement in measurements if measurement.dataset.name == task]
    expected = set(product([f"EleutherAI/pythia-{size}" for size in PYTHIA_SIZES], REVISIONS))
    assert expected <= {(model.name, model.revision) for model in models}


@pytest.mark.shipped
def test_measure_fills_both_grids_and_continues_after_failed_checkpoint(
    hub_environment, write_notebook, boolq, write_dataset, results, tmp_path
):
    served = tmp_path / "served/EleutherAI"
    for seed, (size, revision) in enumerate(product(["70m", "160m"], REVISIONS[2:])):
        tiny_models.save_model("grouped", served / f"pythia-{size}/{revision}", seed)
    shutil.copytree(served / "pythia-160m/main", served / "pythia-160m/step90000", dirs_exist_ok=True)
    weights_path = served / "pythia-160m/step44000/model.safetensors"
    intact_path = weights_path.copy(tmp_path / "intact.safetensors")
    weights_path.write_bytes(intact_path.read_bytes()[:100])
    write_dataset("gsm8k", "test", [{"question": f"What is {i} and 1?", "answer": f"#### {i + 1}"} for i in range(3)])
    shutil.copytree(ROOT / "data", tmp_path / "data", dirs_exist_ok=True)
    for path in ROOT.glob("notebooks/0[349]_*.ipynb"):
        notebook = nbformat.read(path, 4)
        next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])).source += GRID_PARAMETERS
        nbformat.write(notebook, tmp_path / "notebooks" / path.name)

    process = run_python("-c", MEASURE_TWICE, **hub_environment)
    assert process.returncode == 0, process.stderr
    first_output, second_output, _ = process.stdout.split("---\n")
    plan, _, failures = first_output.partition("exit: uqnb: These were not measured:")
    assert plan.count("to download, 0.0 GB") == 5 and plan.count("on disk)") == 1
    (failure,) = failures.strip().splitlines()
    assert "Cannot load EleutherAI/pythia-160m@step44000" in failure and second_output.endswith("exit: 0\n")
    assert len(list(results.glob("records/metrics/*/rows.parquet"))) == 14  # two grids, and two few-shot baselines
    cached_models = [path.parts[-4] for path in tmp_path.glob("home/hub/*/snapshots/*/model.safetensors")]
    assert cached_models == ["models--EleutherAI--pythia-70m"]  # It was cached before.

    process = run_command("draw")
    assert process.returncode == 0, process.stderr
    for name in ("boolq_gap", "gsm8k_ladder"):
        cells = pd.read_csv(results / f"tables/{name}.csv").set_index(["Size", "Step"])["Generation EM"]
        assert len(cells) == 5 and ("160M", 90000) not in cells and cells.between(0, 1).all()
    assert "160M, step 90000 is excluded: shares weights" in (tmp_path / "build/03_boolq_gap.ipynb").read_text()
    assert (results / "figures/boolq_gap.png").exists()
    assert len(pd.read_csv(results / "tables/peaks_1.csv")) == 3 * 2


def test_load_model_reports_cause_of_each_download_failure(hub_environment, tiny, tmp_path, monkeypatch):
    def handle_request(handler):
        """Fail the requests for the files FILE* of the model FAILURE/FILE."""
        _, failure, prefix, *_, filename = handler.path.split("/")
        if not filename.startswith(prefix):
            MockHubHandler.do_POST(handler)
        elif failure == "unpaid":
            handler.send_body(402)
        elif failure == "disabled":
            handler.send_body(403, Error_Message="Access to this resource is disabled.")
        elif failure == "silent" or (failure, handler.command) == ("stalled", "GET"):
            handler.rfile.read()  # until the client times out and disconnects
        elif (failure, handler.command) != ("dropped", "GET"):
            MockHubHandler.do_POST(handler)

    monkeypatch.setattr(MockHubHandler, "do_GET", handle_request)
    monkeypatch.setattr(MockHubHandler, "do_HEAD", handle_request)
    expected_by_name = {
        "busy/generation_config": "HTTP 429",
        "busy/model": "HTTP 429",
        "unpaid/config": "HTTP 402",
        "unpaid/model": "HTTP 402",
        "disabled/config": "is disabled",
        "silent/config": "timed out",
        "stalled/model": "timed out",
        "dropped/model": "interrupted",
    }
    for name in [*expected_by_name, "some/model"]:
        shutil.copytree(tiny(), tmp_path / f"served/{name}/main")
    (tmp_path / "empty").mkdir()
    expected_by_name |= {
        "some/modle": "has that name",
        "some/model@step7": "no such revision",
        "gated/model": "Accept its terms",
        "./runs/last/model": "no such directory",
        str(tmp_path / "empty"): "save_pretrained",
    }
    lines = run_python("-c", LOAD_MODELS, *expected_by_name, **hub_environment).stdout.splitlines()
    for line, expected in zip(lines, expected_by_name.values(), strict=True):
        assert expected in line

    process = run_command("ask", "some/model", "Why?", **hub_environment | {"HF_HUB_OFFLINE": 1})
    (message,) = process.stderr.splitlines()
    assert process.returncode == 1 and "network" in message


def test_describe_download_counts_only_missing_shards(hub_environment, tmp_path, monkeypatch):
    def send_body_with_gigabyte_sizes(handler, status, body=b"", **headers):
        send_body(handler, status, body.replace(b'"size": 7,', b'"size": 2000000000,'), **headers)

    send_body = MockHubHandler.send_body
    monkeypatch.setattr(MockHubHandler, "send_body", send_body_with_gigabyte_sizes)
    (directory := tmp_path / "served/some/sharded/main").mkdir(parents=True)
    shards = [f"model-0000{number}-of-00004.safetensors" for number in range(1, 5)]
    for index, name in enumerate(shards):
        (directory / name).write_text(f"shard {index}")
    (directory / "config.json").write_text("{}")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    code = """import sys
from uqnb import Checkpoint
from uqnb.models.huggingface import hub
for name in sys.argv[1:]:
    hub.fetch_file(checkpoint := Checkpoint("some/sharded"), name)
    print(hub.describe_download(checkpoint))"""
    process = run_python("-c", code, "config.json", "model.safetensors.index.json", *shards, **hub_environment)
    assert process.stdout.splitlines() == [*(f"to download, {size}.0 GB" for size in (8, 8, 6, 4, 2)), "on disk"]


def test_evaluate_reads_hub_dataset_by_address(hub_environment, tiny, tmp_path):
    (directory := tmp_path / "served/some/quiz/main").mkdir(parents=True)
    for split, size in [("train", 5), ("test", 2)]:
        rows = [
            {"stem": f"Is {i} even?", "options": {"text": ["even", "odd"]}, "key": "AB"[i % 2]} for i in range(size)
        ]
        pd.DataFrame(rows).to_parquet(directory / f"{split}.parquet")
    columns = ["--column=question=stem", "--column=choices=options.text", "--column=answer=key"]
    process = run_command(
        "evaluate", tiny(), "some/quiz:test", *columns, "--output", tmp_path / "out", **hub_environment
    )
    assert process.returncode == 0, process.stderr
    assert pd.read_csv(tmp_path / "out/rows.csv").gold_choice.tolist() == [0, 1]
    assert "Choose one, as in some/quiz:" in run_command("ask", tiny(), "some/quiz", **hub_environment).stderr
    assert "Check the name" in run_command("ask", tiny(), "some/quizz:test", **hub_environment).stderr


def test_ask_reports_truncated_dataset_download_in_one_line(hub_environment, tmp_path):
    (directory := tmp_path / "served/cut/quiz/main").mkdir(parents=True)
    pd.DataFrame({"question": ["Why?"]}).to_parquet(directory / "test.parquet")
    code = """import time, uqnb
time.sleep = lambda seconds: None
try: uqnb.ask("some/model", "cut/quiz:test")
except uqnb.UqnbError as error: print(error)"""
    (message,) = run_python("-c", code, **hub_environment).stdout.splitlines()
    assert "cut/quiz:test" in message and "the network" in message
