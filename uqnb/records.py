"""The record store: Parquet rows beside a JSON manifest. docs/records.md describes the format."""

import hashlib
import json
import re
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from .errors import RecordError
from .workspace import write_atomically

FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 10  # After this, a process prints that it is waiting, and keeps waiting.
RESTORE_ADVICE = "Restore it from git or a backup, or move its directory away to measure it again."
SERVER_PREFIX = "server:"  # marks the fingerprint of a server's weights
type Row = dict[str, Any]  # Values by column. docs/records.md lists the columns of each kind of record.


def format_server_fingerprint(source: str, probe_values: Sequence[float], tolerance: float) -> str:
    """Return a server's `weights`: a digest of `source`, and values that may differ by `tolerance` between probes."""
    fields = [hashlib.sha256(source.encode()).hexdigest()[:12], tolerance, [round(value, 3) for value in probe_values]]
    return SERVER_PREFIX + json.dumps(fields, separators=(",", ":"))


def are_same_weights(first: str, second: str) -> bool:
    """Compare two fingerprints. A server's are noisy, so half of their probe values must agree."""
    if not (first.startswith(SERVER_PREFIX) and second.startswith(SERVER_PREFIX)):
        return first == second
    digests, tolerances, values = zip(
        *(json.loads(text[len(SERVER_PREFIX) :]) for text in (first, second)), strict=True
    )
    matches = [abs(left - right) <= max(tolerances) for left, right in zip(*values, strict=False)]
    return digests[0] == digests[1] and 2 * sum(matches) >= len(matches)


class Record:
    """The rows measured under one key. Any number of processes may read and append concurrently."""

    def __init__(self, store: Path, key: dict[str, Any]) -> None:
        self.store, self.key = store, json.loads(json.dumps(key))
        digest = hashlib.sha256(json.dumps(self.key, sort_keys=True).encode()).hexdigest()[:12]
        name_parts = (key["questions"], key["model"].rpartition("/")[2], str(key.get("revision", "")), digest)
        self.directory = store / key["kind"] / re.sub(r"[^\w.]+", "-", "-".join(name_parts)).lower()

    def find_related_records(self, *ignored_fields: str) -> list[Self]:
        """Return the store's records whose key equals this one apart from `ignored_fields`, this one included."""
        ignored_values = dict.fromkeys(ignored_fields)
        records = []
        for path in sorted(self.directory.parent.glob(f"{self.directory.name.rpartition('-')[0]}-*/manifest.json")):
            try:
                key = _read_manifest(path)["key"]
            except RecordError:  # It is reported when its own rows are requested.
                continue
            record = type(self)(self.store, key)
            if key | ignored_values == self.key | ignored_values and record.directory == path.parent:
                records.append(record)
        return records

    def read_manifest(self) -> dict[str, Any] | None:
        path = self.directory / "manifest.json"
        has_rows = any(self.directory.glob("*.parquet"))  # Checked first, since the manifest is written first.
        return _read_manifest(path) if has_rows or path.exists() else None

    def read_rows(self) -> pd.DataFrame:
        return self.read_table().to_pandas()

    def read_table(self) -> pa.Table:
        # No lock is needed: a part file is deleted only after it is merged into rows.parquet, which is read last.
        paths = [*reversed(self._list_parts()), self.directory / "rows.parquet"] if self.read_manifest() else []
        tables = [table for path in paths if (table := _read_parquet(path)) is not None]
        if not tables:
            return pa.table({"id": pa.array([], pa.string())})
        table = pa.concat_tables(reversed(tables), promote_options="permissive")
        return table.filter(~table["id"].to_pandas().duplicated(keep="last").to_numpy())

    def read_grades(self, grader_label: str) -> pd.DataFrame:
        table = _read_parquet(self._get_grades_path(grader_label))
        return pd.DataFrame({"id": []}, dtype=str) if table is None else table.to_pandas()

    def matches_model(self, weights: str, provenance: Mapping[str, Any]) -> bool:
        """Return whether every stored run used `weights`, and the tokenizer in `provenance` where both name one."""
        manifest = self.read_manifest() or {"weights": weights, "runs": []}
        tokenizers = {run.get("tokenizer") for run in (*manifest["runs"], provenance)} - {None}
        return are_same_weights(manifest["weights"], weights) and len(tokenizers) <= 1

    def require_weights(self, weights: str) -> None:
        if (manifest := self.read_manifest()) and not are_same_weights(manifest["weights"], weights):
            raise RecordError(
                f"{self.directory} was measured on other weights than {self.key['model']} has now. "
                "Set revision to the commit in its manifest, or move the directory away to measure it again."
            )

    def register_run(self, weights: str, provenance: dict[str, Any]) -> None:
        """Create the record if it does not exist, and add `provenance` to the manifest's runs."""
        with self._hold_lock():
            self.require_weights(weights)
            new_manifest = {"format": FORMAT_VERSION, "key": self.key, "runs": [], "weights": weights}
            manifest = self.read_manifest() or new_manifest
            if provenance not in manifest["runs"]:
                self._write_manifest(manifest | {"runs": [*manifest["runs"], provenance]})

    def assign_weights(self, weights: str) -> None:
        """Set the manifest's `weights`, unless it has some."""
        with self._hold_lock():
            manifest = _read_manifest(self.directory / "manifest.json")
            self._write_manifest(manifest | {"weights": manifest["weights"] or weights})

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        with write_atomically(self.directory / "manifest.json") as temporary_path:
            temporary_path.write_text(json.dumps(manifest, indent=1, ensure_ascii=False) + "\n", newline="\n")

    def append_rows(self, rows: list[Row]) -> None:
        """Write `rows` to a new part file. A row replaces any older row with its id."""
        with self._hold_lock():
            _write_parquet(pa.Table.from_pylist(rows), self.directory / f"part-{uuid.uuid7().hex}.parquet")

    def merge_parts(self, renamed_ids: Mapping[str, str] | None = None) -> None:
        """Merge the part files into rows.parquet, and replace the ids that are keys of `renamed_ids`."""
        with self._hold_lock():
            part_paths = self._list_parts()
            if part_paths or renamed_ids:
                table = self.read_table()
                ids = [(renamed_ids or {}).get(row_id, row_id) for row_id in table["id"].to_pylist()]
                table = table.set_column(table.column_names.index("id"), "id", pa.array(ids))
                _write_parquet(table.sort_by("id"), self.directory / "rows.parquet")
            for path in [*part_paths, *self.directory.glob(".*.tmp")]:  # A killed writer leaves its temporary file.
                path.unlink()

    def save_grades(self, grader_label: str, grades: pd.DataFrame) -> None:
        with self._hold_lock():
            stored_grades, path = self.read_grades(grader_label), self._get_grades_path(grader_label)
            other_rows = stored_grades[~stored_grades["id"].isin(grades["id"])].to_dict("records")
            rows = sorted([*other_rows, *grades.to_dict("records")], key=lambda row: row["id"])
            path.parent.mkdir(exist_ok=True)
            _write_parquet(pa.Table.from_pylist(rows), path)

    def _get_grades_path(self, grader_label: str) -> Path:
        return self.directory / "grades" / f"{re.sub(r'\W+', '-', grader_label)}.parquet"

    def _list_parts(self) -> list[Path]:
        """Return the paths of the part files, oldest first: a UUIDv7 starts with its creation time."""
        return sorted(self.directory.glob("part-*.parquet"))

    @contextmanager
    def _hold_lock(self) -> Iterator[None]:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.directory / ".lock")
            try:
                acquired_lock = lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
            except Timeout:
                print(f"Waiting for another process, which holds {lock.lock_file}.", file=sys.stderr, flush=True)
                acquired_lock = lock.acquire()
            with acquired_lock:
                yield
        except OSError as error:
            raise RecordError(
                f"Cannot write to {self.directory}: {error.strerror or error}. The saved rows are intact. "
                "Free disk space, or set UQNB_RESULTS to a writable directory, and run it again."
            ) from error


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RecordError(f"{path} is missing or damaged. {RESTORE_ADVICE}") from error
    if version > FORMAT_VERSION:
        raise RecordError(f"{path} has format {version}, and this uqnb reads up to {FORMAT_VERSION}. Upgrade uqnb.")
    return manifest


def _read_parquet(path: Path) -> pa.Table | None:
    try:
        with path.open("rb") as stream:
            return pq.ParquetFile(stream, page_checksum_verification=True).read()
    except FileNotFoundError:
        return None
    except (pa.ArrowException, OSError) as error:
        raise RecordError(f"{path} is damaged. {RESTORE_ADVICE}") from error


def _write_parquet(table: pa.Table, path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        pq.write_table(table, stream, compression="zstd", write_page_checksum=True)
