"""Build the evaluation card from the files that lm-eval writes with `--log_samples`. Nothing is graded again."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import stats, workspace
from ..errors import InputError, create_unknown_name_error
from ..escape import excerpt
from ..records import Row
from .card import format_count
from .report import Report

SAMPLES_FILE_NAME = re.compile(r"(?:samples_)?(?P<task>.*?)(?:_(?P<timestamp>\d{4}-\d\d-\d\dT[-\d.]+))?\.jsonl")
UNPARSED_RESPONSE = "[invalid]"  # The output of an lm-eval filter that finds no answer.
REPORT_COLUMNS = [
    *("id", "generation", "prediction", "rule", "generation_correct"),
    *("choice_logprobs", "gold_choice", "gold_logprob", "forced_choice", "per_character_correct"),
]

type FilePath = str | PathLike[str]


class TaskLog(NamedTuple):
    """The log of one task, or of one group of tasks, under one filter."""

    name: str
    rows: pd.DataFrame
    model: str  # "" if the results file is missing
    description: str


@dataclass(repr=False, eq=False)
class LmEvalReport(Report):
    """A report whose card states only the settings that lm-eval logged."""

    descriptions: dict[str, str] = field(default_factory=dict)  # by task

    def describe_settings(self, chat_description: str = "") -> str:
        source = "that both lm-eval logs have" if len(self.descriptions) > 1 else "from an lm-eval log"
        return " ".join([f"{format_count(len(self.rows), 'item')} {source}.", *self.descriptions.values()])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"settings": self.descriptions, "graded_by": "lm-eval"}


def load_lm_eval_report(
    paths: FilePath | Iterable[FilePath], *, filter_name: str = "", metric: str = "", confidence: float = 0.95
) -> Report:
    """Build a report from lm-eval's log of a multiple-choice task, a generative task, or one of each.

    Args:
        paths: `samples_*.jsonl` files, or directories that contain them. Two tasks are joined on the documents that
            both have. All the tasks of a group, such as MMLU's subjects, count as one task.
        filter_name: The generative task's filter, such as "flexible-extract". The default is its first.
        metric: The generative task's metric, which must be 0 or 1 on each item. The default is "exact_match", or else
            its first.
        confidence: The level of the confidence intervals.
    """
    samples = [sample for path in _find_sample_files(paths) for sample in _read_samples(path)]
    choice_samples = [sample for sample in samples if "choice_logprobs" in sample]
    generated_samples = [sample for sample in samples if "generation" in sample]
    if (filter_name or metric) and not generated_samples:
        raise InputError("filter_name and metric apply to a generative task, and paths has none. Omit them.")
    logs = [_build_choice_log(pd.DataFrame(choice_samples))] if choice_samples else []
    logs += [_build_generation_log(pd.DataFrame(generated_samples), filter_name, metric)] if generated_samples else []
    if len(models := {log.model for log in logs if log.model}) > 1:
        raise InputError(f"paths has logs of different models, {' and '.join(sorted(models))}. Give one model's logs.")

    rows = pd.concat([log.rows.set_index("id").filter(REPORT_COLUMNS) for log in logs], axis=1, join="inner")
    task_name = " and ".join(log.name for log in logs)
    if rows.empty:
        raise InputError(f"{task_name} have no document in common, by `doc_hash`. Import them separately.")
    distinct_choices = {sample["choices"] for sample in choice_samples}
    report = LmEvalReport(
        rows.reset_index(),
        model=next(iter(models), "An unnamed model"),
        task=task_name,
        choices=next(iter(distinct_choices)) if len(distinct_choices) == 1 else (),
        confidence=confidence,
        descriptions={log.name: log.description for log in logs},
    )
    if () in distinct_choices:  # Probabilities after different contexts have no meaningful sum.
        report.estimates["choice_mass"] = stats.Estimate(math.nan, note="the contexts differ")
    return report


def _find_sample_files(paths: FilePath | Iterable[FilePath]) -> list[Path]:
    files: list[Path] = []
    for path in map(workspace.resolve_path, [paths] if isinstance(paths, str | PathLike) else paths):
        files += sorted(path.rglob("samples_*.jsonl")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"There is no samples_*.jsonl file in {paths}. Run lm-eval with --log_samples.")
    return list(dict.fromkeys(files))


def _read_samples(path: Path) -> Iterator[Row]:
    file_name = SAMPLES_FILE_NAME.fullmatch(path.name)
    if not file_name or not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} is missing, empty, or not a .jsonl file. Give the output of lm-eval's --log_samples.")
    with workspace.file(path).open("rb") as stream:
        for number, line in enumerate(stream, 1):
            location = f"{path}, line {number}"
            try:
                if line.strip():
                    yield _parse_sample(json.loads(line)) | file_name.groupdict() | {"path": path, "location": location}
            except InputError as error:
                raise InputError(f"{location}: {error}") from error
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise InputError(f"{location} is not a row of lm-eval's --log_samples output: {cause}.") from error


def _parse_sample(sample: Row) -> Row:
    requests, responses = list(sample["arguments"].values()), sample["filtered_resps"]
    row: Row = {name: str(sample[name]) for name in ("doc_id", "doc_hash", "filter", "target")}
    row |= {"metrics": {name: sample[name] for name in sample["metrics"]}}
    if isinstance(decoding := requests[0].get("arg_1"), dict):
        return row | {"generation": str(sample["resps"][0][0]), "prediction": str(responses[0]), "decoding": decoding}
    if len(requests) < 2:
        raise InputError("the task's output_type must be multiple_choice or generate_until, got a single likelihood.")
    # acc_mutual_info appends a request without the context for each choice.
    choice_count = len(requests) // 2 if "acc_mutual_info" in sample else len(requests)
    logprobs = [float(responses[index][0]) for index in range(choice_count)]
    if not all(map(math.isfinite, logprobs)):
        raise InputError(f"every log-likelihood must be finite, got {logprobs}. Run lm-eval in another dtype.")
    choices = tuple(request["arg_1"].strip() for request in requests[:choice_count])
    # Where the contexts differ and the continuation does not, as in WinoGrande, the choices have no text.
    return row | {"choice_logprobs": logprobs, "choices": choices if len(set(choices)) > 1 else ()}


def _build_choice_log(samples: pd.DataFrame) -> TaskLog:
    log = _build_log(samples, "", "acc")
    rows = log.rows
    rows["forced_choice"] = rows["choice_logprobs"].map(np.argmax)  # As in lm-eval, the first choice wins a tie.
    rows["gold_choice"] = pd.concat(_find_gold_choices(task_rows) for _, task_rows in rows.groupby("task"))
    rows["gold_logprob"] = list(map(list.__getitem__, rows["choice_logprobs"], rows["gold_choice"], strict=True))
    if all("acc_norm" in metrics for metrics in rows["metrics"]):
        rows["per_character_correct"] = _read_grades(rows, "acc_norm")
    return log


def _find_gold_choices(rows: pd.DataFrame) -> pd.Series:
    """Return the gold indices of one task's rows, under the first interpretation of `target` that reproduces `acc`."""
    interpretations = pd.DataFrame(map(_interpret_target, rows.itertuples()), rows.index, ["index", "text", "acc"])
    gold_indices = interpretations[interpretations.count().idxmax()]
    for row in rows[gold_indices.isna()].itertuples():
        raise InputError(
            f"{row.location}: target={row.target!r:.60} does not identify one gold choice that agrees with `acc`. "
            "The task must log the gold choice's index or text."
        )
    return gold_indices.astype(int)


def _interpret_target(row: Any) -> dict[str, int]:
    """Return the gold index under each interpretation that agrees with `acc`.

    lm-eval logs an index and a choice's text alike as a string, so "2" may be either. Of two choices, `acc` alone
    identifies the gold one.
    """
    indices = list(range(len(row.choice_logprobs)))
    candidates = {
        "index": [index for index in indices if str(index) == row.target],
        "text": [index for index, choice in enumerate(row.choices) if choice == row.target.strip()][:1],
        "acc": indices if len(indices) == 2 else [],
    }
    return {
        name: index for name in candidates for index in candidates[name] if (index == row.forced_choice) == row.correct
    }


def _build_generation_log(samples: pd.DataFrame, filter_name: str, metric: str) -> TaskLog:
    metric_names = list(samples["metrics"][0])
    default_metric = "exact_match" if "exact_match" in metric_names or not metric_names else metric_names[0]
    log = _build_log(samples, filter_name, metric or default_metric)
    rows = log.rows
    rows["generation_correct"] = rows["correct"]
    if (is_unparsed := rows["prediction"] == UNPARSED_RESPONSE).any():  # Otherwise the filter may be no parser at all.
        rows["rule"] = rows["filter"].mask(is_unparsed, "none")
    decodings = "; ".join(dict.fromkeys(json.dumps(decoding, ensure_ascii=False) for decoding in rows["decoding"]))
    return log._replace(description=f"{log.description} Its generation arguments: {excerpt(decodings, 200)}")


def _build_log(samples: pd.DataFrame, filter_name: str, metric: str) -> TaskLog:
    """Select one filter's rows, add their `id` and `correct`, and check them against lm-eval's results file."""
    results = _read_results(samples["path"][0], samples["timestamp"][0])
    name = _get_task_name(samples, results)
    for location in samples["location"][samples.duplicated(["path", "filter", "doc_id"])]:
        raise InputError(f"{location} repeats the doc_id and filter of an earlier row. Give each run its own file.")
    samples["correct"] = _read_grades(samples, metric)
    accuracies = samples.groupby("filter", sort=False)["correct"].mean()
    filter_name = filter_name or accuracies.index[0]
    if filter_name not in accuracies:
        raise create_unknown_name_error(f"filter of {name}", filter_name, accuracies.index)
    reported = results.get("results", {}).get(name, {}).get(f"{metric},{filter_name}", accuracies[filter_name])
    if not math.isclose(reported, accuracies[filter_name], abs_tol=1e-6):
        raise InputError(
            f"{samples['path'][0]}: the rows of {name} give {metric}={accuracies[filter_name]:.4f}, but its results "
            f"file has {reported:.4f}. Rows are missing, or lm-eval's value is not their mean."
        )
    rows = samples[samples["filter"] == filter_name].reset_index(drop=True)
    rows["id"] = rows["doc_hash"] + "-" + rows.groupby("doc_hash").cumcount().astype(str)  # A document may repeat.

    values = ", ".join(
        f"{value:.1%}" + (f" under the filter “{label}”" if label != "none" else "")
        for label, value in accuracies.items()
    )
    settings = ", ".join([format_count(len(rows), "item"), *_describe_run(results, samples["task"].unique())])
    selection = f" This card uses “{filter_name}”." if len(accuracies) > 1 else ""
    return TaskLog(name, rows, _get_model_name(results), f"{name} ({settings}) has {metric} {values}.{selection}")


def _read_grades(samples: pd.DataFrame, metric: str) -> pd.Series:
    for location, metrics in zip(samples["location"], samples["metrics"], strict=True):
        if metrics.get(metric) not in (0, 1):
            raise InputError(f"{location}: the metric {metric!r} must be 0 or 1, and the row has {metrics!r:.200}.")
    return samples["metrics"].map(lambda metrics: bool(metrics[metric]))


def _read_results(samples_path: Path, timestamp: str | None) -> dict[str, Any]:
    """Return the contents of the results file of the same run, or {} if it is not beside `samples_path`."""
    for path in samples_path.parent.glob(f"*_{timestamp}.json"):
        try:
            return dict(json.loads(workspace.file(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not a results file of lm-eval: {error}. Restore or remove it.") from error
    return {}


def _get_task_name(samples: pd.DataFrame, results: dict[str, Any]) -> str:
    """Return the name of the one task, or of the group whose tasks are exactly those of `samples`."""
    subtasks, paths = results.get("group_subtasks", {}), samples.drop_duplicates("path")

    def list_tasks(name: str) -> list[str]:
        return [task for child in subtasks.get(name, ()) for task in list_tasks(child)] or [name]

    for name in [samples["task"][0], *subtasks]:
        if sorted(list_tasks(name)) == sorted(paths["task"]) and paths["timestamp"].nunique() <= 1:
            return name
    raise InputError(
        "paths must have at most one multiple-choice task and one generative task, or one run of a whole group. "
        f"Choose among: {excerpt(', '.join(map(str, paths['path'])), 600)}"
    )


def _get_model_name(results: dict[str, Any]) -> str:
    """Return NAME or NAME@REVISION. Cards are shared, so a directory keeps only its last path component."""
    name, revision = results.get("model_name") or "", results.get("config", {}).get("model_revision") or "main"
    name = Path(name).name if name.startswith(("/", ".", "~")) or name.count("/") > 1 else name
    return name if revision == "main" else f"{name}@{revision}"


def _describe_run(results: dict[str, Any], task_names: Iterable[str]) -> list[str]:
    """Return a phrase for each setting that `results` records. `model_args` is omitted, since it may hold a key."""
    shot_counts = {results.get("n-shot", {}).get(name) for name in task_names} - {None}
    phrases = [
        " or ".join(f"{count}-shot" for count in sorted(shot_counts)),
        "chat_template" in results and ("with the chat template" if results["chat_template"] else "no chat template"),
        results.get("system_instruction") and "with a system prompt",
        results.get("config", {}).get("model_dtype", "").removeprefix("torch."),
        "lm_eval_version" in results and f"lm-eval {results['lm_eval_version']}",
    ]
    return [phrase for phrase in phrases if phrase]
