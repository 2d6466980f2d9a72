"""Execution of jobs as a Slurm array, through submitit."""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

lazy import submitit

from .. import workspace
from ..errors import InputError, require_count

POLL_INTERVAL_SECONDS = 2

type JobFunction = Callable[[], list[str]]  # returns a message for each failure


@dataclass(frozen=True)
class Cluster:
    """The resources of each job, and the submitit executor that runs it."""

    partition: str | None = None
    gpus: int = 0
    cpus: int = 2
    gigabytes: int | None = None
    minutes: int = 240
    shard_rows: int = 300  # A measurement with more missing rows is split into several jobs.
    executor: str = "slurm"  # or "local"

    def __post_init__(self) -> None:
        require_count("gpus", self.gpus, minimum=0)
        for name in ("cpus", "minutes", "shard_rows"):
            require_count(name, getattr(self, name))
        if self.executor == "slurm" and not shutil.which("sbatch"):
            raise InputError("sbatch is not on the PATH. Run this on a node that can submit Slurm jobs.")
        if not find_spec("submitit"):
            raise InputError("Slurm needs submitit. Run `pip install submitit`.")

    def run_jobs(self, jobs: Sequence[JobFunction]) -> list[str]:
        """Submit `jobs`, wait for all of them, and return a message for each failure."""

        class RequeuedJob(submitit.helpers.Checkpointable):
            """A job that is queued again at its time limit, up to three times."""

            def __call__(self, job: JobFunction) -> list[str]:
                return job()

        executor = submitit.AutoExecutor(workspace.get_local_directory(create=True) / "slurm", cluster=self.executor)
        options = {"slurm_partition": self.partition, "gpus_per_node": self.gpus, "mem_gb": self.gigabytes}
        options |= {"name": "uqnb", "cpus_per_task": self.cpus, "timeout_min": self.minutes}
        executor.update_parameters(**{name: value for name, value in options.items() if value})
        try:
            handles = executor.map_array(RequeuedJob(), jobs)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm rejected the jobs: {error}") from error
        array_id = handles[0].job_id.partition("_")[0]
        print(f"Submitted {len(jobs)} jobs as {array_id}. Their logs are in {executor.folder}.", flush=True)
        while _is_queued(array_id) if self.executor == "slurm" else not all(handle.done() for handle in handles):
            time.sleep(POLL_INTERVAL_SECONDS)
        return [failure for job, handle in zip(jobs, handles, strict=True) for failure in _get_failures(job, handle)]


def _is_queued(array_id: str) -> bool:
    """Ask squeue. submitit asks sacct, and so waits forever on a cluster without accounting."""
    process = subprocess.run(["squeue", "--noheader", "--jobs", array_id], capture_output=True, text=True)
    return "Invalid job id" not in process.stderr if process.returncode else bool(process.stdout.strip())


def _get_failures(job: JobFunction, handle: Any) -> list[str]:
    list(handle.paths.folder.iterdir())  # A network file system shows new files only after a directory listing.
    if handle.paths.result_pickle.exists() and not handle.exception():
        return handle.result()
    return [f"{job}: the job ended early; see {handle.paths.stderr}. The same command resumes it."]
