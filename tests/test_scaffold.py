"""The wheel, and `uqnb init`."""

import os
from pathlib import Path
from zipfile import ZipFile

import pytest
from commands import run_command, run_python

from uqnb.errors import InputError
from uqnb.execution.scaffold import init_collection, list_collection_files

ROOT = Path(__file__).parents[1]


@pytest.mark.shipped
def test_init_from_wheel_copies_whole_collection(tmp_path):
    process = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    process = run_command("init", "내 paper", cwd=tmp_path, PYTHONPATH=tmp_path / "site")
    assert process.returncode == 0, process.stderr
    copy = tmp_path / "내 paper"
    copied_paths = {path.relative_to(copy) for path in copy.rglob("*") if path.is_file()}
    assert copied_paths == set(list_collection_files(ROOT)) and os.access(copy / ".ci/run", os.X_OK)
    process = run_command("draw", "08", cwd=copy, UQNB_RESULTS="")
    assert process.returncode == 0 and (copy / "results/cards/card.html").exists(), process.stderr


def test_init_collection_blank_has_python_version_and_git_attributes(tmp_path):
    init_collection(tmp_path, blank=True)
    assert (tmp_path / ".python-version").read_text().strip() == "3.15" and (tmp_path / ".gitattributes").exists()
    assert [path.name for path in tmp_path.glob("notebooks/*")] == ["01_first.ipynb"]


def test_init_collection_writes_nothing_when_file_exists(tmp_path):
    (tmp_path / "Makefile").write_text("mine")
    with pytest.raises(InputError, match="never overwrites"):
        init_collection(tmp_path)
    assert (tmp_path / "Makefile").read_text() == "mine" and not (tmp_path / "README.md").exists()


def test_build_hook_needs_only_standard_library():
    process = run_python("-S", "-c", "import uqnb.execution.scaffold", cwd=ROOT, PYTHONPATH="")
    assert process.returncode == 0, process.stderr
