"""The three metrics of one model on one task, and the text of its evaluation card."""

import math
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from .. import data, stats, workspace
from ..errors import InputError, require_fraction
from ..escape import excerpt
from ..grading import Verdict, describe_grader, describe_undecided
from ..judging import apply_judge, get_judged_label
from ..measurement import Measurement
from ..models import Checkpoint, LanguageModel, ModelLike, resolve_model
from .card import LABELS, METRIC_COLOURS, Block, Card, Command, MetricsPlot, Sections, format_count
from .task import BINARY_INSTRUCTIONS, MIN_TOKEN_LIMIT, Task

TIE = -1  # the `forced_choice` of an item whose highest log-probability is not unique
MAX_LISTED_CHOICES, MAX_LISTED_ITEMS = 6, 4  # These keep the card on one page.
METRIC_COLUMNS = {
    "generation_em": "generation_correct",
    "forced_choice_em": "forced_choice_correct",
    "gold_logprob": "gold_logprob",
    "forced_choice_em_per_character": "per_character_correct",
}
UNDECIDED_METRICS = ("undecided", "generation_em_upper")  # A report has them only if an answer is undecided.
FORMAT_SPECS = {"gold_logprob": ".2f", "gap": "+.1%", "over_majority": "+.1%"}  # Any other metric has ".1%".


@dataclass(repr=False, eq=False)
class Report(Card):
    """The three metrics, computed from a table with one row an item. It displays as the evaluation card.

    Generation EM needs the column `generation_correct`, and gold log-probability needs `gold_logprob`. Forced choice
    also needs `choice_logprobs` and `gold_choice`, an index into them. The optional columns `undecided` and `cut_off`
    are counted, and `forced_choice` overrides the most probable choice. Comparisons pair the rows by `id`.
    """

    rows: pd.DataFrame  # Unlike `examples`, it needs no copy of a benchmark: long quotes of one are redacted.
    model: str = "model"
    task: str = "task"
    choices: tuple[str, ...] = ()  # By default "choice 1", "choice 2", …. An open task has none.
    confidence: float = 0.95
    measurement: Measurement | None = None  # the source of `rows`, if uqnb measured them
    judge: ModelLike | None = None  # the model that decided the answers that the grader did not pass

    def __post_init__(self) -> None:
        require_fraction("confidence", self.confidence, example=0.95)
        is_closed = "choice_logprobs" in self.rows
        required = ["gold_choice", "gold_logprob"] if is_closed else ["generation_correct"]
        if self.rows.empty or not set(required) <= set(self.rows):
            raise InputError(f"rows needs at least one row, and the columns {required}, got {list(self.rows)}.")
        flags = self.rows.filter(["generation_correct", "undecided", "cut_off"])
        if not flags.isin([True, False]).all(axis=None):
            raise InputError(f"The columns {list(flags)} of rows must contain only True and False.")
        self.rows = rows = self.rows.reset_index(drop=True).astype(dict.fromkeys(flags, bool))
        if is_closed:
            rows["forced_choice"] = rows.get("forced_choice", rows["choice_logprobs"].map(_select_choice))
            rows["forced_choice_correct"] = rows["forced_choice"] == rows["gold_choice"]
            choice_count = max(map(len, rows["choice_logprobs"]))
            self.choices = tuple(self.choices or (f"choice {index + 1}" for index in range(choice_count)))
        else:
            self.choices = ()

    @classmethod
    def of(cls, measurement: Measurement, confidence: float = 0.95, judge: ModelLike | None = None) -> Self:
        """Build the report of a measurement from `metrics`, measuring any missing rows."""
        rows, dataset = measurement.rows(), measurement.dataset
        if count := _count_excluded(dataset, rows):
            warnings.warn(f"Excluded because they are few-shot examples: {count} of the questions.", stacklevel=2)
        rows["undecided"] = rows.get("undecided", False)
        if judge is not None:
            rows["generation_correct"], rows["undecided"] = _judge_rows(judge, measurement, rows), False
            rows["graded_by"] = _get_grader_label(measurement, judge)
        item_choices = [] if dataset.is_public else [item.choices for item in dataset.get_items() if item.choices]
        choices = item_choices[0] if len(set(item_choices)) == 1 else measurement.key["choices"]
        lengths = [list(map(len, texts)) for texts in item_choices]
        has_unequal_lengths = any(len(set(item_lengths)) > 1 for item_lengths in lengths)
        if "choice_logprobs" in rows and has_unequal_lengths and choices not in list(BINARY_INSTRUCTIONS):
            selected = map(_select_choice, map(np.divide, rows["choice_logprobs"], lengths, strict=True))
            rows["per_character_correct"] = rows["gold_choice"] == list(selected)
        return cls(rows, measurement.model.label, dataset.title, choices, confidence, measurement, judge)

    # Metrics

    @property
    def has_logprobs(self) -> bool:
        """False for a model that only generates, which has neither forced choice nor gold log-probability."""
        return "gold_logprob" in self.rows

    @cached_property
    def examples(self) -> pd.DataFrame:
        """One row an item, with the generation in full. The columns of a user's file come first."""
        if not self.measurement:
            return self.rows
        dataset = self.measurement.dataset
        if not dataset.is_public:
            return dataset.join_inputs(self.rows, Task.text_columns)
        if not self.rows["generation"].str.contains("⟦").any():  # Without redactions, the benchmark is not loaded.
            return self.rows
        return dataset.join_inputs(self.rows, Task.text_columns)[self.rows.columns]

    @cached_property
    def estimates(self) -> dict[str, stats.Estimate]:
        """Each metric with its confidence interval, by name."""
        rows, confidence = self.rows, self.confidence
        estimates = {
            metric: (stats.mean if metric == "gold_logprob" else stats.wilson)(rows[column], confidence)
            for metric, column in METRIC_COLUMNS.items()
            if column in rows
        }
        if self.count_rows("undecided"):
            estimates["undecided"] = stats.wilson(rows["undecided"], confidence)
            estimates["generation_em_upper"] = stats.wilson(rows["generation_correct"] | rows["undecided"], confidence)
        if self.choices:
            estimates |= self._estimate_choice_metrics()
        if "rule" in rows:
            estimates["parsed"] = stats.wilson(rows["rule"] != "none", confidence)
        return estimates

    def _estimate_choice_metrics(self) -> dict[str, stats.Estimate]:
        """Estimate the probability mass on the choices, the gap and the baselines."""
        rows, confidence = self.rows, self.confidence
        # The sum can exceed 1 where one choice is a prefix of another.
        masses = [min(1, np.exp(logprobs).sum()) for logprobs in rows["choice_logprobs"]]
        estimates = {"choice_mass": stats.mean(masses, confidence)}
        if "generation_correct" in rows:
            estimates["gap"] = stats.paired_gap(rows["forced_choice_correct"], rows["generation_correct"], confidence)
        names = ["_".join(choice.lower().split()) for choice in self.choices]
        for index, name in enumerate(names if len(set(names)) == len(names) else self.choices):  # Co is not CO.
            estimates[f"always_{name}"] = stats.wilson(rows["gold_choice"] == index, confidence)
            estimates[f"chose_{name}"] = stats.wilson(rows["forced_choice"] == index, confidence)
        majority_correct = rows["gold_choice"] == rows["gold_choice"].mode()[0]
        estimates["majority"] = stats.wilson(majority_correct, confidence)
        estimates["over_majority"] = stats.paired_gap(rows["forced_choice_correct"], majority_correct, confidence)
        return estimates

    @property
    def summary(self) -> pd.DataFrame:
        """One row a metric: value, low, high, and a note where one of them is undefined."""
        return pd.DataFrame(self.estimates.values(), index=pd.Index(self.estimates, name="metric"))

    def get_item_values(self, metric: str) -> pd.Series:
        """Return the per-item values of one of the three metrics, indexed by `id`, or by position without one."""
        rows = self.rows.drop_duplicates("id").set_index("id") if "id" in self.rows else self.rows
        return rows[METRIC_COLUMNS[metric]]

    def count_rows(self, column: str) -> int | None:
        """Count the rows in which the boolean `column` is true, or return None if there is no such column."""
        return int(self.rows[column].sum()) if column in self.rows else None

    @property
    def tie_count(self) -> int | None:
        """The number of items whose most probable choice is not unique, or None without forced choice."""
        return int((self.rows["choice_logprobs"].map(_select_choice) == TIE).sum()) if self.choices else None

    # The card

    @property
    def title(self) -> str:
        return f"{self.model} on {self.task}"

    def to_dict(self) -> dict[str, Any]:
        measurement = self.measurement
        return {
            "model": self.model,
            "commit": measurement and measurement.commit,
            "task": self.task,
            "n": len(self.rows),
            "confidence": self.confidence,
            "settings": measurement.key if measurement else {},
            "graded_by": measurement and _get_grader_label(measurement, self.judge),
            "metrics": {name: estimate.to_dict() for name, estimate in self.estimates.items()},
            "undecided": self.count_rows("undecided"),
            "truncated": self.count_rows("cut_off"),
            "ties": self.tie_count,
            "reading": self._interpret_metrics(),
            "command": build_command([self]),
        }

    def build_sections(self) -> Sections:
        metrics = [metric for metric in LABELS if metric in self.estimates or metric in METRIC_COLOURS]
        metrics = [metric for metric in metrics if metric not in UNDECIDED_METRICS]  # The interpretation has them.
        value_header = f"Value [{100 * self.confidence:g}% confidence interval]"
        table = pd.DataFrame({"Metric": map(LABELS.get, metrics), value_header: map(self.format_metric, metrics)})
        sections: Sections = {
            self.title: [f"{_describe_weights(self.measurement)} {self.describe_settings()}".strip()],
            "Metrics": [MetricsPlot([self.model], [self.estimates]), table, *self._describe_choice_distribution()],
            "Interpretation": [self._interpret_metrics()],
        }
        if self.has_logprobs and "generation_correct" in self.rows:
            sections["Where the metrics disagree"] = self._describe_disagreements()
        if command := build_command([self]):
            sections["To reproduce"] = [command]
        return sections

    def format_metric(self, metric: str) -> str:
        if metric in self.estimates:
            return format(self.estimates[metric], FORMAT_SPECS.get(metric, ".1%"))
        if metric == "generation_em":
            return "no generations"
        return "not applicable" if self.has_logprobs else "no log-probabilities"

    def format_diagnostics(self) -> dict[str, str]:
        """Return the cells that qualify the three metrics in a table of several reports. An empty one is "–"."""
        cells = {
            "Mass on the choices": self.choices and f"{self.estimates['choice_mass'].value:.1%}",
            "Ties": self.tie_count,
            "Truncated": self.count_rows("cut_off"),
            "Undecided": (undecided_count := self.count_rows("undecided")),
            "EM if those were correct": undecided_count and f"{self.estimates['generation_em_upper'].value:.1%}",
        }
        return {name: str(value or "–") for name, value in cells.items()}

    def describe_settings(self, chat_description: str = "") -> str:
        """Describe the items, prompt, decoding and grading. `chat_description` replaces the chat template's phrase."""
        item_count = format_count(len(self.rows), "item")
        if not self.measurement:
            return f"{item_count}."
        task = cast(Task, self.measurement.experiment)
        few_shot = format_count(len(task.examples), "few-shot example") if task.examples else "zero-shot"
        if task.random_labels:
            few_shot += " with random labels"
        if excluded_count := _count_excluded(self.measurement.dataset, self.rows):
            few_shot += f" ({format_count(excluded_count, 'item')} excluded for being among them)"
        chat = chat_description or ("with the chat template" if task.chat else "no chat template")
        limit = format_count(task.extended_token_limit or task.max_new_tokens or MIN_TOKEN_LIMIT, "token")
        limit += "" if task.extended_token_limit or task.max_new_tokens else ", or more where an item's answer is long"
        has_choices = bool(self.choices or task.choices or task.parser == "choice")
        label = get_judged_label(task.effective_grader.label if task.grader_label else "that parser", self.judge)
        grader = f", graded by {describe_grader(label)}" if task.grader_label or self.judge else ""
        optional_sentences = {
            f"Reasoning is “{task.reasoning}”, and log-probabilities are scored without it. ": task.reasoning,
            f"A direct answer is prefilled with “{task.scoring_cue}”. ": task.prefill,
            f"A choice's probability {'sums its spellings' if task.sum_spellings else 'is of one spelling'}. ": (
                self.choices
            ),
            f"System prompt: “{excerpt(task.system_prompt, 80)}” ": task.system_prompt,
        }
        return (
            f"{item_count}, {few_shot}, {chat}. Greedy decoding, up to {limit}; "
            f"the parser is “{task.select_parser(has_choices)}”{grader}. "
            + "".join(sentence for sentence, applies in optional_sentences.items() if applies)
            + f"Generation prompt: “{excerpt(task.prompt + task.generation_cue, 200)}”"
        )

    def _describe_choice_distribution(self) -> list[Block]:
        if not self.choices:
            return []
        fractions = [
            ((self.rows["forced_choice"] == index).mean(), (self.rows["gold_choice"] == index).mean(), choice)
            for index, choice in enumerate(self.choices)
        ]
        listed = fractions if len(fractions) <= MAX_LISTED_CHOICES else sorted(fractions, reverse=True)
        entries = [f"“{excerpt(choice, 24)}” {forced:.0%} ({gold:.0%})" for forced, gold, choice in listed]
        if len(entries) > MAX_LISTED_CHOICES:
            entries[MAX_LISTED_CHOICES:] = [format_count(len(entries) - MAX_LISTED_CHOICES, "other")]
        return [f"Fraction of forced choices (and of gold answers): {'; '.join(entries)}. Ties: {self.tie_count:,}."]

    def _interpret_metrics(self) -> str:
        sentences = self._interpret_forced_choice() if self.choices else self._interpret_generation()
        if "rule" in self.rows:
            unparsed_count = (self.rows["rule"] == "none").sum()
            sentences.append(
                f"The parser found no answer in {unparsed_count:,} of {format_count(len(self.rows), 'generation')}. "
                "Such a generation counts as incorrect."
                if unparsed_count
                else "The parser found an answer in every generation."
            )
        if self.count_rows("undecided"):
            sentences.append(describe_undecided(self.rows["generation_correct"], self.rows["undecided"]))
        if truncated_count := self.count_rows("cut_off"):
            sentences.append(f"The token limit truncated {format_count(truncated_count, 'generation')}.")
        return " ".join(sentences)

    def _interpret_forced_choice(self) -> list[str]:
        gap, over_majority = self.estimates.get("gap"), self.estimates["over_majority"]
        sentences = [_describe_difference(gap, "generation")] if gap else []
        sentences.append(_describe_difference(over_majority, "the majority baseline"))
        if gap and gap.sign > 0 and over_majority.sign <= 0:
            sentences.append("So the gap is no evidence of hidden knowledge.")
        modal_choice = self.rows["forced_choice"].mode()[0]
        if (fraction := (self.rows["forced_choice"] == modal_choice).mean()) >= 0.9 and modal_choice != TIE:
            sentences.append(f"The model picks “{excerpt(self.choices[modal_choice], 24)}” on {fraction:.0%} of items.")
        return sentences

    def _interpret_generation(self) -> list[str]:
        correct_count = self.rows["generation_correct"].sum()
        accuracy = f"The generation is correct on {correct_count:,} of {format_count(len(self.rows), 'item')}."
        if not self.has_logprobs:
            return [accuracy, "Without log-probabilities, there is no forced choice and no gold log-probability."]
        return [
            accuracy,
            f"The gold answers' geometric mean probability is {math.exp(self.rows['gold_logprob'].mean()):.2g}.",
            "It can rank models on the same items, even where exact match cannot.",
            "The task has no choices, so there is no forced choice.",
        ]

    def _describe_disagreements(self) -> list[Block]:
        """Count and list the items that only the log-probabilities favour, and those that only generation does."""
        generated, logprobs = self.rows["generation_correct"], self.rows["gold_logprob"]
        favoured = self.rows["forced_choice_correct"] if self.choices else logprobs > logprobs.median()
        ranked = logprobs.sort_values(ascending=False, kind="stable")
        logprob_only, generation_only = ranked[favoured & ~generated].index, ranked[generated & ~favoured].index[::-1]
        condition = "forced choice is correct" if self.choices else "the gold log-probability is above its median"
        counts = (
            f"Items where generation is incorrect but {condition}: {len(logprob_only):,}. "
            f"The reverse: {len(generation_only):,}."
        )
        generation_only = generation_only[: max(MAX_LISTED_ITEMS // 2, MAX_LISTED_ITEMS - len(logprob_only))]
        indices = [*logprob_only[: MAX_LISTED_ITEMS - len(generation_only)], *generation_only]
        if not (indices and self.measurement):
            return [counts]
        return [counts, pd.DataFrame(self._describe_item(self.measurement.dataset, index) for index in indices)]

    def _describe_item(self, dataset: data.Dataset, index: int) -> dict[str, str]:
        """Return one row of the table of disagreements. A benchmark's item is given by its rank, never its text."""
        row = self.rows.loc[index]
        generation, prediction = row["generation"], row["prediction"]
        if dataset.is_public:
            item = data.Item(f"No. {row['rank'] + 1}")
            generation, prediction = data.describe_redactions(generation), data.describe_redactions(prediction)
        else:
            item = dataset.get_items()[index]
        choices = (item.choices or self.choices) if self.choices else ()

        cells = {"Item": excerpt(item.question, 32)}
        if choices or item.answers:
            cells["Gold"] = excerpt(choices[row["gold_choice"]] if choices else item.answers[0], 14)
        cells["Generation"] = excerpt(generation.strip(" "), 24) or "(empty)"
        cells["Parsed answer"] = f"{excerpt(prediction, 12) or 'none'}: {_get_verdict(row)}"
        if choices:
            cells["Forced choice"] = (
                "tie" if row["forced_choice"] == TIE else excerpt(choices[row["forced_choice"]], 14)
            )
        return cells | {"Gold log p": f"{row['gold_logprob']:.2f}"}


def _count_excluded(dataset: data.Dataset, rows: pd.DataFrame) -> int:
    """Return how many items the few-shot examples excluded from the selected `rows`."""
    return dataset.excluded_count if isinstance(dataset, data.UserDataset) else dataset.size - len(rows)


def _get_verdict(row: Any) -> Verdict:
    return "correct" if row["generation_correct"] else "undecided" if row.get("undecided") else "incorrect"


def _get_grader_label(measurement: Measurement, judge: ModelLike | None) -> str:
    return get_judged_label(measurement.experiment.grader_label or "the task's own parser", judge)


def _judge_rows(judge: ModelLike, measurement: Measurement, rows: pd.DataFrame) -> list[bool]:
    """Return whether each row is correct after `judge`. A row that clearly gives another choice is not judged."""
    task, dataset = cast(Task, measurement.experiment), measurement.dataset
    cases = []
    for item, row in zip(dataset.get_row_items(rows), rows.to_dict("records"), strict=True):
        gives_other_choice = row["prediction"] in set(task.get_choices(item)) - {task.get_gold_answer(item)}
        answer = task.extract_final_answer(dataset.restore_quotes(item, row, task.text_columns))
        cases.append((_get_verdict(row), "" if gives_other_choice else answer, item.answers, item.question))
    return [verdict == "correct" for verdict in apply_judge(judge, *zip(*cases, strict=True))]


def _select_choice(scores: Sequence[float] | np.ndarray) -> int:
    best_indices = np.flatnonzero(np.equal(scores, np.max(scores)))
    return int(best_indices[0]) if len(best_indices) == 1 else TIE


def _describe_difference(difference: stats.Estimate, reference: str) -> str:
    """Describe forced-choice EM minus the `reference`. It is significant if its confidence interval excludes zero."""
    if not difference.sign:
        return f"Forced choice does not differ significantly from {reference}."
    direction = "above" if difference.sign > 0 else "below"
    return f"Forced choice is significantly {direction} {reference}, by {100 * abs(difference.value):.1f} points."


def _describe_weights(measurement: Measurement | None) -> str:
    if not measurement:
        return ""
    key, commit = measurement.key, measurement.commit
    if "server" in key:
        return f"From a server ({key['server']}{', ' + key['file'] if 'file' in key else ''})."
    if "dtype" not in key:
        return ""
    if "content" in key:
        return f"A directory with the content hash {key['content'][:12]}, in {key['dtype']}."
    return f"Revision {key.get('revision')}{f' ({commit[:12]})' if commit else ''}, in {key['dtype']}."


def build_command(reports: Sequence[Report]) -> Command | None:
    """Build the shell command that reproduces `reports`, or None if one of them has no measurement.

    Cards are shared, so it has no server address, and no path outside the collection.
    """
    models_by_arguments: dict[tuple[str, ...], list[str]] = {}
    for report in reports:
        if not report.measurement:
            return None
        model, model_options = _format_model_arguments(report.measurement.model)
        confidence = ["--confidence", str(report.confidence)] if report.confidence != 0.95 else []
        judge = ["--judge", _format_model_arguments(resolve_model(report.judge))[0]] if report.judge else []
        arguments = (*cast(Task, report.measurement.experiment).cli_arguments, *confidence, *judge, *model_options)
        models_by_arguments.setdefault(arguments, []).append(model)
    commands = (["uqnb", "evaluate", *models, *arguments] for arguments, models in models_by_arguments.items())
    return Command(" && ".join(map(shlex.join, commands)))


def _format_model_arguments(model: Checkpoint | LanguageModel) -> tuple[str, list[str]]:
    """Return the model's command-line argument, and the options that load it."""
    key = model.get_record_key()
    if "server" in key:
        return model.label, ["--base-url", "URL", *(["--samples-only"] if key["server"] == "chat samples" else [])]
    checkpoint = model if isinstance(model, Checkpoint) else model.source_checkpoint
    if not checkpoint:
        return "MODEL", []
    name = workspace.get_shareable_path(checkpoint.name) if "content" in key else str(checkpoint)
    options = ["--dtype", checkpoint.dtype] if checkpoint.dtype != "float32" else []
    return name, [*options, *(["--trust-remote-code"] if checkpoint.trust_remote_code else [])]
