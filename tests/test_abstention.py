import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from mapie.risk_control import BinaryClassificationController, BinaryRisk
from mocks import FixedResponseModel, ScriptedModel
from scipy.stats import binom
from typer.testing import CliRunner

import uqnb
from uqnb import epistemic, stats
from uqnb.cli import app
from uqnb.epistemic import calibration
from uqnb.errors import InputError
from uqnb.models import Identity
from uqnb.tables import write_csv

GRID = np.linspace(0, 1, 2001)
# The probability of an incorrect answer, by score.
RISKS = {
    "rising": lambda u: 0.4 * u,
    "just over the target": lambda u: 0.101 + 0 * u,
    "a bump": lambda u: np.where((u > 0.2) & (u < 0.3), 0.35, 0.02),
}


def simulate_scores(rng, risk, n=1000):
    mi = rng.random(n)
    return pd.DataFrame({"mi": mi, "correct": rng.random(n) > risk(mi)})


@pytest.mark.parametrize("risk", RISKS)
def test_calibrate_exceeds_target_in_at_most_delta_of_trials(risk):
    rng, trial_count = np.random.default_rng(0), 400
    thresholds = [uqnb.calibrate(simulate_scores(rng, RISKS[risk]), delta=0.1).threshold for _ in range(trial_count)]
    failure_count = sum(RISKS[risk](GRID[threshold > GRID]).mean() > 0.1 for threshold in thresholds if threshold > 0)
    assert failure_count <= binom.ppf(0.99, trial_count, 0.1)


def test_calibrate_approaches_optimal_coverage():
    rng = np.random.default_rng(1)  # The optimal threshold answers half of the questions.
    assert (
        np.mean([uqnb.calibrate(simulate_scores(rng, RISKS["rising"], 2000)).answered / 2000 for _ in range(50)]) > 0.38
    )


def test_calibrate_gains_power_with_more_questions():
    rng = np.random.default_rng(2)
    assert np.mean([uqnb.calibrate(simulate_scores(rng, lambda u: 0.06, 5000)).answered > 0 for _ in range(40)]) > 0.8


def test_calibrate_reports_first_failed_test():
    policy = uqnb.calibrate(pd.DataFrame({"mi": range(300), "correct": np.arange(300) % 10 > 0}))
    assert binom.cdf(4, 100, 0.1) <= 0.05 < binom.cdf(5, 100, 0.1)
    assert "100 most confident answers include 10 incorrect, and the test allows 4." in str(policy)


@pytest.mark.parametrize("change", [{"fitted_to": "x"}, {"score": "response"}, {"delta": "small"}])
def test_ask_rejects_damaged_policy_before_loading_model(change, tmp_path):
    uqnb.calibrate(pd.DataFrame({"mi": range(40), "correct": True})).save(path := tmp_path / "policy.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=r"read a policy|score"):
        uqnb.ask("no/such-model", ["Why?"], policy=path)


@pytest.mark.filterwarnings("ignore:Fixed sequence testing requires a monotonic risk")
@pytest.mark.parametrize("seed", range(3))
def test_calibrate_matches_mapie_threshold(seed):
    scored = simulate_scores(np.random.default_rng(seed), RISKS["rising"], 2000)
    thresholds = calibration.get_candidate_thresholds(np.sort(scored.mi), first_count=200)[:-1]
    controller = BinaryClassificationController(
        lambda mi: np.column_stack([mi, 1 - mi]),
        # Not its "precision": 1 − precision can round up to one more error than there is.
        risk=BinaryRisk(lambda correct, _: correct == 0, lambda _, answered: answered == 1, higher_is_better=False),
        target_level=0.1,
        confidence_level=0.95,
        list_predict_params=1 - thresholds + 1e-12,
        fwer_method="fixed_sequence",
        best_predict_param_choice="recall",
    ).calibrate(scored.mi.to_numpy(), scored.correct.to_numpy(int))
    assert uqnb.calibrate(scored).threshold == pytest.approx(1 - controller.valid_predict_params.min())


@pytest.mark.parametrize(("score", "values"), [("mi", [0.0, 0.5]), ("t0", [0.9, 0.2])])
def test_calibrate_keeps_ties_together_and_abstains_at_threshold(score, values):
    scored = pd.DataFrame({score: np.repeat(values, 150), "correct": np.repeat([True, False], 150)})
    policy = uqnb.calibrate(scored.sample(frac=1, random_state=0), score)
    assert (policy.threshold, policy.answered) == (values[1], 150)
    assert policy.abstains(scored).equals(~scored.correct)


@pytest.mark.parametrize(("correct", "prefix"), [(False, "Always abstain"), (True, "Always answer")])
def test_policy_saves_infinite_threshold_as_strict_json(correct, prefix, tmp_path):
    policy = uqnb.calibrate(scored := pd.DataFrame({"mi": range(40), "correct": correct}))
    policy.save(path := tmp_path / "policy.json")
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert uqnb.Policy.load(path) == policy and str(policy).startswith(prefix)
    assert (policy.abstains(scored) != correct).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target_error": 0.05}, "at least 59 questions"),
        ({}, {"target_error": 5}, "target_error"),
        ({}, {"score": "m"}, "'mi'"),
        ({"correct": None}, {}, "gold answer"),
        ({"mi": np.nan}, {}, "no NaN"),
        ({"mi": -np.inf}, {}, "finite"),
    ],
)
def test_calibrate_rejects_invalid_input(change, options, message):
    with pytest.raises(InputError, match=message):
        uqnb.calibrate(pd.DataFrame({"mi": range(40), "correct": True}).assign(**change), **options)


def test_calibrate_command_ties_policy_to_model_and_settings(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"=1+{i}\x1b[2J,zebra\n" for i in range(5)))

    def invoke_command(command, *options):
        return (
            CliRunner().invoke(app, [command, str(tiny()), "q.csv", "-k", "2", *options], catch_exceptions=False).stdout
        )

    assert "Always abstain" in invoke_command("calibrate", "--target-error", "0.5")
    output = invoke_command("ask", "--policy", "policy.json", "--output", "out.csv")
    assert output.count("abstains") == 5 and "\x1b" not in output
    assert pd.read_csv("out.csv").question.str.startswith("'=").all()
    with pytest.raises(InputError, match="new name"):
        invoke_command("ask", "--output", "q.csv")
    for model, k, changed in [(tiny(), 3, "another k"), (tiny("rotary"), 2, "another model")]:
        with pytest.raises(InputError, match=changed):
            uqnb.ask(model, ["Why?"], k, policy="policy.json")


def test_policy_can_be_saved_in_model_directory(tiny, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    questions = pd.DataFrame({"question": [f"What is {i}?" for i in range(5)], "answer": "zebra"})
    uqnb.calibrate(uqnb.ask(directory, questions, 2), target_error=0.5).save(path := directory / "policy.json")
    assert uqnb.ask(directory, ["Why?"], 2, policy=path).abstained.all()

    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(InputError, match="another set of model files"):
        uqnb.ask(directory, ["Why?"], 2, policy=path)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_calibrate_reads_file(suffix, tmp_path):
    scored, path = uqnb.ask(create_model(samples=["None"]), QUESTIONS.assign(answer="None")), tmp_path / f"log{suffix}"
    with pytest.raises(InputError, match=path.name):
        uqnb.calibrate(path)
    writers = {
        ".csv": lambda: write_csv(scored, path),
        ".jsonl": lambda: scored.to_json(path, orient="records", lines=True),
        ".parquet": lambda: scored.to_parquet(path),
    }
    writers[suffix]()
    policy = uqnb.calibrate(str(path))
    assert policy == uqnb.calibrate(scored) and policy.answered == 40


def test_calibrate_rejects_list():
    with pytest.raises(InputError, match="scored must be a DataFrame"):
        uqnb.calibrate([0.1, 0.2])


def simulate_traffic(scenario, rng, question_count=1000):
    """Return a population of questions: each has a fixed score and grade, and a fraction of the traffic."""
    population = simulate_scores(rng, lambda u: 0.02 + 0.2 * u**2, question_count)
    weights = 1 / np.arange(1, question_count + 1) ** (1.1 if scenario == "zipf" else 0)
    if scenario == "zipf":
        population["mi"] *= 1 - weights / 2
    else:
        weights[0] = {"one frequent error": 0.25, "just over the target": 0.07}[scenario] * question_count
        population.loc[0] = [0.0, False]
    return population.assign(question=population.index.astype(str), weight=weights / weights.sum())


def run_traffic_trials(scenario, trial_count, delta):
    """Return how many policies answer anything, and how many exceed the target on the true traffic."""
    rng, certified_count, failure_count = np.random.default_rng(0), 0, 0
    for _ in range(trial_count):
        population = simulate_traffic(scenario, rng)
        log = population.iloc[rng.choice(len(population), 800, p=population.weight)]
        answered = population[~uqnb.calibrate(log, delta=delta).abstains(population)]
        certified_count += not answered.empty
        failure_count += answered.weight[~answered.correct].sum() > 0.1 * answered.weight.sum()
    return certified_count, failure_count


@pytest.mark.parametrize("scenario", ["one frequent error", "just over the target", "zipf"])
def test_calibrate_holds_guarantee_on_skewed_traffic(scenario):
    certified_count, failure_count = run_traffic_trials(scenario, trial_count=100, delta=0.05)
    assert failure_count <= 5 and (scenario != "zipf" or certified_count > 30)


def test_calibrate_reports_failed_row_test():
    log = pd.DataFrame({"question": [f"Q{i}" for i in range(200)], "mi": range(200), "correct": np.arange(200) > 0})
    assert uqnb.calibrate(log).answered == 200
    policy = uqnb.calibrate(log.iloc[[*range(200), *[0] * 59]])
    assert not policy.answered and "159 most confident rows, with duplicates, include 60 incorrect" in str(policy)


QUESTIONS = pd.DataFrame({"question": [f"Capital {i}?" for i in range(40)], "answer": "Oslo"})


def create_model(name="first", samples=("Oslo",)):
    model = ScriptedModel(list(samples))
    model.identity = Identity(name)
    return model


def test_calibrate_ignores_pass_through_column_in_duplicates():
    scored = uqnb.ask(create_model(), pd.DataFrame({"question": "Capital?", "answer": "Oslo", "b": range(60)}))
    for table in (scored, scored.drop(columns="provenance"), scored.drop(columns="question")):
        with pytest.raises(InputError, match="there are 1 distinct"):
            uqnb.calibrate(table)


def test_calibrate_distinguishes_questions_by_their_choices():
    rows = [{"question": "Which is a capital?", "A": "Oslo", "B": f"Town {i}", "answer": "Oslo"} for i in range(40)]
    assert uqnb.calibrate(uqnb.ask(create_model(), rows)).questions == 40


@pytest.mark.parametrize(
    "transform",
    [
        lambda scored: scored.merge(QUESTIONS[["question"]].assign(topic="cities")),
        lambda scored: pd.concat([scored[20:], scored[:20], scored[:5]]),
        lambda scored: scored.convert_dtypes().round(3),
        lambda scored: pd.read_csv(io.StringIO(scored.to_csv())),
    ],
)
def test_policy_keeps_model_and_grader_through_pandas(transform):
    policy = uqnb.calibrate(transform(uqnb.ask(create_model(), QUESTIONS, k=3)))
    assert "the default rule" in str(policy) and not uqnb.ask(create_model(), ["Why?"], policy=policy).abstained[0]
    with pytest.raises(InputError, match="another model"):
        uqnb.ask(create_model("second"), ["Why?"], policy=policy)
    with pytest.raises(InputError, match="another model"):
        policy.abstains(uqnb.ask(create_model("second"), ["Why?"], k=3))


@pytest.mark.parametrize(
    "transform",
    [
        lambda scored: scored[["doubt", "correct"]],
        lambda scored: scored.assign(doubt=scored.doubt + 1),
        lambda scored: pd.concat([scored, uqnb.ask(create_model("second"), QUESTIONS)]),
        lambda scored: pd.concat([scored, scored.drop(columns="provenance")]),
    ],
)
def test_ask_rejects_policy_that_cannot_be_checked(transform):
    policy = uqnb.calibrate(transform(scored := uqnb.ask(create_model(), QUESTIONS)))
    assert not policy.abstains(scored).any()
    with pytest.raises(InputError, match="names no model"):
        uqnb.ask(create_model(), ["Why?"], policy=policy)


def test_policy_names_no_rule_after_grades_are_overwritten():
    scored = uqnb.ask(create_model(), QUESTIONS)
    scored.loc[0, "correct"] = False
    policy = uqnb.calibrate(scored, target_error=0.2)
    assert "the `correct` column as given" in str(policy) and policy.fitted_to["model"] == "first"


def test_ask_grades_only_with_policys_function_and_rejects_its_edit(tmp_path):
    accepted = ["Bergen"]

    def is_accepted(response, answers):
        return response in accepted

    model, policy_path = create_model(samples=["Bergen"]), tmp_path / "policy.json"
    uqnb.calibrate(uqnb.ask(model, QUESTIONS, grading=is_accepted)).save(policy_path)
    assert not any(text in policy_path.read_text() for text in ("Capital 1", "Oslo", "Bergen"))
    assert "correct" not in uqnb.ask(model, ["Why?"], policy=policy_path)
    with pytest.raises(InputError, match="another grading, your function is_accepted"):
        uqnb.ask(model, QUESTIONS, policy=policy_path)
    accepted.append("Narvik")  # This changes no decision of the calibration.
    assert uqnb.ask(model, QUESTIONS, policy=policy_path, grading=is_accepted).correct.all()
    accepted.remove("Bergen")
    with pytest.raises(InputError, match=r"is_accepted gave True for \['Bergen'.*uqnb calibrate"):
        uqnb.ask(model, ["Why?"], policy=policy_path, grading=is_accepted)


def test_ask_rejects_policy_after_equivalence_is_edited(results):
    synonyms = [{"Oslo", "Christiania"}]

    def are_synonyms(first, second, question):
        return {first, second} in synonyms or question != "Capital 7?"

    model = create_model(samples=["Oslo", "Christiania"])
    policy = uqnb.calibrate(uqnb.ask(model, QUESTIONS, equivalence=are_synonyms))
    assert uqnb.ask(model, ["Why?"], policy=policy, equivalence=are_synonyms).clusters[0] == 1
    synonyms.clear()
    with pytest.raises(InputError, match="are_synonyms gave True"):
        uqnb.ask(model, ["Why?"], policy=policy, equivalence=are_synonyms)

    (path,) = results.glob("local/decisions-*.json")
    path.write_text("[]")
    with pytest.raises(InputError, match=f"cannot be checked.*{path.name}"):
        uqnb.ask(model, ["Why?"], policy=policy, equivalence=are_synonyms)


@pytest.mark.parametrize(
    "compute_metric",
    [
        uqnb.calibrate,
        lambda table: epistemic.precision_recall(table, "mi"),
        lambda table: epistemic.area_difference(table, "mi", "mi"),
        lambda table: stats.auroc(table.mi, table.correct),
        lambda table: stats.compute_auroc(table.mi, table.correct),
    ],
)
@pytest.mark.parametrize(("column", "value"), [("correct", "C"), ("correct", 0.05), ("mi", "0.3"), ("mi", np.nan)])
def test_metrics_name_invalid_grade_or_score(compute_metric, column, value):
    table = pd.DataFrame({"mi": range(40), "correct": np.arange(40) > 0}, dtype=object)
    table.loc[3, column] = value
    with pytest.raises(InputError, match=f"got {value!r}"):
        compute_metric(table)


def test_ask_reports_undecided_answers_and_lets_judge_decide():
    model, judge = create_model(samples=["Oslo by the fjord"]), FixedResponseModel("", {" Right": 0, " Wrong": -9})
    questions = [*QUESTIONS.to_dict("records"), {"question": "Why?"}]
    with pytest.warns(UserWarning, match="40 of 40 answers are undecided.*judge="):
        scored = uqnb.ask(model, questions)
    assert scored.undecided[:40].all() and not scored.correct[:40].any()
    judged = uqnb.ask(model, questions, judge=judge)
    assert judged[["correct", "se_correct", "t0_correct"]][:40].all(axis=None) and not judged.undecided[:40].any()
    assert pd.isna(judged.correct[40])

    policy, _ = epistemic.fit_policy(model, QUESTIONS, judge=judge)
    assert policy.answered == 40 and "the judge FixedResponseModel" in str(policy)
    assert not uqnb.ask(model, ["Why?"], policy=policy).abstained[0]
    assert uqnb.ask(model, QUESTIONS, policy=policy, judge=judge).correct.all()
    with pytest.raises(InputError, match="Set `grading` and `judge`"):
        uqnb.ask(model, QUESTIONS, policy=policy)


@pytest.mark.parametrize("value", ["no", 0.05, (False, "why")])
def test_fit_policy_names_invalid_grader_result(value):
    with pytest.raises(InputError, match=re.escape(repr(value))):
        epistemic.fit_policy(create_model(), QUESTIONS, grading=lambda response, answers: value)
