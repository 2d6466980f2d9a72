"""Cards from logs that lm-eval 0.4.13 wrote for Pythia-70M, on the tasks in lm_eval_logs/tasks."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import run_python
from typer.testing import CliRunner

import uqnb
from uqnb.cli import app
from uqnb.errors import InputError

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples/lm_eval"


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    """Copy both runs into the working directory, and return the path of each task's samples."""
    for directory in (EXAMPLE_DIRECTORY, Path(__file__).parent / "lm_eval_logs/output"):
        shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return {path.name.removeprefix("samples_quiz_").rpartition("_")[0]: path for path in Path().glob("samples_*")}


def read_reported_value(task, key):
    runs = [json.loads(path.read_text())["results"] for path in Path().glob("results_*.json")]
    return next(results[f"quiz_{task}"][key] for results in runs if f"quiz_{task}" in results)


def read_samples(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_samples(path, samples):
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def get_text(report):
    return " ".join(repr(report).split())


def test_load_lm_eval_report_matches_reported_metrics(logs):
    report = uqnb.load_lm_eval_report(EXAMPLE_DIRECTORY)
    values = report.summary["value"]
    assert values["forced_choice_em"] == pytest.approx(read_reported_value("mc", "acc,none"))
    assert values["forced_choice_em_per_character"] == pytest.approx(read_reported_value("mc", "acc_norm,none"))
    assert values["generation_em"] == pytest.approx(read_reported_value("gen", "exact_match,first-word"))
    assert values["gap"] == pytest.approx(values["forced_choice_em"] - values["generation_em"])
    # The loglikelihood task scored the gold answers on its own.
    gold_logprobs = [sample["perplexity"] for sample in read_samples(logs["loglikelihood"])]
    assert report.rows["gold_logprob"].tolist() == pytest.approx(gold_logprobs, abs=0.01)
    assert report.title == "EleutherAI/pythia-70m on quiz_mc and quiz_gen"
    assert "0-shot, no chat template, float32, lm-eval 0.4.13" in get_text(report)


@pytest.mark.parametrize(
    ("task", "get_gold_index"),
    [
        ("mc", lambda doc: doc["label"]),
        ("text_target", lambda doc: doc["label"]),
        ("digits", lambda doc: doc["choices"].index(doc["answer"])),
        ("contexts", lambda doc: doc["label"] % 2),
    ],
)
def test_load_lm_eval_report_finds_gold_choices(logs, task, get_gold_index):
    report = uqnb.load_lm_eval_report(logs[task])
    assert report.rows["gold_choice"].tolist() == [get_gold_index(row["doc"]) for row in read_samples(logs[task])]
    assert report.estimates["forced_choice_em"].value == pytest.approx(read_reported_value(task, "acc,none"))
    assert not report.estimates.keys() & {"generation_em", "gap"}
    assert pd.isna(report.estimates["choice_mass"].value) == (task == "contexts")
    assert len(report.save("card")) == 4


@pytest.mark.parametrize(("filter_name", "expected"), [("", "strict-match"), ("flexible-extract", "flexible-extract")])
def test_load_lm_eval_report_selects_filter(logs, filter_name, expected):
    report = uqnb.load_lm_eval_report(logs["filters"], filter_name=filter_name)
    expected_value = read_reported_value("filters", f"exact_match,{expected}")
    assert report.estimates["generation_em"].value == pytest.approx(expected_value)
    assert len(report.rows) == 9 and "gold_logprob" not in report.estimates
    assert f"33.3% under the filter “flexible-extract”. This card uses “{expected}”" in report.describe_settings()


def test_load_lm_eval_report_joins_on_documents(logs):
    """quiz_filters has 9 of the 12 documents, in reverse order, so its doc_id does not match quiz_mc's."""
    report = uqnb.load_lm_eval_report([logs["filters"], logs["mc"]])
    generations = {row["doc"]["question"]: row["resps"][0][0] for row in read_samples(logs["filters"])}
    shared_samples = read_samples(logs["mc"])[3:]
    assert report.rows["generation"].tolist() == [generations[row["doc"]["question"]] for row in shared_samples]
    assert report.rows["forced_choice_correct"].tolist() == [row["acc"] for row in shared_samples]
    assert "9 items" in get_text(report) and "quiz_mc (12 items" in get_text(report)


def test_load_lm_eval_report_pools_group(logs):
    report = uqnb.load_lm_eval_report([logs["digits"], logs["text_target"]])
    assert report.task == "quiz_group" and len(report.rows) == 16
    assert report.estimates["forced_choice_em"].value == pytest.approx(read_reported_value("group", "acc,none"))


def test_load_lm_eval_report_omits_unrecorded_settings(logs):
    text = get_text(uqnb.load_lm_eval_report([logs[task].rename(f"{task}.jsonl") for task in ("mc", "gen")]))
    assert '"max_gen_toks": 6' in text
    assert not [word for word in ("pythia", "shot", "template", "float32", "Greedy", "uqnb evaluate") if word in text]


def test_load_lm_eval_report_hides_model_directory_and_arguments(logs):
    for path in Path().glob("results_*.json"):
        results = json.loads(path.read_text()) | {"model_name": "/tmp/scratch/tuned"}
        results["config"]["model_args"]["token"] = "private-value"
        path.write_text(json.dumps(results))
    report = uqnb.load_lm_eval_report(logs["mc"])
    assert report.model == "tuned"
    assert not any(word in path.read_text() for path in report.save("card") for word in ("scratch", "private-value"))


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        (["mc", "digits"], {}, "at most one multiple-choice task.*samples_quiz_mc"),
        (["digits", "gen"], {}, "no document in common"),
        (["loglikelihood"], {}, "line 1: the task's output_type"),
        (["filters"], {"filter_name": "flexible"}, "Did you mean 'flexible-extract'"),
        (["gen"], {"metric": "bleu"}, "line 1: the metric 'bleu'"),
        (["mc"], {"metric": "acc_norm"}, "apply to a generative task"),
        ([], {}, "--log_samples"),
    ],
)
def test_load_lm_eval_report_rejects_arguments(logs, tasks, options, message):
    with pytest.raises(InputError, match=message):
        uqnb.load_lm_eval_report([logs[task] for task in tasks], **options)


def test_load_lm_eval_report_rejects_two_models(logs):
    path = max(Path().glob("results_*.json"))
    path.write_text(path.read_text().replace("pythia-70m", "pythia-160m"))
    with pytest.raises(InputError, match="different models"):
        uqnb.load_lm_eval_report([logs["mc"], logs["filters"]])


def test_load_lm_eval_report_rejects_truncated_log(logs):
    write_samples(logs["mc"], read_samples(logs["mc"])[:7])
    with pytest.raises(InputError, match="its results file has 0.7500"):
        uqnb.load_lm_eval_report(logs["mc"])


@pytest.mark.parametrize(
    "edit_sample",
    [
        lambda sample: json.dumps(sample)[:90],
        lambda sample: "[1, 2]",
        lambda sample: json.dumps({"question": "Why?"}),
        lambda sample: json.dumps(sample | {"arguments": {}}),
        lambda sample: json.dumps(sample | {"filtered_resps": sample["filtered_resps"][:2]}),
        lambda sample: json.dumps(sample | {"filtered_resps": [["nan", "False"]] * 3}),
        lambda sample: json.dumps(sample | {"acc": 0.5}),
        lambda sample: json.dumps(sample | {"target": "[0, 1]"}),
        lambda sample: json.dumps(sample | {"doc_id": 0}),
    ],
)
def test_load_lm_eval_report_names_malformed_line(logs, edit_sample):
    lines = logs["mc"].read_text().splitlines()
    lines[2] = edit_sample(json.loads(lines[2]))
    logs["mc"].write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"\A{logs['mc']}, line 3\b[^\n]{{10,200}}\Z"):
        uqnb.load_lm_eval_report(logs["mc"])


def test_import_lm_eval_command_saves_card(logs):
    arguments = ["import-lm-eval", str(logs["mc"]), str(logs["filters"]), "--filter=flexible-extract", "--output=card"]
    assert "Forced-choice EM" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    card = json.loads(Path("card/card.json").read_text())
    assert card["metrics"]["generation_em"]["value"] == pytest.approx(1 / 3)
    assert len(pd.read_csv("card/rows.csv")) == 9


def test_log_functions_import_no_model_library():
    code = f"""
import sys, uqnb
repr(uqnb.load_lm_eval_report({str(EXAMPLE_DIRECTORY)!r}))
uqnb.score_responses({str(EXAMPLE_DIRECTORY.parent / "responses.jsonl")!r})
assert not sys.modules.keys() & {{"torch", "transformers"}}
"""
    process = run_python("-c", code)
    assert process.returncode == 0, process.stderr
