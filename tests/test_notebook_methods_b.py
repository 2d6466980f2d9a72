"""The methods that paper B's notebooks define, against known values and the package's own formulas."""

import re
from statistics import NormalDist
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
from mocks import FixedResponseModel
from notebook_cells import NOTEBOOK_DIRECTORY, load_tagged_cells
from scipy.stats import spearmanr

from uqnb import data, models, plots, protocol
from uqnb.measurement import Measurement
from uqnb.parameters import read_defaults

pytestmark = pytest.mark.shipped
CONFIDENCE = 0.9  # not the default, so that a method which ignores the parameter fails


def load_methods(number, **variables):
    return load_tagged_cells(number, confidence=CONFIDENCE, **variables)


def build_report(generation_rate, mean_logprob, seed, item_count=200):
    """Build the report of a model on a yes-or-no task, from random rows."""
    rng = np.random.default_rng(seed)
    choice_logprobs = rng.normal(mean_logprob, 1, (item_count, 2))
    gold_choice = (np.arange(item_count) % 3 == 0).astype(int)
    is_correct = rng.random(item_count) < generation_rate
    rows = {
        "id": [f"item {index}" for index in range(item_count)],
        "generation_correct": is_correct,
        "rule": np.where(is_correct | (rng.random(item_count) < 0.5), "first word", "none"),
        "choice_logprobs": list(choice_logprobs),
        "gold_choice": gold_choice,
        "gold_logprob": choice_logprobs[np.arange(item_count), gold_choice],
        "forced_choice": choice_logprobs.argmax(1),
        "forced_choice_correct": choice_logprobs.argmax(1) == gold_choice,
    }
    return protocol.Report(pd.DataFrame(rows), choices=("Yes", "No"), confidence=CONFIDENCE)


@pytest.mark.parametrize("number", ["03", "04", "11"])
def test_estimate_metrics_matches_report(number):
    report = build_report(0.3, -2, seed=0)
    estimates = load_methods(number).estimate_metrics(report.rows).rename({"first_choice": "chose_yes"})
    assert {"generation_em", "forced_choice_em", "gold_logprob"} <= set(estimates.index)
    assert estimates.to_dict() == {metric: report.estimates[metric] for metric in estimates.index}


def test_estimate_gap_matches_newcombe_example():
    """Newcombe (1998), Statistics in Medicine 17, 2635-2650: method 10 for the cell counts 36, 12, 2, 0."""
    grades = [(True, True)] * 36 + [(True, False)] * 12 + [(False, True)] * 2
    rows = pd.DataFrame(grades, columns=["forced_choice_correct", "generation_correct"])
    gap = load_tagged_cells("03", confidence=0.95).estimate_gap(rows)
    assert gap[:3] == pytest.approx([0.2, 0.0569, 0.3404], abs=1e-4)


def test_estimate_gap_follows_compute_item_gaps():
    methods, rows = load_methods("03"), build_report(0.2, -2, seed=0).rows
    gap = methods.estimate_gap(rows)
    methods.estimate_gap.__globals__["compute_item_gaps"] = lambda rows: -methods.compute_item_gaps(rows)
    assert gap.sign == 1
    assert methods.estimate_gap(rows)[:3] == pytest.approx([-gap.value, -gap.high, -gap.low])


@pytest.mark.parametrize(("rules", "expected"), [(["none", "first word", "first word"], 0.5), (["none"] * 3, np.nan)])
def test_estimate_parsed_gap_excludes_unparsed_rows(rules, expected):
    rows = pd.DataFrame({"rule": rules, "forced_choice_correct": True, "generation_correct": [False, False, True]})
    estimates = load_methods("03").estimate_parsed_gap(rows)
    assert estimates["Gap"].value == pytest.approx(2 / 3)
    assert estimates["Gap among the parsed"].value == pytest.approx(expected, nan_ok=True)


def test_estimate_change_pairs_items_by_id():
    before = pd.DataFrame({"id": list("abcx"), "gold_logprob": [-1, -10, -20, -99], "generation_correct": False})
    after = pd.DataFrame({"id": list("cba"), "gold_logprob": [-17, -8, 0], "generation_correct": [True, False, False]})
    change = load_methods("04").estimate_change(before, after)
    assert change["gold_logprob"].value == 2 and 1 <= change["gold_logprob"].low < change["gold_logprob"].high <= 3
    assert change["generation_em"].value == pytest.approx(1 / 3)


def test_compute_block_means_uses_only_evaluated_answers():
    """Item "c" is a donor that was not evaluated, and item "d" has no other answer in its block."""
    donors = [["a", "b", "c"], ["a", "b", "c"], ["d"]]
    rows = pd.DataFrame({"id": list("abd"), "donors": donors, "logprobs": [[-1, -4, -50], [-6, -3, -50], [-9]]})
    methods = load_methods("04")
    block_means = methods.compute_block_means(rows)
    assert block_means.to_dict("records") == [{"gold": -2, "shuffled": -5}]
    assert methods.estimate_gold_advantage(block_means)["Gold minus shuffled"].value == 3


def test_shuffled_answers_scores_blocks_of_equal_length(write_dataset):
    golds = [1, 20, 3, 40, 5]
    write_dataset("gsm8k", "test", [{"question": f"Q{gold}?", "answer": f"#### {gold}"} for gold in golds])
    parameters = read_defaults(nbformat.read(NOTEBOOK_DIRECTORY / "04_gsm8k_ladder.ipynb", 4).cells[1].source)
    experiment = load_tagged_cells("04", tag="measurements", **parameters).ShuffledAnswers()
    experiment.block_size = 2
    model = models.resolve_model(FixedResponseModel("", {f" {gold}": -gold for gold in golds}))
    dataset = data.BenchmarkSubset(data.BENCHMARKS["gsm8k"]).take_first(5)

    rows = Measurement(experiment, model, dataset).rows()
    assert rows.logprobs.map(list).tolist() == [[-1, -3], [-20, -40], [-1, -3], [-20, -40], [-5]]
    assert all(row.id in row.donors for row in rows.itertuples())

    stored_row = {"donors": rows.id[[0, 4]].to_numpy()}  # as `make verify` passes it
    assert experiment.measure_items(model, dataset.get_items()[:1], [stored_row])[0]["logprobs"] == [-1, -5]


def test_compute_extra_time_is_relative_to_generation():
    timings = pd.DataFrame({"generation_seconds": [4.0], "all_seconds": [5.0]})
    assert load_methods("08").compute_extra_time(timings).tolist() == [0.25]


def test_compute_decoupling_is_one_minus_spearman_with_ties():
    first, second = [1, 2, 2, 4, 5], [3, 1, 2, 2, 9]
    expected = 1 - spearmanr(first, second).statistic
    assert load_methods("09").compute_decoupling(first, second) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rates", "mean_logprobs", "flag"),
    [
        ([0.1, 0.3, 0.5, 0.7, 0.9], [-5, -4, -3, -2, -1], "not flagged"),
        ([0.1, 0.3, 0.5, 0.7, 0.9], [-3, -1, -2, -5, -4], "flagged"),
        ([0.5] * 5, [-2] * 5, "flagged, but unsettled"),
        ([0] * 5, [-5, -4, -3, -2, -1], "undefined"),
    ],
)
def test_estimate_decoupling_matches_package(rates, mean_logprobs, flag):
    reports = list(map(build_report, rates, mean_logprobs, range(5), strict=True))
    generation = np.column_stack([report.rows.generation_correct for report in reports])
    logprobs = np.column_stack([report.rows.gold_logprob for report in reports])
    methods, expected = load_methods("09"), protocol.decoupling(reports, "gold_logprob", CONFIDENCE)
    score, _ = methods.estimate_decoupling(generation, logprobs)
    assert score[:3] == pytest.approx(expected.score[:3], nan_ok=True)
    assert methods.describe_flag(score) == expected.flag == flag


@pytest.mark.parametrize(("last_value", "fall", "sign"), [(-3.5, 0.5, 1), (-3.1, 0.1, 0), (-2, 0, 0)])
def test_estimate_fall_is_significant_only_beyond_combined_interval(last_value, fall, sign):
    values = np.array([-5, -3, last_value])
    points = pd.DataFrame({"step": [1, 2, 3], "value": values, "low": values - 0.1, "high": values + 0.1})
    estimate = load_methods("09").estimate_fall(points)["Fall to the end"]
    assert estimate.value == pytest.approx(fall) and estimate.sign == sign


def test_convert_published_transforms_perplexity_and_standard_errors():
    row = {"size": "70m", "step": 1, "lambada_acc": 0.5, "lambada_acc_stderr": 0.01}
    results = pd.DataFrame([row | {"lambada_ppl": np.e**2, "lambada_ppl_stderr": 0.1 * np.e**2}])
    table = load_methods("09", NormalDist=NormalDist).convert_published(results).set_index("metric")
    expected = [[0.5, 0.48355, 0.51645], [-2, -2.16449, -1.83551]]  # z = 1.6449 at 90%
    actual = table.loc[["generation_em", "gold_logprob"], ["value", "low", "high"]].to_numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("exact_probability", "other_spellings", "remainder"),
    [(0.3, 0.1, 0.1), (0.01, 0.4, 0.09)],  # the exact answer inside the top tokens, and outside them
)
def test_split_probability_counts_exact_answer_once(exact_probability, other_spellings, remainder):
    top_tokens = {" YES": 0.3, " No": 0.2, "yes": 0.1, "\n": 0.1, " The": 0.1, '"': 0.05, "<|endoftext|>": 0.05}
    logprobs = np.log(list(top_tokens.values()))
    row = SimpleNamespace(
        top_tokens=top_tokens, top_logprobs=logprobs, gold="yes", gold_logprob=np.log(exact_probability)
    )
    mass = load_methods("10", re=re).split_probability(row)
    assert list(mass.values()) == pytest.approx(
        [exact_probability, other_spellings, 0.2, 0.1, 0.05, 0.1, 0.05, remainder]
    )


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (" The answer is yes.", "Correct, after a lead-in"),
        (" Well, no.", "The incorrect answer"),
        (" Nothing, and no-one", "Words, but no answer"),
        (" ...", "Only punctuation"),
        ("\n\n", "Blank"),
    ],
)
def test_classify_generation_finds_first_yes_or_no(generation, expected):
    row = SimpleNamespace(generation=generation, generation_correct=False, gold="yes")
    assert load_methods("10", re=re).classify_generation(row) == expected


@pytest.mark.parametrize(("preference", "balanced_accuracy"), [(0, 0.75), (10, 0.5)])
def test_estimate_knowledge_ignores_constant_preference(preference, balanced_accuracy):
    """The margins order 15 of the 16 (yes, no) pairs correctly, and their median is 0."""
    margins, gold_choice = np.array([4, 3, 2, -1, 1, -2, -3, -4]) + preference, np.repeat([0, 1], 4)
    rows = pd.DataFrame({"choice_logprobs": [[margin - 20, -20] for margin in margins], "gold_choice": gold_choice})
    rows["forced_choice_correct"] = (margins > 0) == (gold_choice == 0)
    estimates = load_methods("10").estimate_knowledge(pd.concat([rows] * 5))
    assert [estimate.value for estimate in estimates] == pytest.approx([15 / 16, balanced_accuracy, 0.75])


def test_estimate_penalty_compares_hidden_forced_choice_with_shown_generation():
    hidden, shown = build_report(0.05, -2, seed=0), build_report(0.3, -2, seed=1)
    shown_rows = shown.rows.assign(undecided=~shown.rows.generation_correct & (shown.rows.index < 20))
    over_baseline, over_generation = load_methods("11").estimate_penalty(hidden.rows, shown_rows).values()
    assert over_baseline == hidden.estimates["over_majority"]
    expected = hidden.rows.forced_choice_correct.mean() - shown.rows.generation_correct.mean()
    expected -= shown_rows.undecided.mean()  # Undecided answers count in favour of generation.
    assert over_generation.value == pytest.approx(expected)


@pytest.fixture
def run_on_full_grid(monkeypatch, tmp_path):
    """Return a function that executes a whole notebook on synthetic reports, and returns its variables and figures."""
    monkeypatch.setenv("UQNB_OUTPUT", str(tmp_path / "output"))
    monkeypatch.setenv("UQNB_MODE", "build")

    def run_notebook(name, build_cell_report, old_source, new_source):
        figures = {}
        monkeypatch.setattr(plots, "figure", lambda fig, name, caption: figures.update({name: fig}))
        monkeypatch.setattr(
            protocol.Grid, "reports", lambda grid, _: {cell: build_cell_report(*cell) for cell in grid.measurements}
        )
        cells = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", 4).cells
        source = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
        assert source.count(old_source) == 1
        namespace = {}
        exec(source.replace(old_source, new_source), namespace)
        return SimpleNamespace(**namespace), figures

    return run_notebook


@pytest.mark.parametrize(
    ("sign", "gap_verdict", "training_verdict"),
    [(1, "reproduced", "not reproduced"), (-1, "not reproduced", "reproduced")],
)
def test_boolq_gap_outputs_follow_method_cell(run_on_full_grid, tmp_path, sign, gap_verdict, training_verdict):
    def build_cell_report(size, step):
        """Improve generation at every step and keep forced choice the same, so that the gap shrinks steadily."""
        step_index = protocol.PYTHIA_STEPS.index(step) if step in protocol.PYTHIA_STEPS else 0
        return build_report(0.05 + 0.06 * step_index, -2, seed=0, item_count=400)

    definition = "rows.forced_choice_correct.astype(int) - rows.generation_correct.astype(int)"
    notebook, figures = run_on_full_grid("03_boolq_gap", build_cell_report, definition, f"{sign} * ({definition})")
    assert (notebook.verdicts[0].verdict, notebook.verdicts[8].verdict) == (gap_verdict, training_verdict)
    table = pd.read_csv(tmp_path / "output/tables/boolq_gap.csv")
    assert len(table) == 25
    assert table.Gap.tolist() == pytest.approx(sign * (table["Forced-choice EM"] - table["Generation EM"]))
    heat_map = figures["boolq_gap"].axes[0].collections[0].get_array()
    assert heat_map.ravel().tolist() == pytest.approx(100 * table.Gap)


@pytest.mark.parametrize(
    ("size_effect", "ladder_verdict"), [([0, 1, 2, 3, 4, 5], "reproduced"), ([0, 1, 3, 2, 4, 5], "not reproduced")]
)
def test_gsm8k_ladder_judges_full_grid(run_on_full_grid, size_effect, ladder_verdict):
    def build_cell_report(size, step):
        """No generation is correct, and the gold log-probability falls at the fourth step."""
        size_index = ["70m", "160m", "410m", "1b", "1.4b", "6.9b"].index(size)
        step_index = protocol.PYTHIA_STEPS.index(step)
        mean_logprob = -30 + size_effect[size_index] + [0, 1, 2, 1, 3][step_index]
        return build_report(0, mean_logprob, seed=5 * size_index + step_index)

    notebook, figures = run_on_full_grid("04_gsm8k_ladder", build_cell_report, "in control_sizes\n", "in []\n")
    expected = ["reproduced", "reproduced", ladder_verdict, "not reproduced", "reproduced"]
    assert [claim.verdict for claim in notebook.verdicts] == expected
    assert set(figures) == {"gsm8k_ladder", "gsm8k_steps"}
