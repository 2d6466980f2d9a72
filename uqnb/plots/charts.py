"""The papers' four main figures, and the charts that several notebooks use. `plots.figure` saves the result."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched, cycle
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

from .. import epistemic, escape, protocol
from ..epistemic.scores import SCORES
from ..errors import InputError, create_unknown_name_error
from ..models import ModelLike
from ..stats import Estimate
from .style import COLOURS, GREY, MARKERS, NON_SCORE_STYLES, PAPER, VERMILION, WIDTH, line, shades

CURVE_PANELS_PER_ROW = 4
CURVE_STYLES = [("black", "-"), (VERMILION, "-."), (GREY, "--"), (GREY, ":")]
LADDER_METRICS = ("generation_em", "forced_choice_em", "gold_logprob")
REPORTED_STYLE: dict[str, Any] = {"marker": "*", "linestyle": "", "color": PAPER, "markersize": 8}


def curves(table: pd.DataFrame) -> Figure:
    """Plot the first response's relative probability as the second is repeated, from `epistemic.repetition` rows.

    Optional columns: `share` is that probability, by default from `epistemic.shares`; `group` gathers questions under
    a heading; `setting` distinguishes lines; `paper` is the probability that the paper reports at t = 0.
    """
    if "share" not in table:
        _require_columns(table, "first_logprob", "second_logprob")
        table = epistemic.shares(table)
    _require_columns(table, "question", "first", "second", "t")
    table = table.assign(**{column: "" for column in ("group", "setting") if column not in table})
    styles = dict(zip(table["setting"].unique(), cycle(CURVE_STYLES)))
    figure_rows = []
    for group, group_table in table.groupby("group", sort=False):
        group_panels = [points for _, points in group_table.groupby(["question", "first", "second"], sort=False)]
        figure_rows += [(group, panels) for panels in batched(group_panels, CURVE_PANELS_PER_ROW, strict=False)]

    fig = Figure(figsize=(WIDTH, 0.4 + 2 * len(figure_rows)))
    subfigures = fig.subfigures(len(figure_rows), squeeze=False).flat
    for subfigure, (group, panels) in zip(subfigures, figure_rows, strict=True):
        subfigure.suptitle(_format_label(group), x=0.01, ha="left", weight="bold")
        axes = subfigure.subplots(1, CURVE_PANELS_PER_ROW, sharey=True)
        axes[0].set_ylabel("Relative probability")
        for ax, points in zip(axes, panels, strict=False):
            _plot_curve_panel(ax, points, styles)
        for ax in axes[len(panels) :]:
            ax.set_axis_off()
    return _add_legend(fig, 2, "outside lower center")


def _plot_curve_panel(ax: Axes, points: pd.DataFrame, styles: Mapping[str, tuple[str, str]]) -> None:
    first_row = points.iloc[0]
    for setting, curve in points.sort_values("t", kind="stable").groupby("setting", sort=False):
        colour, linestyle = styles[setting]
        ax.plot(curve["t"], curve["share"], linestyle, color=colour, label=_format_label(setting))
    if "paper" in points:
        ax.plot(0, first_row["paper"], label="Reported by the paper, t = 0 (Gemini)", **REPORTED_STYLE)
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set_xticks([0, 1, 10, 100], ["0", "1", "10", "100"])
    ax.set(xlim=(-0.25, max(points["t"].max(), 1) * 1.1), ylim=(-0.05, 1.07))
    ax.set_title(fill(_format_label(first_row["question"], 84), 28), size=7)
    first_response, second_response = _format_label(first_row["first"], 28), _format_label(first_row["second"], 18)
    ax.set_xlabel(f"{first_response}\nagainst t × {second_response}", size=7)


def precision_recall(table: pd.DataFrame) -> Figure:
    """Plot a panel for each data set and a curve for each score, from `epistemic.precision_recall_table`."""
    _require_columns(table, "panel", "score", "recall", "precision")
    panels = table.groupby("panel", sort=False)
    column_count = min(2 if len(panels) < 5 else 3, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    fig = Figure(figsize=(WIDTH, 1.2 + 1.9 * row_count))
    axes = fig.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False).ravel()
    for ax, (title, panel) in zip(axes, panels, strict=False):
        for score, curve in panel.groupby("score", sort=False):
            label = SCORES[score].label if score in SCORES else score
            ax.plot(curve["recall"], curve["precision"], label=_format_label(label), **line(score))
            if "low" in curve:
                band_style = {"color": line(score)["color"], "alpha": 0.1, "linewidth": 0}
                ax.fill_between(curve["recall"], curve["low"], curve["high"], **band_style)
        sample_size = f" (n = {panel['n'].iloc[0]})" if "n" in panel else ""
        ax.set(title=_format_label(title) + sample_size, xlim=(0, 1), ylim=(0, 1.02))
    for ax in axes[len(panels) :]:
        ax.set_axis_off()
    for ax in axes[len(panels) - column_count :]:
        ax.tick_params(labelbottom=True)
    fig.supxlabel("Recall: fraction of questions answered")
    fig.supylabel("Precision: fraction correct")
    return _add_legend(fig, 6)


def gap_map(table: pd.DataFrame, title: str = "Forced choice minus generation", cmap: str = "PuOr") -> Figure:
    """Plot each cell's gap in percentage points, from `Grid.summary`, whose first two columns are the axes."""
    _require_columns(table, "metric", "value", "low", "high")
    gaps = table[table["metric"] == "gap"]
    if gaps.empty:
        raise InputError("table has no row whose metric is 'gap'. Use a task with choices.")
    cells = gaps.assign(**{column: 100 * gaps[column] for column in ("value", "low", "high")})
    row_count, column_count = (cells[axis].nunique() for axis in cells.columns[:2])
    colour_limit = max(10, cells["value"].abs().max())

    fig = Figure(figsize=(max(3.6, 1.6 + 0.7 * column_count), 1.1 + 0.45 * row_count))
    mesh = cell_map(fig.subplots(), cells, "+.0f", cmap=cmap, vmin=-colour_limit, vmax=colour_limit)
    fig.colorbar(mesh, label="Points", aspect=5 * row_count).ax.spines["outline"].set_visible(False)
    fig.suptitle(escape.figure(title, 80))
    return fig


def cell_map(ax: Axes, cells: pd.DataFrame, spec: str, **colours: Any) -> QuadMesh:
    """Plot one metric's rows of `Grid.summary` as a heat map. `spec` formats a number; `colours` go to `pcolormesh`."""
    row_axis, column_axis = cells.columns[:2]
    rows, columns = list(cells[row_axis].unique()), list(cells[column_axis].unique())
    if pd.api.types.is_numeric_dtype(cells[column_axis]):
        columns.sort()
    values = cells.pivot(index=row_axis, columns=column_axis, values="value").reindex(index=rows, columns=columns)
    mesh = ax.pcolormesh(values.to_numpy(float), edgecolors="white", linewidth=1.5, **colours)
    for cell in cells.to_dict("records"):
        x, y = columns.index(cell[column_axis]) + 0.5, rows.index(cell[row_axis])
        colour = "black" if sns.utils.relative_luminance(mesh.to_rgba(cell["value"])) > 0.25 else "white"
        ax.text(x, y + 0.38, _format_signed(cell["value"], spec), ha="center", va="center", color=colour, weight="bold")
        if not np.isnan(cell["low"]):
            interval = f"{_format_signed(cell['low'], spec)}, {_format_signed(cell['high'], spec)}"
            ax.text(x, y + 0.72, interval, ha="center", va="center", size=6.5, color=colour)
    ax.set_xticks(np.arange(len(columns)) + 0.5, map(_format_label, columns))
    ax.set_yticks(np.arange(len(rows)) + 0.5, map(_format_label, rows))
    ax.set(
        xlabel=_format_label(column_axis).capitalize(), ylabel=_format_label(row_axis).capitalize(), ylim=(len(rows), 0)
    )
    ax.tick_params(length=0)
    sns.despine(ax=ax, left=True, bottom=True)
    return mesh


def ladder(table: pd.DataFrame, along: str = "", reported: Mapping[Any, float] | None = None) -> Figure:
    """Plot the three metrics along one axis of `Grid.summary`, with a series for each value of the other axis.

    `along` defaults to the second axis, if that varies. `reported` marks a paper's gold log-probabilities.
    """
    _require_columns(table, "metric", "value", "low", "high")
    first_axis, second_axis = table.columns[:2]
    along = along or (second_axis if table[second_axis].nunique() > 1 else first_axis)
    if along not in (first_axis, second_axis):
        raise create_unknown_name_error("along", along, [first_axis, second_axis])
    series_axis = first_axis if along == second_axis else second_axis
    metrics = [metric for metric in LADDER_METRICS if metric in set(table["metric"])]
    x_values, series_names = list(table[along].unique()), list(table[series_axis].unique())
    is_numeric = pd.api.types.is_numeric_dtype(table[along])
    positions = {value: value if is_numeric else index for index, value in enumerate(x_values)}

    fig = Figure(figsize=(WIDTH, 2.7))
    axes = fig.subplots(1, len(metrics), sharex=True, squeeze=False)[0]
    if len(metrics) == len(LADDER_METRICS):
        axes[1].sharey(axes[0])
    for ax, metric in zip(axes, metrics, strict=True):
        for name, colour, marker in zip(series_names, sns.color_palette("viridis", len(series_names)), cycle("osD^vP")):
            points = table[(table["metric"] == metric) & (table[series_axis] == name)]
            points = points.sort_values(along) if is_numeric else points
            style: dict[str, Any] = {"linestyle": "-" if is_numeric else "", "linewidth": 0.9}
            if len(series_names) > 1:
                style |= {
                    "label": _format_label(name),
                    "color": colour,
                    "marker": marker,
                    "markersize": 3,
                    "capsize": 0,
                }
            elif reported:
                style["label"] = "Measured"
            intervals(ax, points[along].map(positions), points, metric, **style)
        ax.set_title(protocol.LABELS[metric])
        if metric != "gold_logprob" and len(baseline := table.loc[table["metric"] == "majority", "value"]):
            ax.axhline(baseline.iloc[0], color=GREY, linestyle="--", linewidth=0.8, label="Majority baseline")
    if metrics[0] != "gold_logprob":
        low, high = axes[0].get_ylim()
        axes[0].yaxis.set_major_formatter("{x:.1%}" if high < 0.1 else "{x:.0%}")
        axes[0].set_ylim(max(low, -0.02 * high), min(high, 1.02))
    _configure_x_axis(axes[-1], x_values, is_numeric)
    if reported:
        reported_values = [reported.get(value, np.nan) for value in positions]
        axes[-1].plot(list(positions.values()), reported_values, label="Reported by the paper", **REPORTED_STYLE)
    fig.supxlabel(_format_label(along).capitalize())
    return _add_legend(fig, 7)


def _configure_x_axis(ax: Axes, x_values: Sequence[Any], is_numeric: bool) -> None:
    """Set the ticks. Numbers that span more than a factor of 100, as training steps often do, get a log scale."""
    if not is_numeric:
        ax.set_xticks(range(len(x_values)), map(_format_label, x_values))
        ax.set_xlim(-0.5, len(x_values) - 0.5)
    elif (min_positive := min((value for value in x_values if value > 0), default=math.inf)) * 100 < max(x_values):
        ax.set_xscale("symlog", linthresh=min_positive, linscale=0.5)
    else:
        ax.locator_params("x", integer=all(value == int(value) for value in x_values), nbins=5)
        ax.xaxis.set_major_formatter("{x:,g}")


def intervals(ax: Axes, x: Sequence[float], estimates: pd.DataFrame, metric: str, **style: Any) -> None:
    """Plot the columns value, low and high of `estimates` as points with error bars, in the colour of `metric`."""
    errors = abs(estimates[["low", "high"]].to_numpy().T - estimates["value"].to_numpy())
    default_style: dict[str, Any] = {
        "color": COLOURS[metric],
        "marker": MARKERS[metric],
        "linestyle": "",
        "elinewidth": 1,
        "capsize": 2,
    }
    ax.errorbar(x, estimates["value"], errors, **default_style | style)


def forest(
    estimates: Mapping[tuple[str, str], Estimate], label: str = "", reference: float = 0.0, same_scale: bool = True
) -> Figure:
    """Plot `estimates`, keyed by panel and row, with their confidence intervals and a line at `reference`."""
    panels = list(dict.fromkeys(panel for panel, _ in estimates))
    rows = list(dict.fromkeys(row for _, row in estimates))
    fig = Figure(figsize=(WIDTH, 0.9 + 0.27 * len(rows)))
    axes = fig.subplots(1, len(panels), sharex=same_scale, sharey=True, squeeze=False)[0]
    for (panel, row), estimate in estimates.items():
        ax, y = axes[panels.index(panel)], rows.index(row)
        ax.hlines(y, estimate.low, estimate.high, color=COLOURS["mi"], linewidth=1)
        ax.plot(estimate.value, y, "o", color=COLOURS["mi"])
    for ax, panel in zip(axes, panels, strict=True):
        ax.axvline(reference, color=GREY, linewidth=0.8)
        ax.set_title(fill(escape.figure(panel, 40), 64 // len(panels)), size=7.5)
    axes[0].set_yticks(range(len(rows)), [escape.figure(row, 45) for row in rows])
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    fig.supxlabel(label)
    return fig


def lines(table: pd.DataFrame, x: str, y: str, reference: float | None = None, band: Any = None, **axis: Any) -> Figure:
    """Plot the mean of `y` by `x`, from a long table with the column `line` and, for several panels, `panel`.

    `band` is seaborn's `errorbar`, and `axis` goes to `Axes.set`. A line that is named after a score has its style.
    """
    _require_columns(table, "line", x, y)
    panels = table.groupby("panel" if "panel" in table else np.full(len(table), ""), sort=False)
    names = list(table["line"].unique())
    score_labels = {score.name: score.label for score in epistemic.chosen_scores()}
    styles = dict(zip((name for name in names if name not in score_labels), cycle(NON_SCORE_STYLES)))
    styles |= {name: line(name) for name in names if name in score_labels}

    fig = Figure(figsize=(WIDTH if len(panels) > 1 else 0.6 * WIDTH, 2.6))
    axes = fig.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, panel) in zip(axes, panels, strict=True):
        for name, points in panel.groupby("line", sort=False):
            marker = "." if points[x].nunique() < 20 else ""
            style = styles[name] | {"label": score_labels.get(name, name), "marker": marker}
            sns.lineplot(points, x=x, y=y, errorbar=band, seed=0, legend=False, markeredgewidth=0, ax=ax, **style)
        if reference is not None:
            ax.axhline(reference, color=GREY, linewidth=0.6)
        ax.set(**{"title": escape.figure(str(title), 50)} | axis)
    return _add_legend(fig, 3 * min(2, len(panels)))


def question(model: ModelLike, title: str, **settings: Any) -> Figure:
    """Plot the cluster probabilities and conditional table of the question `title`. `settings` go to `sampling`."""
    samples = epistemic.Samples.of(epistemic.sampling(model, [title], **settings).rows().iloc[0])
    labels = [escape.figure(samples.responses[index], 28) or "(empty)" for index in samples.representatives]
    positions = np.arange(len(labels)) + 0.5
    size = (WIDTH, 1.5 + 0.25 * len(labels))
    fig, (left, right) = plt.subplots(1, 2, figsize=size, width_ratios=[1, 2], sharey=True)
    left.bar_label(left.barh(positions, samples.p, color=COLOURS["se"]), fmt="%.2f", padding=2, size=7)
    sns.heatmap(
        samples.conditional,
        ax=right,
        annot=True,
        fmt=".2f",
        vmin=0,
        vmax=1,
        cmap=shades("mi"),
        cbar=False,
        linewidths=1,
    )
    right.set_xticklabels(labels, rotation=30, ha="right", rotation_mode="anchor")
    right.set(title="C: the next answer, when the row is the hint")
    right.tick_params(length=0)
    left.set_yticks(positions, labels)
    left.set(title="p: the first answer", xlim=(0, 1.15), xticks=[0, 0.5, 1], xlabel="Probability")
    fig.suptitle(escape.figure(title, 100))
    plt.close(fig)  # Otherwise Jupyter shows it twice.
    return fig


def _require_columns(table: pd.DataFrame, *columns: str) -> None:
    if table.empty or not set(columns) <= set(table):
        raise InputError(
            f"table must have at least one row and the columns {', '.join(columns)}, "
            f"got {len(table)} rows and the columns {list(table)}."
        )


def _add_legend(fig: Figure, column_count: int, location: Any = "outside upper center") -> Figure:
    """Add one legend, with each distinct label in any panel, and return `fig`."""
    entries = {label: handle for ax in fig.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    if entries:
        fig.legend(entries.values(), entries, loc=location, ncols=column_count)
    return fig


def _format_label(value: object, width: int = 60) -> str:
    return escape.figure(f"{value:,}" if isinstance(value, int | np.integer) else str(protocol.label(value)), width)


def _format_signed(value: float, spec: str) -> str:
    """Format `value` with a typographic minus, and with no sign if it rounds to zero."""
    text = f"{value:{spec}}"
    return text.replace("-", "−") if float(text.rstrip("%")) else text.lstrip("+-")
