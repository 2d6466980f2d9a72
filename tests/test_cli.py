"""Options that the commands convert, and pass to the Python functions."""

import json

import pytest
from typer.testing import CliRunner

from uqnb.cli import app, options
from uqnb.errors import InputError
from uqnb.models import Checkpoint


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def write_questions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "open.csv").write_text("question,answer\nWhat is the capital of France?,Paris\n")
    (tmp_path / "closed.csv").write_text("question,answer\nis the sky blue?,Yes\nis it red?,No\n")


@pytest.mark.parametrize("command", ["ask", "evaluate"])
def test_command_records_prompt_options_and_judge(tiny, results, command):
    arguments = [
        "--chat",
        "--reasoning=cot",
        "--max-new-tokens=3",
        r"--system-prompt=Be\nbrief.",
        r"--prompt=Q:\n{question}",
    ]
    invoke_command(command, tiny(), "open.csv", *arguments, "--judge", tiny(), *(["-k", 2] if command == "ask" else []))
    (manifest_path,) = results.glob(f"local/records/{'samples' if command == 'ask' else 'metrics'}/*/manifest.json")
    key = json.loads(manifest_path.read_text())["key"]
    assert (key["system_prompt"], key["max_new_tokens"], key["reasoning"]) == ("Be\nbrief.", 3, "cot")
    assert key["prompt"].startswith("Q:\n{question}")


def test_evaluate_command_saves_table_and_card_for_each_task(tiny, tmp_path):
    output = invoke_command("evaluate", tiny(), "open.csv", "--task", "closed.csv", "--output", "cards")
    cards = [json.loads((tmp_path / f"cards/card-{number}.json").read_text()) for number in (1, 2)]
    assert [(card["task"], card["n"]) for card in cards] == [("open.csv", 1), ("closed.csv", 2)]
    for text in (output, (tmp_path / "cards/card.md").read_text()):
        assert "open.csv" in text and "closed.csv" in text


def test_parse_options_separates_judge_from_model():
    model_options, settings = options.parse_options({"judge": "lab/judge", "device": "cpu", "dtype": "bfloat16"})
    assert (model_options, settings) == (
        {"device": "cpu", "dtype": "bfloat16"},
        {"judge": Checkpoint("lab/judge", device="cpu")},
    )
    with pytest.raises(InputError, match="--judge-base-url needs --judge"):
        options.parse_options({"judge_base_url": "URL"})


def test_score_responses_command_marks_undecided_grade(tmp_path):
    row = {"question": "Where?", "response": "Paris, on the Seine", "samples": ["Paris"] * 2, "answer": "Paris"}
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    with pytest.warns(UserWarning, match="undecided"):
        assert "  undecided\n" in invoke_command("score-responses", "log.jsonl")
