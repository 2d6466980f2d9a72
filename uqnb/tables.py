"""Export tables: display text as Markdown and LaTeX, and values as CSV."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import escape, workspace

LATEX_REQUIREMENTS = r"% Needs \usepackage[T1]{fontenc}\usepackage{booktabs,adjustbox}"
MAX_UNWRAPPED_LENGTH = 48  # characters in a LaTeX cell
# The limit on both significant digits and decimals in a CSV file. The last bits of a float64 differ between
# processors, and so does the sign of a difference that should be zero.
CSV_PRECISION = 10


class Latex(str):
    r"""An author's own caption, which may hold $maths$ and \citet{keys}. Any other string is escaped."""


@dataclass(frozen=True)
class Formatted:
    """A table cell with its own format spec. The CSV file gets `value`, and the other formats the text."""

    value: Any
    spec: str

    def __str__(self) -> str:
        return format(self.value, self.spec)


def format_markdown_caption(caption: str) -> str:
    caption_line = " ".join(caption.split())
    if not isinstance(caption, Latex):
        return escape.escape_markdown(caption_line)
    return re.sub(r"\\cite[tp]?(?:\[[^\]]*\])*\{([^}]*)\}", r"[\1]", caption_line).replace("~", " ")


def format_latex_caption(caption: str) -> str:
    return caption if isinstance(caption, Latex) else escape.escape_latex(caption)


def format_cells(frame: pd.DataFrame, spec: str | Mapping[str, str] = "") -> pd.DataFrame:
    """Return each cell's display text. `spec` formats floats and estimates, in every column or by column name."""
    specs = [spec if isinstance(spec, str) else spec.get(name, "") for name in frame.columns]
    rows = [list(map(_format_cell, row, specs, strict=True)) for row in frame.itertuples(index=False)]
    return pd.DataFrame(rows, columns=list(map(str, frame.columns)), dtype=str)


def _format_cell(cell: Any, spec: str) -> str:
    if pd.isna(cell) is True:
        return ""
    text = format(cell, spec) if isinstance(cell, float | np.floating) or _is_statistic(cell) else str(cell)
    return " ".join(text.split())


def _is_statistic(cell: Any) -> bool:
    """Return whether `cell` is a named tuple with a note, as `stats.Estimate` and `stats.Correlation` are."""
    return "note" in getattr(cell, "_fields", ())


def format_markdown_table(cells: pd.DataFrame, links: Mapping[str, str] | None = None) -> str:
    """Format a table of strings. A cell that is a key of `links` becomes a link to that URL."""
    linked = {cell: f"[{escape.escape_markdown(cell)}]({url})" for cell, url in (links or {}).items()}
    escaped = cells.map(lambda cell: linked.get(cell) or escape.escape_markdown(cell))
    return escaped.rename(columns=escape.escape_markdown).to_markdown(index=False, disable_numparse=True)


def format_latex_table(cells: pd.DataFrame) -> str:
    """Format a table of strings. Long text wraps, and the table shrinks if it is still too large for the page."""
    max_lengths = [max(map(len, column), default=0) for _, column in cells.items()]
    columns = "".join("p{18em}" if length > MAX_UNWRAPPED_LENGTH else "l" for length in max_lengths)
    header, *rows = (" & ".join(map(escape.escape_latex, row)) + r" \\" for row in [cells.columns, *cells.to_numpy()])
    opening = rf"\begin{{adjustbox}}{{max totalsize={{\linewidth}}{{.85\textheight}}}}\begin{{tabular}}{{{columns}}}"
    closing = r"\end{tabular}\end{adjustbox}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", closing])


def expand_values(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the table with one number in each cell, rounded to `CSV_PRECISION`.

    A column `X` of estimates becomes `X`, `X low` and `X high`. Their notes, and text among numbers such as
    "not measured", go to `X note`.
    """
    expanded_columns = []
    for name, column in frame.items():
        values = [cell.value if isinstance(cell, Formatted) else cell for cell in column]
        is_numeric = any(_is_statistic(value) or (isinstance(value, Real) and pd.notna(value)) for value in values)
        fields = [_split_fields(value) if is_numeric else {"": value} for value in values]
        suffixes = sorted(dict.fromkeys(["", *(key for row in fields for key in row)]), key=lambda key: key == " note")
        expanded_columns.append(pd.DataFrame(fields, columns=suffixes, dtype=object).add_prefix(str(name)))
    return pd.concat(expanded_columns, axis=1) if expanded_columns else frame


def _split_fields(value: Any) -> dict[str, Any]:
    """Map the suffix of each column name to its entry, for one cell of a numeric column."""
    if isinstance(value, str):
        return {" note": value} if value else {}
    if not _is_statistic(value):
        return {"": _round_number(value)}
    fields = {f" {name}": _round_number(getattr(value, name)) for name in value._fields[1:] if name != "note"}
    return {"": _round_number(value[0])} | fields | _split_fields(value.note)


def _round_number(value: Any) -> Any:
    if not isinstance(value, float | np.floating):
        return value
    return float(f"{round(float(value), CSV_PRECISION):z.{CSV_PRECISION}g}")


def write_csv(frame: pd.DataFrame, path: Path, encoding: str = "utf-8-sig") -> None:
    """Write a CSV file that is safe to open in a spreadsheet. A list becomes `a|b`, or JSON if that is ambiguous."""
    rows = [list(map(_format_csv_cell, row)) for row in frame.itertuples(index=False)]
    cells = pd.DataFrame(rows, columns=[escape.escape_formula(str(name)) for name in frame.columns], dtype=object)
    with workspace.write_atomically(path) as temporary_path:
        cells.to_csv(temporary_path, index=False, encoding=encoding, lineterminator="\n")


def _format_csv_cell(cell: Any) -> Any:
    if isinstance(cell, list | np.ndarray):
        entries = list(map(str, cell))
        is_unambiguous = all(re.fullmatch(r"[^|()\[{][^|()]*", entry) for entry in entries)
        cell = "|".join(entries) if is_unambiguous else json.dumps(entries, ensure_ascii=False)
    return escape.escape_formula(cell) if isinstance(cell, str) else cell
