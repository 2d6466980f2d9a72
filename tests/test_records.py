import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pandas as pd
import pytest
import tiny_models
from filelock import FileLock
from mocks import FixedResponseModel, ScriptedModel

import uqnb
from uqnb import epistemic, protocol
from uqnb.errors import InputError, ModelError, NotMeasured, RecordError
from uqnb.models import Identity
from uqnb.protocol.task import Task
from uqnb.records import Record

KEY = {"kind": "test", "questions": "own", "model": "some/model"}
QUESTIONS = [{"question": f"Tree {number}?", "answer": "oak"} for number in range(10)]


@pytest.fixture
def record(tmp_path):
    record = Record(tmp_path, KEY)
    record.register_run("weights", {})
    record.append_rows([{"id": "a", "values": []}])
    return record


@pytest.fixture
def measured_batches(monkeypatch):
    """Record the questions of each batch that reaches a model."""
    batches, measure_items = [], Task.measure_items

    def record_batch(task, lm, items):
        batches.append([item.question for item in items])
        return measure_items(task, lm, items)

    monkeypatch.setattr(Task, "measure_items", record_batch)
    return batches


def test_merge_parts_keeps_each_row_once(record):
    record.append_rows([{"id": "b", "values": [1.5]}, {"id": "a", "values": []}])
    record.merge_parts()
    assert {row.id: list(row.values) for row in record.read_rows().itertuples()} == {"a": [], "b": [1.5]}
    assert [path.name for path in record.directory.glob("*.parquet")] == ["rows.parquet"]


def test_append_rows_replaces_older_row_with_same_id(record):
    record.merge_parts()
    for value in range(5):
        record.append_rows([{"id": "a", "values": [value]}])
    assert record.read_table().to_pylist() == [{"id": "a", "values": [4]}]
    record.merge_parts()
    assert record.read_table().to_pylist() == [{"id": "a", "values": [4]}]


def test_find_related_records_ignores_only_named_fields(tmp_path):
    records = [Record(tmp_path, KEY | fields) for fields in ({}, {"tau": 1}, {"tau": 2}, {"tau": 1, "seed": 1})]
    for record in records:
        record.register_run("weights", {})
    (records[2].directory / "manifest.json").write_text("{")
    assert {record.directory for record in records[0].find_related_records("tau")} == {
        records[0].directory,
        records[1].directory,
    }


def test_rows_prefers_valid_local_row_to_stale_shipped_row(monkeypatch):
    model, verdicts = ScriptedModel(["oak", "elm"]), [True]
    model.identity = Identity("scripted")

    def are_equivalent(first, second):
        return verdicts[-1]

    monkeypatch.setenv("UQNB_MODE", "measure")
    assert uqnb.ask(model, ["Tree?"], equivalence=are_equivalent).clusters[0] == 1
    monkeypatch.setenv("UQNB_MODE", "explore")
    verdicts.append(False)
    assert uqnb.ask(model, ["Tree?"], equivalence=are_equivalent).clusters[0] == 2
    model.prompts.clear()
    for verdict, cluster_count in [(False, 2), (True, 1)]:
        verdicts.append(verdict)
        assert uqnb.ask(model, ["Tree?"], equivalence=are_equivalent).clusters[0] == cluster_count
    assert not model.prompts


@pytest.mark.parametrize(
    ("weights", "tokenizer", "expected"), [("w", "t", "oak"), ("other", "t", "elm"), ("w", "other", "elm")]
)
def test_rows_reuses_samples_only_from_same_weights_and_tokenizer(weights, tokenizer, expected):
    first, second = ScriptedModel(["oak"]), ScriptedModel(["elm"])
    first.identity = Identity("scripted", weights="w", provenance={"tokenizer": "t"})
    second.identity = Identity("scripted", weights=weights, provenance={"tokenizer": tokenizer})
    uqnb.ask(first, ["Tree?"])
    assert uqnb.ask(second, ["Tree?"], equivalence="paper").response[0] == expected


def test_rows_never_stores_grades_of_custom_grader(lm, boolq, results, monkeypatch):
    monkeypatch.setenv("UQNB_MODE", "measure")
    for verdict in (True, False):
        report = uqnb.evaluate(lm, "boolq", 2, grading=lambda response, answers, *, verdict=verdict: verdict)
        assert report.rows.generation_correct.tolist() == [verdict] * 2
    assert not list(results.rglob("grades"))


def test_append_rows_supports_concurrent_jobs(record, tmp_path):
    def run_job(name):
        job_record = Record(tmp_path, KEY)
        for i in range(15):
            job_record.append_rows([{"id": f"{name}{i}", "values": [1.0]}])
            assert {f"{name}{j}" for j in range(i + 1)} <= set(job_record.read_rows().id)
            job_record.merge_parts()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_job, "xy"))
    assert len(record.read_rows()) == 31


@pytest.mark.parametrize("name", ["rows.parquet", "manifest.json"])
def test_read_rows_names_truncated_file_and_never_overwrites_it(record, name):
    record.merge_parts()
    path = record.directory / name
    path.write_bytes(damaged := path.read_bytes()[:40])
    with pytest.raises(RecordError, match=name):
        record.read_rows()
    if name == "manifest.json":
        with pytest.raises(RecordError, match=name):
            record.register_run("weights", {"other": 1})
    else:
        record.append_rows([{"id": "b"}])
        with pytest.raises(RecordError, match=name):
            record.merge_parts()
    assert path.read_bytes() == damaged


def test_append_rows_reports_waiting_for_lock(record, monkeypatch, capsys):
    monkeypatch.setattr("uqnb.records.LOCK_TIMEOUT_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool, FileLock(record.directory / ".lock"):
        pool.submit(record.append_rows, [{"id": "b", "values": []}])
        while "Waiting for another process" not in capsys.readouterr().err:
            time.sleep(0.05)
    assert len(record.read_rows()) == 2


def test_read_rows_rejects_newer_format(record):
    (record.directory / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(RecordError, match="Upgrade"):
        record.read_rows()


def test_register_run_rejects_other_weights(record):
    with pytest.raises(RecordError, match="other weights"):
        record.register_run("retrained", {})


def test_rows_measures_only_new_items_when_n_changes(lm, boolq, measured_batches):
    first = uqnb.evaluate(lm, "boolq", 4).examples
    pd.testing.assert_frame_equal(uqnb.evaluate(lm, "boolq", 7).examples[:4], first)
    assert len(uqnb.evaluate(lm, "boolq", 2).examples) == 2
    assert measured_batches == [[row["question"] for row in rows] for rows in (boolq[:4], boolq[4:7])]


def test_rows_keeps_stored_subset_when_dataset_is_reordered(lm, boolq, write_dataset, monkeypatch):
    first = uqnb.evaluate(lm, "boolq", 4).examples.id.tolist()
    monkeypatch.setenv("UQNB_DATA", str(write_dataset("boolq", "validation", boolq[::-1], directory="reversed")))
    ids = uqnb.evaluate(lm, "boolq", 12).examples.id.tolist()
    assert ids[:4] == first and len(set(ids)) == 12
    with pytest.raises(InputError, match="12 items"):
        uqnb.evaluate(lm, "boolq", 13)


def test_rows_resumes_after_interruption(lm, boolq, measured_batches, monkeypatch, tmp_path):
    monkeypatch.setattr(lm, "batch_size", lambda tokens: 3)
    append_rows = Record.append_rows

    def append_and_interrupt(record, rows):
        append_rows(record, rows)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Record, "append_rows", append_and_interrupt)
        uqnb.evaluate(lm, "boolq", 9)
    resumed = uqnb.evaluate(lm, "boolq", 9).examples
    assert sum(map(len, measured_batches)) == 9
    monkeypatch.setenv("UQNB_RESULTS", str(tmp_path / "uninterrupted"))
    pd.testing.assert_frame_equal(resumed, uqnb.evaluate(lm, "boolq", 9).examples, atol=1e-4)


def test_key_covers_every_setting_that_changes_rows():
    model = uqnb.Checkpoint("some/model")
    models = [model, replace(model, name="other/model"), replace(model, revision="v2"), replace(model, dtype="float16")]
    options = [{"prompt": "{passage} {question}"}, {"max_new_tokens": 9}, {"method": "paper"}, {"reasoning": "cot"}]
    options += [{"examples": 2}, {"examples": 2, "random_labels": True}]
    settings = [{}, {"temperature": 1}, {"k": 5}, {"seed": 1}, {"tau": 0.5}, {"examples": "none"}, {"chat": True}]
    settings += [{"method": "paper"}, {"equivalence": "paper"}, {"equivalence": "entailment"}, {"instruction": "Go."}]
    variants = [
        *(protocol.metrics(variant, "boolq", 5, chat=False) for variant in models),
        *(protocol.metrics(model, "boolq", 5, chat=False, **overrides) for overrides in options),
        *(epistemic.sampling(model, "triviaqa", 5, **overrides) for overrides in settings),
    ]
    assert len({variant.records[0].directory for variant in variants}) == len(variants)
    assert (
        protocol.metrics(replace(model, device="cpu"), "boolq", 9, chat=False, grading="exact").key == variants[0].key
    )


def test_rows_measures_again_after_weights_are_overwritten(tiny, boolq, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "mine")
    before = uqnb.evaluate(directory, "boolq", 3).examples.gold_logprob
    tiny_models.save_model("grouped", directory, seed=1)
    assert (uqnb.evaluate(directory, "boolq", 3).examples.gold_logprob != before).all()


def test_rows_writes_shipped_store_only_in_measure_mode(tiny, boolq, results, monkeypatch):
    uqnb.evaluate(tiny(), "boolq", 3)
    assert not (results / "records").exists() and (results / "local/.gitignore").read_text() == "*\n"
    monkeypatch.setenv("UQNB_MODE", "build")
    with pytest.raises(NotMeasured, match="make measure"):
        uqnb.evaluate(tiny(), "boolq", 3)
    monkeypatch.setenv("UQNB_MODE", "measure")
    uqnb.evaluate(tiny(), "boolq", 3)
    monkeypatch.setenv("UQNB_MODE", "build")
    monkeypatch.setenv("UQNB_DATA", "nowhere")
    assert len(uqnb.evaluate(tiny(), "boolq", 3).examples) == 3
    assert str(tiny().parent) not in next(results.glob("records/*/*/manifest.json")).read_text()


def test_rows_rejects_long_item_before_measuring(tiny, write_dataset, boolq, measured_batches):
    write_dataset("boolq", "validation", [boolq[0], boolq[1] | {"passage": "long " * 100}])
    with pytest.raises(InputError, match=r"Item 2 .*is 1 even.* too long"):
        uqnb.evaluate(tiny("learned"), "boolq", 2)
    assert not measured_batches


@pytest.mark.shipped
def test_shipped_records_are_complete_small_and_float32():
    store = Path(__file__).parents[1] / "results/records"
    manifests = list(store.glob("*/*/manifest.json"))
    assert manifests and sum(file.stat().st_size for file in store.rglob("*")) < 20e6
    for path in manifests:
        record = Record(store, json.loads(path.read_text())["key"])
        assert record.directory == path.parent and record.key["dtype"] == "float32"
        assert record.read_rows().id.is_unique


def test_rows_warns_when_dataset_copy_has_other_answers(lm, boolq, write_dataset, monkeypatch):
    uqnb.evaluate(lm, "boolq", 2)
    flipped = [row | {"answer": not row["answer"]} for row in boolq]
    monkeypatch.setenv("UQNB_DATA", str(write_dataset("boolq", "validation", flipped, directory="flipped")))
    with pytest.warns(UserWarning, match="copy of boolq differs"):
        uqnb.evaluate(lm, "boolq", 3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rows_ignores_rows_with_16_bit_logits(results, dtype):
    measurement = protocol.metrics(uqnb.Checkpoint("some/model", dtype=dtype), QUESTIONS, chat=False)
    legacy_key = {name: value for name, value in measurement.key.items() if name != "logits"}
    legacy_record = Record(results / "local/records", legacy_key)
    legacy_record.register_run("weights", {"versions": {"uqnb": "0.4.0"}})
    legacy_record.append_rows([{"id": item.id} for item in measurement.get_missing_items()])
    assert replace(measurement).count_missing_rows() == len(legacy_record.read_rows()) == len(QUESTIONS)
    assert uqnb.Checkpoint("a/b").get_record_key() == {"model": "a/b", "revision": "main", "dtype": "float32"}


def test_ask_rejects_policy_with_16_bit_logits():
    model, checkpoint = ScriptedModel(["oak"]), uqnb.Checkpoint("some/model", dtype="bfloat16")
    model.identity = Identity("some/model", {"revision": "main", "dtype": "bfloat16"})  # its key in 0.4.0
    policy = uqnb.calibrate(uqnb.ask(model, QUESTIONS), target_error=0.4)
    with pytest.raises(InputError, match="logit precision"):
        uqnb.ask(checkpoint, QUESTIONS, policy=policy)


def test_rows_accepts_think_block_only_if_thinking_is_requested(monkeypatch):
    model = FixedResponseModel("<think>Elm?</think> oak")
    with pytest.raises(ModelError, match="reasoning='thinking'"):
        protocol.metrics(model, QUESTIONS).rows()
    monkeypatch.setattr(Task, "is_thinking", True)
    assert set(protocol.metrics(model, QUESTIONS).rows().generation) == {model.text}


def test_rows_reports_progress_and_interruption_in_notebook(monkeypatch, capsys):
    model = FixedResponseModel("oak")
    model.identity, generate = Identity("fixed"), model.generate

    def generate_or_interrupt(prompts, *settings):
        if model.prompts:
            raise KeyboardInterrupt
        return generate(prompts, *settings)

    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    monkeypatch.setitem(vars(uqnb.measurement), "get_ipython", lambda: SimpleNamespace(kernel=None))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as raised:
        patch.setattr(model, "generate", generate_or_interrupt)
        protocol.metrics(model, QUESTIONS).rows()
    assert "Interrupted. 2 of 10 rows are saved. Run it again to resume.\n" in capsys.readouterr().err
    assert raised.value._render_traceback_() == []
    protocol.metrics(model, QUESTIONS).rows()
    assert "2/10" in capsys.readouterr().err
