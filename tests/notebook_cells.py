"""Execute a shipped notebook's tagged cells, so that tests can call the functions that they define."""

from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd

from uqnb import stats

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"


def load_tagged_cells(number, tag="method", **variables):
    """Return the names defined by the cells tagged `tag`. `variables` replace the notebook's parameters and imports."""
    (path,) = NOTEBOOK_DIRECTORY.glob(f"{number}_*.ipynb")
    namespace = {"np": np, "pd": pd, "stats": stats} | variables
    for cell in nbformat.read(path, as_version=4).cells:
        if tag in cell.metadata.get("tags", []):
            exec(compile(cell.source, path.name, "exec"), namespace)
    return SimpleNamespace(**namespace)
