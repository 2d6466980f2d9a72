"""Runs that are killed, sharded or out of disk space."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import uqnb
from uqnb import epistemic, protocol
from uqnb.errors import InputError, RecordError, UqnbError
from uqnb.execution.jobs import measure_notebooks
from uqnb.execution.slurm import Cluster
from uqnb.records import Record

QUESTIONS = pd.DataFrame({"question": [f"Is {i} even?" for i in range(200)], "answer": "yes"})


def evaluate_until_killed(model_directory, variables, sender):
    """Save at most four batches of two, and then wait to be killed, so that twenty runs finish on no machine."""
    os.environ.update(variables)
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    lm, batches = uqnb.load_model(model_directory), itertools.count()
    lm.largest_batch = 2
    generate = lm.generate

    def generate_or_wait(*arguments, **options):
        if next(batches) == 4:
            time.sleep(600)
        return generate(*arguments, **options)

    lm.generate = generate_or_wait
    sender.send(True)
    with suppress(KeyboardInterrupt):
        uqnb.evaluate(lm, QUESTIONS, chat=False)


def test_evaluate_resumes_after_twenty_random_kills(tiny, results, tmp_path, monkeypatch):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(
        ["uqnb.models.huggingface.loading", "uqnb.protocol", "transformers.models.llama.modeling_llama"]
    )
    record, saved = protocol.metrics(tiny(), QUESTIONS, chat=False).records[-1], set()
    for signal_number in [signal.SIGKILL, signal.SIGINT] * 10:
        receiver, sender = context.Pipe()
        process = context.Process(target=evaluate_until_killed, args=(tiny(), {"UQNB_RESULTS": str(results)}, sender))
        process.start()
        assert receiver.poll(300)
        while process.is_alive() and len(record.read_rows()) == len(saved):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.03))
        os.kill(process.pid, signal_number)
        process.join(10)
        process.kill()  # Python drops an interrupt that arrives inside a destructor
        process.join()
        before, saved = saved, set(record.read_rows().id)
        assert before < saved and len(saved) < len(QUESTIONS)

    resumed = uqnb.evaluate(tiny(), QUESTIONS, chat=False).rows
    assert not list(record.directory.glob(".*.tmp"))
    assert len(pd.read_parquet(record.directory / "rows.parquet")) == len(QUESTIONS)
    monkeypatch.setenv("UQNB_RESULTS", str(tmp_path / "uninterrupted"))
    uninterrupted = uqnb.evaluate(tiny(), QUESTIONS, chat=False).rows
    pd.testing.assert_frame_equal(resumed, uninterrupted, atol=1e-3)


def test_evaluate_keeps_rows_when_killed_before_merge(lm, monkeypatch):
    monkeypatch.setattr(Record, "merge_parts", lambda self: None)
    saved = uqnb.evaluate(lm, QUESTIONS[:3], chat=False).rows
    monkeypatch.setattr(lm, "generate", None)
    pd.testing.assert_frame_equal(uqnb.evaluate(lm, QUESTIONS[:3], chat=False).rows, saved)


@pytest.mark.parametrize(("call", "code"), [("os.fsync", errno.ENOSPC), ("pathlib.Path.mkdir", errno.EROFS)])
def test_evaluate_keeps_saved_rows_when_writing_fails(lm, monkeypatch, call, code):
    saved = uqnb.evaluate(lm, QUESTIONS[:2], chat=False).rows

    def raise_os_error(*arguments, **options):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(call, raise_os_error)
        with pytest.raises(RecordError, match=f"{os.strerror(code)}.*UQNB_RESULTS"):
            uqnb.evaluate(lm, QUESTIONS[:4], chat=False)
        pd.testing.assert_frame_equal(uqnb.evaluate(lm, QUESTIONS[:2], chat=False).rows, saved)
    assert len(uqnb.evaluate(lm, QUESTIONS[:4], chat=False).rows) == 4


def test_key_changes_when_tokenizer_is_overwritten(tiny, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "mine")
    before = protocol.metrics(directory, QUESTIONS).records[0].directory
    (directory / "tokenizer.json").write_text((directory / "tokenizer.json").read_text().replace("Paris", "Parys"))
    assert protocol.metrics(directory, QUESTIONS).records[0].directory != before


@pytest.mark.parametrize("setting", [{"k": 0}, {"temperature": -1}, {"n": 0}, {"gamma1": -1}])
def test_ask_names_invalid_setting_before_loading(tmp_path, setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} must"):
        uqnb.ask(tmp_path / "no such model", ["Why?"], **setting)


def test_measure_notebooks_shards_match_single_process(
    write_notebook, tiny, write_dataset, results, tmp_path, monkeypatch
):
    rows = [{"question": f"Who is {i}?", "answer": {"value": "X", "aliases": []}} for i in range(12)]
    write_dataset("triviaqa", "validation", rows)
    source = write_notebook(
        f"model = {str(tiny())!r}",
        measurements="from uqnb import epistemic\nmeasurement = epistemic.sampling(model, 'triviaqa', 8, k=2)",
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    measure_notebooks([source], cluster=Cluster(executor="local", shard_rows=4))
    assert len(list(results.glob("local/slurm/*result.pkl"))) == 2 and not (results / "local/records").exists()
    sharded = epistemic.scores(epistemic.sampling(tiny(), "triviaqa", 8, k=2).rows())
    monkeypatch.setenv("UQNB_RESULTS", str(tmp_path / "unsharded"))
    unsharded = epistemic.scores(epistemic.sampling(tiny(), "triviaqa", 8, k=2).rows())
    pd.testing.assert_frame_equal(sharded, unsharded, atol=1e-3)


def test_run_jobs_reports_crashed_job(write_notebook):
    class CrashingJob:
        def __call__(self):
            os._exit(1)

    (failure,) = Cluster(executor="local").run_jobs([CrashingJob()])
    assert "ended early" in failure and "resumes" in failure


def test_ask_rejects_file_over_size_limit(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(10**9 + 1)
    with pytest.raises(UqnbError, match="limit of 1 GB"):
        uqnb.ask("some/model", tmp_path / "a.csv")
