"""The examples in docs/extending.md, and the figure functions that they name."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mocks import FixedResponseModel, ScriptedModel

import uqnb
from uqnb import data, epistemic, plots, protocol
from uqnb.epistemic.scores import SCORES

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/extending.md").read_text()


@pytest.fixture
def run_example():
    """Return a function that runs the code under a heading, and returns its variables."""

    def run_section(heading):
        code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1]
        assert len(code.splitlines()) < 20
        exec(code, variables := {"__name__": "example"})
        return variables

    original_scores = dict(SCORES)
    yield run_section
    SCORES.clear()
    SCORES.update(original_scores)


@pytest.mark.shipped
def test_add_score_reaches_figure_tables_and_calibrate(run_example, monkeypatch):
    monkeypatch.setenv("UQNB_RESULTS", str(ROOT / "results"))
    monkeypatch.setenv("UQNB_MODE", "build")
    monkeypatch.chdir(ROOT)
    variables = run_example("A score")
    assert "Agreement" in [text.get_text() for text in variables["figure"].legends[0].get_texts()]
    assert (variables["policy"].score, variables["policy"].direction) == ("agreement", -1)
    assert epistemic.score_labels()["agreement"] == "Agreement"
    assert uqnb.ask(ScriptedModel(["oak", "oak", "an oak", "elm"]), ["Tree?"], k=4).agreement[0] == 0.75


def test_custom_benchmark_is_evaluated_and_stored_without_text(run_example, lm, results):
    sums = run_example("A benchmark")["sums"]
    rows = uqnb.evaluate(FixedResponseModel(" 10"), sums, 81).examples
    assert rows.generation_correct.sum() == 9
    assert len(uqnb.evaluate(lm, sums, 3).rows) == 3
    (path,) = results.glob("local/records/metrics/sums-*/rows.parquet")
    assert "plus" not in pd.read_parquet(path).to_json()


def test_custom_back_end_is_stored(run_example, results):
    variables = run_example("A back end")
    assert variables["scored"].se[0] == pytest.approx(np.log(2)) and variables["scored"].mi[0] == 0
    assert list(results.glob("local/records/samples/own-coin-*/rows.parquet"))


@pytest.mark.shipped
def test_manual_lists_every_helper_used_by_notebooks():
    code = "".join(path.read_text() for path in ROOT.glob("notebooks/*.ipynb"))
    for module in (data, epistemic, plots, protocol, uqnb.stats):
        prefix = module.__name__.rpartition(".")[2]
        for name in set(re.findall(rf"\b{prefix}\.(\w+)", code)) & set(dir(module)):
            assert re.search(rf"`{name}\b", MANUAL), f"{prefix}.{name}"


def test_headline_figures_plot_any_grid():
    rows = [{"question": f"Q{i}?", "answer": answer} for i, answer in enumerate(["yes"] * 3 + ["no"])]
    models = {
        ("mine", step): FixedResponseModel(text, {" Yes": -1, " No": -step})
        for step, text in [(2, " Hm"), (900, " No")]
    }
    grid = protocol.Grid.of(models, rows)
    table = grid.summary(grid.reports())
    assert plots.gap_map(table).axes[0].collections[0].get_array().tolist() == [[75, 50]]
    generation, _, logprob = plots.ladder(table).axes
    assert generation.lines[0].get_xydata().tolist() == [[2, 0], [900, 0.25]]
    assert logprob.get_xscale() == "symlog"

    curve = epistemic.repetition(
        FixedResponseModel("", {" a": -1, " b": -1}), [("Costs $1 or $2?", "a", "b")], 2
    ).rows()
    assert plots.curves(curve).axes[0].lines[0].get_ydata().tolist() == [0.5] * 3
