"""Scores of logged responses."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mocks import FixedResponseModel
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import uqnb
from uqnb import epistemic, plots
from uqnb.cli import app
from uqnb.errors import InputError

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/responses.jsonl"
ROW = {
    "question": "What is the capital of France?",
    "response": "Lyon.",
    "samples": ["Paris", "paris.", "Paris", "Lyon"],
}


def build_log(row_count=300):
    """Return a log in which a response is correct if most of its 10 samples agree with it."""
    return [
        {
            "question": f"Which city has the code {index}?",
            "response": "Oslo",
            "samples": ["Oslo"] * count + ["Rome"] * (10 - count),
            "answer": "Oslo" if count > 5 else "Rome",
        }
        for index, count in enumerate(np.random.default_rng(0).integers(0, 11, row_count))
    ]


def test_score_responses_keeps_response_that_samples_contradict():
    scored = uqnb.score_responses([ROW | {"answer": "Paris", "user": "u1"}])
    row = scored.iloc[0]
    assert (row["response"], row["user"], row["correct"], row["clusters"]) == ("Lyon.", "u1", False, 2)
    assert [row["agreement"], row["doubt"], row["se"]] == pytest.approx([1 / 4, -math.log(1.5 / 5), entropy([3, 1])])
    assert not {"mi", "t0", "sv", "mass", "se_response"} & set(scored)


def test_score_responses_counts_each_distinct_logprob_once():
    row = uqnb.score_responses([ROW | {"logprobs": np.log([0.5, 0.1, 0.5, 0.2]).tolist()}]).iloc[0]
    assert [row["se"], row["mass"], row["agreement"]] == pytest.approx([entropy([0.6, 0.2]), 0.8, 1 / 4])


@pytest.mark.parametrize("response", ["", None, "I don't know.", "<think>Perhaps Paris"])
def test_score_responses_gives_blank_response_infinite_doubt(response):
    scored = uqnb.score_responses([ROW | {"response": response, "samples": ["", ""]}, ROW | {"samples": ["", "Lyon"]}])
    assert scored["doubt"][0] == scored["se"][0] == math.inf and scored["agreement"].tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("template", "reasoning"),
    [
        ("<think>Lyon or Paris?</think>\n{}", None),
        ("Let me see.\nFinal answer: {}", None),
        ("Sure!\n{}\nAnything else?", None),
        ("Let me see.\n{}", "cot"),
        ("{}\nAnything else?", "off"),
    ],
)
def test_score_responses_compares_answers_and_not_boilerplate(template, reasoning):
    samples = [template.format(city) for city in ("Paris", "Paris", "Paris", "Lyon")]
    scored = uqnb.score_responses([ROW | {"response": samples[3], "samples": samples}], reasoning=reasoning)
    assert scored["agreement"][0] == 1 / 4 and scored["response"][0] == samples[3]


def test_score_responses_grades_only_rows_with_answers():
    scored = uqnb.score_responses([ROW, ROW | {"answer": "Lyon"}])
    assert scored["correct"].isna().tolist() == [True, False] and scored["correct"][1]
    assert "correct" not in uqnb.score_responses([ROW])


def test_score_responses_lets_judge_decide_undecided_rows():
    class AcceptingJudge(FixedResponseModel):
        def score(self, pairs, stop=None):
            return np.array([0.0 if text.strip() in ("Right", "Correct", "Yes") else -9.0 for _, text in pairs])

    log = [ROW | {"response": "Paris, on the Seine", "answer": "Paris"}]
    with pytest.warns(UserWarning, match="judge"):
        assert uqnb.score_responses(log)["undecided"].all()
    scored = uqnb.score_responses(log, judge=AcceptingJudge(""))
    assert scored["correct"].all() and not scored["undecided"].any()


def test_score_responses_feeds_calibrate_and_precision_recall():
    scored = uqnb.score_responses(build_log())
    policy = uqnb.calibrate(scored)
    assert policy.answered >= scored["correct"].sum() and policy.errors <= 0.1 * policy.answered
    assert "default rule" in str(policy)
    new_rows = uqnb.score_responses([ROW | {"samples": [city] * 10} for city in ("Lyon", "Paris")])
    assert policy.abstains(new_rows).tolist() == [False, True]
    with pytest.raises(InputError, match="names no model"):
        uqnb.ask(FixedResponseModel("Oslo"), ["Why?"], policy=policy)

    expected_auroc = roc_auc_score(~scored["correct"], scored["se"])
    assert epistemic.precision_recall(scored, "se").auroc.value == pytest.approx(expected_auroc)
    figure = plots.precision_recall(epistemic.precision_recall_table({"log": scored}))
    assert {"Doubt", "S.E."} <= {line.get_label() for line in figure.axes[0].lines}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_score_responses_reads_other_formats_and_headers(tmp_path, suffix):
    log = pd.DataFrame([ROW | {"samples": ["a|b", "", "Lyon", "Paris " * 60], "logprobs": [-1.0, -2.0, -3.0, -4.0]}])
    getattr(log.rename(columns={"response": "Output", "samples": "Samples"}), f"to_{suffix}")(
        path := tmp_path / f"log.{suffix}"
    )
    scored = uqnb.score_responses(path, columns={"response": "output"})
    columns = ["response", "agreement", "doubt", "se", "mass"]
    pd.testing.assert_frame_equal(scored[columns], uqnb.score_responses(log)[columns])
    assert "mass" not in uqnb.score_responses(log, columns=["logprobs="])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"response": ["Lyon"]}, "the response"),
        ({"samples": "Paris"}, "at least 2"),
        ({"samples": None}, "at least 2"),
        ({"samples": [{"content": "Paris"}] * 4}, "text or a list"),
        ({"logprobs": [-1]}, "each of the 4 samples"),
        ({"logprobs": [0.5] * 4}, "at most 0"),
        ({"logprobs": ["low"] * 4}, "logprobs must"),
        ({"logprobs": None}, "logprobs must"),
    ],
)
def test_score_responses_names_malformed_line(tmp_path, changes, message):
    row = ROW | {"logprobs": [-1] * 4}
    (tmp_path / "log.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | changes)}")
    with pytest.raises(InputError, match=rf"log.jsonl, line 2: [^\n]*{message}[^\n]*\Z"):
        uqnb.score_responses(tmp_path / "log.jsonl")


def test_score_responses_names_missing_column():
    with pytest.raises(InputError, match="no 'samples' column"):
        uqnb.score_responses([{"question": "Why?", "response": "Because"}])


def test_score_responses_command_saves_table_that_calibrate_reads(tmp_path):
    log = pd.DataFrame(build_log())
    log.to_parquet(tmp_path / "log.parquet")
    arguments = ["score-responses", str(tmp_path / "log.parquet"), "--output", str(tmp_path / "scores.csv")]
    assert "all 300 responses" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert uqnb.calibrate(tmp_path / "scores.csv") == uqnb.calibrate(uqnb.score_responses(log))


def test_score_responses_command_prints_most_uncertain_first(results):
    output = CliRunner().invoke(app, ["score-responses", str(EXAMPLE_PATH)], catch_exceptions=False).stdout
    assert output.startswith("Which river flows through Łódź?\n  The Vistula\n  Doubt 2.485")
    assert len(pd.read_csv(*results.glob("local/scores/*/scores.csv"))) == 6
