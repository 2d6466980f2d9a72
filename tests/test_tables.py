"""Escaping, and the tables and paragraphs that `plots` exports."""

import csv
import json
import math

import mistune
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markupsafe import Markup

from uqnb import escape, plots, tables
from uqnb.errors import InputError
from uqnb.stats import Correlation, Estimate

MARKDOWN_PLUGINS = ["table", "math", "strikethrough"]


@pytest.fixture
def export_table(results):
    """Return a function that calls `plots.table`, and returns the text of its files by suffix."""

    def export(rows, caption="A table.", **options):
        plots.table(rows, "t", caption, **options)
        return {path.suffix[1:]: path.read_text() for path in results.glob("local/tables/t.*")}

    return export


@pytest.fixture
def displayed_markdown(monkeypatch):
    texts = []
    monkeypatch.setattr("uqnb.plots.export.display", lambda output, **_: texts.append(output.data))
    return texts


def test_table_escapes_text_in_every_format(export_table):
    files = export_table(pd.DataFrame({"a_b": ["=1+1", "$5 | <b>*x*", "-0.5 [-1.0, 0.0]"]}), "50%")
    assert files["csv"].splitlines() == ["a_b", "'=1+1", "$5 | <b>*x*", '"-0.5 [-1.0, 0.0]"']
    assert r"\$5 \| &lt;b>\*x\*" in files["md"]
    assert all(text in files["tex"] for text in (r"a\_b", r"\$5 $|$ $<$b$>${*}x{*}", r"\caption{50\%}"))


def test_table_writes_unrounded_values_to_csv(export_table):
    gaps = ["not measured", Estimate(1 / 14, -1 / 30, 1 / 7), Estimate(0.0, note="equal"), None]
    counts = [plots.Formatted(1200, ","), 7, plots.Formatted(2 / 3, ".1f"), math.nan]
    files = export_table(pd.DataFrame({"Gap": gaps, "Code": ["007", "1", "2", "3"], "n": counts}), spec={"Gap": "+.1%"})
    assert files["csv"].splitlines() == [
        "Gap,Gap low,Gap high,Gap note,Code,n",
        ",,,not measured,007,1200",
        "0.0714285714,-0.0333333333,0.1428571429,,1,7",
        "0.0,,,equal,2,0.6666666667",
        ",,,,3,",
    ]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in files["md"].splitlines()[4:]] == [
        ["not measured", "007", "1,200"],
        ["+7.1% [-3.3%, +14.3%]", "1", "7"],
        ["+0.0% (no interval: equal)", "2", "0.7"],
        ["", "3", ""],
    ]


def test_table_splits_correlation_into_columns(export_table):
    files = export_table([{"ρ": Correlation(0.8, 1 / 12)}], spec=".2f")
    assert files["csv"] == "ρ,ρ pvalue\n0.8,0.0833333333\n"
    assert "0.80 (p = 0.083)" in files["md"]


def test_table_csv_ignores_last_bit_noise(export_table):
    values = np.array([0.3, -7.0712345678123, 123456.789012345, 0.0, 1.0])
    texts = {
        export_table(pd.DataFrame({"x": np.nextafter(values, limit) + noise}))["csv"]
        for limit, noise in [(-np.inf, -1e-16), (np.inf, 1e-16)]
    }
    assert texts == {"x\n0.3\n-7.071234568\n123456.789\n0.0\n1.0\n"}


def test_table_accepts_no_rows(export_table):
    files = export_table(pd.DataFrame(columns=["a", "b"]))
    assert files["csv"] == "a,b\n" and r"a & b \\" in files["tex"]


def test_table_keeps_markup_only_in_latex_caption(export_table):
    assert r"\$x\$ \textbackslash" in export_table([{"a": 1}], r"$x$ \citet{a}")["tex"]
    files = export_table([{"a": 1}], plots.Latex(r"$x$ \citet{a}"))
    assert r"{$x$ \citet{a}}" in files["tex"] and files["md"].startswith("*$x$ [a]*")


def test_table_rejects_name_that_is_a_path():
    with pytest.raises(InputError, match=r"name .* got '\.\./t'"):
        plots.table([{"a": 1}], "../t", "A table.")


@pytest.mark.parametrize(
    "text",
    [
        "> 5 mg",
        "# of items",
        "- 5",
        "+ 5",
        "1. Paris",
        "2) Rome",
        "---",
        "    code",
        "[a]: b",
        "a\n\n> b",
        "a\n===",
        "```",
    ],
)
def test_say_and_finding_show_plain_text(text, displayed_markdown):
    plots.say(text)
    plots.finding("", text)
    paragraph = f"<p>{Markup.escape(' '.join(text.split()))}</p>\n"
    rendered = [mistune.create_markdown(plugins=MARKDOWN_PLUGINS)(markdown) for markdown in displayed_markdown]
    assert rendered == [paragraph, f"<blockquote>\n{paragraph}</blockquote>\n"]


@settings(max_examples=500)
@given(st.text("a1 \n>#-+=.)([]:!*_`~$|<&\\", min_size=1, max_size=8))
def test_escape_markdown_renders_as_paragraphs_of_same_text(text):
    html = mistune.create_markdown(escape=False, plugins=MARKDOWN_PLUGINS)(escape.escape_markdown(text))
    for tag in ("<p>", "</p>", "<br />"):
        html = html.replace(tag, "")
    assert "<" not in html and Markup(html).unescape().split() == text.split()


@settings(max_examples=300)
@given(st.text("'=+-@ 5a", max_size=5))
@example("-5 + 3 = ?")
def test_unescape_formula_inverts_escape_formula(text):
    assert escape.unescape_formula(escape.escape_formula(text)) == text


@pytest.mark.parametrize("text", ["'Tis", "'5", "-5", "a'=b"])
def test_unescape_formula_keeps_other_apostrophes(text):
    assert escape.unescape_formula(text) == text


def test_write_csv_uses_json_for_ambiguous_lists(tmp_path):
    ambiguous_lists = [["ls | wc"], ["a", ""], ["[1]"], ["f(x)", "é"]]
    tables.write_csv(pd.DataFrame({"=a": [["x", "y"], *ambiguous_lists]}), path := tmp_path / "t.csv")
    header, joined, *cells = (cell for (cell,) in csv.reader(path.read_text("utf-8-sig").splitlines()))
    assert (header, joined, list(map(json.loads, cells))) == ("'=a", "x|y", ambiguous_lists)
