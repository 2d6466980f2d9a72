"""`make verify`: check a random sample of each shipped record against the real model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import workspace
from ..data import Item
from ..errors import InputError, UqnbError, require_count
from ..experiment import Experiment
from ..measurement import Measurement
from ..models import LanguageModel, ensure_loaded
from ..records import Row, are_same_weights
from .jobs import collect_measurements, group_by_model, matches_filter

TOLERANCE = 0.02  # nats, in any log-probability: twice the largest float32 noise observed, on Pythia


class RecordMismatchError(Exception):
    """A stored row differs from the model's output."""


def verify_records(sources: Sequence[Path], only: str = "", rows: int = 3, seed: int | None = None) -> None:
    """Check a sample of each record that matches `only`, and raise UqnbError unless all pass.

    A notebook's measurement defines how a record was made, so a record that none of `sources` uses cannot pass.
    """
    require_count("rows", rows)
    seed = int(np.random.default_rng().integers(10**6)) if seed is None else seed
    require_count("seed", seed, minimum=0)
    store = workspace.get_results_directory() / "records"
    directories = [
        path for path in sorted(store.glob("*/*/")) if matches_filter(only, f"{path.parent.name}/{path.name}")
    ]
    if not directories:
        raise InputError(f"No record in {store} matches {only!r}.")
    print(f"{len(directories)} records, {rows} rows of each, seed {seed}, within {TOLERANCE} nats.", flush=True)

    failure_count = 0
    for directory, outcome in _iterate_outcomes(sources, directories, rows, seed):
        print(f"{directory.relative_to(store)}: {outcome}", flush=True)
        failure_count += not outcome.startswith("ok")
    if failure_count:
        raise UqnbError(f"{failure_count} of the {len(directories)} records are not verified.")
    print(f"All {len(directories)} records are verified.")


def _iterate_outcomes(
    sources: Sequence[Path], directories: list[Path], row_count: int, seed: int
) -> Iterator[tuple[Path, str]]:
    directory_by_measurement = {
        measurement: directory
        for source in sources
        for measurement in collect_measurements(source)
        if (directory := measurement.records[0].directory) in directories
    }
    for model, group in group_by_model(directory_by_measurement).items():
        lm = None  # frees the previous model before this one loads
        for directory in dict.fromkeys(directory_by_measurement[measurement] for measurement in group):
            measurements = [measurement for measurement in group if directory_by_measurement[measurement] == directory]
            try:
                lm = lm or ensure_loaded(model)
                yield directory, f"ok, {verify_record(measurements, lm, row_count, seed)}"
            except RecordMismatchError as error:
                yield directory, f"FAILED: {error}"
            except UqnbError as error:
                yield directory, f"NOT CHECKED: {error}"
    for directory in sorted(set(directories) - set(directory_by_measurement.values())):
        yield directory, "NOT CHECKED: no notebook declares it in a cell tagged `measurements`."


def verify_record(measurements: Sequence[Measurement], lm: LanguageModel, row_count: int, seed: int) -> str:
    """Check the record that `measurements` share. Return a summary of the sample, or raise RecordMismatchError."""
    first = measurements[0]
    experiment, dataset = first.experiment, first.dataset
    if not lm.identity or not are_same_weights(first.weights or "", lm.identity.weights):
        raise RecordMismatchError("the model's weights are not those in the manifest.")
    items_by_id = {item.id: item for measurement in measurements for item in measurement.dataset.get_items()}
    stored = first.records[0].read_rows().sample(frac=1, random_state=np.random.default_rng(seed))
    if unknown_count := (~stored["id"].isin(items_by_id)).sum():
        origin = f"your copy of {dataset.name}" if dataset.is_public else "any notebook's questions"
        raise InputError(f"{unknown_count} of its items are not in {origin}.")

    pending, differences, tie_count = stored.to_dict("records"), list[float](), 0
    while pending and (batch_size := row_count - len(differences)):
        batch, pending = pending[:batch_size], pending[batch_size:]
        items = [items_by_id[row["id"]] for row in batch]
        batch = [dataset.restore_quotes(items_by_id[row["id"]], row, experiment.text_columns) for row in batch]
        for item, stored_row, new_row in zip(items, batch, experiment.measure_items(lm, items, batch), strict=True):
            if _diverges_at_tie(experiment, lm, item, stored_row, new_row):
                tie_count += 1  # Every value derived from the text may differ too, so another row is sampled.
                continue
            differences.append(_compare_rows(stored_row, new_row))
            if dataset.is_public:
                _compare_rows(stored_row, experiment.compute_fixed_grades(item, stored_row))
    if not differences:
        raise InputError("it has no row that could be compared.")
    if dataset.is_public:
        _verify_grades(measurements, stored)
    summary = f"{len(differences)} rows within {max(differences):.0e}"
    return f"{summary}; {tie_count} skipped as argmax ties" if tie_count else summary


def _verify_grades(measurements: Sequence[Measurement], stored: pd.DataFrame) -> None:
    """Recompute all the saved grades of a benchmark, since they need no model."""
    first = measurements[0]
    if any(run["data"] != first.dataset.compute_fingerprint() for run in first.runs):
        raise RecordMismatchError(
            f"the sampled rows agree, but your copy of {first.dataset.name} is not the one that graded them."
        )
    by_grader = {measurement.experiment.grader_label: measurement for measurement in measurements}
    for grader_label, measurement in by_grader.items():
        saved = measurement.records[0].read_grades(grader_label)
        if grader_label and len(saved):
            recomputed = measurement.grade_rows(saved[["id"]].merge(stored, on="id"))
            for saved_row, new_row in zip(saved.to_dict("records"), recomputed.to_dict("records"), strict=True):
                _compare_rows(saved_row, new_row)


def _diverges_at_tie(experiment: Experiment, lm: LanguageModel, item: Item, stored_row: Row, new_row: Row) -> bool:
    """Return whether the greedy texts first differ at an argmax tie, which another processor may break differently."""
    column = experiment.greedy_column
    if column is None or stored_row[column] == new_row[column]:
        return False
    prompt, stored_text = experiment.build_greedy_pair(lm, item, stored_row[column])
    _, new_text = experiment.build_greedy_pair(lm, item, new_row[column])
    return lm.margin(prompt, stored_text, new_text) < TOLERANCE


def _flatten_values(value: Any) -> list[Any]:
    is_nested = isinstance(value, list | np.ndarray)
    return [leaf for element in value for leaf in _flatten_values(element)] if is_nested else [value]


def _have_same_top_tokens(stored_row: Row, new_row: Row) -> bool:
    """Compare `top_tokens`, allowing tokens of nearly equal probability to swap ranks or leave the list."""
    tokens, logprobs = np.array(new_row["top_tokens"], object), np.array(new_row["top_logprobs"])
    return all(
        logprob < logprobs[-1] + TOLERANCE or token in tokens[abs(logprobs - logprob) <= TOLERANCE]
        for token, logprob in zip(stored_row["top_tokens"], stored_row["top_logprobs"], strict=True)
    )


def _compare_rows(stored_row: Row, new_row: Row) -> float:
    """Return the largest difference in a log-probability. Raise if it exceeds TOLERANCE, or another value differs."""
    if "top_tokens" in new_row and _have_same_top_tokens(stored_row, new_row):
        new_row = new_row | {"top_tokens": stored_row["top_tokens"]}
    max_difference = 0.0
    for column, new_value in new_row.items():
        stored_values, new_values = _flatten_values(stored_row.get(column)), _flatten_values(new_value)
        if "logprob" in column and len(stored_values) == len(new_values):
            stored_logprobs, new_logprobs = np.array(stored_values, float), np.array(new_values, float)
            is_equal = np.allclose(stored_logprobs, new_logprobs, rtol=0, atol=TOLERANCE, equal_nan=True)
            max_difference = float(np.nanmax([max_difference, *abs(stored_logprobs - new_logprobs)]))
        else:
            is_equal = stored_values == new_values
        if not is_equal:
            raise RecordMismatchError(
                f"in row {stored_row['id']}, {column} is {stored_row.get(column)!r:.150}, "
                f"but the model gives {new_value!r:.150}."
            )
    return max_difference
