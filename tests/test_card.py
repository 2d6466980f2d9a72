"""The evaluation card and the comparison of several models."""

import json
import shlex
import shutil
from html.parser import HTMLParser
from unittest.mock import Mock

import matplotlib
import numpy as np
import pandas as pd
import pytest
import tiny_models
from commands import run_command
from mocks import FixedResponseModel
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import uqnb
from uqnb import protocol, stats
from uqnb.supplement.site import MarkdownRenderer

MARKUP_TEXT = "<b>$a_1$ \\x &\x1b[1m *y*"


class ParsedHTML(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def build_yes_no_rows(yes_count, no_count):
    answers = ["yes"] * yes_count + ["no"] * no_count
    return pd.DataFrame({"question": [f"Q{index}?" for index in range(len(answers))], "answer": answers})


def get_text(card):
    return " ".join(repr(card).split())


def test_card_escapes_user_text_in_every_format():
    rows = [{"question": MARKUP_TEXT, "choices": ["<i>", "=1+1+1"], "answer": "<i>"}]
    report = uqnb.evaluate(FixedResponseModel(MARKUP_TEXT), rows, prompt="<u>{question}")
    for html in (report.to_html(), MarkdownRenderer("docs", {}).render_markdown(report.to_markdown())):
        page = ParsedHTML(html)
        assert not page.tags & {"b", "i", "u", "em", "math"} and MARKUP_TEXT.replace("\x1b", r"\x1b") in page.text
    assert "\x1b" not in repr(report)
    assert r"$<$b$>$\$a\_1\$ \textbackslash{}x \&" in report.to_latex()


@pytest.mark.parametrize(
    ("logprobs", "expected"),
    [
        ({" Yes": -1, " No": -3}, "no evidence of hidden knowledge"),
        ({" Yes": -3, " No": -1}, "significantly below the majority baseline, by 60.0 points"),
    ],
)
def test_card_interpretation_follows_estimates(logprobs, expected):
    report = uqnb.evaluate(FixedResponseModel(" Hm", logprobs), build_yes_no_rows(40, 10))
    assert expected in report.to_dict()["reading"]


@pytest.mark.parametrize(
    ("grading", "parser", "prediction"),
    [(None, "first word", "Yes"), ("default", "choice", "Yes"), ("exact", "first line", "Yes, it is")],
)
def test_card_names_parser_that_graded_generations(boolq, grading, parser, prediction):
    report = uqnb.evaluate(FixedResponseModel(" Yes, it is"), "boolq", 1, grading=grading)
    assert report.rows.prediction.tolist() == [prediction]
    assert f"the parser is “{parser}”" in get_text(report) and "1 item, zero-shot" in get_text(report)


def test_card_command_reproduces_report(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(tiny(), tmp_path / "runs/last")
    (file := tmp_path / "내 quiz.csv").write_text("Text;Gold\n=1+1;two\nB?;one\nC?;one")
    options = {"columns": {"question": "Text", "answer": "Gold"}, "choices": ["one", "two"], "examples": 1}
    options |= {"max_new_tokens": 4}
    report = uqnb.evaluate(model, file, prompt="It's \\neq {question}\nA:", confidence=0.9, chat=True, **options)
    output_directory = tmp_path / "out"
    process = run_command(*shlex.split(report.to_dict()["command"])[1:], "--output", output_directory)
    assert process.returncode == 0, process.stderr
    assert str(tmp_path) not in report.to_latex().replace("\\", "")
    assert json.loads((output_directory / "card.json").read_text()) == json.loads(json.dumps(report.to_dict()))
    assert {path.suffix for path in output_directory.glob("card.*")} == {".html", ".md", ".tex", ".json"}
    assert pd.read_csv(output_directory / "rows.csv").question.tolist() == ["'=1+1", "C?"]
    assert "exists" in run_command("evaluate", tiny(), file, "--output", output_directory).stderr


def test_card_command_of_grid_report_includes_options(boolq):
    grid = protocol.Grid.of({("a", 1): FixedResponseModel("")}, "boolq", 2, reasoning="cot", max_new_tokens=3)
    command = grid.reports()["a", 1].to_dict()["command"]
    assert command == "uqnb evaluate MODEL boolq -n 2 --max-new-tokens 3 --reasoning cot"


def test_card_command_keeps_dtype_of_each_model(tiny, boolq):
    comparison = uqnb.evaluate([tiny(), uqnb.Checkpoint(str(tiny()), dtype="float64")], "boolq", 1, chat=False)
    first, second = repr(comparison).splitlines()[-1].split(" && ")
    assert second == f"{first} --dtype float64"


def test_card_command_keeps_path_and_options_of_loaded_model(tiny, tmp_path, monkeypatch, boolq):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(), tmp_path / "runs/last")
    models = [
        uqnb.load_model("runs/last", trust_remote_code=True),
        uqnb.Checkpoint("runs/last", trust_remote_code=True),
    ]
    (command,) = {uqnb.evaluate(model, "boolq", 1, chat=False).to_dict()["command"] for model in models}
    assert command == "uqnb evaluate runs/last boolq -n 1 --no-chat --trust-remote-code"


def test_card_gives_choice_mass_and_counts_ties_and_truncated_generations():
    rows = {
        "generation_correct": [True, False],
        "cut_off": [False, True],
        "choice_logprobs": np.log([[0.1, 0.1], [0.5, 0.1]]).tolist(),
        "gold_choice": [0, 0],
        "gold_logprob": np.log([0.1, 0.5]),
    }
    report = protocol.Report(pd.DataFrame(rows))
    assert report.estimates["choice_mass"].value == pytest.approx(0.4)
    assert all(text in get_text(report) for text in ("on the choices 40.0%", "Ties: 1.", "truncated 1 generation."))
    diagnostics = protocol.Comparison([report]).build_sections()["Metrics, with 95% confidence intervals"][2]
    assert diagnostics.iloc[0, 1:].to_dict() == {"Mass on the choices": "40.0%", "Ties": "1", "Truncated": "1"}


def test_report_without_generations_keeps_given_forced_choice():
    rows = {"choice_logprobs": [[-1, -1]], "gold_choice": [0], "gold_logprob": [-1], "forced_choice": [0]}
    report = protocol.Report(pd.DataFrame(rows))
    assert report.estimates["forced_choice_em"].value == report.tie_count == 1 and "gap" not in report.estimates
    assert all("no generations" in card.to_html() for card in (report, protocol.Comparison([report, report])))


METALS = [{"question": "Which metal?", "answer": answer} for answer in ("tin", "lead")]


def test_evaluate_reports_undecided_answers_in_rows_cards_and_tables():
    models = [FixedResponseModel(" Avoid tin"), FixedResponseModel(" tin")]
    with pytest.warns(UserWarning, match="1 of 2 answers is undecided"):
        comparison = uqnb.evaluate(models, METALS)
    report = comparison.reports[0]
    assert report.examples.undecided.tolist() == [True, False] and report.to_dict()["undecided"] == 1
    assert report.summary.value[["generation_em", "generation_em_upper"]].tolist() == [0, 0.5]
    assert "accuracy would be 0.50" in get_text(report) and "EM if those were correct" in get_text(comparison)
    grid = protocol.Grid.of({("a", 1): models[0]}, METALS)
    assert str(grid.table(grid.reports())["Undecided"][0]).startswith("0.50")


def test_evaluate_judge_decides_rows_that_rule_did_not_pass(boolq):
    judge = FixedResponseModel("", {" Right": 0, " Wrong": -20})
    report = uqnb.evaluate(FixedResponseModel(" Pewter's tin"), METALS[:1], judge=judge)
    assert report.rows[["generation_correct", "undecided"]].to_numpy().tolist() == [[True, False]]
    assert "by the judge FixedResponseModel" in get_text(report) and "--judge MODEL" in report.to_dict()["command"]
    # A generation that clearly gives the other choice is not the judge's to pass.
    for text, expected in [(" No", [False, True]), (" Indeed", [True, True])]:
        assert (
            uqnb.evaluate(FixedResponseModel(text), "boolq", 2, judge=judge).rows.generation_correct.tolist()
            == expected
        )


def test_evaluate_tabulates_models_by_tasks(tmp_path):
    models = [FixedResponseModel(" tin"), FixedResponseModel(" Yes")]
    result = uqnb.evaluate(models, [METALS, build_yes_no_rows(3, 1)])
    table = result.table.query("Metric == 'Generation EM'").iloc[:, 2:]
    assert list(table) == ["your questions (1)", "your questions (2)"]
    assert table.map(lambda cell: cell.split()[0]).to_numpy().tolist() == [["50.0%", "0.0%"], ["0.0%", "75.0%"]]
    assert result.summary.value.xs("generation_em", level="metric").tolist() == [0.5, 0, 0, 0.75]
    assert all("2 models on 2 tasks" in path.read_text() for path in result.save(tmp_path / "table")[:3])


def test_evaluate_loads_checkpoint_once_for_several_tasks(tiny, boolq, monkeypatch):
    load_checkpoint = Mock(wraps=uqnb.models.load_checkpoint)
    monkeypatch.setattr("uqnb.models.load_checkpoint", load_checkpoint)
    for _ in range(2):
        result = uqnb.evaluate(tiny(), ["boolq", METALS], 2, max_new_tokens=2)
    assert [report.task for report in result.reports] == ["boolq", "your questions"] and load_checkpoint.call_count == 1


def test_card_plot_shows_estimates_and_majority_baseline():
    report = uqnb.evaluate(FixedResponseModel(" No", {" Yes": -1, " No": -3}), build_yes_no_rows(3, 1))
    generation, forced_choice, logprob = report.build_sections()["Metrics"][0].build_figure().axes
    for axes, metric, value in [(generation, "generation_em", 0.25), (forced_choice, "forced_choice_em", 0.75)]:
        assert [line.get_xdata()[0] for line in axes.lines] == [value, 0.75] and axes.get_xlim() == (0, 1)
        assert axes.collections[0].get_segments()[0][:, 0].tolist() == list(report.estimates[metric][1:3])
    assert [line.get_xdata()[0] for line in logprob.lines] == [-1.5]
    assert "<svg" in report.to_html() and "svg" not in report.to_markdown() + report.to_latex() + repr(report)


@pytest.mark.filterwarnings("error")
def test_card_plot_escapes_model_names_and_ignores_matplotlib_style():
    rows = pd.DataFrame({"generation_correct": [True, False]})
    comparison = protocol.Comparison([protocol.Report(rows, name) for name in ("<b>$a_$", "모델")])
    html = comparison.to_html()
    plot = ParsedHTML(html[html.index("<svg") : html.index("</svg>")])
    assert "<b>$a_$" in plot.text and "모델" in plot.text and not plot.tags & {"b", "style"}
    with matplotlib.rc_context({"lines.linewidth": 9, "font.family": "serif"}):
        assert comparison.to_html() == html
    assert "There is no decoupling score" in html


def test_comparison_excludes_duplicate_model(tmp_path, boolq):
    seeds = {"a": 1, "b": 2, "c": 1}
    directories = [tiny_models.save_model("grouped", tmp_path / name, seed) for name, seed in seeds.items()]
    comparison = uqnb.evaluate(directories, "boolq", 3, chat=False)
    assert "c is excluded as a duplicate of a" in repr(comparison)
    assert comparison.to_dict()["decoupling"]["gold_logprob"]["flag"] == "undefined"
    assert json.loads(comparison.save(tmp_path / "card")[-1].read_text())["reports"][1]["model"] == "b"


def test_decoupling_equals_one_minus_spearman():
    rng = np.random.default_rng(0)

    def simulate_report(accuracy, mean_logprob):
        rows = {
            "id": range(400),
            "generation_correct": rng.random(400) < accuracy,
            "gold_logprob": rng.normal(mean_logprob, 1, 400),
        }
        return protocol.Report(pd.DataFrame(rows))

    accuracies, mean_logprobs = [0.1, 0.3, 0.5, 0.7, 0.9], [-3, -1, -2, -5, -4]
    result = protocol.decoupling(list(map(simulate_report, accuracies, mean_logprobs, strict=True)), "gold_logprob")
    assert result.score[:3] == pytest.approx([1 - spearmanr(accuracies, mean_logprobs).statistic] * 3)
    assert result.flag == "flagged"
    assert "unsettled" in protocol.decoupling([simulate_report(0.5, 0) for _ in range(5)], "gold_logprob").flag


def test_auroc_matches_scikit_learn_with_ties():
    scores, is_positive = np.random.default_rng(0).integers([[5], [2]], size=(2, 200))
    assert stats.auroc(scores, is_positive).value == pytest.approx(roc_auc_score(is_positive, scores))
