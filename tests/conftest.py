from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings
lazy import nbformat  # The engine's tests need no Jupyter.
lazy import tiny_models
lazy from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import uqnb.models

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("shipped") and not (Path(__file__).parents[1] / "notebooks/00_claims.ipynb").exists():
        pytest.skip("uqnb's own notebooks are not in this copy.")


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    """Isolate every test from the shipped results and from the user's copies of data sets."""
    for name in ("UQNB_MODE", "UQNB_OUTPUT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UQNB_RESULTS", str(tmp_path / "results"))
    monkeypatch.setenv("UQNB_DATA", str(tmp_path / "data"))
    return tmp_path / "results"


@pytest.fixture
def write_dataset(tmp_path):
    def write_split(name, split, rows, directory="data"):
        (tmp_path / directory / name).mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_parquet(tmp_path / directory / name / f"{split}.parquet")
        return tmp_path / directory

    return write_split


@pytest.fixture
def boolq(write_dataset):
    rows = [
        {"question": f"is {i} even", "passage": "Two divides every even number." * (1 + i % 3), "answer": i % 2 == 0}
        for i in range(12)
    ]
    write_dataset("boolq", "validation", rows)
    return rows


@pytest.fixture
def write_notebook(tmp_path, results, monkeypatch):
    """Create a collection as the working directory, and return a function that writes a notebook into it."""
    (tmp_path / "notebooks").mkdir()
    (results / "records").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)

    def write_cells(parameters, *sources, name="01_a", text="# A", measurements=""):
        cells = [new_markdown_cell(text), new_code_cell(parameters, metadata={"tags": ["parameters"]})]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        if measurements:
            cells.append(new_code_cell(measurements, metadata={"tags": ["measurements"]}))
        notebook = new_notebook(cells=[*cells, *map(new_code_cell, sources)], metadata={"kernelspec": kernel})
        nbformat.write(notebook, path := tmp_path / f"notebooks/{name}.ipynb")
        return path

    return write_cells


@pytest.fixture
def forbid_model_loading(monkeypatch):
    """Return a function after whose call the test fails if a checkpoint is loaded."""

    def fail_test(checkpoint):
        pytest.fail(f"{checkpoint} was loaded.")

    # setattr would resolve the lazy import, which imports torch.
    return lambda: monkeypatch.setitem(vars(uqnb.models), "load_checkpoint", fail_test)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function from an architecture's name to the directory of a small random model."""

    def get_model_directory(architecture="grouped"):
        path = tmp_path_factory.getbasetemp() / f"tiny-{architecture}"
        return path if path.exists() else tiny_models.save_model(architecture, path)

    return get_model_directory


@pytest.fixture(scope="session")
def lm(tiny):
    return uqnb.load_model(tiny())
