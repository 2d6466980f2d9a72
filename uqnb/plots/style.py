"""The figure style: print size, and Okabe and Ito's colour-blind-safe palette."""

from typing import Any

import seaborn as sns
from matplotlib.colors import Colormap

from ..epistemic import score_labels

WIDTH = 6.75  # inches: the text width of a two-column paper
GREY = "#6e6e6e"
BLUE, ORANGE, GREEN, PINK, SKY, VERMILION = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"

PAPER = "#882255"  # values that a paper reports

# One colour for each method, in every figure.
COLOURS = {
    "doubt": "#000000",
    "mi": BLUE,
    "se": ORANGE,
    "t0": GREEN,
    "sv": PINK,
    "generation_em": VERMILION,
    "forced_choice_em": SKY,
    "gold_logprob": "#000000",
}
# Line styles distinguish the scores in black and white.
LINES = {"doubt": "-", "mi": "-", "se": "--", "t0": "-.", "sv": ":"}
# For scores that a user adds: colour and dash pattern.
EXTRA_SCORE_STYLES = [(VERMILION, (6, 1)), (SKY, (3, 1, 1, 1, 1, 1)), ("#332288", (2, 2)), ("#999933", (6, 3))]
# For lines that are not scores.
NON_SCORE_STYLES = [
    {"color": colour, "linestyle": dashes}
    for colour, dashes in [(VERMILION, "-"), ("#332288", "--"), (GREY, ":"), (SKY, "-.")]
]
MARKERS = {"generation_em": "o", "forced_choice_em": "s", "gold_logprob": "D"}


def line(score: str) -> dict[str, Any]:
    """Return a score's colour and line style, as keyword arguments of `Axes.plot`."""
    if score in LINES:
        return {"color": COLOURS[score], "linestyle": LINES[score]}
    extra_scores = [name for name in [*score_labels(), score] if name not in LINES]
    colour, dashes = EXTRA_SCORE_STYLES[extra_scores.index(score) % len(EXTRA_SCORE_STYLES)]
    return {"color": colour, "linestyle": (0, dashes)}


def shades(method: str) -> Colormap:
    """Return a colour map from nearly white to the colour of `method`."""
    return sns.light_palette(COLOURS[method], as_cmap=True)


sns.set_theme(
    style="ticks",
    palette=[BLUE, VERMILION, GREEN, ORANGE, PINK, SKY],
    font="DejaVu Sans",  # comes with matplotlib, so figures are the same everywhere
    rc={
        "font.size": 8,
        "axes.titlesize": 8.5,
        "axes.labelsize": 8,
        "xtick.labelsize": 7.5,
        "ytick.labelsize": 7.5,
        "legend.fontsize": 7.5,
        "legend.title_fontsize": 7.5,
        "legend.frameon": False,
        "figure.titlesize": 9,
        "figure.labelsize": 8,
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.linewidth": 0.6,
        "lines.linewidth": 1.4,
        "lines.markersize": 4,
        "xtick.minor.size": 0,
        "ytick.minor.size": 0,
        "pdf.fonttype": 42,
        **{f"{axis}tick.major.{name}": value for axis in "xy" for name, value in (("width", 0.6), ("size", 2.5))},
    },
)
