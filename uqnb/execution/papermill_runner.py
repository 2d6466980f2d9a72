"""Finding, reading and writing notebooks, and executing them with papermill."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
lazy from unittest import mock

lazy import nbformat
lazy from nbclient.exceptions import DeadKernelError
lazy from nbformat import NotebookNode
lazy from papermill.engines import NBClientEngine
lazy from traitlets.config import Config

from .. import parameters, workspace
from ..errors import InputError, UqnbError, create_unknown_name_error

ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*m")
# A build never downloads, and make runs one notebook on each core.
BUILD_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def list_notebooks() -> list[Path]:
    directory = workspace.get_root_directory() / "notebooks"
    if not (paths := sorted(directory.glob("[!.]*.ipynb"))):
        raise InputError(f"{directory} has no notebooks. Run this inside a collection, or create one with `uqnb init`.")
    return paths


def find_notebook(name: str) -> Path:
    """Return the notebook at the path `name`, or the only one whose file name contains `name`."""
    if Path(name).is_file():
        return Path(name)
    matches = [path for path in list_notebooks() if name in path.name]
    if len(matches) != 1:
        raise create_unknown_name_error("notebook", name, [path.stem for path in matches or list_notebooks()])
    return matches[0]


def select_notebooks(names: Sequence[str] | None) -> list[Path]:
    return [find_notebook(name) for name in names] if names else list_notebooks()


def read_notebook(path: Path) -> NotebookNode:
    try:
        return nbformat.read(path, as_version=4)
    except ValueError as error:
        raise InputError(f"{path} is not a valid notebook.") from error


def write_notebook(notebook: NotebookNode, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with workspace.write_atomically(path) as temporary_path:
        nbformat.write(notebook, temporary_path)


def get_code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_tagged_cells(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    return [cell for cell in get_code_cells(notebook) if tag in cell.metadata.get("tags", [])]


def get_parameter_cells(notebook: NotebookNode) -> list[NotebookNode]:
    """Return the cells tagged `parameters`, or else the first code cell."""
    return get_tagged_cells(notebook, "parameters") or get_code_cells(notebook)[:1]


def assign_parameters(notebook: NotebookNode, assignments: Sequence[str]) -> None:
    """Replace defaults in `notebook` with the values in `assignments`, each of the form name=value."""
    cells = get_parameter_cells(notebook)
    defaults = {name: value for cell in cells for name, value in parameters.read_defaults(cell.source).items()}
    values = {}
    for assignment in assignments:
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"-p must have the form name=value, got {assignment!r}.")
        values[name] = parameters.convert_parameter(name, text, defaults)
    for cell in cells:
        cell.source = parameters.replace_defaults(cell.source, values)


def execute_notebook(
    path: Path, mode: workspace.Mode, output_directory: Path | None = None, in_place: bool = False
) -> NotebookNode:
    """Execute the notebook at `path` in a new kernel. Without `output_directory`, its results are discarded.

    With `in_place`, the file is overwritten after each cell, also if one fails.
    """
    notebook = read_notebook(path)
    notebook.metadata.papermill = {}
    # papermill has no option for the kernel's environment.
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, BUILD_ENVIRONMENT if mode == "build" else {}),
    ):
        os.environ.update(workspace.build_environment(mode, output_directory or directory))
        # Unix sockets keep the kernel off the network, and parallel kernels off each other's ports.
        transport = {"transport": "ipc", "ip": f"{directory}/kernel"} if os.name == "posix" else {}
        try:
            # papermill.execute_notebook would also raise for a cell tagged `raises-exception`, and not for sys.exit(0).
            NBClientEngine.execute_notebook(
                notebook,
                kernel_name="python3",
                output_path=str(path) if in_place else None,
                config=Config(KernelManager=transport),
                extra_arguments=["--log-level=CRITICAL"],  # Otherwise the kernel may log its shutdown as an error.
                progress_bar=False,
                stderr_file=None if mode == "build" else sys.stderr,  # A progress bar reaches the terminal.
                coalesce_streams=True,
            )
        except DeadKernelError:
            raise UqnbError(f"{path.name}: its kernel was killed, most likely for lack of memory.") from None
    for cell in get_code_cells(notebook):
        errors = [output for output in cell.outputs if output.output_type == "error"]
        if cell.metadata.papermill.exception:
            traceback = ANSI_ESCAPE.sub("", "\n".join(line for error in errors for line in error.traceback))
            raise UqnbError(f"{path.name} failed in cell {cell.execution_count}:\n\n{cell.source}\n\n{traceback}")
        for error in errors:
            error.traceback = [f"{error.ename}: {error.evalue}"]  # The frames of an expected error have local paths.
    return notebook


def run_notebook(source: Path, assignments: Sequence[str]) -> Path:
    """Execute `source` with other parameters, measuring any missing rows. Return the new output directory."""
    notebook = read_notebook(source)
    assign_parameters(notebook, assignments)
    output_directory = workspace.get_unused_directory("runs", " ".join([source.stem, *assignments]))
    write_notebook(notebook, copy_path := output_directory / source.name)
    execute_notebook(copy_path, "explore", output_directory, in_place=True)
    return output_directory
