"""Record the three metrics while a transformers `Trainer` trains."""

import time
from pathlib import Path
from typing import Any

import pandas as pd
from transformers import TrainerCallback

from .. import data, workspace
from ..errors import InputError, require_count
from ..models import wrap_model
from .api import evaluate
from .report import Report

SUMMARY_COLUMNS = ["run", "step", "metric", "value", "low", "high", "note", "n", "record"]


class EvaluationCallback(TrainerCallback):
    """Evaluate the model at the first step, at the last, and whenever the Trainer evaluates or saves it.

    The rows of each step are stored as a record, and `to_frame()` is saved to `path`, a CSV file in the Trainer's
    `output_dir`. Neither is inside a checkpoint.

    Args:
        task: A benchmark's name, or your questions with their answers, as in `evaluate`.
        n: Evaluate the first n items.
        every_steps: Also evaluate at every multiple of this step count.
        name: The run's name in tables and figures. The default is the name of `output_dir`.
        tokenizer: The default is the Trainer's `processing_class`.
        **options: The other options of `evaluate`.
    """

    def __init__(
        self,
        task: data.Questions,
        n: int | None = 100,
        *,
        every_steps: int = 0,
        name: str = "",
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        require_count("every_steps", every_steps, minimum=0)
        # Read a user's questions once, so that every step has the same items even if their file is edited.
        dataset = data.load_dataset(task, data.FieldSpec.from_known_options(options), n)
        self.task = task if dataset.is_public else dataset
        self.n, self.every_steps, self.name, self.tokenizer, self.options = n, every_steps, name, tokenizer, options
        self.reports: dict[int, Report] = {}  # by step, for the latest call of `Trainer.train`
        self.path: Path | None = None  # set when training begins
        self._summary = pd.DataFrame(columns=SUMMARY_COLUMNS)

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each step and metric, in the layout that `plots.ladder` and `plots.gap_map` take."""
        return self._summary.copy()

    def on_train_begin(self, args: Any, state: Any, control: Any, **components: Any) -> None:
        if args.fsdp or args.deepspeed:
            raise InputError(
                "EvaluationCallback needs the whole model in one process, and fsdp or deepspeed shards it. "
                "Remove the callback, and evaluate the saved checkpoints."
            )
        self.reports, self.path = {}, None
        self._evaluate_step(args, state, components)

    def on_step_end(self, args: Any, state: Any, control: Any, **components: Any) -> None:
        # The last step is evaluated here: by `on_train_end`, `load_best_model_at_end` has replaced the weights.
        is_scheduled = self.every_steps and state.global_step % self.every_steps == 0
        if is_scheduled or control.should_evaluate or control.should_save or control.should_training_stop:
            self._evaluate_step(args, state, components)

    on_epoch_end = on_step_end

    def _evaluate_step(self, args: Any, state: Any, components: dict[str, Any]) -> None:
        if not state.is_world_process_zero or (step := state.global_step) in self.reports:
            return
        tokenizer = components["processing_class"] if self.tokenizer is None else self.tokenizer
        if tokenizer is None:
            raise InputError("EvaluationCallback needs a tokenizer. Set tokenizer, or the Trainer's processing_class.")
        output_directory = Path(args.output_dir).resolve()
        run_name = self.name or output_directory.name
        lm = wrap_model(components["model"], tokenizer, run_name)
        self.reports[step] = report = evaluate(lm, self.task, self.n, **self.options)
        measurement = report.measurement
        assert measurement
        if not self.path:
            settings = measurement.experiment.get_record_key(), report.to_dict()["graded_by"], report.confidence
            settings_hash = data.hash_values(*settings, list(report.rows["id"]))[:8]
            self.path = output_directory / f"uqnb-{measurement.dataset.name}-{settings_hash}.csv"
            self._summary = _load_earlier_steps(self.path, step)
        record_name = measurement.records[-1].directory.name
        rows = report.summary.reset_index().assign(run=run_name, step=step, n=len(report.rows), record=record_name)
        self._summary = pd.DataFrame([*self._summary.to_dict("records"), *rows.to_dict("records")])[SUMMARY_COLUMNS]
        output_directory.mkdir(parents=True, exist_ok=True)
        with workspace.write_atomically(self.path) as temporary_path:
            self._summary.to_csv(temporary_path, index=False)


def _load_earlier_steps(path: Path, first_step: int) -> pd.DataFrame:
    """Return the saved rows before `first_step`, which a resumed run continues. Back up a file that would lose rows."""
    if not path.exists():
        return pd.DataFrame(columns=SUMMARY_COLUMNS)
    saved_rows = pd.read_csv(path, converters={"run": str, "note": str})
    if saved_rows["step"].max() > first_step or first_step == 0:
        path.copy(path.with_name(f"{path.name}.{time.time_ns()}.bak"))
    return saved_rows[saved_rows["step"] < first_step]
