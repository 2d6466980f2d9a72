"""`make verify`, on records of a tiny model."""

import json

import pandas as pd
import pytest

import uqnb
from uqnb import epistemic
from uqnb.errors import UqnbError
from uqnb.execution.jobs import measure_notebooks
from uqnb.execution.verification import verify_record, verify_records

MEASUREMENTS = """
from uqnb import epistemic, protocol
reports = protocol.metrics(model, "boolq", 3, top_tokens=5)
others = epistemic.sampling(model, ["Why?"], k=3), epistemic.repetition(model, [("Why?", "a", "b")], 1)
"""


@pytest.fixture
def source(write_notebook, tiny, boolq):
    measure_notebooks([path := write_notebook(f"model = {str(tiny())!r}", measurements=MEASUREMENTS)])
    return path


def test_verify_records_passes_true_rows_and_fails_altered_rows(source, results, capsys):
    verify_records([source])
    assert "All 3 records are verified" in capsys.readouterr().out
    for kind, column, alter in [
        ("metrics", "gold_logprob", lambda value: value + 0.05),
        ("metrics", "gold_logprob", lambda value: float("nan")),
        ("metrics", "generation", lambda text: " Yes"),
        ("metrics", "generation_correct", lambda is_correct: not is_correct),
        ("metrics", "top_tokens", lambda tokens: ["Yes!", *tokens[1:]]),
        ("metrics", "choice_logprobs", lambda values: values[::-1]),
        ("samples", "strings", lambda strings: ["Paris", *strings[1:]]),
        ("samples", "conditional_logprobs", lambda table: [row * 1.1 for row in table]),
        ("curves", "second_logprob", lambda value: value - 1),
    ]:
        (path,) = results.glob(f"records/{kind}/*/rows.parquet")
        original, rows = path.read_bytes(), pd.read_parquet(path)
        rows.assign(**{column: [alter(value) for value in rows[column]]}).to_parquet(path)
        with pytest.raises(UqnbError, match="1 of the 1 records"):
            verify_records([source], only=kind)
        assert "FAILED: in row" in capsys.readouterr().out, column
        path.write_bytes(original)


def test_verify_records_recomputes_saved_grades(write_notebook, tiny, write_dataset, results, monkeypatch, capsys):
    choices = {"label": ["1", "2"], "text": ["red", "blue"]}
    write_dataset("arc_easy", "test", [{"question": f"Q{i}?", "choices": choices, "answerKey": "2"} for i in range(4)])
    code = "from uqnb import protocol\narc = protocol.metrics(model, 'arc_easy', 4)"
    measure_notebooks([source := write_notebook(f"model = {str(tiny())!r}", measurements=code)])
    with monkeypatch.context() as patch:
        patch.setenv("UQNB_DATA", "nowhere")
        assert uqnb.evaluate(tiny(), "arc_easy", 4).rows.graded_by.tolist() == ["default 2"] * 4
    verify_records([source])
    (path,) = results.glob("records/*/*/grades/*.parquet")
    pd.read_parquet(path).assign(generation_correct=True).to_parquet(path)
    with pytest.raises(UqnbError):
        verify_records([source])
    assert "generation_correct is True" in capsys.readouterr().out


def test_verify_records_fails_records_that_cannot_be_checked(
    write_notebook, tiny, results, boolq, write_dataset, monkeypatch, capsys
):
    write_dataset("gsm8k", "test", [{"question": f"Q{i}?", "answer": f"#### {i}"} for i in range(2)])
    code = f"{MEASUREMENTS}arithmetic = protocol.metrics(model, 'gsm8k', 2)"
    measure_notebooks([source := write_notebook(f"model = {str(tiny())!r}", measurements=code)])
    (manifest_path,) = results.glob("records/curves/*/manifest.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"weights": "other"}))
    source.write_text(source.read_text().replace("k=3", "k=4"))
    monkeypatch.setenv("UQNB_DATA", str(write_dataset("boolq", "validation", boolq[:-1], directory="shorter")))
    with pytest.raises(UqnbError, match="4 of the 4 records"):
        verify_records([source])
    output = capsys.readouterr().out
    for reason in ("weights are not", "no notebook", "your copy of boolq is not", "NOT CHECKED: UQNB_DATA"):
        assert reason in output


def test_verify_record_raises_when_all_rows_are_argmax_ties(lm, monkeypatch):
    (measurement := epistemic.sampling(lm, ["Why?"], k=2)).rows()
    measurement.records.reverse()  # Verification reads the first record, and this row is in the local one.
    record = measurement.records[0]
    record.read_rows().assign(greedy="other").to_parquet(record.directory / "rows.parquet")
    monkeypatch.setattr(lm, "margin", lambda *texts: 1e-5)
    with pytest.raises(UqnbError, match="no row that could be compared"):
        verify_record([measurement], lm, 1, 0)


def test_margin_compares_first_differing_tokens(lm):
    (_, best), (_, second) = lm.next_tokens(["The capital of"], 2)[0]
    assert lm.margin("The", " capital of France", " capital of Paris") == pytest.approx(best - second, abs=1e-4)
