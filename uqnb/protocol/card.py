"""The one-page evaluation card: its figure, and its rendering as plain text, HTML, Markdown and LaTeX."""

import io
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape as escape_html
from os import PathLike
from pathlib import Path
from textwrap import fill, indent
from typing import Any, NamedTuple

import pandas as pd
from tabulate import tabulate

# Only the HTML card has the figure, so nothing else pays for these imports.
lazy import matplotlib.style
lazy from matplotlib.figure import Figure

from .. import escape, tables, workspace
from ..errors import InputError
from ..stats import Estimate

LABELS = {
    "generation_em": "Generation EM",
    "forced_choice_em": "Forced-choice EM",
    "gold_logprob": "Gold log-probability",
    "undecided": "Undecided answers",
    "generation_em_upper": "Generation EM if those were correct",
    "forced_choice_em_per_character": "Forced-choice EM, per character",
    "choice_mass": "Probability mass on the choices",
    "gap": "Gap: forced choice minus generation",
    "majority": "Majority baseline",
    "over_majority": "Forced choice minus majority baseline",
    "parsed": "Generations with a parsed answer",
}
# The three metrics. The SVG's black becomes the page's text colour, so that it also shows in a dark theme.
METRIC_COLOURS = {"generation_em": "#D55E00", "forced_choice_em": "#0072B2", "gold_logprob": "#000000"}
FIGURE_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "ytick.left": False,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "uqnb",  # Element ids are otherwise random.
}
STYLESHEET = """
.uqnb-card { font: 14px/1.4 system-ui, sans-serif; max-width: 50em; margin: 1em auto; overflow-wrap: anywhere }
.uqnb-card h2 { font-size: 1.4em; margin: 0 0 .3em }
.uqnb-card h3 { font-size: 1.05em; margin: 1em 0 .3em; color: #0072b2 }
.uqnb-card p { margin: .3em 0 }
.uqnb-card svg { display: block; width: 100%; max-width: 640px; height: auto; margin: .4em 0; fill: currentColor }
.uqnb-card div { overflow-x: auto }
.uqnb-card table { border-collapse: collapse; width: 100%; font-size: .95em; overflow-wrap: normal; table-layout: auto }
.uqnb-card :is(th, td) { text-align: left !important; padding: .2em .6em .2em 0; border-bottom: 1px solid #8885 }
.uqnb-card pre { white-space: pre-wrap; background: #8882; padding: .5em; margin: 0; font-size: .9em }
@media (max-width: 30em) { .uqnb-card table { font-size: .8em; overflow-wrap: anywhere } }
@media print { .uqnb-card { font-size: 9pt; line-height: 1.25; max-width: none; margin: 0 } }
"""


class Command(str):
    """A shell command, shown verbatim and never wrapped in a terminal."""


@dataclass(frozen=True)
class MetricsPlot:
    """A panel for each metric and a row for each model. Only the HTML card shows it."""

    models: Sequence[str]
    estimates: Sequence[Mapping[str, Estimate]]  # each model's, by metric

    def build_figure(self) -> Figure:
        metrics = [metric for metric in METRIC_COLOURS if all(metric in estimates for estimates in self.estimates)]
        row_count = len(self.models)
        figure = Figure(figsize=(6.7, 0.5 + 0.19 * row_count), layout="constrained")
        panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08})[0]
        for axes, metric in zip(panels, metrics, strict=True):
            values, lows, highs, _ = zip(*(estimates[metric] for estimates in self.estimates), strict=True)
            axes.hlines(range(row_count), lows, highs, color=METRIC_COLOURS[metric], clip_on=False)
            axes.plot(values, range(row_count), "o", color=METRIC_COLOURS[metric], markersize=5, clip_on=False)
            axes.set_title(LABELS[metric], pad=3)
            if metric == "gold_logprob":
                axes.set_xlim(axes.get_xlim()[0] - 0.5, 0)
                continue
            axes.set(xlim=(0, 1), xticks=[0, 0.5, 1], xticklabels=["0%", "50%", "100%"])
            if "majority" in self.estimates[0]:
                axes.axvline(self.estimates[0]["majority"].value, color="grey", linestyle="--", linewidth=0.8)
        names = [escape.excerpt(model.rpartition("/")[2], 26) if row_count > 1 else "" for model in self.models]
        panels[0].set(ylim=(row_count - 0.4, -0.6), yticks=range(row_count), yticklabels=names)
        return figure

    def to_html(self) -> str:
        """Render the figure as inline SVG, independently of the caller's matplotlib style."""
        buffer = io.StringIO()
        with matplotlib.style.context(["default", FIGURE_STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text, in its own fonts.
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            self.build_figure().savefig(buffer, format="svg", transparent=True, metadata=metadata)
        # Drop the XML prolog, and matplotlib's `*` rule, which would apply to the whole page.
        svg = re.sub(r"<style.*?</style>", "", buffer.getvalue().partition("<svg")[2], count=1)
        svg = " ".join(svg.replace(": #000000", ": currentColor").split())
        note = (
            "<p><small>The dashed line is the majority baseline.</small></p>" if "majority" in self.estimates[0] else ""
        )
        return f'<svg role="img" aria-label="The metrics of the table, with their confidence intervals" {svg}{note}'


type Block = str | pd.DataFrame | MetricsPlot
type Sections = dict[str, list[Block]]  # by heading; the first is the card's title


class Markup(NamedTuple):
    """How one output format writes each part of a card."""

    escape_text: Callable[[str], str]
    title_template: str  # Each template has one field, for the escaped text.
    heading_template: str
    paragraph_template: str
    format_command: Callable[[str], str]
    format_table: Callable[[pd.DataFrame], str]
    shows_plot: bool = False


TERMINAL = Markup(
    escape_text=lambda text: fill(escape.escape_terminal(text), 100),
    title_template="{}",
    heading_template="\n{}",
    paragraph_template="{}",
    format_command=escape.escape_controls,
    format_table=lambda cells: tabulate(
        cells.map(escape.escape_terminal).to_numpy(), list(cells), disable_numparse=True
    ),
)
HTML = Markup(
    escape_text=escape_html,
    title_template="<h2>{}</h2>",
    heading_template="<h3>{}</h3>",
    paragraph_template="<p>{}</p>",
    format_command=lambda command: f"<pre>{escape_html(command)}</pre>",
    format_table=lambda cells: f"<div>{cells.to_html(index=False, border=0)}</div>",
    shows_plot=True,
)
MARKDOWN = Markup(
    escape_text=escape.escape_markdown,
    title_template="# {}",
    heading_template="## {}",
    paragraph_template="{}",
    format_command=lambda command: indent(command, "    "),
    format_table=tables.format_markdown_table,
)
LATEX = Markup(
    escape_text=escape.escape_latex,
    title_template=r"\medskip\textbf{{\large {}}}",
    heading_template=r"\medskip\textbf{{{}}}",
    paragraph_template="{}",
    format_command=lambda command: rf"\texttt{{{escape.escape_latex(command)}}}",
    format_table=tables.format_latex_table,
)


class Card(ABC):
    """A one-page summary. Every format escapes the text in its blocks."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def build_sections(self) -> Sections: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the contents of the card's JSON file."""

    def _render_blocks(self, markup: Markup) -> Iterator[str]:
        for index, (heading, blocks) in enumerate(self.build_sections().items()):
            yield (markup.heading_template if index else markup.title_template).format(markup.escape_text(heading))
            for block in blocks:
                if isinstance(block, pd.DataFrame):
                    yield markup.format_table(block)
                elif isinstance(block, Command):
                    yield markup.format_command(block)
                elif isinstance(block, str):
                    yield markup.paragraph_template.format(markup.escape_text(block))
                elif markup.shows_plot:
                    yield block.to_html()

    def __repr__(self) -> str:
        return "\n".join(self._render_blocks(TERMINAL))

    def _repr_html_(self) -> str:
        body = "\n".join(self._render_blocks(HTML))
        # The two `ignore` classes stop Jupyter from rendering text between dollar signs as mathematics.
        return f'<style>{STYLESHEET}</style><section class="uqnb-card tex2jax_ignore mathjax_ignore">{body}</section>'

    def to_html(self) -> str:
        return (
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<link rel="icon" href="data:,"><title>{escape_html(self.title)}</title>{self._repr_html_()}</html>\n'
        )

    def to_markdown(self) -> str:
        return "\n\n".join(self._render_blocks(MARKDOWN)) + "\n"

    def to_latex(self) -> str:
        opening = [tables.LATEX_REQUIREMENTS, r"\begingroup\small\raggedright\setlength{\parskip}{3pt}"]
        return "\n\n".join([*opening, *self._render_blocks(LATEX), r"\endgroup"]) + "\n"

    def save(self, stem: str | PathLike[str]) -> list[Path]:
        """Write STEM.html, .md, .tex and .json, and return their paths."""
        json_text = json.dumps(self.to_dict(), indent=1, ensure_ascii=False, allow_nan=False) + "\n"
        contents = {"html": self.to_html(), "md": self.to_markdown(), "tex": self.to_latex(), "json": json_text}
        paths = [Path(f"{stem}.{suffix}").expanduser() for suffix in contents]
        try:
            paths[0].parent.mkdir(parents=True, exist_ok=True)
            for path, text in zip(paths, contents.values(), strict=True):
                with workspace.write_atomically(path) as temporary_path:
                    temporary_path.write_text(text)
        except OSError as error:
            raise InputError(f"Cannot write the card to {stem}: {error.strerror}.") from error
        return paths


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 item" or "1,000 items"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
