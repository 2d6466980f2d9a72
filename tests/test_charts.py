"""The main figures plot the numbers that they are given."""

import numpy as np
import pandas as pd
import pytest

from uqnb import plots
from uqnb.errors import InputError

SUMMARY = pd.DataFrame(
    [
        (size, 1, metric, value, value - 0.1, value + 0.1)
        for size, metric, value in [
            ("a", "gap", 0.25),
            ("b", "gap", -0.5),
            ("a", "gold_logprob", -3),
            ("b", "gold_logprob", -2),
        ]
    ],
    columns=["size", "step", "metric", "value", "low", "high"],
)


def test_curves_prefers_share_column_to_logprobs():
    table = pd.DataFrame({"question": "Why?", "first": "x", "second": "y", "t": [0, 1]})
    table = table.assign(first_logprob=np.log(0.3), second_logprob=np.log(0.1))
    assert plots.curves(table).axes[0].lines[0].get_ydata() == pytest.approx([0.75, 0.75])
    assert plots.curves(table.assign(share=[0.9, 0.2])).axes[0].lines[0].get_ydata().tolist() == [0.9, 0.2]


def test_gap_map_shows_percentage_points_in_given_colour_map():
    ax = plots.gap_map(SUMMARY, cmap="RdBu").axes[0]
    assert [text.get_text() for text in ax.texts] == ["+25", "+15, +35", "−50", "−60, −40"]
    assert ax.collections[0].cmap.name == "RdBu"


def test_ladder_plots_reported_values_beside_measured_values():
    fig = plots.ladder(SUMMARY, reported={"b": -2.5})
    measured, *_, reported = fig.axes[0].lines
    np.testing.assert_array_equal(np.asarray(measured.get_xydata(), float), [[0, -3], [1, -2]])
    np.testing.assert_array_equal(reported.get_xydata(), [[0, np.nan], [1, -2.5]])
    assert {text.get_text() for text in fig.legends[0].texts} == {"Measured", "Reported by the paper"}


def test_ladder_rejects_unknown_axis():
    with pytest.raises(InputError, match="steps"):
        plots.ladder(SUMMARY, along="steps")


def test_precision_recall_names_required_columns():
    with pytest.raises(InputError, match="panel, score, recall, precision"):
        plots.precision_recall(SUMMARY)
