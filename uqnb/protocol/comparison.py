"""Several models on one task, with how differently the metrics rank them, and a table of models by tasks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import stats, tables
from .card import LABELS, METRIC_COLOURS, Block, Card, MetricsPlot, Sections, format_count
from .report import Report, build_command

DECOUPLING_THRESHOLD = 0.3  # A higher score is flagged.
DUPLICATE_TOLERANCE = 0.01  # nats, in an item's gold log-probability
MIN_MODELS_FOR_SIGNIFICANCE = 5  # With four, the smallest two-sided p-value of Spearman's ρ is 2/24.


class Decoupling(NamedTuple):
    score: stats.Estimate  # 1 − ρ, with a confidence interval from resampling the items
    correlation: stats.Correlation  # ρ, with a p-value from permuting the models

    @property
    def flag(self) -> str:
        if np.isnan(self.score.value):
            return "undefined"
        excludes_threshold = self.score.low > DECOUPLING_THRESHOLD or self.score.high <= DECOUPLING_THRESHOLD
        flag = "flagged" if self.score.value > DECOUPLING_THRESHOLD else "not flagged"
        return flag if excludes_threshold else f"{flag}, but unsettled"


def decoupling(reports: Collection[Report], metric: str, confidence: float = 0.95) -> Decoupling:
    """Compute 1 − Spearman's ρ between the reports' generation EM and their `metric`, on the items they share."""
    matrices = [  # each of shape [items, reports]
        pd.concat([report.get_item_values(name) for report in reports], axis=1, join="inner").to_numpy(float)
        for name in ("generation_em", metric)
    ]
    correlation = stats.spearman(*(matrix.mean(0) for matrix in matrices))
    if correlation.note:
        return Decoupling(stats.Estimate(np.nan, note=correlation.note), correlation)

    def compute_scores(resamples: np.ndarray) -> np.ndarray:
        item_counts = np.stack([np.bincount(indices, minlength=len(indices)) for indices in resamples])
        return 1 - stats.compute_rank_correlations(*(item_counts @ matrix for matrix in matrices))

    low, high = stats.bootstrap(compute_scores, np.arange(len(matrices[0])), confidence=confidence)
    return Decoupling(stats.Estimate(max(0, 1 - correlation.rho), float(low), float(high)), correlation)


def decoupling_table(scores: Mapping[str, Decoupling]) -> pd.DataFrame:
    """Tabulate results of `decoupling`, given by metric, for `plots.table`."""
    rows = [
        (
            LABELS[metric],
            tables.Formatted(result.score, ".2f"),
            tables.Formatted(result.correlation, ".2f"),
            result.flag,
        )
        for metric, result in scores.items()
    ]
    headers = ["Generation EM against", "Decoupling, 1 − ρ", "Spearman's ρ", f"Above {DECOUPLING_THRESHOLD}"]
    return pd.DataFrame(rows, columns=headers)


@dataclass(repr=False, eq=False)
class Comparison(Card):
    """The reports of several models on the same items. It displays as a card."""

    reports: list[Report]

    @cached_property
    def duplicates(self) -> dict[Report, Report]:
        """Each report that would count one model twice in a ranking, with the first report of that model."""
        return {
            report: earlier
            for index, report in enumerate(self.reports)
            for earlier in reversed(self.reports[:index])
            if is_duplicate(report, earlier)
        }

    @property
    def distinct_reports(self) -> list[Report]:
        return [report for report in self.reports if report not in self.duplicates]

    @cached_property
    def decoupling(self) -> dict[str, Decoupling]:
        """The decoupling of generation EM from each other metric that every report has."""
        return {
            metric: decoupling(self.distinct_reports, metric, self.reports[0].confidence)
            for metric in ("forced_choice_em", "gold_logprob")
            if all({metric, "generation_em"} <= set(report.estimates) for report in self.reports)
        }

    @property
    def summary(self) -> pd.DataFrame:
        """The reports' summaries, indexed by model and metric."""
        models = [report.model for report in self.reports]
        return pd.concat([report.summary for report in self.reports], keys=models, names=["model"])

    @property
    def title(self) -> str:
        return f"{format_count(len(self.reports), 'model')} on {self.reports[0].task}"

    def to_dict(self) -> dict[str, Any]:
        scores = {
            metric: result.score.to_dict()
            | {"p": None if result.correlation.note else result.correlation.pvalue, "flag": result.flag}
            for metric, result in self.decoupling.items()
        }
        return {"reports": [report.to_dict() for report in self.reports], "decoupling": scores}

    def build_sections(self) -> Sections:
        first = self.reports[0]
        chat_models = [report.model for report in self.reports if report.measurement and report.measurement.key["chat"]]
        is_mixed = 0 < len(chat_models) < len(self.reports)
        chat_description = f"a chat template only for {', '.join(chat_models)}" if is_mixed else ""
        sections: Sections = {
            self.title: [first.describe_settings(chat_description)],
            f"Metrics, with {100 * first.confidence:g}% confidence intervals": self._describe_metrics(),
            "Do the metrics rank the models alike?": self._describe_decoupling(),
        }
        if command := build_command(self.reports):
            sections["To reproduce"] = [command]
        return sections

    def _describe_metrics(self) -> list[Block]:
        reports = self.distinct_reports
        names = [report.model for report in reports]
        plot = MetricsPlot(names, [report.estimates for report in reports])
        table = _tabulate_reports(reports).set_axis(names)
        parts = (table.iloc[:, : len(METRIC_COLOURS)], table.iloc[:, len(METRIC_COLOURS) :])
        notes = [
            f"{duplicate.model} is excluded as a duplicate of {original.model}: "
            f"every gold log-probability agrees within {DUPLICATE_TOLERANCE}."
            for duplicate, original in self.duplicates.items()
        ]
        if all(report.choices for report in reports):
            above_count = sum(report.estimates["over_majority"].sign > 0 for report in reports)
            baseline = reports[0].estimates["majority"].value
            notes.append(
                f"Forced choice is significantly above the majority baseline of {baseline:.1%} "
                f"for {above_count} of {format_count(len(reports), 'model')}."
            )
        return [plot, *(part.reset_index(names="Model") for part in parts if not part.empty), *notes]

    def _describe_decoupling(self) -> list[Block]:
        if not self.decoupling:
            return ["There is no decoupling score: it needs generations and log-probabilities from every model."]
        explanation = (
            "0 is the same ranking, and 2 the reverse. The confidence interval resamples the items, and the p-value "
            f"permutes the models. “Unsettled” means that the confidence interval contains {DECOUPLING_THRESHOLD}."
        )
        if (model_count := len(self.distinct_reports)) < MIN_MODELS_FOR_SIGNIFICANCE:
            explanation += f" With {format_count(model_count, 'model')}, no ρ can reach p < 0.05."
        return [tables.format_cells(decoupling_table(self.decoupling)), explanation]


@dataclass(repr=False, eq=False)
class ResultTable(Card):
    """The reports of some models on several tasks. It displays as one table."""

    reports: list[Report]  # by model, then by task
    task_count: int

    @property
    def summary(self) -> pd.DataFrame:
        """The reports' summaries, indexed by model, task and metric."""
        keys = [(report.model, report.task) for report in self.reports]
        return pd.concat([report.summary for report in self.reports], keys=keys, names=["model", "task"])

    @property
    def table(self) -> pd.DataFrame:
        """One row for each model and metric, and one column for each task, for `plots.table`."""
        rows = [
            [reports[0].model, metric, *cells]
            for reports in batched(self.reports, self.task_count, strict=True)
            for metric, cells in _tabulate_reports(reports).items()
        ]
        tasks = [report.task for report in self.reports[: self.task_count]]
        headers = [task if tasks.count(task) == 1 else f"{task} ({number})" for number, task in enumerate(tasks, 1)]
        return pd.DataFrame(rows, columns=["Model", "Metric", *headers])

    @property
    def title(self) -> str:
        model_count = len(self.reports) // self.task_count
        return f"{format_count(model_count, 'model')} on {format_count(self.task_count, 'task')}"

    def to_dict(self) -> dict[str, Any]:
        return {"reports": [report.to_dict() for report in self.reports]}

    def build_sections(self) -> Sections:
        note = f"With {100 * self.reports[0].confidence:g}% confidence intervals. Each report's card has its settings."
        return {self.title: [note, self.table]}


def _tabulate_reports(reports: Sequence[Report]) -> pd.DataFrame:
    """Return one row a report: the three metrics, then each diagnostic that applies to any of the reports."""
    table = pd.DataFrame(
        {LABELS[metric]: report.format_metric(metric) for metric in METRIC_COLOURS} | report.format_diagnostics()
        for report in reports
    )
    return table.loc[:, (table != "–").any()]


def is_duplicate(report: Report, other: Report) -> bool:
    """Return whether two measured reports have the same weights fingerprint and the same gold log-probabilities."""
    if not (report.measurement and other.measurement and report.has_logprobs and other.has_logprobs):
        return False
    return report.measurement.weights == other.measurement.weights and np.allclose(
        report.rows["gold_logprob"], other.rows["gold_logprob"], rtol=0, atol=DUPLICATE_TOLERANCE
    )
