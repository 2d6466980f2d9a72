"""`make measure`: collect the measurements that the notebooks declare, and measure their missing rows."""

import io
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from IPython.core.compilerop import CachingCompiler
from IPython.core.inputtransformer2 import TransformerManager

from .. import workspace
from ..errors import InputError, NotMeasured, UqnbError
from ..measurement import Measurement
from ..models import Checkpoint, LanguageModel, ensure_loaded
from ..models.huggingface import hub
from ..protocol import Comparison, Grid, Report
from .papermill_runner import (
    execute_notebook,
    get_code_cells,
    get_parameter_cells,
    get_tagged_cells,
    read_notebook,
)
from .slurm import Cluster


def collect_measurements(source: Path) -> list[Measurement]:
    """Return the measurements that a notebook leaves in variables, lists, dicts or grids, without measuring them.

    Execute only the cells tagged `parameters` and `measurements`, or every cell if none has the second tag.
    """
    notebook = read_notebook(source)
    cells = get_code_cells(notebook)
    if measurement_cells := get_tagged_cells(notebook, "measurements"):
        cells = [cell for cell in cells if cell in [*get_parameter_cells(notebook), *measurement_cells]]
    # Nothing is displayed, and a magic such as %matplotlib has no effect.
    namespace: dict[str, Any] = {"__name__": "__main__", "get_ipython": mock.Mock(), "display": mock.Mock()}
    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch.dict(os.environ, workspace.build_environment("build", output_directory), MPLBACKEND="agg"),
        redirect_stdout(io.StringIO()),
    ):
        for cell in cells:
            code = TransformerManager().transform_cell(cell.source)
            try:
                # With its source cached, `inspect` works on a function of the notebook, as it does in Jupyter.
                exec(compile(code, CachingCompiler().cache(code), "exec"), namespace)
            except Exception as error:
                detail = _describe_error(error)
                if isinstance(error, NotMeasured) and measurement_cells:
                    detail = "A cell tagged `measurements` only declares them. Read their rows in a later cell."
                raise UqnbError(f"{source.name} failed in:\n\n{cell.source}\n\n{detail}") from None
    values = [value for name, value in namespace.items() if not name.startswith("__")]
    return [measurement for measurement in dict.fromkeys(_find_measurements(values)) if measurement.is_stored]


def _find_measurements(value: object) -> Iterator[Measurement]:
    match value:
        case Measurement():
            yield value
        case Report(measurement=contents) | Comparison(reports=contents) | Grid(measurements=contents):
            yield from _find_measurements(contents)
        case dict():
            yield from _find_measurements(list(value.values()))
        case list() | tuple() | set():
            for element in value:
                yield from _find_measurements(element)


def group_by_model(measurements: Iterable[Measurement]) -> dict[Checkpoint | LanguageModel, list[Measurement]]:
    """Group `measurements`, so that each model is loaded once."""
    groups: dict[Checkpoint | LanguageModel, list[Measurement]] = {}
    for measurement in measurements:
        groups.setdefault(measurement.model, []).append(measurement)
    return groups


@dataclass
class Job:
    """One model, and one shard of the rows that are missing from its records."""

    model: Checkpoint | LanguageModel
    measurements: Sequence[Measurement]
    shard_index: int = 0
    shard_count: int = 1
    kept_commits: set[str] | None = None  # If set, the download is deleted afterwards, unless its commit is listed.

    def __str__(self) -> str:
        shard = f", shard {self.shard_index + 1} of {self.shard_count}" if self.shard_count > 1 else ""
        return f"{self.model}{shard}"

    def __call__(self) -> list[str]:
        """Measure the shard, and return a message for each failure. One failure must not end a run of days."""
        lm, failures = None, list[str]()
        for measurement in self.measurements:
            items = []
            try:
                missing_items = measurement.get_missing_items()
                items = [item for item in missing_items if int(item.id, 16) % self.shard_count == self.shard_index]
                if items:
                    lm = lm or ensure_loaded(self.model)
                    measurement.measure_and_save(lm, items)
            except Exception as error:
                if items and not lm:  # The model failed to load, and the other measurements need it too.
                    return [*failures, f"{self}: {_describe_error(error)}"]
                failures.append(f"{measurement}: {_describe_error(error)}")

        is_complete = not any(measurement.count_missing_rows() for measurement in self.measurements)
        if self.kept_commits is not None and is_complete and isinstance(self.model, Checkpoint):
            hub.delete_download(self.model, self.kept_commits)
        return failures


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, UqnbError) else repr(error)


def matches_filter(only: str, label: str) -> bool:
    """Return whether `label` contains every word of `only`. A number must be complete: "10" is not in "410m"."""
    return all(re.search(rf"(?i)(?!(?<=\d)\d){re.escape(word)}(?!\d)", label) for word in only.split())


def measure_notebooks(
    sources: Sequence[Path], only: str = "", delete: bool = False, cluster: Cluster | None = None
) -> None:
    """Measure the rows that `sources` need into the shipped records.

    `only` selects the measurements whose notebook, data set and model@revision contain all its words.
    `delete` removes each checkpoint that this call downloads, after it is measured.
    """
    words = set(only.split())
    sources = [source for source in sources if words & {source.stem, source.stem.partition("_")[0]}] or sources
    tagged_sources = [source for source in sources if get_tagged_cells(read_notebook(source), "measurements")]
    untagged_sources = [path for path in sources if path not in tagged_sources and matches_filter(only, path.stem)]
    measurements = [
        replace(measurement, mode="measure")
        for source in tagged_sources
        for measurement in collect_measurements(source)
        if matches_filter(only, f"{source.stem} {_get_filter_label(measurement)}")
    ]
    if only and not measurements and not untagged_sources:
        raise InputError(f"No notebook, data set or model matches {only!r}.")

    jobs = _plan_jobs(measurements, hub.list_cached_commits() if delete else None, cluster)
    failures = cluster.run_jobs(jobs) if cluster and jobs else [failure for job in jobs for failure in job()]
    for measurement in measurements:
        has_saved_grades = measurement.dataset.is_public and measurement.experiment.grader_label
        if has_saved_grades and not measurement.count_missing_rows():
            try:
                measurement.rows()  # In measure mode this saves the grades, so that a build needs no data set.
            except UqnbError as error:
                failures.append(f"{measurement}: {error}")
    for source in untagged_sources:
        if cluster:
            failures.append(f"{source.name}: only a notebook with a cell tagged `measurements` can be sent to Slurm.")
            continue
        print(f"{source.name} has no cell tagged `measurements`, so all its cells run in measure mode.", flush=True)
        try:
            execute_notebook(source, "measure")
        except UqnbError as error:
            failures.append(str(error))
    if failures:
        raise UqnbError("\n  ".join(["These were not measured:", *dict.fromkeys(failures)]))
    print(f"The records that match {only!r} are complete." if only else "The records are complete.")


def _get_filter_label(measurement: Measurement) -> str:
    model = measurement.model
    model_name = f"{model.name}@{model.revision}" if isinstance(model, Checkpoint) else model.label
    return f"{measurement.dataset.name} {model_name}"


def _plan_jobs(
    measurements: Sequence[Measurement], kept_commits: set[str] | None, cluster: Cluster | None
) -> list[Job]:
    """Return the jobs, after printing each model's missing rows and download size."""
    missing_counts = {measurement: count for measurement in measurements if (count := measurement.count_missing_rows())}
    jobs = []
    for model, group in group_by_model(missing_counts).items():
        descriptions = dict.fromkeys(
            f"{missing_counts[measurement]} rows of {measurement.experiment.kind} on {measurement.dataset.name}"
            for measurement in group
        )
        download = f" ({hub.describe_download(model)})" if isinstance(model, Checkpoint) else ""
        print(f"{model}{download}: {', '.join(descriptions)}", flush=True)
        largest_count = max(missing_counts[measurement] for measurement in group)
        shard_count = math.ceil(largest_count / cluster.shard_rows) if cluster else 1
        jobs += [Job(model, group, index, shard_count, kept_commits) for index in range(shard_count)]
    if names := {measurement.dataset.name for measurement in missing_counts if not measurement.dataset.is_local}:
        print(f"Data sets, downloaded unless they are on disk: {', '.join(sorted(names))}", flush=True)
    return jobs
