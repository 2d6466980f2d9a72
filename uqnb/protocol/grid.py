"""One task across labelled cells: model sizes by training steps, sizes by few-shot examples, or any two axes."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise, permutations, product
from pathlib import Path
from typing import Any, Self

import pandas as pd

from .. import data, tables, workspace
from ..errors import InputError, ModelError, NotMeasured
from ..measurement import Measurement
from ..models import Checkpoint, ModelLike
from .api import build_measurements
from .card import LABELS
from .comparison import is_duplicate
from .report import UNDECIDED_METRICS, Report

PYTHIA = "EleutherAI/pythia-{size}"
PYTHIA_SIZES = ("70m", "160m", "410m", "1b", "6.9b")
PYTHIA_STEPS = (1000, 10000, 44000, 90000, 143000)
FINAL_STEP = 143000  # the step of Pythia's `main` revision
TABLE_HEADERS = LABELS | {"gap": "Gap", "parsed": "Parsed", "undecided": "Undecided"}
TABLE_METRICS = ("gap", "generation_em", "forced_choice_em", "gold_logprob")
NOT_MEASURED = "not measured"
SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?)([kmb])\b")

type Cell = tuple[Any, Any]  # its label on each axis


def checkpoints(
    family: str = PYTHIA,
    sizes: Sequence[str] = PYTHIA_SIZES,
    steps: Sequence[int] = PYTHIA_STEPS,
    final_only: Sequence[str] = (),
    base_model: str = "",
) -> dict[Cell, ModelLike]:
    """Return a family's models by (size, step). The sizes in `final_only` have only the last step.

    `family` is one of:

    - a Hub name with {size}, whose steps are revisions named like Pythia's;
    - a name or directory that also has {step}, such as "runs/{size}/checkpoint-{step}";
    - one model's directory;
    - a glob pattern, such as "runs/checkpoint-*", which replaces `sizes` and `steps` with what is on disk.

    `base_model`, which may contain {size}, is the model that each run started from. It fills step 0.
    """
    models = _glob_checkpoints(family) if "*" in family else _expand_family(family, sizes, steps, final_only)
    if not base_model:
        return models
    runs = list(dict.fromkeys(run for run, _ in models))
    models = {(run, 0): Checkpoint(base_model.replace("{size}", run)) for run in runs} | models
    return {cell: models[cell] for cell in sorted(models, key=lambda cell: (runs.index(cell[0]), cell[1]))}


def _expand_family(
    family: str, sizes: Sequence[str], steps: Sequence[int], final_only: Sequence[str]
) -> dict[Cell, ModelLike]:
    if "{size}" not in family:
        name = Checkpoint(family.partition("{step}")[0]).label.rpartition("/")[2]
        if "{step}" not in family and Checkpoint(family).directory:
            return {(name, 0): Checkpoint(family)}
        sizes = [name]
    models: dict[Cell, ModelLike] = {}
    for size, step in product(dict.fromkeys(size.lower() for size in sizes), sorted(set(steps))):
        if size not in final_only or step == max(steps):
            name = family.replace("{size}", size).replace("{step}", str(step))
            models[size, step] = Checkpoint(name, "main" if step == FINAL_STEP or "{step}" in family else f"step{step}")
    return models


def _glob_checkpoints(pattern: str) -> dict[Cell, ModelLike]:
    """Find the directories that match `pattern`, by (run, step). The step is the last number in a directory's name."""
    fixed_prefix = Path(pattern.partition("*")[0] + "*").parent
    root = workspace.resolve_path(fixed_prefix)
    models: dict[Cell, ModelLike] = {}
    for directory in root.glob(str(Path(pattern).relative_to(fixed_prefix))):
        if directory.is_dir() and (step := re.search(r"(\d+)\D*$", directory.name)):
            run = "/".join(directory.parent.parts[len(root.parts) :]) or directory.resolve().parent.name
            if (cell := (run, int(step[1]))) in models:
                raise InputError(f"{models[cell]} and {directory} are both step {cell[1]}. Narrow family={pattern!r}.")
            models[cell] = Checkpoint(str(directory))
    if not models:
        raise InputError(f"family={pattern!r} matches no directory with a step number in its name.")
    return {cell: models[cell] for cell in sorted(models, key=lambda cell: (_parse_parameter_count(cell[0]), cell))}


def _parse_parameter_count(name: str) -> float:
    """Return the size in a name such as "pythia-1.4b", or 0 if it has none."""
    match = SIZE_PATTERN.search(name.lower())
    return float(match[1]) * 1000 ** (1 + "kmb".index(match[2])) if match else 0


def label(value: Any) -> Any:
    """Format a size such as "70m" as "70M", and return any other value unchanged."""
    return value.upper() if isinstance(value, str) and SIZE_PATTERN.fullmatch(value) else value


class Grid:
    """Measurements by cell. With `download=False`, a Hub model without a record is skipped, for `make measure`."""

    def __init__(
        self, cells: Mapping[Cell, Measurement], axes: tuple[str, str] = ("size", "step"), download: bool = True
    ) -> None:
        if not cells:
            raise InputError(f"A grid needs at least one {axes[0]} and one {axes[1]}, got no cells.")
        self.measurements, self.axes, self.download = dict(cells), axes, download
        self.absent: dict[Cell, str] = {}  # why a cell has no report; set by `reports`

    @classmethod
    def of(
        cls,
        models: Mapping[Cell, ModelLike],
        task: data.Questions,
        n: int | None = None,
        download: bool = True,
        **options: Any,
    ) -> Self:
        """Build the grid of `models` on one task. `options` are those of `metrics`.

        The axes are "size" and "step", or "run" and "step" if the first labels are not sizes such as "70m".
        """
        first_axis = "size" if all(SIZE_PATTERN.match(str(row).lower()) for row, _ in models) else "run"
        measurements = build_measurements(models.values(), task, n, **options)
        return cls(dict(zip(models, measurements, strict=True)), (first_axis, "step"), download)

    def reports(self, confidence: float = 0.95) -> dict[Cell, Report]:
        """Return the report of each cell that has one, in order, and record in `absent` why the others have none."""
        reports, self.absent = {}, {}
        for cell, measurement in self.measurements.items():
            if self._should_skip(measurement):
                self.absent[cell] = NOT_MEASURED
                continue
            try:
                reports[cell] = Report.of(measurement, confidence)
            except ModelError as error:
                self.absent[cell] = f"{NOT_MEASURED}: {error}"
        self.absent |= self._find_shared_weights(reports)
        if len(self.absent) == len(self.measurements):
            is_exploring = next(iter(self.measurements.values())).mode != "build"
            advice = " To measure them now, set download to true." if is_exploring and not self.download else ""
            raise NotMeasured(f"No cell of this grid has a result. {self.absences()}{advice}")
        return {cell: report for cell, report in reports.items() if cell not in self.absent}

    def _should_skip(self, measurement: Measurement) -> bool:
        if measurement.mode == "build":
            return measurement.is_stored and bool(measurement.count_missing_rows())
        is_on_hub = isinstance(measurement.model, Checkpoint) and not measurement.model.directory
        return not self.download and is_on_hub and not measurement.manifests

    def _find_shared_weights(self, reports: Mapping[Cell, Report]) -> dict[Cell, str]:
        """Return the reason to exclude each checkpoint whose weights are a copy of another's.

        The Hub has served one step's weights, or one shard of them, under another step's name, so only `main` is
        trusted. A training run may freeze some weights, so a directory must be a whole copy of an earlier cell.
        """
        models = {cell: model for cell in reports if isinstance(model := self.measurements[cell].model, Checkpoint)}
        weight_hashes = {cell: set(str(self.measurements[cell].weights).split()) for cell in models}
        reasons: dict[Cell, str] = {}
        for (cell, model), (other_cell, other) in permutations(models.items(), 2):
            if not weight_hashes[cell] & weight_hashes[other_cell]:
                continue
            is_hub_copy = model.name == other.name and model.revision not in ("main", other.revision)
            is_later = list(models).index(cell) > list(models).index(other_cell)
            is_local_copy = is_later and model.directory not in (None, other.directory)
            if is_hub_copy or (is_local_copy and is_duplicate(reports[cell], reports[other_cell])):
                run = "" if cell[0] == other_cell[0] else f"{label(other_cell[0])}, "
                reasons[cell] = f"excluded: shares weights with {run}{self.axes[1]} {other_cell[1]}"
        return reasons

    def neighbours(self, along: str) -> list[tuple[Cell, Cell]]:
        """Pair each reported cell with the next on the axis named `along`. Call `reports` first."""
        fixed_axis = 1 - self.axes.index(along)
        groups: dict[Hashable, list[Cell]] = {cell[fixed_axis]: [] for cell in self.measurements}
        for cell in self.measurements:
            if cell not in self.absent:
                groups[cell[fixed_axis]].append(cell)
        return [pair for cells in groups.values() for pair in pairwise(cells)]

    def to_frame(self, reports: Mapping[Cell, Report]) -> pd.DataFrame:
        """Return a long table with one row for each cell and item: the two axes, then the columns of `Report.rows`."""
        rows = pd.concat({cell: report.rows for cell, report in reports.items()}, names=self.axes)
        return rows.reset_index(list(self.axes)).reset_index(drop=True)

    def summary(self, reports: Mapping[Cell, Report]) -> pd.DataFrame:
        """Return a long table with one row for each cell and metric: the two axes, metric, value, low, high, note."""
        return pd.concat({cell: report.summary for cell, report in reports.items()}, names=self.axes).reset_index()

    def table(
        self, reports: Mapping[Cell, Report], metrics: Sequence[str] = TABLE_METRICS, rates: str = ".2f"
    ) -> pd.DataFrame:
        """Return a table for `plots.table`, with one row a cell. `rates` is the format spec of a fraction."""
        specs, rows = {"gap": f"+{rates}", "gold_logprob": ".2f"}, []
        for cell, report in reports.items():
            row = {axis.capitalize(): label(value) for axis, value in zip(self.axes, cell, strict=True)}
            for metric in [*metrics, *(UNDECIDED_METRICS if "generation_em" in metrics else ())]:
                if metric in report.estimates:
                    row[TABLE_HEADERS[metric]] = tables.Formatted(report.estimates[metric], specs.get(metric, rates))
            rows.append(row)
        return pd.DataFrame(rows)

    def absences(self) -> str:
        """Describe the cells that have no report, and why. Call `reports` first."""
        sentences, unmeasured_columns = [], defaultdict(list)
        for (row, column), reason in self.absent.items():
            if reason == NOT_MEASURED:
                model_name = self.measurements[row, column].model.label.partition("@")[0]
                unmeasured_columns[model_name].append(str(column))
            else:
                sentences.append(f"{label(row)}, {self.axes[1]} {column} is {reason.removesuffix('.')}.")
        if unmeasured_columns:
            groups = (f"{name} at {self.axes[1]} {', '.join(columns)}" for name, columns in unmeasured_columns.items())
            sentences.append(f"Not measured yet: {'; '.join(groups)}. Run “make measure” to add them.")
        return " ".join(sentences)
