"""Save a notebook's figures, tables, cards and verdicts, and show them."""

import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from .. import escape, tables, workspace
from ..claims import TABLE_PREFIX, Claim
from ..claims import table as tabulate_claims
from ..errors import InputError
lazy from ..protocol.card import Card


def figure(fig: Figure, name: str, caption: str, alt: str = "") -> None:
    """Write figures/NAME.pdf and .png, and show the figure. `alt` describes it for a reader who cannot see it."""
    stem = _get_output_stem("figure", name)
    fig.savefig(f"{stem}.pdf", metadata={"CreationDate": None})
    fig.savefig(f"{stem}.png", dpi=200)
    preview = io.BytesIO()
    fig.savefig(preview, format="png", dpi=130)
    plt.close(fig)
    markdown_caption = tables.format_markdown_caption(caption)
    metadata = _build_metadata("figure", name, caption=markdown_caption, latex=tables.format_latex_caption(caption))
    display(Image(preview.getvalue(), alt=alt or caption), Markdown(f"*{markdown_caption}*"), metadata=metadata)


def table(
    rows: pd.DataFrame | Iterable[Mapping[str, Any]],
    name: str,
    caption: str,
    links: Mapping[str, str] | None = None,
    spec: str | Mapping[str, str] = "",
) -> None:
    """Write tables/NAME.csv, .md and .tex without the index, and show the table.

    `spec`, such as ".2f", formats the estimates and floats, in every column or by column name. The CSV file has the
    unrounded values. In the notebook, a cell that is a key of `links` becomes a link to that URL.
    """
    frame = pd.DataFrame(rows)
    _export_table(name, caption, tables.format_cells(frame, spec), tables.expand_values(frame), links)


def record_claims(claims: Iterable[Claim], notebook: str, paper: str) -> None:
    """Show a notebook's verdicts, and write them to tables/verdicts_NOTEBOOK.* for `claims.load_claims`.

    `notebook` is the notebook's file name without its suffix, and `paper` labels the paper that makes the claims.
    """
    claims = [replace(claim, paper=paper, notebook=notebook) for claim in claims]
    rows, links = tabulate_claims(claims)
    values = pd.DataFrame(map(asdict, claims), columns=[field.name for field in fields(Claim)])
    caption = f"Verdicts on paper {paper}'s claims." if claims else f"No claim of paper {paper} applies to this run."
    _export_table(TABLE_PREFIX + notebook, caption, tables.format_cells(rows), values, links)


def card(page: Card, name: str) -> None:
    """Write a report or a comparison to cards/NAME.html, .md, .tex and .json, and show it."""
    page.save(_get_output_stem("card", name))
    display(page, metadata=_build_metadata("card", name, caption=escape.escape_markdown(page.title)))


def say(*sentences: str) -> None:
    """Show the non-empty `sentences` as one paragraph of plain text."""
    if paragraph := _format_paragraph(sentences):
        display(Markdown(paragraph))


def finding(*sentences: str) -> None:
    """Show the notebook's main result as a highlighted paragraph, which the supplement's front page repeats."""
    paragraph = _format_paragraph(sentences)
    display(Markdown(f"> {paragraph}"), metadata=_build_metadata("finding", "finding", caption=paragraph))


def _format_paragraph(sentences: Iterable[str]) -> str:
    return escape.escape_markdown(" ".join(word for sentence in filter(None, sentences) for word in sentence.split()))


def _export_table(
    name: str, caption: str, cells: pd.DataFrame, values: pd.DataFrame, links: Mapping[str, str] | None
) -> None:
    """Write `values` as CSV, and write and show the display text in `cells`."""
    stem = _get_output_stem("table", name)
    tables.write_csv(values, Path(f"{stem}.csv"), "utf-8")  # Programs read this file too, and some fail on a BOM.
    markdown_caption = tables.format_markdown_caption(caption)
    Path(f"{stem}.md").write_text(f"*{markdown_caption}*\n\n{tables.format_markdown_table(cells)}\n")
    latex_lines = [
        tables.LATEX_REQUIREMENTS,
        r"\begin{table}\centering",
        rf"\caption{{{tables.format_latex_caption(caption)}}}\label{{tab:{name}}}",
        tables.format_latex_table(cells),
        r"\end{table}",
    ]
    Path(f"{stem}.tex").write_text("\n".join(latex_lines) + "\n")
    body = tables.format_markdown_table(cells, links) if len(cells) else ""
    metadata = _build_metadata("table", name, caption=markdown_caption)
    display(Markdown(f"*{markdown_caption}*\n\n{body}"), metadata=metadata)


def _get_output_stem(kind: str, name: str) -> Path:
    """Return the path, without a suffix, of the "figure", "table" or "card" called `name`."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"name is the {kind}'s file name, got {name!r}. Use only letters, digits, _, . and -.")
    return workspace.get_output_directory(f"{kind}s") / name


def _build_metadata(kind: str, name: str, **captions: str) -> dict[str, dict[str, str]]:
    """Build the output metadata by which `make all` and the supplement find a result's files."""
    return {"uqnb": {"kind": kind, "name": name, **captions}}
