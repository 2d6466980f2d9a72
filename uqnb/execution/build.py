"""Execution of notebooks into build/, from the shipped records. The Makefile decides which are out of date."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from nbformat import NotebookNode

from .. import workspace
from ..errors import UqnbError
from . import papermill_runner, scaffold

INPUT_KINDS = ("record", "file", "model")
OUTPUT_KINDS = ("figure", "table", "card")
SUMMARY_PREFIX = "00"  # As in the Makefile, a notebook with this prefix depends on all the others.
OUTPUT_LOG_NAME = "build/outputs.txt"  # every result file that a build has written
EMBEDDED_TABLE = re.compile(r"(<!-- tables/(\w+\.md) -->\n)(.*?)(?=<!-- end -->)", re.DOTALL)
# The paths are absolute, so moving the collection or changing UQNB_RESULTS must also trigger a rebuild.
DEPENDENCY_RULES = """\
{target}: {prerequisites}
define BUILT_FOR
{root} {results}
endef
ifneq ($(value BUILT_FOR),$(CURDIR) $(value UQNB_RESULTS))
{target}: FORCE
endif
"""


def get_output_metadata(output: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind and name that `workspace.record_dependency` or `plots` gave a cell output, if any."""
    return output.get("metadata", {}).get("uqnb", {})


class ExecutedNotebook:
    """The copy of a notebook in build/. The metadata of its cell outputs names what it read and wrote."""

    def __init__(self, source: Path) -> None:
        self.source = source.resolve()
        self.path = workspace.get_root_directory() / "build" / source.name

    def get_output_entries(self, *kinds: str) -> list[dict[str, str]]:
        """Return the metadata of its cell outputs of the given `kinds`."""
        cells = json.loads(self.path.read_bytes())["cells"]  # far faster than nbformat
        entries = [get_output_metadata(output) for cell in cells for output in cell.get("outputs", [])]
        return [entry for entry in entries if entry.get("kind") in kinds]

    def get_paths(self, *kinds: str) -> list[Path]:
        """Return the paths of its inputs, or without a suffix of its outputs, of the given `kinds`."""
        names = dict.fromkeys((entry["kind"], entry["name"]) for entry in self.get_output_entries(*kinds))
        results = workspace.get_results_directory()
        return [results / f"{kind}s" / name if kind in OUTPUT_KINDS else Path(name) for kind, name in names]

    def get_record_directories(self) -> list[Path]:
        return [directory for directory in self.get_paths("record") if (directory / "manifest.json").exists()]

    def get_output_files(self) -> set[Path]:
        """Return its result files, in every format."""
        stems = self.get_paths(*OUTPUT_KINDS)
        return {path for stem in stems for path in stem.parent.glob(f"{stem.name}.*") if path.stem == stem.name}

    def execute_source(self) -> None:
        """Execute the source notebook, and save the copy and its dependency rules if that succeeds."""
        root, results, start_time = workspace.get_root_directory(), workspace.get_results_directory(), time.time()
        notebook = papermill_runner.execute_notebook(self.source, "build", results)
        papermill_runner.write_notebook(notebook, self.path)
        output_files = self.get_output_files()
        # With the start time, make detects an input that changed during execution, and a later edit of an output.
        for path in (self.path, *output_files):
            os.utime(path, (start_time, start_time))
        with (root / OUTPUT_LOG_NAME).open("a") as log:
            log.write("".join(f"{path.relative_to(results)}\n" for path in output_files))
        rules = DEPENDENCY_RULES.format(
            target=_escape_for_make(self.path.relative_to(root)),
            prerequisites=" ".join(sorted(set(map(_escape_for_make, [*self._list_inputs(), *output_files])))),
            root=root,
            results=os.environ.get("UQNB_RESULTS", ""),
        )
        with workspace.write_atomically(self.path.with_suffix(".d")) as temporary_path:
            temporary_path.write_text(rules, errors="surrogateescape")
        # One write, so that the lines of parallel notebooks never interleave.
        print(f"{self.source.name}: {time.time() - start_time:.0f} s\n", end="", flush=True)

    def _list_inputs(self) -> list[Path]:
        root, results = workspace.get_root_directory(), workspace.get_results_directory()
        paths = scaffold.list_package_files(scaffold.PACKAGE_DIRECTORY)
        # A notebook may import or open these without recording a dependency.
        nearby_paths = _list_recursively([self.source.parent, root / "examples"])
        paths += [path for path in nearby_paths if path.is_file() and path.suffix not in (".ipynb", ".pyc")]
        # A new record, which may fill a gap in a grid, changes the timestamp of its parent directory.
        paths += [*results.glob("records/"), *results.glob("records/*/")]
        if self.source.name.startswith(SUMMARY_PREFIX):
            paths += papermill_runner.list_notebooks()
        return paths + _list_recursively(self.get_paths(*INPUT_KINDS))

    def merge_outputs(self) -> NotebookNode:
        """Return the source notebook with these cell outputs, without papermill's metadata or local paths."""
        notebook, executed = papermill_runner.read_notebook(self.source), papermill_runner.read_notebook(self.path)
        if [cell.source for cell in notebook.cells] != [cell.source for cell in executed.cells]:
            raise UqnbError(f"{self.source.name} was edited after it was executed, and is left unchanged. Try again.")
        for node in (notebook, *notebook.cells):
            node.metadata.pop("papermill", None)
        for cell, executed_cell in zip(*map(papermill_runner.get_code_cells, (notebook, executed)), strict=True):
            cell.execution_count = executed_cell.execution_count
            cell.outputs = [
                output for output in executed_cell.outputs if get_output_metadata(output).get("kind") not in INPUT_KINDS
            ]
        return notebook


def _list_recursively(paths: Iterable[Path]) -> list[Path]:
    """Return the existing `paths` and their contents, without hidden entries such as locks."""
    return [entry for path in paths if path.exists() for entry in (path, *_list_recursively(path.glob("[!.]*")))]


def _escape_for_make(path: Path) -> str:
    """Return a glob for `path`. Make has no escape for some special characters, but matches each of them with `?`."""
    return re.sub(r"[\s#$%()*:;=\[\\\]|]", "?", path.as_posix())


def build_notebooks(sources: Sequence[Path], execute: bool = True) -> list[ExecutedNotebook]:
    """Execute `sources` into build/, with their results in the results directory. Summary notebooks run last.

    With `execute=False`, use the copies that make has brought up to date.
    """
    notebooks = [ExecutedNotebook(source) for source in sources]
    ordered_notebooks = sorted(notebooks, key=lambda notebook: notebook.source.name.startswith(SUMMARY_PREFIX))
    for notebook in ordered_notebooks if execute else []:
        if notebook.source.name.startswith(SUMMARY_PREFIX):
            remove_stale_outputs()  # so that it does not read the verdicts of a deleted notebook
        notebook.execute_source()
    if set(sources) >= set(papermill_runner.list_notebooks()):
        remove_stale_outputs()
    return notebooks


def remove_stale_outputs() -> None:
    """Delete the results that no notebook writes any more, and check that no two notebooks write the same one.

    No notebook may be executing, since its results are not logged until it ends.
    """
    root, results = workspace.get_root_directory(), workspace.get_results_directory()
    notebooks = [ExecutedNotebook(source) for source in papermill_runner.list_notebooks()]
    executed = [notebook for notebook in notebooks if notebook.path.exists()]
    _require_distinct_outputs(executed)
    for path in set(root.glob("build/*.ipynb")) - {notebook.path for notebook in notebooks}:
        path.unlink()
        path.with_suffix(".d").unlink(missing_ok=True)
    if len(executed) == len(notebooks):  # The outputs of a notebook without a copy are unknown.
        log_path = root / OUTPUT_LOG_NAME
        current = {str(path.relative_to(results)) for notebook in executed for path in notebook.get_output_files()}
        for name in set(log_path.read_text().splitlines()) - current:
            (results / name).unlink(missing_ok=True)
        log_path.write_text("".join(f"{name}\n" for name in sorted(current)))


def _require_distinct_outputs(notebooks: Iterable[ExecutedNotebook]) -> None:
    writers: dict[Path, Path] = {}
    for notebook in notebooks:
        for stem in notebook.get_paths(*OUTPUT_KINDS):
            if (other_path := writers.setdefault(stem, notebook.path)) != notebook.path:
                for path in (other_path, notebook.path):
                    os.utime(path, (1, 1))  # Both are executed again, whichever is edited.
                raise UqnbError(
                    f"{other_path.name} and {notebook.path.name} both write {stem.parent.name}/{stem.name}, "
                    "so one overwrites the other. Rename it in one of them."
                )


def refresh_notebooks(sources: Sequence[Path], execute: bool = True) -> None:
    """Write new cell outputs into `sources`, and update the README's tables and the figures in docs/."""
    root = workspace.get_root_directory()
    notebooks = build_notebooks(sources, execute)
    for notebook in notebooks:
        papermill_runner.write_notebook(notebook.merge_outputs(), notebook.source)
    now = time.time()  # One timestamp, so that no copy is newer than a summary notebook's.
    for notebook in notebooks:
        os.utime(notebook.path, (now, now))  # Only the outputs of its source changed, so it is still up to date.
    for image_path in root.glob("docs/*.png"):
        if (figure_path := workspace.get_results_directory() / "figures" / image_path.name).exists():
            shutil.copyfile(figure_path, image_path)
    if (readme_path := root / "README.md").exists():
        readme_path.write_text(embed_tables(readme_path.read_text()))


def embed_tables(text: str) -> str:
    """Replace the text between each `<!-- tables/NAME.md -->` and `<!-- end -->` with that table."""
    tables = {path.name: path.read_text() for path in workspace.get_results_directory().glob("tables/*.md")}
    return EMBEDDED_TABLE.sub(lambda match: match[1] + tables.get(match[2], match[3]), text)
