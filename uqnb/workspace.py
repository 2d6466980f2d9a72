"""Where results are read and written, and whether missing rows may be measured."""

import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Literal, cast

lazy from IPython.display import publish_display_data

from .errors import RecordError, create_unknown_name_error

type Mode = Literal["explore", "build", "measure"]
MODES = (
    "explore",  # Read both stores, and measure missing rows into the local store.
    "build",  # Read the shipped store, and measure nothing.
    "measure",  # Read and extend the shipped store.
)


def get_mode() -> Mode:
    """Return UQNB_MODE, which is "explore" unless a command set it with `build_environment`."""
    mode = os.environ.get("UQNB_MODE", "explore")
    if mode not in MODES:
        raise create_unknown_name_error("UQNB_MODE", mode, MODES)
    return cast(Mode, mode)


def build_environment(mode: Mode, output_directory: Path | str) -> dict[str, str]:
    """Return the environment variables that set a notebook's mode, and the directory of its figures and tables."""
    return {"UQNB_MODE": mode, "UQNB_OUTPUT": str(output_directory)}


def get_root_directory() -> Path:
    """Return the collection that contains the working directory or, outside a collection, the working directory."""
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        has_marker = any((directory / marker).is_dir() for marker in ("results/records", "uqnb"))
        if has_marker and (directory / "notebooks").is_dir():
            return directory
    return working_directory


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Find a user's path. Jupyter runs in notebooks/ and make in its parent, so it may be relative to either."""
    user_path, root = Path(path).expanduser(), get_root_directory()
    candidates = (user_path, root / user_path, root / "notebooks" / user_path)
    return next(filter(os.path.lexists, candidates), user_path)


def get_shareable_path(name: str | os.PathLike[str]) -> str:
    """Return a path that is safe to publish: relative to the collection, or else only its last component."""
    path, root = resolve_path(name), get_root_directory()
    if not os.path.lexists(path):
        return str(name)
    path = Path(os.path.abspath(path))  # noqa: PTH100, since resolve() would follow symlinks out of the collection
    is_inside = path.is_relative_to(root) and root not in Path.home().parents  # A path from / has the user's name.
    return path.relative_to(root).as_posix() if is_inside else path.name


def get_results_directory() -> Path:
    return Path(os.environ.get("UQNB_RESULTS") or get_root_directory() / "results").expanduser().resolve()


def get_local_directory(create: bool = False) -> Path:
    """Return the directory of all results that are not shipped. It has its own .gitignore."""
    directory = get_results_directory() / "local"
    if create:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / ".gitignore").write_text("*\n")
        except OSError as error:
            raise RecordError(
                f"Cannot write to {directory}: {error.strerror}. Set UQNB_RESULTS to a writable directory."
            ) from error
    return directory


def get_unused_directory(kind: str, label: str) -> Path:
    """Return a path under local/`kind` that does not exist yet, named by the current time and `label`."""
    name = re.sub(r"[^\w.=]+", "-", f"{time.strftime('%Y%m%d-%H%M%S')} {label}")[:70]
    parent = get_local_directory(create=True) / kind
    candidates = (parent / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(directory for directory in candidates if not directory.exists())


def get_output_directory(kind: str) -> Path:
    """Create and return the directory for "figures", "tables" or "cards". Only `make all` selects the shipped one."""
    directory = Path(os.environ.get("UQNB_OUTPUT") or get_local_directory(create=True)) / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("r+b") as stream:
                os.fsync(stream.fileno())  # Otherwise a power failure could leave an empty file at `path`.
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
        temporary_path.unlink(missing_ok=True)


def file(path: str | os.PathLike[str]) -> Path:
    """Resolve the path of a file that a notebook reads, so that `make all` tracks it and the supplement packs it."""
    resolved_path = resolve_path(path)
    record_dependency("file", resolved_path)
    return resolved_path


def record_dependency(kind: Literal["record", "file", "model"], path: Path, row_ids: Iterable[str] = ()) -> None:
    """In a notebook that is being built, write `path` to the metadata of an empty output.

    The executed notebook then lists the inputs of its own results. Of a record, the supplement packs only `row_ids`.
    """
    if get_mode() == "build" and "ipykernel" in sys.modules:
        dependency = {"kind": kind, "name": str(path.resolve()), "row_ids": " ".join(row_ids)}
        publish_display_data({}, metadata={"uqnb": dependency})
