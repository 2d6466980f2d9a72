"""The commands behind the make targets, and those that run or copy the notebooks."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import workspace
lazy from ..execution.build import build_notebooks, refresh_notebooks
lazy from ..execution.jobs import measure_notebooks
lazy from ..execution.papermill_runner import find_notebook, list_notebooks, run_notebook, select_notebooks
lazy from ..execution.scaffold import init_collection
lazy from ..execution.slurm import Cluster
lazy from ..execution.verification import verify_records
lazy from ..supplement.archive import build_supplement

app = typer.Typer()

# typer ignores these aliases if they are written as `type` statements.
Notebooks = Annotated[list[str] | None, typer.Argument(help="Paths, or parts of names; by default, every notebook.")]
Execute = Annotated[bool, typer.Option(help="Execute the notebooks, or use the copies that make has put in build/.")]


@app.command("run")
def run_command(
    notebook: Annotated[str, typer.Argument(help="A path, or a part of the name, such as 03.")],
    parameter: Annotated[list[str] | None, typer.Option("--parameter", "-p", help="name=value; a list is a,b.")] = None,
) -> None:
    """Run one notebook with other parameters, into a new directory."""
    print(f"The notebook, figures and tables are in {run_notebook(find_notebook(notebook), parameter or [])}")


@app.command("init")
def init_command(
    directory: Annotated[Path, typer.Argument(help="Where to create the copy.")],
    blank: Annotated[bool, typer.Option("--blank", help="Start a paper of your own, from one short notebook.")] = False,
) -> None:
    """Make a working copy of the notebooks and their records."""
    init_collection(directory, blank)
    print(f"The collection is in {directory}. Run `make {'measure all' if blank else 'all'}` there.")


@app.command("draw")
def draw_command(notebooks: Notebooks = None, execute: Execute = True) -> None:
    """Execute notebooks from the shipped records. `make all` runs this for each one that is out of date."""
    build_notebooks(select_notebooks(notebooks), execute)
    if not notebooks:
        print(f"The figures and tables are in {workspace.get_results_directory()}")


@app.command("refresh")
def refresh_command(notebooks: Notebooks = None, execute: Execute = True) -> None:
    """Write new outputs into the notebooks themselves (make refresh)."""
    refresh_notebooks(select_notebooks(notebooks), execute)


@app.command("measure")
def measure_command(
    only: Annotated[str, typer.Option(help="Words that the notebook, data set or model@revision must contain.")] = "",
    delete: Annotated[bool, typer.Option("--delete", help="Delete each new download once it is measured.")] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a job array, and wait for it.")] = False,
    partition: Annotated[str | None, typer.Option(help="Slurm's partition.")] = None,
    gpus: Annotated[int | None, typer.Option(help="For each job.", show_default="0")] = None,
    cpus: Annotated[int | None, typer.Option(help="For each job.", show_default="2")] = None,
    gigabytes: Annotated[int | None, typer.Option(help="Memory for each job.")] = None,
    minutes: Annotated[int | None, typer.Option(help="Each job's time limit.", show_default="240")] = None,
    shard_rows: Annotated[int | None, typer.Option(help="Rows of a record for each job.", show_default="300")] = None,
) -> None:
    """Measure the notebooks' missing records (make measure). Any Slurm option implies --slurm."""
    options: dict[str, Any] = {"partition": partition, "gpus": gpus, "cpus": cpus, "gigabytes": gigabytes}
    options |= {"minutes": minutes, "shard_rows": shard_rows}
    options = {name: value for name, value in options.items() if value is not None}
    measure_notebooks(list_notebooks(), only, delete, Cluster(**options) if slurm or options else None)


@app.command("verify")
def verify_command(
    only: Annotated[str, typer.Option(help="Words that the record's directory name must contain.")] = "",
    rows: Annotated[int, typer.Option(help="How many rows of each record to check.")] = 3,
    seed: Annotated[int | None, typer.Option(help="To repeat an earlier sample.")] = None,
) -> None:
    """Check a random sample of each shipped record against the real model (make verify)."""
    verify_records(list_notebooks(), only, rows, seed)


@app.command("supplement")
def supplement_command(
    anonymous: Annotated[bool, typer.Option("--anonymous", help="Leave out names, for blind review.")] = False,
    allow: Annotated[list[str] | None, typer.Option(help="A name that may stay, as it means something else.")] = None,
    execute: Execute = True,
) -> None:
    """Pack the pages, sources and records into one zip (make supplement)."""
    print(f"The supplement is {build_supplement(anonymous, allow or (), execute)}. Unpack it, and open index.html.")
