"""Test paper A's notebooks: their method cells against independent values and the package, then whole runs."""

import math
from itertools import product
from unittest.mock import patch

import nbformat
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from mocks import ScriptedModel
from notebook_cells import NOTEBOOK_DIRECTORY, load_tagged_cells

import uqnb
from uqnb import claims, data, epistemic, models, plots
from uqnb.epistemic.scores import SCORES
from uqnb.errors import InputError

SPECIAL_FUNCTIONS = {name: getattr(scipy.special, name) for name in ("bdtr", "entr", "expit", "xlogy")}
PARAMETERS = {"gamma1": 0.0, "gamma2": 0.0, "confidence": 0.95, "delta": 0.05, "seed": 0, "splits": 10}


@pytest.fixture
def load_method():
    """Return a function that executes a notebook's method cells, with `overrides` for its parameters."""

    def load(number, **overrides):
        imports = {"claims": claims, "epistemic": epistemic, "math": math, "product": product} | SPECIAL_FUNCTIONS
        return load_tagged_cells(number, **imports | PARAMETERS | {"max_split_size": 500} | overrides)

    return load


def build_dataset(prefix, se, **columns):
    return pd.DataFrame({"id": [f"{prefix}{index}" for index in range(len(se))], "se": se, **columns})


def sample_distributions(seed, size=4):
    rng = np.random.default_rng(seed)
    return rng.dirichlet([1] * size), rng.dirichlet([0.3] * size, size)


# The datasets


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (600, {"triviaqa": 600, "ambigqa": 600, "wordnet": 1200}),
        (9951, {"triviaqa": 9951, "ambigqa": 9951, "wordnet": 5510}),
        (50000, {"triviaqa-train": 50000, "ambigqa": 12038, "wordnet": 5510}),
    ],
)
def test_question_sets_scales_to_paper_sizes(n, expected):
    measurements = epistemic.question_sets("some/model", n, wordnet_ratio=2).values()
    assert {measurement.dataset.name: measurement.dataset.size for measurement in measurements} == expected


def test_load_reads_triviaqa_train_split(write_dataset):
    rows = [{"question": 'Is ""Red"" a song?', "answer": {"value": "X", "aliases": ["Y"]}}]
    write_dataset("triviaqa", "train", rows)
    (item,) = data.load("triviaqa-train").to_dict("records")
    assert (item["question"], item["answer"]) == ('Is "Red" a song?', ["X", "Y"])


def test_geonames_has_aliases_and_excludes_capitals():
    answers = data.load("geonames").set_index("question").answer
    assert len(answers) == epistemic.geonames("some/model", 10**6).dataset.size
    assert {"Czechia", "Czech Republic", "Holland"} < set(answers["Name a country that borders Germany."])
    french_cities = answers["Name a city in France other than Paris."]
    assert "Lyon" in french_cities and "Paris" not in french_cities
    assert {"Cook", "Cook County"} < set(answers["Name a county in the US state of Illinois."])


# Notebook 01


@pytest.mark.shipped
def test_compute_relative_probability_matches_package(load_method):
    rows = pd.DataFrame({"first_logprob": [np.log(0.6), -900], "second_logprob": [np.log(0.2), -900]})
    shares = load_method("01").compute_relative_probability(rows.first_logprob, rows.second_logprob)
    assert shares.tolist() == epistemic.shares(rows).share.tolist() == pytest.approx([0.75, 0.5])


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("shares", "switch_t", "verdicts"),
    [
        ([0.9, 0.8, 0.7], "never", ["reproduced", "not reproduced", "reproduced"]),
        ([0.9, 0.3, 0.05], 1, ["not reproduced", "reproduced", "not reproduced"]),
        ([0.05, 0.02, 0.01], 0, ["inconclusive"] * 3),
    ],
)
def test_judge_group_uses_curves_that_start_above_half(load_method, shares, switch_t, verdicts):
    method = load_method("01")
    points = pd.DataFrame({"group": "Known", "question": "Why?", "t": range(3), "share": shares})
    curves = points.groupby(["group", "question"]).apply(method.summarize_curve)
    conditions = ["minimum > 0.5", "end < 0.1", "end > 0.1"]
    assert [method.judge_group(curves, "Known", condition)[0] for condition in conditions] == verdicts
    assert curves.switch_t.item() == switch_t


# Notebook 02


@pytest.mark.shipped
@pytest.mark.parametrize(("gamma1", "gamma2"), [(0, 0), (0.1, 0.1), (0.01, 0.2)])
def test_mutual_information_matches_package(load_method, gamma1, gamma2):
    method = load_method("02", gamma1=gamma1, gamma2=gamma2)
    cases = [*map(sample_distributions, range(5)), (np.array([0.5, 0.5]), np.eye(2))]
    for p, conditional in cases:
        expected = uqnb.mutual_information(p, conditional, gamma1, gamma2)
        assert method.mutual_information(p, conditional) == pytest.approx(expected, abs=1e-12)
        assert method.entropy(p) == pytest.approx(epistemic.entropy(p))


@pytest.mark.shipped
@pytest.mark.parametrize("number", ["02", "05"])
def test_mutual_information_is_exactly_zero_for_equal_rows(load_method, number):
    mutual_information = load_method(number).mutual_information
    for p, conditional in map(sample_distributions, range(20)):
        assert mutual_information(p, conditional[[0] * len(p)]) == 0


@pytest.mark.shipped
@pytest.mark.parametrize(("number", "names"), [("02", ["mi", "se"]), ("06", ["doubt"])])
@pytest.mark.parametrize("method_name", ["paper", "default"])
@pytest.mark.parametrize("samples", [["Paris", "Paris", "Lyon"], ["", "", "Lyon"], [""]])
def test_score_questions_matches_package(load_method, number, names, method_name, samples):
    model = ScriptedModel(samples, copying=0.5)
    measurement = epistemic.sampling(model, ["Which city?"], method=method_name, k=len(samples))
    scored = load_method(number).score_questions(measurement.rows() if number == "02" else measurement)
    if number == "06" and method_name == "paper" and "" in samples:
        names = ["mi"]  # Notebook 06 computes doubt only by the default method.
    assert scored[names].to_numpy() == pytest.approx(epistemic.scores(measurement.rows())[names].to_numpy())


@pytest.mark.shipped
def test_compute_precision_averages_tied_questions(load_method):
    uncertainty, correct = pd.Series([2, 1, 0, 1]), pd.Series([False, True, True, False])
    precision = load_method("02").compute_precision(uncertainty, correct, pd.Series([0.25, 0.5, 0.75, 1]))
    assert precision == pytest.approx([1, 1.5 / 2, 2 / 3, 2 / 4])


@pytest.mark.shipped
@pytest.mark.parametrize("size", [7, 100, 333])
def test_compute_precision_matches_package(load_method, size):
    rng = np.random.default_rng(size)
    scored = pd.DataFrame({"mi": rng.choice([*range(20), np.inf], size), "correct": rng.random(size) < 0.6})
    scored.index = 2 * scored.index[::-1]  # A filtered table has gaps in its index.
    curve = epistemic.precision_recall(scored, "mi").curve
    precision = load_method("02").compute_precision(scored.mi, scored.correct, curve.recall)
    assert precision == pytest.approx(curve.precision.to_numpy())


@pytest.mark.shipped
def test_mixtures_pair_high_entropy_questions_one_for_one(load_method):
    datasets = {
        "TriviaQA": build_dataset("t", [0, 0, 0]),
        "AmbigQA": build_dataset("a", [0]),
        "WordNet": build_dataset("w", [0.7, 1, 0, 2]),
        "GeoNames": build_dataset("g", [0, 1]),
    }
    mixtures = {"TriviaQA + WordNet": "t0 t1 w1 w3", "AmbigQA + WordNet": "a0 w1", "TriviaQA + GeoNames": "t0 g1"}

    def list_ids(panels):
        return {title: " ".join(panel.id) for title, panel in panels.items()}

    single_answer = {"TriviaQA": "t0 t1 t2", "AmbigQA": "a0"}
    assert list_ids(load_method("02").build_panels(datasets, 0.7)) == single_answer | mixtures
    assert list_ids(load_method("02").build_panels(datasets, 5)) == single_answer
    assert list_ids(load_method("07").build_mixtures(datasets)) == mixtures


@pytest.mark.shipped
def test_build_panels_mixes_any_dataset_with_wordnet(load_method):
    datasets = {"Mine": build_dataset("m", [0]), "WordNet": build_dataset("w", [1])}
    assert list(load_method("02").build_panels(datasets, 0.7)) == ["Mine", "Mine + WordNet"]


@pytest.mark.shipped
@pytest.mark.parametrize(("error_count", "sign", "is_defined"), [(10, 1, True), (9, 0, True), (0, 0, False)])
def test_comparisons_need_enough_errors(load_method, error_count, sign, is_defined):
    correct = np.arange(30) >= error_count
    scored = pd.DataFrame({"mi": 1 - correct, "doubt": 1 - correct, "se": 0, "correct": correct, "se_correct": correct})
    for difference in (
        load_method("02").compare_with_baseline(scored, "se", epistemic.auroc_difference),
        load_method("06").compare_with_doubt(scored, "se"),
    ):
        assert (difference.sign, not np.isnan(difference.value), not difference.note) == (sign, is_defined, bool(sign))


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("low", "high", "tolerance", "verdict"),
    [
        (0.01, 0.03, None, "reproduced"),
        (-0.01, 0.03, None, "inconclusive"),
        (-0.03, -0.01, None, "not reproduced"),
        (-0.03, 0.03, 0.05, "reproduced"),
        (0.06, 0.08, 0.05, "not reproduced"),
    ],
)
def test_judge_differences_applies_rule_to_interval(load_method, low, high, tolerance, verdict):
    differences = {"Quiz": uqnb.stats.Estimate((low + high) / 2, low, high)}
    assert load_method("02").judge_differences("", differences, ["Quiz"], tolerance).verdict == verdict


# Notebook 05


@pytest.mark.shipped
@pytest.mark.parametrize("gamma", [0, 0.1])
def test_estimate_distributions_matches_ask(load_method, gamma):
    method, samples = load_method("05"), ["oak", "the oak", "elm", "ash"]
    model = ScriptedModel(samples, {"oak": 0.4, "the oak": 0.1, "elm": 0.2, "ash": 0.05}, copying=0.3)
    p, conditional = method.estimate_distributions(model, "Name a tree.", k=4)
    settings = {"method": "paper", "temperature": 1, "examples": "none", "gamma1": gamma, "gamma2": gamma}
    expected = uqnb.ask(model, ["Name a tree."], k=4, scores=["mi"], **settings).mi[0]
    assert p == pytest.approx(np.array([0.05, 0.2, 0.5]) / 0.75)
    assert method.mutual_information(p, conditional, gamma) == pytest.approx(expected) and expected > 0


@pytest.mark.shipped
def test_compute_tuple_information_on_all_tuples_is_total_correlation(load_method):
    joint = np.random.default_rng(0).dirichlet([1] * 24).reshape(2, 3, 4)
    marginal_entropies = [scipy.stats.entropy(joint.sum(axes)) for axes in [(1, 2), (0, 2), (0, 1)]]
    information = load_method("05").compute_tuple_information(list(np.ndindex(joint.shape)), joint.ravel() / 3)
    assert information == pytest.approx(sum(marginal_entropies) - scipy.stats.entropy(joint.ravel()))


@pytest.mark.shipped
def test_compute_tuple_information_adds_masses_of_equal_tuples(load_method):
    tuples, masses = [(0, 0), (0, 0), (0, 1), (1, 0), (1, 1)], np.array([0.4, 0.05, 0.05, 0.05, 0.45])
    assert load_method("05").compute_tuple_information(tuples, masses, 0.1, 0.1) == pytest.approx(0.322057, abs=1e-6)


# Notebook 06


@pytest.mark.shipped
@pytest.mark.parametrize("target", [0.01, 0.2, 0.4, 0.9])
def test_find_paper_threshold_matches_exhaustive_search(load_method, target):
    rng = np.random.default_rng(0)
    uncertainty = rng.integers(10, size=200)
    correct = rng.random(200) > 0.1 + uncertainty / 12
    allowed = [threshold for threshold in range(10) if (~correct[uncertainty <= threshold]).mean() <= target]
    threshold = load_method("06").find_paper_threshold(uncertainty, correct, target)
    assert threshold == pytest.approx(max(allowed, default=np.nan), nan_ok=True)


@pytest.mark.shipped
@pytest.mark.parametrize("size", [60, 150, 655, 3000])
def test_find_certified_threshold_matches_calibrate(load_method, size):
    rng = np.random.default_rng(size)
    doubt = rng.random(size).round(2)
    correct = rng.random(size) > 0.6 * doubt**2
    doubt[:3] = np.inf
    scored, targets = pd.DataFrame({"doubt": doubt, "correct": correct}), [0.05, 0.1, 0.2, 0.3, 0.6]
    thresholds = [load_method("06").find_certified_threshold(doubt, correct, target) for target in targets]
    assert thresholds == [uqnb.calibrate(scored, "doubt", target).threshold for target in targets]
    assert np.isfinite(thresholds).any()


@pytest.mark.shipped
def test_run_splits_keeps_calibration_and_test_sets_disjoint(load_method):
    # The threshold is the calibration question's score, so a question tested against itself is always answered.
    dataset = build_dataset("q", [0.1, 0.2], mi=[0.1, 0.2], correct=True, se_correct=True)
    tests = pd.concat(load_method("06", splits=20).run_splits([dataset], [0.1]))
    assert set(zip(tests.id, tests.answered, strict=True)) == {("q0", True), ("q1", False)}


@pytest.mark.shipped
def test_run_splits_answers_nothing_at_unreachable_target(load_method):
    dataset = build_dataset("q", range(10), mi=range(10), correct=False, se_correct=True)
    tests = pd.concat(load_method("06").run_splits([dataset], [0.5]))
    outcomes = tests.groupby("score")[["reached", "answered"]].any()
    assert outcomes.loc["se"].all() and not outcomes.loc["mi"].any()


@pytest.mark.shipped
@pytest.mark.parametrize(("is_correct", "verdict"), [(True, "reproduced"), (False, "not reproduced")])
def test_judge_high_entropy_reports_unreachable_target(load_method, is_correct, verdict):
    method = load_method("06")
    dataset = build_dataset("q", np.linspace(0, 2, 40), mi=0.0, correct=is_correct, se_correct=is_correct)
    summary = method.summarize_by_entropy(pd.concat(method.run_splits([dataset], [0.05])))
    actual, measured = method.judge_high_entropy(pd.DataFrame([{"Dataset": "Quiz"} | summary]))
    assert actual == verdict and ("No threshold reaches" in measured) != is_correct


@pytest.mark.shipped
@pytest.mark.parametrize("number", ["06", "07"])
def test_apply_labels_regrades_every_answer_or_none(load_method, number):
    apply_labels = load_method(number).apply_labels
    scored = pd.DataFrame({"id": ["a"], "response": "oak", "se_response": "elm", "t0_response": "ash"})
    scored = scored.assign(correct=False, se_correct=True, t0_correct=True)
    labels = pd.DataFrame({"id": "a", "answer": ["oak", "elm"], "first_pass": 1, "second_pass": [1, 0]})
    assert apply_labels(scored, labels).iloc[0, -3:].tolist() == [True, False, True]
    assert apply_labels(scored, labels[1:]) is None


# Notebook 07


@pytest.mark.shipped
@pytest.mark.parametrize("copy_rate", [0, 0.3, 1])
def test_compute_copying_recovers_copy_rate(load_method, copy_rate):
    p = np.array([0.6, 0.3, 0.1])
    conditional = copy_rate * np.eye(3) + (1 - copy_rate) * p
    assert load_method("07").compute_copying(p, conditional) == pytest.approx(copy_rate)


@pytest.mark.shipped
def test_add_control_rescales_entropy_within_each_dataset(load_method):
    mixture = pd.DataFrame({"source": list("aabbc"), "se": [1, 3, 2, 6, 0], "mi": [2, 0, 1, 0, 0]})
    assert load_method("07").add_control(mixture).control.tolist() == [0.5, 1.5, 0.25, 0.75, 0]


@pytest.mark.shipped
@pytest.mark.parametrize(("end", "verdict"), [(0.6, "reproduced"), (0.3, "inconclusive"), (0.1, "not reproduced")])
def test_compare_with_incorrect_answers_uses_last_repetition(load_method, end, verdict):
    ends, noise = {"Knows": 0.7, "Gets wrong": 0.3, "Many answers": end}, np.tile([-0.05, 0.05], 10)
    rows = [(group, triple, 0, 0.8) for group in ends for triple in range(20)]
    for shift, (group, share) in enumerate(ends.items()):
        rows += [(group, triple, 30, share + offset) for triple, offset in enumerate(np.roll(noise, shift))]
    method = load_method("07")
    differences = method.compare_with_incorrect_answers(pd.DataFrame(rows, columns=["group", "triple", "t", "share"]))
    assert method.judge_differences("", "", differences, "").verdict == verdict


@pytest.mark.shipped
@pytest.mark.parametrize(("factor", "verdict"), [("subject", "reproduced"), ("wording", "inconclusive")])
def test_compare_on_invented_subjects_gives_no_credit_for_wording(load_method, factor, verdict):
    cells = list(product(["One answer", "Many answers", "Invented"], "ab"))
    crossed = pd.DataFrame(cells * 20, columns=["subject", "wording"]).assign(se=1.0, doubt=1.0)
    method = load_method("07", LABELS={"mi": "M.I.", "se": "S.E.", "doubt": "Doubt"})
    rows = method.compare_on_invented_subjects(crossed.assign(mi=crossed[factor].isin(["Invented", "b"])))
    differences = {row["Wording"]: row["M.I. minus S.E."] for row in rows}
    assert method.judge_differences("", "", differences, "").verdict == verdict


# Whole notebooks


@pytest.fixture
def execute_notebook(tmp_path, monkeypatch):
    """Return a function that executes a notebook in this process, and returns its variables and its finding."""
    monkeypatch.setenv("UQNB_OUTPUT", str(tmp_path / "output"))
    monkeypatch.setattr(plots, "figure", lambda *arguments: None)  # Rendering is slow, and is tested elsewhere.
    findings = []
    monkeypatch.setattr(plots, "finding", lambda *sentences: findings.append(" ".join(sentences)))

    def execute(number, edit_source=str, **parameters):
        (path,) = NOTEBOOK_DIRECTORY.glob(f"{number}_*.ipynb")
        namespace = {}
        for cell in nbformat.read(path, as_version=4).cells:
            if cell.cell_type == "code":
                exec(edit_source(cell.source), namespace)
            if "parameters" in cell.metadata.get("tags", []):
                namespace |= parameters
        return namespace, findings.pop()

    return execute


@pytest.fixture
def write_questions(tmp_path, monkeypatch):
    """Return a function that writes a question file, for a mock model whose answer is always a long city name."""
    city = "Saint-Remy-de-Provence"  # The paper's length filter would drop it.
    model = models.resolve_model(ScriptedModel([city, "Sainte-Marie-aux-Mines", city], copying=0.5))
    monkeypatch.setattr(models, "create_model_reference", lambda *arguments: model)

    def write(correct_count, incorrect_count):
        answers = [city] * correct_count + ["Lyon"] * incorrect_count
        rows = {"prompt": [f"Which city is number {index}?" for index in range(len(answers))], "gold": answers}
        pd.DataFrame(rows).to_csv(path := tmp_path / "cities.csv", index=False)
        return {"questions": str(path), "columns": ["question=prompt", "answer=gold"]}

    return write


@pytest.mark.shipped
def test_negating_mutual_information_changes_curve_table_and_verdict(execute_notebook, monkeypatch):
    def negate(source):
        return source.replace("else information ", "else -information ")

    monkeypatch.setenv("UQNB_RESULTS", str(NOTEBOOK_DIRECTORY.parent / "results"))
    monkeypatch.setenv("UQNB_MODE", "build")
    variables, finding = execute_notebook("02", negate, n=80, wordnet_ratio=1, geonames=False)
    curve = pd.concat(variables["curves"]).query("panel == 'TriviaQA' and score == 'mi'").set_index("recall").precision
    assert curve[0.3] < curve[1.0] - 0.2
    assert variables["auroc_differences"]["S.E."]["TriviaQA"].high < -0.3
    assert variables["score_claims"][0].verdict == "not reproduced"
    assert "significantly worse on TriviaQA" in finding.partition("greedy answer")[0]


@pytest.mark.shipped
@pytest.mark.parametrize("number", ["02", "06"])
@pytest.mark.parametrize(("incorrect_count", "expected"), [(0, "all correct or all incorrect"), (3, "too few")])
def test_notebook_reports_no_comparison_on_ten_questions(
    execute_notebook, write_questions, number, incorrect_count, expected
):
    variables, finding = execute_notebook(number, splits=2, **write_questions(10 - incorrect_count, incorrect_count))
    assert expected in finding and "significant" not in finding
    assert [len(dataset) for dataset in variables["datasets"].values()] == [10]


@pytest.mark.shipped
def test_abstention_notebook_rejects_single_question(execute_notebook, write_questions):
    with pytest.raises(InputError, match="number of questions"):
        execute_notebook("06", **write_questions(1, 0))


@pytest.mark.shipped
@pytest.mark.parametrize(("number", "table_name"), [("02", "precision_recall"), ("06", "scores_compared")])
def test_add_score_extends_notebook_table(execute_notebook, write_questions, tmp_path, number, table_name):
    score = epistemic.Score("spread", "Spread", lambda samples: len(samples.p), needs=[])
    with patch.dict(SCORES):
        epistemic.add_score(score)
        execute_notebook(number, splits=2, **write_questions(7, 3))
    assert "Spread" in set(pd.read_csv(tmp_path / f"output/tables/{table_name}.csv").Score)
