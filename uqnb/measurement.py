"""The resumable run loop: load an experiment's cached rows, measure the missing rows, and grade them all."""

import math
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm
lazy from IPython.core.getipython import get_ipython

from . import __version__, workspace
from .data import Dataset, Item, hash_values
from .errors import InputError, ModelError, NotMeasured, PromptError, RecordError
from .experiment import Experiment
from .migration import migrate_record, migrate_server_record
from .models import Checkpoint, Identity, LanguageModel, ensure_loaded
from .models.base import REFUSAL_TEXT
from .records import SERVER_PREFIX, Record, Row

TARGET_BATCH_SECONDS = 90  # the most work that a killed job should lose. Larger batches are faster.
MAX_BATCH_GROWTH = 2  # the ratio of one batch's size to the previous one's
NOTEBOOK_FIRST_BATCH_FRACTION = 1 / 8  # of the items, so that the progress bar of a short run moves
NOTICE_CALL_COUNT = 100  # A run that generates or scores more texts than this prints the model's notice.


@dataclass(eq=False)
class Measurement:
    """One experiment on one model and one data set. Creating it costs nothing: `rows()` does the work."""

    experiment: Experiment
    model: Checkpoint | LanguageModel
    dataset: Dataset
    mode: workspace.Mode = field(default_factory=workspace.get_mode)
    file_items: Sequence[Item] = field(default=(), repr=False)  # all items of a user's file, for `migrate_record`

    def __str__(self) -> str:
        return f"{self.experiment.kind} {self.dataset.name} {self.model.label}"

    def rows(self) -> pd.DataFrame:
        """Return one graded row per item, in order. Rows that no record holds are measured and saved first."""
        if isinstance(self.model, LanguageModel):
            self._require_weights(self.model)
        cached_rows = self._load_cached_rows()
        rows, missing_count = self.dataset.select_rows(cached_rows)
        if missing_count:
            new_rows = self._measure_missing_rows(cached_rows, missing_count)
            rows, _ = self.dataset.select_rows(pd.concat([cached_rows, new_rows]) if len(cached_rows) else new_rows)

        if rows.empty:
            raise InputError("Every question is a few-shot example, so none is left to evaluate. Use fewer examples.")
        if refusal_count := list(rows.get(self.experiment.greedy_column, ())).count(REFUSAL_TEXT):
            warnings.warn(
                f"{self.model.label} refused {refusal_count} of {len(rows)} items. A refusal has the text "
                f"{REFUSAL_TEXT!r}, and is graded as no answer.",
                stacklevel=2,
            )
        # A benchmark's row that is excluded as a few-shot example still counts towards n.
        used_rows = cached_rows[cached_rows["rank"] < self.dataset.size] if self.dataset.is_public else rows
        for record in self.records:
            workspace.record_dependency("record", record.directory, used_rows["id"])
        if isinstance(self.model, Checkpoint) and self.model.directory:
            workspace.record_dependency("model", self.model.directory)
        return self._add_grades(rows)

    # Resolve the inputs to records.

    @property
    def is_stored(self) -> bool:
        """Whether the model has records. One without an identity, such as a simulated model, has none."""
        return isinstance(self.model, Checkpoint) or self.model.identity is not None

    @cached_property
    def key(self) -> dict[str, Any]:
        names = {"kind": self.experiment.kind, "questions": self.dataset.name}
        key = names | self.model.get_record_key() | self.experiment.get_record_key()
        weights = self.model.identity.weights if isinstance(self.model, LanguageModel) and self.model.identity else ""
        return self._resolve_server_key(key, weights) if weights.startswith(SERVER_PREFIX) else key

    def _resolve_server_key(self, key: dict[str, Any], weights: str) -> dict[str, Any]:
        """Give each model behind one name its own key. Its fingerprint is noisy, so a stored one takes precedence."""
        for record in (Record(store, key) for store in self._list_stores()):
            for related in record.find_related_records("fingerprint", *self.experiment.postprocessing_fields):
                migrate_server_record(related, weights)
            for related in record.find_related_records("fingerprint"):
                if related.matches_model(weights, {}):
                    return related.key
        return key | {"fingerprint": hash_values(weights)}

    def _list_stores(self) -> list[Path]:
        local_directories = [workspace.get_local_directory()] if self.mode == "explore" else []
        return [directory / "records" for directory in (workspace.get_results_directory(), *local_directories)]

    @cached_property
    def records(self) -> list[Record]:
        """The records to read, after migration. New rows go to the last one."""
        if not self.is_stored:
            return []
        records = [Record(store, self.key) for store in self._list_stores()]
        user_items = () if self.dataset.is_public else self.dataset.get_items()
        for record in records:
            migrate_record(record, self.model, user_items, self.file_items, self._is_stale)
        return records

    @property
    def manifests(self) -> list[dict[str, Any]]:
        return [manifest for record in self.records if (manifest := record.read_manifest())]

    @property
    def weights(self) -> str | None:
        """The fingerprint of the weights that produced the stored rows."""
        return next((manifest["weights"] for manifest in self.manifests), None)

    @property
    def runs(self) -> list[dict[str, Any]]:
        """The provenance of each run that added rows."""
        return [run for manifest in self.manifests for run in manifest["runs"]]

    @property
    def commit(self) -> str | None:
        return next((run.get("commit") for run in self.runs), None)

    # Load the cached rows.

    def count_missing_rows(self) -> int:
        return self.dataset.select_rows(self._load_cached_rows())[1]

    def get_missing_items(self) -> list[Item]:
        cached_rows = self._load_cached_rows()
        return self.dataset.get_missing_items(cached_rows) if self.dataset.select_rows(cached_rows)[1] else []

    def _load_cached_rows(self) -> pd.DataFrame:
        tables = [record.read_table() for record in self.records]
        if self.experiment.uses_custom_equivalence:
            tables = [table.filter(~np.fromiter(map(self._is_stale, table.to_pylist()), bool)) for table in tables]
        if not (frames := [table.to_pandas() for table in tables if len(table)]):
            return pd.DataFrame({"id": pd.Series(dtype=str), "rank": pd.Series(dtype=int)})
        return pd.concat(frames).drop_duplicates("id")

    def _is_stale(self, row: Row) -> bool:
        """Check `row` against the user's equivalence function. A row outside the data set is not checked."""
        if not self.experiment.uses_custom_equivalence or (self.dataset.is_public and row["rank"] >= self.dataset.size):
            return False
        item = self._items_by_id.get(row["id"])
        return item is not None and self.experiment.is_stale(item, self._restore_quotes(item, row))

    @cached_property
    def _items_by_id(self) -> dict[str, Item]:
        return {item.id: item for item in self.dataset.get_items()}

    def _load_reusable_rows(self, identity: Identity) -> dict[str, list[Row]]:
        """Return, by item id, the same model's rows under any values of the experiment's `postprocessing_fields`."""
        rows_by_id: dict[str, list[Row]] = defaultdict(list)
        for record in self.records if self.experiment.postprocessing_fields else ():
            for related in record.find_related_records("fingerprint", *self.experiment.postprocessing_fields):
                if related.matches_model(identity.weights, identity.provenance):
                    for row in related.read_table().to_pylist():
                        rows_by_id[row["id"]].append(row)
        return rows_by_id

    def _restore_quotes(self, item: Item, row: Row) -> Row:
        return self.dataset.restore_quotes(item, row, self.experiment.text_columns)

    # Measure the missing rows.

    def _measure_missing_rows(self, cached_rows: pd.DataFrame, missing_count: int) -> pd.DataFrame:
        if self.mode == "build" and self.is_stored:
            raise NotMeasured(
                f"{self} lacks {missing_count} rows. Run `make measure`. If the notebook has a cell tagged "
                "`measurements`, that cell must define this measurement."
            )
        items = self.dataset.get_missing_items(cached_rows)
        lm = ensure_loaded(self.model)
        if not self.is_stored:
            self._require_measurable(lm, items)
            return pd.DataFrame(self._measure_batch(lm, items, {}))
        self.measure_and_save(lm, items)
        saved_rows = self.records[-1].read_rows()
        return saved_rows[saved_rows["id"].isin([item.id for item in items])]

    def measure_and_save(self, lm: LanguageModel, items: Sequence[Item]) -> None:
        """Measure `items` and append them to the record. If the model fails on some, save the others and then raise."""
        assert lm.identity
        self._require_weights(lm)
        self._require_measurable(lm, items)
        if self.mode == "explore":
            workspace.get_local_directory(create=True)
        record = self.records[-1]
        record.register_run(lm.identity.weights, self._build_provenance(lm.identity))

        call_count = sum(map(self.experiment.estimate_call_count, items))
        if call_count > NOTICE_CALL_COUNT and (notice := lm.get_run_notice(call_count)):
            print(notice, file=sys.stderr, flush=True)
        try:
            failures = self._save_batches(lm, items, self._load_reusable_rows(lm.identity))
        except KeyboardInterrupt as interrupt:
            print(f"Interrupted. {self._describe_progress()} Run it again to resume.", file=sys.stderr, flush=True)
            vars(interrupt)["_render_traceback_"] = list  # IPython then shows no traceback.
            raise
        record.merge_parts()
        if failures:
            names = ", ".join(f"{item.location} ({item.question[:40]!r})" for item, _ in failures[:5])
            raise ModelError(
                f"{self} has no response for {len(failures)} of its items, including {names}. The first error: "
                f"{str(failures[0][1]).rstrip('.')}. {self._describe_progress()} Run it again to retry the others, or "
                "edit or remove them."
            )

    def _describe_progress(self) -> str:
        return f"{self.dataset.size - self.count_missing_rows():,} of {self.dataset.size:,} rows are saved."

    def _save_batches(
        self, lm: LanguageModel, items: Sequence[Item], reusable_rows: Mapping[str, list[Row]]
    ) -> list[tuple[Item, PromptError]]:
        """Append each batch to the record, and return the failed items. A batch that fails is halved and retried."""
        batch_size = lm.batch_size(float(np.mean([self.experiment.estimate_token_count(item) for item in items[:100]])))
        if "ipykernel" in sys.modules and hasattr(get_ipython(), "kernel") and self.mode == "explore":
            batch_size = min(batch_size, math.ceil(NOTEBOOK_FIRST_BATCH_FRACTION * len(items)))
        failures, saved_count = [], self.dataset.size - self.count_missing_rows()
        with tqdm(total=saved_count + len(items), initial=saved_count, desc=str(self), unit="item", leave=False) as bar:
            while items:
                remaining_batch_count = math.ceil(len(items) / min(batch_size, lm.largest_batch))
                batch, start_time = items[: math.ceil(len(items) / remaining_batch_count)], time.perf_counter()
                try:
                    rows = self._measure_batch(lm, batch, reusable_rows)
                except PromptError as error:
                    if len(batch) > 1:
                        batch_size = len(batch) // 2
                        continue
                    failures.append((batch[0], error))
                else:
                    lm.require_unchanged()
                    self.records[-1].append_rows(rows)
                    growth = min(MAX_BATCH_GROWTH, TARGET_BATCH_SECONDS / (time.perf_counter() - start_time))
                    batch_size = max(1, int(len(batch) * growth))
                items = items[len(batch) :]
                bar.update(len(batch))
        return failures

    def _measure_batch(
        self, lm: LanguageModel, items: Sequence[Item], reusable_rows: Mapping[str, list[Row]]
    ) -> list[Row]:
        cached_rows = [[self._restore_quotes(item, row) for row in reusable_rows.get(item.id, [])] for item in items]
        rows = []
        for item, row in zip(items, self.experiment.complete_rows(lm, items, cached_rows), strict=True):
            if not self.experiment.is_thinking and "<think>" in str(row.get(self.experiment.greedy_column or "")):
                raise ModelError(
                    f"{lm.label} generates a <think> block that its chat template cannot disable, so its reasoning "
                    "would be graded as its answer. Set reasoning='thinking', or chat=False with few-shot examples."
                )
            if self.dataset.is_public:
                row |= self.experiment.compute_fixed_grades(item, row)
            rows.append(self.dataset.redact_quotes(item, row, self.experiment.text_columns))
        return rows

    def _build_provenance(self, identity: Identity) -> dict[str, Any]:
        """Return the provenance of a new run, after checking it against the runs that are already stored."""
        versions = {**identity.provenance.get("versions", {}), "uqnb": __version__}
        provenance = {**identity.provenance, "versions": versions}
        if not all(record.matches_model(identity.weights, provenance) for record in self.records):
            raise RecordError(
                f"{self} was started with another tokenizer or chat template than the model has now. Set revision to "
                f"the commit in the manifest, or move {self.records[-1].directory} away to measure it again."
            )
        if data_fingerprint := self.dataset.compute_fingerprint():
            provenance["data"] = data_fingerprint
            if any(run["data"] != data_fingerprint for run in self.runs):
                warnings.warn(
                    f"Your copy of {self.dataset.name} differs from the one that graded the stored rows of {self}. "
                    "They keep their grades. To grade every row on your copy, set UQNB_RESULTS to a new directory.",
                    stacklevel=2,
                )
        return provenance

    def _require_weights(self, lm: LanguageModel) -> None:
        for record in self.records:
            record.require_weights(lm.identity.weights if lm.identity else "")

    def _require_measurable(self, lm: LanguageModel, items: Sequence[Item]) -> None:
        """Raise before any item is measured if `lm` lacks a capability, or an item exceeds its context length."""
        lm.require_capabilities(self.experiment.get_required_capabilities())
        requirements = self.experiment.get_context_requirements(lm, items)
        available_counts = lm.room([prompt for prompt, _ in requirements])
        for item, (_, required_count), available_count in zip(items, requirements, available_counts, strict=False):
            if required_count > available_count:
                raise InputError(
                    f"{item.location} ({item.question[:60]!r}) is too long for the context of {lm.label}: its answer "
                    f"needs {required_count} tokens, and its prompt leaves {max(0, available_count):.0f}. Shorten it."
                )

    # Grade the rows.

    def _add_grades(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Grade a local data set afresh. Use a downloadable benchmark's stored grades, so that no copy is needed."""
        label = self.experiment.grader_label
        is_graded_afresh = self.dataset.is_local and (self.mode != "build" or not self.dataset.is_public)
        if not is_graded_afresh and not label:
            return rows
        has_grade_file = self.dataset.is_public and label and self.is_stored and not self.experiment.uses_custom_grader
        grades = self._load_grades(rows) if has_grade_file and not is_graded_afresh else None
        if grades is None:
            grades = self.grade_rows(rows)
        if has_grade_file and self.mode == "measure":
            self.records[0].save_grades(label, grades)
        grades = grades.drop(columns="id").assign(graded_by=label) if label else grades.drop(columns="id")
        return rows.drop(columns=list(grades), errors="ignore").join(grades)

    def grade_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the id and grades of each selected row. This needs the gold answers, but no model."""
        grade_rows = []
        for item, stored_row in zip(self.dataset.get_row_items(rows), rows.to_dict("records"), strict=True):
            row = self._restore_quotes(item, stored_row)
            grades = self.experiment.compute_fixed_grades(item, row)
            if self.experiment.grader_label:
                grades |= self.experiment.compute_grades(item, row)
            grade_rows.append(self.dataset.redact_quotes(item, grades, self.experiment.text_columns))
        return pd.DataFrame(grade_rows).drop(columns="rank", errors="ignore")

    def _load_grades(self, rows: pd.DataFrame) -> pd.DataFrame | None:
        for record in self.records:
            grades = record.read_grades(self.experiment.grader_label)
            if rows["id"].isin(grades["id"]).all():
                return rows[["id"]].merge(grades, on="id")
        return None
