"""Notebook parameters, through `uqnb run` and through plain papermill."""

import ast
from pathlib import Path

import papermill
import pytest
from commands import run_python

from uqnb.errors import InputError
from uqnb.execution.papermill_runner import (
    assign_parameters,
    get_code_cells,
    get_tagged_cells,
    read_notebook,
    run_notebook,
)
from uqnb.parameters import convert_parameter, read_defaults, validate_parameters

ROOT = Path(__file__).parents[1]
DEFAULTS = {"n": 5, "gamma1": 0.0, "chat": False, "model": "a", "sizes": ["70m"], "steps": [1], "auto": None}
PARAMETER_CELL = "\n".join(f"{name} = {value!r}" for name, value in DEFAULTS.items())
VALIDATION_CELL = "from uqnb.parameters import validate_parameters\nvalidate_parameters(globals())"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("gamma1", "1e-3", 0.001),
        ("gamma1", "1", 1.0),
        ("gamma1", 1, 1.0),
        ("n", "007", 7),
        ("chat", "false", False),
        ("chat", True, True),
        ("auto", "true", True),
        ("auto", "50", 50),
        ("auto", "1e-3", 0.001),
        ("auto", None, None),
        ("model", "007", "007"),
        ("sizes", "70m, 1b", ["70m", "1b"]),
        ("sizes", "[70m,1b]", ["70m", "1b"]),
        ("sizes", '["a,b"]', ["a,b"]),
        ("sizes", "160", ["160"]),
        ("sizes", ["70m"], ["70m"]),
        ("sizes", "", []),
        ("steps", "1000", [1000]),
        ("steps", 1000, [1000]),
        ("steps", "(1, 2)", [1, 2]),
    ],
)
def test_convert_parameter_returns_type_of_default(name, value, expected):
    assert repr(convert_parameter(name, value, DEFAULTS)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gama1", "1", "Did you mean 'gamma1'"),
        ("n", "1.5", "n must be an integer, got '1.5'"),
        ("n", 1.5, "n must be an integer, got 1.5"),
        ("n", True, "n must be an integer"),
        ("chat", "maybe", "true or false"),
        ("auto", "no", "auto must be"),
        ("steps", "1,x", "'x'"),
        ("model", 7, "with -r"),
        ("sizes", 160, "sizes takes text, but papermill read 160"),
    ],
)
def test_convert_parameter_rejects_invalid_value(name, value, message):
    with pytest.raises(InputError, match=message):
        convert_parameter(name, value, DEFAULTS)


def test_assign_parameters_requires_equals_sign(write_notebook):
    with pytest.raises(InputError, match="name=value"):
        assign_parameters(read_notebook(write_notebook("n = 1")), ["n"])


def test_assign_parameters_uses_first_code_cell_without_tag(write_notebook):
    source = "%time 1\né, n = 'é', 0\nsizes = ['é',\n 'b']; n: int = 1  # so\ntotal = n + len(sizes)"
    notebook = read_notebook(write_notebook(source))
    notebook.cells[1].metadata.clear()
    assign_parameters(notebook, ["n=5", "sizes=x"])
    assert notebook.cells[1].source.splitlines()[2:] == ["sizes = ['x']; n: int = 5  # so", "total = n + len(sizes)"]


def test_run_notebook_needs_no_validation_call_and_leaves_source_unchanged(write_notebook, results):
    code = (
        "from uqnb import workspace\n(workspace.get_output_directory('tables') / 'n').write_text(f'{doubled} {name}')"
    )
    source = write_notebook("n = 1\nname = ''\ndoubled = 2 * n", code, name="01_{a}")
    original = source.read_bytes()
    output_directory = run_notebook(source, ["n=2", "name=007"])
    assert (output_directory / "tables/n").read_text() == "4 007"
    assert read_notebook(output_directory / source.name).cells[-1].execution_count == 2
    assert source.read_bytes() == original and not (results / "tables").exists()


def test_validate_parameters_converts_what_papermill_injects(write_notebook):
    source = write_notebook(PARAMETER_CELL, VALIDATION_CELL, "print([chat, sizes, steps, gamma1, model, n])")
    options = ["-p", "chat", "false", "-p", "sizes", "70m,160m", "-p", "steps", "1000", "-y", "gamma1: 1e-3"]
    process = run_python("-m", "papermill", source, "out.ipynb", *options, "-r", "model", "007", "--inject-paths")
    assert process.returncode == 0, process.stderr
    (output,) = read_notebook(Path("out.ipynb")).cells[-1].outputs
    assert output.text == "[False, ['70m', '160m'], [1000], 0.001, '007', 5]\n"


def test_validate_parameters_stops_papermill_on_unknown_name(write_notebook):
    source = write_notebook(PARAMETER_CELL, VALIDATION_CELL)
    process = run_python("-m", "papermill", source, "out.ipynb", "-p", "size", "70m")
    assert process.returncode == 1
    assert (
        process.stderr.strip().splitlines()[-1].startswith("InputError: Unknown parameter 'size'. Did you mean 'sizes'")
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["chat = False", "scratch = 1", "validate", "chat = True", "validate"], True),
        (["# Parameters\nchat = False", "validate"], False),
        (["# Parameters\nchat = False", "# Parameters\nchat = 'true'", "validate"], True),
        (["chat = False", "# Parameters\nchat = 'true'", "validate", "scratch = 1", "validate"], True),
        (
            ["chat = False", "# Parameters\nchat = 'true'", "validate", "# Parameters\nchat = 'false'", "validate"],
            False,
        ),
    ],
)
def test_validate_parameters_allows_rerunning_cells(cells, expected):
    namespace = {"In": [""]}
    for source in cells:
        namespace["In"].append(source)
        validate_parameters(namespace) if source == "validate" else exec(source, namespace)
    assert namespace["chat"] is expected


@pytest.mark.shipped
@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("notebooks/*.ipynb")), ROOT / "uqnb/execution/templates/blank.ipynb"],
    ids=lambda p: p.name,
)
def test_shipped_notebook_declares_parameters_for_papermill(path):
    notebook = read_notebook(path)
    (cell,) = get_tagged_cells(notebook, "parameters")
    defaults = read_defaults(cell.source)
    assert len(defaults) == len(ast.parse(cell.source).body), "Move derived values to a later cell."
    assert list(papermill.inspect_notebook(path)) == list(defaults), "Remove `=` from comments, and annotations."
    code_cells = get_code_cells(notebook)
    assert "validate_parameters(globals())" in code_cells[code_cells.index(cell) + 1].source
