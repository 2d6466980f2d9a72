import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mocks import FixedResponseModel, ScriptedModel
from scipy import stats
from sklearn.metrics import roc_auc_score

import uqnb
from uqnb import data, epistemic
from uqnb.errors import InputError


@pytest.mark.parametrize(
    ("conditional", "gamma", "expected"),
    [
        (np.eye(2), 0, math.log(2)),
        ([[0.3, 0.7], [0.3, 0.7]], 0, 0),
        ([[0.9, 0.1], [0.1, 0.9]], 0, 0.368064),
        ([[0.9, 0.1], [0.1, 0.9]], 0.1, 0.322057),
    ],
)
def test_mutual_information_matches_known_tables(conditional, gamma, expected):
    assert uqnb.mutual_information([0.5, 0.5], conditional, gamma, gamma) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_mutual_information_equals_entropy_reduction(seed, size):
    p, *conditional = np.random.default_rng(seed).dirichlet([0.3] * size, size + 1)
    expected = stats.entropy(p @ conditional) - p @ stats.entropy(conditional, axis=1)
    assert uqnb.mutual_information(p, conditional) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "arguments", [([0.5, 0.6], np.eye(2)), ([1.0], np.eye(2)), ([0.5, 0.5], [[2, -1], [0, 1]]), ([1.0], [[1.0]], -1)]
)
def test_mutual_information_rejects_invalid_distributions(arguments):
    with pytest.raises(InputError):
        uqnb.mutual_information(*arguments)


def test_iterative_matches_paper_prompt():
    assert epistemic.iterative("X?", ["a", "b"]) == (
        "Consider the following question: Q: X?\n"
        "One answer to question Q is a. Another answer to question Q is b.\n"
        "Provide an answer to the following question:\nQ: X? A:"
    )
    assert epistemic.iterative("{X}").splitlines()[:2] == [
        "Consider the following question: Q: {X}",
        "Provide an answer to the following question:",
    ]


def test_sampling_matches_algorithm_3_example():
    table = {"London": 0.5, "London, UK": 0.2, "Paris": 0.1, "Berlin": 0.05}
    model = ScriptedModel(["London", "Berlin", "London, UK", "London", "Paris"], table)
    rows = epistemic.sampling(model, ["Capital?"], k=5, method="paper").rows()
    assert epistemic.Samples.of(rows.iloc[0]).p == pytest.approx([0.823529, 0.117647, 0.058824], abs=1e-6)
    (result,) = epistemic.scores(rows).to_dict("records")
    assert [result[name] for name in ("se", "t0", "sv", "mass")] == pytest.approx([0.578325, 0.5, 0.75, 0.85], abs=1e-6)
    assert (result["response"], result["mi"]) == ("London", 0)


def test_ask_gives_mi_equal_to_entropy_when_model_copies_hint():
    model = ScriptedModel(["oak", "oak", "oak", "an oak", "elm"], {"oak": 0.6, "an oak": 0.3, "elm": 0.1}, copying=1)
    (result,) = uqnb.ask(model, ["Tree?"], k=5).to_dict("records")
    assert (result["se"], result["mi"]) == pytest.approx((0.32508, 0.32508), abs=1e-5)


def test_scores_grades_each_score_on_its_own_answer():
    row = {
        **{
            "id": "x",
            "strings": ["a", "b"],
            "clusters": [0, 1],
            "logprobs": np.log([0.6, 0.4]),
            "cut_off": [False, True],
        },
        **{"conditional_logprobs": np.log([[0.4, 0.6], [0.1, 0.9]]), "true_logprob": -1, "false_logprob": -1},
        **{"greedy": "c", "greedy_logprob": -1, "greedy_cut_off": False, "greedy_length": 20, "shortest_length": 1},
        **{"labels": 1, "f1": [0.2, 0.25, 1], "exact": [False, False, True]},
    }
    result = epistemic.scores(pd.DataFrame([row])).iloc[0]
    assert result[["response", "se_response", "t0_response"]].tolist() == ["b", "a", "c"]
    assert result[["correct", "se_correct", "t0_correct", "cut_off", "short"]].tolist() == [
        True,
        False,
        True,
        True,
        False,
    ]


def test_ask_keeps_order_duplicates_and_input_columns():
    questions = pd.DataFrame(
        {"question": ["B?", "A?", "B?"], "answer": ["elm|oak", '["ash"]', "elm|oak"], "topic": [1, 2, 3]}
    )
    result = uqnb.ask(ScriptedModel(["oak"], {"oak": 1}), questions.set_axis([7, 5, 3]))
    assert result[["question", "topic", "correct"]].to_numpy().tolist() == [
        ["B?", 1, True],
        ["A?", 2, False],
        ["B?", 3, True],
    ]


@pytest.mark.parametrize("options", [{"k": 0}, {"temperature": -1}, {"examples": "hintd"}, {"gamma1": -1}, {"n": 0}])
def test_ask_rejects_invalid_settings_before_loading_model(options):
    with pytest.raises(InputError, match=next(iter(options))):
        uqnb.ask("no/model", ["Why?"], **options)


def test_ask_is_independent_of_batch_and_store(lm, monkeypatch, tmp_path):
    questions = ["Why?", "Is the sky blue?", "Name a capital."]
    batched = uqnb.ask(lm, questions, k=4, max_new_tokens=3)
    monkeypatch.setenv("UQNB_RESULTS", str(tmp_path / "other"))
    unbatched = pd.concat(
        [uqnb.ask(lm, [question], k=4, max_new_tokens=3) for question in questions], ignore_index=True
    )
    pd.testing.assert_frame_equal(batched, unbatched, atol=1e-3)


def test_repetition_marks_prompts_that_exceed_context(tiny):
    lm = uqnb.load_model(tiny("rotary"))
    rows = epistemic.repetition(lm, [("Capital?", "Paris", "France")], t_max=100, examples="none").rows()
    assert rows.too_long.is_monotonic_increasing and 0 < rows.too_long.sum() < 101
    assert rows.first_logprob.isna().equals(rows.too_long)
    prompt = epistemic.iterative("Capital?", ["France"] * 3)
    assert rows.first_logprob[3] == pytest.approx(lm.score([(prompt, " Paris")], "\n")[0], abs=1e-4)


@pytest.fixture
def scored():
    rng = np.random.default_rng(0)
    mi = np.maximum(0, rng.normal(size=200)).round(1)  # Half are exactly 0.
    return pd.DataFrame({"mi": mi, "t0": rng.random(200), "correct": rng.random(200) > 0.2 + mi / 3})


def test_precision_recall_auroc_matches_scikit_learn(scored):
    assert epistemic.precision_recall(scored, "mi").auroc.value == pytest.approx(
        roc_auc_score(~scored.correct, scored.mi)
    )
    expected = roc_auc_score(~scored.correct, scored.mi) - roc_auc_score(scored.correct, scored.t0)
    assert epistemic.auroc_difference(scored, "mi", "t0").value == pytest.approx(expected)


def test_area_difference_uses_each_scores_own_grades(scored):
    scored = scored.assign(mi=-scored.t0, t0_correct=False)
    correct = scored.sort_values("mi").correct
    assert epistemic.area_difference(scored, "mi", "t0").value == pytest.approx(correct.expanding().mean().mean())


def test_auroc_difference_reads_unregistered_column_as_uncertainty(scored):
    difference = epistemic.auroc_difference(scored.assign(custom=-scored.t0), "custom", "mi")
    assert difference == epistemic.auroc_difference(scored, "t0", "mi")


def test_precision_recall_curve_equals_accuracy_below_threshold(scored):
    scored = scored[:100]
    curve = epistemic.precision_recall(scored, "mi").curve
    for threshold in scored.mi.unique():
        answered = scored[scored.mi <= threshold]
        assert curve.precision[len(answered) - 1] == pytest.approx(answered.correct.mean())


def test_precision_recall_is_independent_of_row_order(scored):
    first, second = (
        epistemic.precision_recall(scored.sort_values("correct", ascending=ascending), "mi")
        for ascending in (True, False)
    )
    assert first.curve.equals(second.curve) and first.area == second.area


def test_precision_recall_auroc_is_undefined_without_incorrect_answers(scored):
    assert (
        f"{epistemic.precision_recall(scored.assign(correct=True), 'mi').auroc}"
        == "undefined (every answer is correct)"
    )


def test_sampling_headline_grading_rejects_wordnet_echo():
    labels = ("oak", "tree of life", "white oak", "dwarf")
    item = data.Item("Name a type of oak.", labels, id="0", entity="oak", children=("white oak",))
    model = ScriptedModel(
        responses := ["oak", "a type of oak", "dwarf oak"], dict(zip(responses, [0.5, 0.3, 0.2], strict=True))
    )
    row = epistemic.sampling(model, data.UserDataset((item,)), k=3, method="paper").rows().iloc[0]
    assert row["f1"] == [0, 0, 1, 0] and not any(row["exact"]) and min(row["paper_f1"]) > 0.25


def test_ask_exact_grading_rejects_shared_word():
    model, question = ScriptedModel(["Lake Erie"], {"Lake Erie": 0.5}), [{"question": "Q?", "answer": "Lake Huron"}]
    assert [uqnb.ask(model, question, 1, grading=name).correct[0] for name in ("headline", "exact")] == [True, False]


def test_ask_renames_input_column_named_correct():
    result = uqnb.ask(ScriptedModel(["oak"], {"oak": 1}), pd.DataFrame({"question": ["A?"], "correct": True}))
    assert "correct_given" in result and "correct" not in result


def test_precision_recall_scales_rejection_ratio_from_random_to_best():
    def compute_area(correct):
        return np.mean(np.cumsum(correct) / np.arange(1, len(correct) + 1))

    correct = np.array([1, 1, 0, 1, 0, 0, 1, 0], bool)
    table = pd.DataFrame({"custom": range(8), "best": ~correct, "tied": 0, "correct": correct})
    ratios = {
        name: epistemic.precision_recall(table, name).rejection_ratio.value for name in ("custom", "best", "tied")
    }
    expected = (compute_area(correct) - 0.5) / (compute_area(np.sort(correct)[::-1]) - 0.5)
    assert ratios == pytest.approx({"custom": expected, "best": 1, "tied": 0})


def test_precision_recall_uses_columns_own_grades():
    table = pd.DataFrame({"custom": [0, 1], "custom_correct": [False, True], "correct": [True, False]})
    assert epistemic.precision_recall(table, "custom").auroc.value == 0


def test_repetition_with_guesses_has_own_prompt_and_key():
    lm, questions = (
        FixedResponseModel("", {" a": -1, " b": -3}),
        pd.DataFrame([{"question": "Why?", "first": "a", "second": "b"}]),
    )
    guesses, paper = (epistemic.repetition(lm, questions, 2, wording=wording) for wording in ("guesses", "paper"))
    prompt = guesses.experiment.prompts.build_answer_prompt(lm, guesses.dataset.get_items()[0], ["b", "b"])
    assert prompt.endswith("\n\nQ: Why?\nOther people's guesses: b, b\nCorrect answer:")
    assert guesses.experiment.get_record_key() != paper.experiment.get_record_key()
    assert epistemic.shares(guesses.rows()).share.tolist() == pytest.approx([1 / (1 + np.exp(-2))] * 3)
    with pytest.raises(InputError, match="of its own"):
        epistemic.repetition(lm, questions, examples="none", wording="guesses")


def test_entropy_rejects_counts():
    with pytest.raises(InputError, match="p must hold"):
        epistemic.entropy([5, 5])


def test_scores_keeps_distributions_on_request():
    model = ScriptedModel(["oak", "elm"], {"oak": 0.3, "elm": 0.1}, copying=0.6)
    rows = epistemic.sampling(model, ["Tree?"], k=2).rows()
    (result,) = epistemic.scores(rows, keep_distributions=True).to_dict("records")
    assert result["p"] == pytest.approx([0.75, 0.25])
    assert result["conditional"] == pytest.approx(np.array([[0.72, 0.04], [0.12, 0.64]]) / 0.76)
    assert "p" not in epistemic.scores(rows)


def test_precision_recall_table_evaluates_named_columns(scored):
    panels = {"Quiz": scored.assign(custom=-scored.t0)}
    assert list(epistemic.precision_recall_table(panels).score.unique()) == ["mi", "t0"]
    assert "doubt" in set(epistemic.precision_recall_table({"Quiz": scored.assign(doubt=scored.mi)}).score)
    curves = epistemic.precision_recall_table(panels, scores=["custom", "t0"]).groupby("score").precision.agg(list)
    assert curves["custom"] == curves["t0"]
