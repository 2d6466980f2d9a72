"""Paper B's parsers, its benchmarks, reports built from rows, and grids."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
from mocks import FixedResponseChatModel, FixedResponseModel
from reference import ReferenceModel
from safetensors.torch import load_file, save_file

import uqnb
from uqnb import protocol
from uqnb.errors import InputError, ModelError, NotMeasured
from uqnb.execution.jobs import collect_measurements
from uqnb.execution.verification import verify_record
from uqnb.models import resolve_model


@pytest.mark.parametrize(
    ("text", "number", "rule"),
    [
        ("Final Answer: $18.00.", "18", "final answer"),
        ("Final Answer: 12,500, all told", "12500", "final answer"),
        ("Final Answer: 3\nFinal Answer: -$4.50 or 7", "-4.5", "final answer"),
        ("It is 100. Final Answer: unknown", "100", "last number"),
        ("so 16-3", "3", "last number"),
        ("1,2,3456", "3456", "last number"),
        ("about .5", "0.5", "last number"),
        ("9" * 40, "9" * 40, "last number"),
        ("no idea", None, "none"),
    ],
)
def test_final_number_returns_canonical_number_and_rule(text, number, rule):
    assert protocol.final_number(text) == (number, rule)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Nothing suggests it", None),
        ("\n**YES**, it is", "Yes"),
        (" no.", "No"),
        (" No-one knows", None),
        (" I say yes", None),
        ("", None),
    ],
)
def test_first_word_accepts_only_whole_yes_or_no(text, answer):
    assert protocol.first_word(text)[0] == answer


def test_evaluate_scores_constant_yes_model_at_majority_baseline(boolq):
    summary = uqnb.evaluate(FixedResponseModel(" Maybe", {" Yes": -1, " No": -3}), "boolq", 5).summary.value
    expected = {
        "generation_em": 0,
        "forced_choice_em": 0.6,
        "always_yes": 0.6,
        "chose_yes": 1,
        "gap": 0.6,
        "gold_logprob": -1.8,
    }
    assert summary[list(expected)].to_dict() == pytest.approx(expected)


def test_evaluate_grades_forced_choice_tie_as_incorrect(boolq):
    report = uqnb.evaluate(FixedResponseModel("", {" Yes": -1, " No": -1}), "boolq", 4)
    assert not report.examples.forced_choice_correct.any()


def test_evaluate_scores_choices_without_space_after_chat_template(boolq):
    report = uqnb.evaluate(FixedResponseChatModel("", {"Yes": -1, "No": -2}), "boolq", 2, method="paper")
    assert report.examples.gold_logprob.tolist() == [-1, -2]


def test_evaluate_sums_spellings_of_each_choice():
    rows = [{"question": "A?", "answer": "yes"}]
    probabilities = {" yes": 0.6, "YES": 0.1, " no": 0.2, " Yes": 0.002, " No": 0.003}
    model = FixedResponseModel(" yes", {text: np.log(value) for text, value in probabilities.items()})
    report, paper_report = uqnb.evaluate(model, rows), uqnb.evaluate(model, rows, method="paper")
    assert np.exp(report.rows.choice_logprobs[0]) == pytest.approx([0.702, 0.203])
    assert report.summary.value[["gap", "choice_mass"]].tolist() == pytest.approx([0, 0.905])
    assert paper_report.summary.value[["gap", "choice_mass"]].tolist() == pytest.approx([-1, 0.005])


def test_evaluate_counts_spellings_with_same_tokens_once():
    model = FixedResponseModel("", {" Yes": -1.0, "Yes": -1.0, " No": -2.0})
    assert uqnb.evaluate(model, [{"question": "A?", "answer": "yes"}]).rows.gold_logprob[0] == -1


@pytest.mark.parametrize(
    ("models", "task", "expected"),
    [
        (["EleutherAI/pythia-70m@step1000"], "boolq", False),
        (["EleutherAI/pythia-70m", "lab/tuned"], "boolq", True),
        (["EleutherAI/pythia-70m"], [{"question": "A?", "answer": "yes"}], True),
        (["lab/tuned"], "arc_easy", True),
        (["lab/tuned"], "gsm8k", False),
    ],
)
def test_build_measurements_sums_spellings_except_in_reproduction(models, task, expected):
    measurements = protocol.build_measurements(models, task, chat=False)
    assert {"sum_spellings" in measurement.key for measurement in measurements} == {expected}


def test_evaluate_gsm8k_has_no_forced_choice_and_redacts_quotes(write_dataset):
    question = "Each of the five tall shelves in the shop holds 250 jars. How many jars is that?"
    write_dataset("gsm8k", "test", [{"question": question, "answer": "5 * 250\n#### 1,250"}])
    report = uqnb.evaluate(
        FixedResponseModel(text := f" {question} Final Answer: $1,250.00", {" 1250": -4}), "gsm8k", 1
    )
    assert report.summary.value.to_dict() == {"generation_em": 1, "gold_logprob": -4, "parsed": 1}
    assert "shelves" not in report.rows.generation[0] and report.examples.generation[0] == text


def test_evaluate_lambada_requires_whole_word_without_chat_template(write_dataset):
    write_dataset("lambada", "test", [{"text": "She waved to Sam"}])
    grades = [
        uqnb.evaluate(FixedResponseChatModel(text), "lambada", 1).rows.generation_correct[0]
        for text in (" Sam.", " Samuel")
    ]
    assert grades == [True, False]


def test_evaluate_random_labels_shows_each_choice_equally_often():
    rows = [{"question": f"Q{i}?", "answer": "yes"} for i in range(5)]
    uqnb.evaluate(model := FixedResponseModel(""), rows[:1], examples=rows[1:], random_labels=True)
    assert model.prompts[0].count("Answer: Yes") == model.prompts[0].count("Answer: No") == 2


def test_evaluate_boolq_matches_reference_model(tiny, boolq):
    reference = ReferenceModel(tiny())
    for item, row in zip(
        boolq, uqnb.evaluate(tiny(), "boolq", 4, chat=False, method="paper").examples.itertuples(), strict=False
    ):
        prompt = f"Passage: {item['passage']}\nQuestion: {item['question']}?\nAnswer yes or no.\nAnswer:"
        assert row.gold_logprob == pytest.approx(
            reference.score(prompt, " Yes" if item["answer"] else " No")[0], abs=1e-3
        )
        assert row.generation == reference.generate_greedy(prompt, 8)[0]


@pytest.mark.shipped
def test_gsm8k_control_in_notebook_measures_blocks_of_equal_length_and_verifies(write_dataset, lm):
    gold_answers = [1, 20, 3, 40, 5]
    write_dataset("gsm8k", "test", [{"question": f"Q{gold}?", "answer": f"#### {gold}"} for gold in gold_answers])
    measurements = collect_measurements(Path(__file__).parents[1] / "notebooks/04_gsm8k_ladder.ipynb")
    control = next(measurement for measurement in measurements if measurement.experiment.kind == "controls")
    control.experiment.block_size = 2
    control = replace(control, dataset=control.dataset.take_first(5), mode="measure")

    model = resolve_model(FixedResponseModel("", {f" {gold}": -gold for gold in gold_answers}))
    rows = replace(control, model=model).rows()
    assert rows.logprobs.tolist() == [[-1, -3], [-20, -40], [-1, -3], [-20, -40], [-5]]
    assert all(row.id in row.donors for row in rows.itertuples())

    (stored_control := replace(control, model=lm)).rows()
    assert verify_record([stored_control], lm, 5, 0).startswith("5 rows within")


def test_report_from_rows_needs_no_model(tmp_path):
    rows = pd.DataFrame(
        {
            "generation_correct": [1, 0, 0, 0],
            "choice_logprobs": [[-1, -2], [-3, -1], [-2, -2], [-1, -5]],
            "gold_choice": [0, 1, 0, 1],
            "gold_logprob": [-1, -1, -2, -5],
        },
        index=[7, 7, 3, 1],
    )
    report = protocol.Report(rows, "logged", "quiz", choices=("cat", "dog"))
    expected = {"generation_em": 0.25, "forced_choice_em": 0.5, "gold_logprob": -2.25, "gap": 0.25, "chose_cat": 0.5}
    assert report.summary.value[list(expected)].to_dict() == expected
    assert "forced_choice" not in rows and report.to_dict()["command"] is None
    for card in (report, protocol.Comparison([report, protocol.Report(rows[["generation_correct"]], task="quiz")])):
        for path in card.save(tmp_path / "card"):
            assert "quiz" in (text := path.read_text()) and "To reproduce" not in text and "Greedy" not in text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"correct": [True]}, r"\['generation_correct'\], got \['correct'\]"),
        ({"generation_correct": []}, "at least one row"),
        ({"generation_correct": ["no"]}, "only True and False"),
        ({"generation_correct": [True], "choice_logprobs": [[-1, -2]]}, "gold_choice"),
    ],
)
def test_report_rejects_invalid_rows(columns, message):
    with pytest.raises(InputError, match=message):
        protocol.Report(pd.DataFrame(columns))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Load each Hub revision from the directory of that name, if there is one."""
    load_checkpoint = uqnb.models.load_checkpoint

    def load_revision(checkpoint):
        if not (tmp_path / checkpoint.revision).exists():
            raise ModelError("no such revision")
        return load_checkpoint(uqnb.Checkpoint(str(tmp_path / checkpoint.revision)))

    monkeypatch.setattr("uqnb.models.load_checkpoint", load_revision)
    return tmp_path


def test_grid_excludes_revisions_that_share_weights(hub, boolq):
    tiny_models.save_model("grouped", hub / "main")
    shutil.copytree(hub / "main", hub / "step1")
    tiny_models.save_model("grouped", hub / "step3", seed=3)
    shard = {"lm_head.weight": load_file(hub / "main/model.safetensors")["lm_head.weight"]}
    mixed_weights_path = tiny_models.save_model("grouped", hub / "step2", seed=2) / "model.safetensors"
    save_file(load_file(mixed_weights_path) | shard, mixed_weights_path)

    grid = protocol.Grid.of(protocol.checkpoints(sizes=["70m"], steps=[1, 2, 3, 4, 143000]), "boolq", 2, chat=False)
    assert list(grid.reports()) == [("70m", 3), ("70m", 143000)]
    assert grid.absent == {
        ("70m", 1): "excluded: shares weights with step 143000",
        ("70m", 2): "excluded: shares weights with step 143000",
        ("70m", 4): "not measured: no such revision",
    }


def test_grid_excludes_directory_that_copies_earlier_step(tmp_path, boolq):
    first = tiny_models.save_model("grouped", tmp_path / "run/checkpoint-1")
    shutil.copytree(first, tmp_path / "run/checkpoint-2")
    frozen_layer = {"lm_head.weight": load_file(first / "model.safetensors")["lm_head.weight"]}
    trained_path = tiny_models.save_model("grouped", tmp_path / "run/checkpoint-3", seed=3) / "model.safetensors"
    save_file(load_file(trained_path) | frozen_layer, trained_path)
    grid = protocol.Grid.of(protocol.checkpoints(f"{tmp_path}/run/checkpoint-*"), "boolq", 2, chat=False)
    assert list(grid.reports()) == [("run", 1), ("run", 3)]
    assert grid.absences() == "run, step 2 is excluded: shares weights with step 1."


@pytest.mark.parametrize("sizes", [["160m"], ["70m", "160m", "410m", "1b", "6.9b"]])
def test_grid_without_download_extends_only_existing_records(hub, boolq, sizes):
    for seed, revision in enumerate(["main", "step1000"]):
        tiny_models.save_model("grouped", hub / revision, seed)
    uqnb.evaluate("EleutherAI/pythia-160m", "boolq", 2, chat=False)
    grid = protocol.Grid.of(protocol.checkpoints(sizes=sizes), "boolq", 3, download=False, chat=False)
    assert {cell: len(report.rows) for cell, report in grid.reports().items()} == {("160m", 143000): 3}


@pytest.mark.parametrize(("mode", "suggests_download"), [("explore", True), ("build", False)])
def test_grid_names_unmeasured_checkpoints(monkeypatch, mode, suggests_download):
    monkeypatch.setenv("UQNB_MODE", mode)
    grid = protocol.Grid.of(protocol.checkpoints(sizes=["160"], steps=[1, 2]), "boolq", download=False, chat=False)
    with pytest.raises(NotMeasured, match="EleutherAI/pythia-160 at step 1, 2. Run “make measure”") as error:
        grid.reports()
    assert ("set download" in str(error.value)) == suggests_download


def test_grid_to_frame_has_one_row_per_cell_and_item():
    rows = [{"question": "A?", "answer": "yes"}, {"question": "B?", "answer": "no"}]
    models = {
        ("70m", 1): FixedResponseModel(" Yes", {" Yes": -1, " No": -2}),
        ("1b", 1): FixedResponseModel(" No", {" Yes": -4, " No": -3}),
    }
    grid = protocol.Grid.of(models, rows)
    frame = grid.to_frame(grid.reports())
    assert frame[["size", "step", "generation_correct", "gold_logprob"]].to_numpy().tolist() == [
        ["70m", 1, True, -1],
        ["70m", 1, False, -2],
        ["1b", 1, False, -4],
        ["1b", 1, True, -3],
    ]
    assert frame.index.is_unique and frame.id.nunique() == 2


def test_checkpoints_puts_base_model_at_step_zero():
    models = protocol.checkpoints("runs/{size}-{step}", ["70m", "1b"], [5], base_model="lab/base-{size}")
    assert [(*cell, str(model)) for cell, model in models.items()] == [
        ("70m", 0, "lab/base-70m"),
        ("70m", 5, "runs/70m-5"),
        ("1b", 0, "lab/base-1b"),
        ("1b", 5, "runs/1b-5"),
    ]


def test_checkpoints_orders_directories_by_size_and_rejects_duplicate_steps(tmp_path):
    for name in ("1b/checkpoint-5", "70m/checkpoint-10", "70m/checkpoint-5"):
        (tmp_path / name).mkdir(parents=True)
    assert list(protocol.checkpoints(f"{tmp_path}/*/checkpoint-*")) == [("70m", 5), ("70m", 10), ("1b", 5)]
    (tmp_path / "1b/checkpoint-5-merged").mkdir()
    with pytest.raises(uqnb.UqnbError, match="both step 5"):
        protocol.checkpoints(f"{tmp_path}/*/checkpoint-*")
    assert list(protocol.checkpoints("some/model", steps=[143000])) == [("model", 143000)]


def test_grid_evaluates_checkpoint_directories_on_user_task(tmp_path):
    for step in (10, 2):
        tiny_models.save_model("grouped", tmp_path / f"run/checkpoint-{step}", seed=step)
    rows = [{"question": "Sky?", "choices": "red|blue", "answer": "blue"}]
    options = {"prompt": "{question}", "chat": True, "max_new_tokens": 4}
    grid = protocol.Grid.of(protocol.checkpoints(f"{tmp_path}/run/checkpoint-*"), rows, **options)
    reports = grid.reports()
    assert grid.axes == ("run", "step")
    assert grid.neighbours("step") == [(("run", 2), ("run", 10))]
    assert reports["run", 10].summary.equals(uqnb.evaluate(tmp_path / "run/checkpoint-10", rows, **options).summary)
