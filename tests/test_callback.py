"""`EvaluationCallback` inside a real `Trainer`."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import uqnb
from uqnb import plots
from uqnb.errors import InputError

ROWS = [{"question": f"is {number} even?", "answer": "No" if number % 2 else "Yes"} for number in range(6)]
METRICS = ["generation_em", "forced_choice_em", "gold_logprob"]


@pytest.fixture
def build_trainer(tiny, tmp_path, monkeypatch):
    """Return a function that builds a Trainer of 4 steps, with shuffling and dropout."""
    monkeypatch.chdir(tmp_path)

    def build_with_callbacks(*callbacks, architecture="learned", **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(architecture))
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny(architecture))
        dataset = [tokenizer(f"{row['question']} {row['answer']}") for row in ROWS]
        defaults = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01, "save_strategy": "no"}
        arguments = transformers.TrainingArguments("run", use_cpu=True, disable_tqdm=True, **defaults | options)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(
            model, arguments, collator, dataset, dataset, processing_class=tokenizer, callbacks=list(callbacks)
        )

    return build_with_callbacks


def get_values(summary, step):
    return summary[summary["step"] == step].set_index("metric").loc[METRICS, "value"].tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True, "activation_checkpointing": True, "gradient_accumulation_steps": 2, "architecture": "grouped"}],
)
def test_evaluation_callback_keeps_training_bit_identical(build_trainer, options):
    callback, states = uqnb.EvaluationCallback(ROWS, every_steps=1), []
    for callbacks in ([], [callback]):
        trainer = build_trainer(*callbacks, **options)
        trainer.train()
        states.append(trainer.model.state_dict() | {"rng": torch.get_rng_state()})
    assert list(callback.reports) == [0, 1, 2, 3, 4]
    assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])


def test_evaluation_callback_matches_saved_checkpoints(build_trainer, tiny, results):
    callback = uqnb.EvaluationCallback(ROWS, n=4)
    build_trainer(callback, save_strategy="steps", save_steps=2).train()
    expected_values = {
        step: uqnb.evaluate(directory, ROWS, n=4).summary.loc[METRICS, "value"].tolist()
        for step, directory in {0: tiny("learned"), 2: "run/checkpoint-2", 4: "run/checkpoint-4"}.items()
    }
    for directory in Path("run").glob("checkpoint-*"):
        shutil.rmtree(directory)

    summary = pd.read_csv(*Path("run").glob("uqnb-*.csv"))
    assert list(summary)[:6] == list(callback.to_frame())[:6] == ["run", "step", "metric", "value", "low", "high"]
    assert summary["step"].unique().tolist() == [0, 2, 4]
    for step, expected in expected_values.items():
        assert get_values(summary, step) == pytest.approx(expected, abs=1e-4)
    assert all(
        len(pd.read_parquet(results / "local/records/metrics" / name / "rows.parquet")) == 4
        for name in set(summary["record"])
    )
    assert plots.ladder(summary).axes[0].lines[0].get_xdata().tolist() == [0, 2, 4]
    assert [label.get_text() for label in plots.gap_map(summary).axes[0].get_xticklabels()] == ["0", "2", "4"]


def test_evaluation_callback_records_last_step_before_best_model_loads(build_trainer):
    summaries = []
    best_model_options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    for options in ({}, best_model_options | {"greater_is_better": True}):
        callback = uqnb.EvaluationCallback(ROWS)
        (trainer := build_trainer(callback, architecture="grouped", max_steps=5, **options)).train()
        summaries.append(callback.to_frame())
    assert trainer.state.best_global_step == 3 and summaries[1]["step"].unique().tolist() == [0, 3, 5]
    assert get_values(summaries[1], 5) == get_values(summaries[0], 5) != get_values(summaries[1], 3)


def test_evaluation_callback_continues_resumed_run_and_backs_up_replaced_rows(build_trainer):
    first, resumed, restarted = (uqnb.EvaluationCallback(ROWS) for _ in range(3))
    build_trainer(first, save_strategy="steps", save_steps=2).train()
    build_trainer(resumed, max_steps=6).train(resume_from_checkpoint=True)
    assert resumed.to_frame().query("metric == 'gap'")["step"].tolist() == [0, 2, 4, 6]
    assert get_values(resumed.to_frame(), 2) == pytest.approx(get_values(first.to_frame(), 2))
    assert not list(Path("run").glob("*.bak"))

    build_trainer(restarted, max_steps=1).train()
    assert pd.read_csv(restarted.path)["step"].unique().tolist() == [0, 1]
    assert pd.read_csv(*Path("run").glob("*.bak"))["step"].unique().tolist() == [0, 2, 4, 6]


def test_evaluation_callback_saves_each_task_separately(build_trainer):
    build_trainer(uqnb.EvaluationCallback(ROWS[:2]), uqnb.EvaluationCallback(ROWS[2:]), max_steps=1).train()
    assert sorted(pd.read_csv(path)["n"][0] for path in Path("run").glob("uqnb-*")) == [2, 4]


def test_evaluation_callback_requires_tokenizer(build_trainer):
    trainer = build_trainer(uqnb.EvaluationCallback(ROWS))
    trainer.callback_handler.processing_class = None
    with pytest.raises(InputError, match="Set tokenizer"):
        trainer.train()


@pytest.mark.shipped
def test_training_page_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/training.md").read_text()
    training, reading = namespaces = {}, {}
    for code, namespace in zip(re.findall(r"```python\n(.*?)```", page, re.DOTALL), namespaces, strict=True):
        exec(code, namespace)
    gold_logprobs = training["summary"].query("metric == 'gold_logprob'").set_index("step")["value"]
    assert gold_logprobs.index.tolist() == [0, 4, 8, 12] and gold_logprobs[12] > gold_logprobs[0] + 1
    assert reading["runs"]["value"].tolist() == pytest.approx(training["summary"]["value"].tolist())
