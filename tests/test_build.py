"""The Makefile, and the execution of notebooks into build/, on small collections."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from commands import run_command, run_python

from uqnb.errors import UqnbError
from uqnb.execution import papermill_runner
from uqnb.execution.build import build_notebooks, refresh_notebooks
from uqnb.execution.papermill_runner import get_code_cells, read_notebook

ROOT = Path(__file__).parents[1]
MAKE = ["make", f"PYTHON='{sys.executable}'", "READY="]
MAKE_VARIABLES = ("MAKEFLAGS", "MAKELEVEL", "MFLAGS")
TIMEOUT_SECONDS = 300


def build_table_cell(name, text="''"):
    """Return a cell that declares a table as `plots.table` does, without its slow imports."""
    return f"""from uqnb import workspace
(workspace.get_output_directory("tables") / "{name}.csv").write_text({text})
display("A table.", metadata={{"uqnb": {{"kind": "table", "name": "{name}"}}}})"""


@pytest.fixture
def run_make(write_notebook, tmp_path, monkeypatch):
    """Return a function that runs make in the collection, and returns the notebooks that it executed."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in MAKE_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def run_goals(*arguments):
        process = subprocess.run([*MAKE, *arguments], capture_output=True, text=True)
        if process.returncode:
            raise UqnbError(process.stderr)
        assert not process.stderr
        return sorted(re.findall(r"(?m)^(.+)\.ipynb: \d+ s$", process.stdout))

    return run_goals


def test_make_executes_only_notebooks_whose_inputs_changed(run_make, write_notebook, results, tmp_path):
    (question_path := tmp_path / "my $questions; #1 (50%): a=b.txt").write_text("Why?")
    (record_directory := results / "records/samples/one").mkdir(parents=True)
    write_notebook("", build_table_cell("one"))
    write_notebook(
        f"from uqnb import workspace\nworkspace.file({question_path.name!r})",
        "workspace.record_dependency('record', workspace.get_results_directory() / 'records/samples/one')",
        name="02 b's (copy)",
    )
    assert run_make("build/01_a.ipynb") == ["01_a"]
    assert run_make("all") == ["02 b's (copy)"]
    assert run_make("refresh") == run_make("all") == []
    (results / "tables/one.csv").unlink()
    assert run_make("all") == ["01_a"]
    (results / "tables/one.csv").write_text("edited")
    question_path.write_text("Why not?")
    assert run_make("-j2", "all") == ["01_a", "02 b's (copy)"]
    (record_directory / "rows.parquet").touch()
    assert run_make("all") == ["02 b's (copy)"]
    (results / "records/samples/two").mkdir()
    assert run_make("all") == ["01_a", "02 b's (copy)"]


def test_make_removes_stale_outputs_before_summary_notebook(run_make, write_notebook, results):
    listing = "' '.join(sorted(p.stem for p in workspace.get_results_directory().glob('tables/verdicts*')))"
    write_notebook("", build_table_cell("summary", listing), name="00_summary")
    write_notebook("", build_table_cell("verdicts_a"))
    second = write_notebook("", build_table_cell("verdicts_b"), name="02_b")
    run_make("-j3", "all")
    assert (results / "tables/summary.csv").read_text() == "verdicts_a verdicts_b"
    (results / "tables/mine.csv").touch()
    write_notebook("", build_table_cell("verdicts_renamed"))
    assert run_make("all") == ["00_summary", "01_a"]
    assert (results / "tables/summary.csv").read_text() == "verdicts_b verdicts_renamed"
    second.unlink()
    assert run_make("all") == ["00_summary"]
    assert (results / "tables/summary.csv").read_text() == "verdicts_renamed"
    assert {path.stem for path in results.glob("tables/*")} == {"mine", "summary", "verdicts_renamed"}


def test_make_rejects_two_notebooks_with_one_output(run_make, write_notebook, results):
    write_notebook("", build_table_cell("same", "'a'"))
    write_notebook("", build_table_cell("same", "'b'"), name="02_b")
    with pytest.raises(UqnbError, match="both write tables/same"):
        run_make("-j1", "all")
    write_notebook("", build_table_cell("other"), name="02_b")
    run_make("all")
    assert (results / "tables/same.csv").read_text() == "a"


def test_make_executes_again_after_edit_during_execution_or_move(run_make, write_notebook, tmp_path, monkeypatch):
    (tmp_path / "input.txt").write_text("old")
    code = """from uqnb import workspace
if (path := workspace.file("input.txt")).read_text() == "old":
    path.write_text("new")"""
    write_notebook("", code)
    assert [run_make("all") for _ in range(3)] == [["01_a"], ["01_a"], []]
    shutil.copytree(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name} 내 #copy"))
    monkeypatch.chdir(copy)
    assert [run_make("all") for _ in range(2)] == [["01_a"], []]
    monkeypatch.setenv("UQNB_RESULTS", str(copy / "other results"))
    assert [run_make("all") for _ in range(2)] == [["01_a"], []]


def test_make_stops_kernel_and_starts_no_notebook_after_interrupt(run_make, write_notebook, tmp_path):
    write_notebook("", "import os, pathlib, time\npathlib.Path('pid').write_text(str(os.getpid()))\ntime.sleep(3600)")
    write_notebook("", "open('started', 'w').close()", name="02_b")
    process = subprocess.Popen(
        [*MAKE, "-j1", "all"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores SIGINT.
    )
    while not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode and "Traceback" not in stderr
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert not (tmp_path / "started").exists() and not (tmp_path / "build/01_a.ipynb").exists()


def test_make_requires_python_3_15(run_make, tmp_path):
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    old_python = tmp_path / "python3"
    old_python.write_text(f"#!{sys.executable}\nimport sys\nsys.version_info = (3, 14)\nexec(sys.argv[-1])")
    old_python.chmod(0o755)
    process = subprocess.run(["make", "all", f"SYSTEM_PYTHON={old_python}"], capture_output=True, text=True)
    (message,) = (process.stdout + process.stderr).splitlines()
    assert process.returncode and "needs Python 3.15" in message and not (tmp_path / ".venv").exists()


def test_make_shows_failing_cell_on_every_run(run_make, write_notebook):
    write_notebook("n = 0", "fraction = 1 / n")
    for _ in range(2):
        with pytest.raises(UqnbError, match=r"(?s)01_a.ipynb failed in cell 2:.*fraction = 1 / n.*ZeroDivisionError"):
            run_make("all")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os\nos.kill(os.getpid(), 9)", "kernel was killed"),
        ("import sys\nsys.exit(0)", r"(?s)failed in cell 1.*SystemExit: 0"),
        ("from uqnb.errors import InputError\nraise InputError('n is 0.')", r"\)\n\nInputError: n is 0\.$"),
    ],
)
def test_build_notebooks_reports_early_end(write_notebook, code, message):
    with pytest.raises(UqnbError, match=message):
        build_notebooks([write_notebook(code)])


def test_refresh_notebooks_keeps_error_of_cell_tagged_raises_exception(write_notebook):
    notebook = read_notebook(source := write_notebook("", "import json\njson.loads('')", "print('after')"))
    notebook.cells[-2].metadata.tags = ["raises-exception"]
    papermill_runner.write_notebook(notebook, source)
    refresh_notebooks([source])
    (error,), (stream,) = (cell.outputs for cell in read_notebook(source).cells[-2:])
    assert error.traceback == ["JSONDecodeError: Expecting value: line 1 column 1 (char 0)"]
    assert stream.text == "after\n"


def test_make_counts_cores_despite_openmp_limits(run_make):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OMP_THREAD_LIMIT": "1"}
    environment.pop("JOBS", None)
    output = subprocess.check_output([*MAKE, "--dry-run", "test"], env=environment, text=True)
    assert f" -n {min(8, os.process_cpu_count())} " in output


def test_refresh_is_repeatable_and_nbval_detects_altered_output(write_notebook, tmp_path):
    code = "from IPython.display import Markdown\nMarkdown(f'{n / 3:.2f}')"
    source = write_notebook("n = 2", "from uqnb import workspace\npath = workspace.file('notebooks')", code)
    refresh_notebooks([source])
    refreshed = source.read_text()
    assert "papermill" not in refreshed and str(tmp_path) not in refreshed
    assert run_command("refresh", "01").returncode == 0 and source.read_text() == refreshed
    assert run_python("-m", "pytest", "--nbval", "--nbval-current-env", source).returncode == 0
    source.write_text(refreshed.replace("0.67", "0.68"))
    assert run_python("-m", "pytest", "--nbval", "--nbval-current-env", source).returncode == 1


@pytest.mark.parametrize(
    ("modules", "unexpected"),
    [
        (
            "uqnb.epistemic, uqnb.protocol, uqnb.plots, uqnb.execution.jobs",
            {"torch", "transformers", "datasets", "nltk"},
        ),
        ("uqnb.cli, uqnb.execution.build", {"pandas", "numpy", "papermill", "nbformat"}),
    ],
)
def test_import_loads_no_slow_dependency(modules, unexpected):
    loaded = set(run_python("-c", f"import sys, {modules}; print(*sys.modules)").stdout.split())
    assert "uqnb.workspace" in loaded and not loaded & unexpected


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("tests/notebooks/*.ipynb")]), ids=lambda path: path.name
)
def test_committed_notebook_has_outputs_for_nbval_and_no_papermill_metadata(path):
    notebook = read_notebook(path)
    cells = [cell for cell in get_code_cells(notebook) if cell.source.strip()]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "Run `make refresh`."
    assert not any("papermill" in node.metadata for node in [notebook, *notebook.cells])
