"""Upgrade the records and policies of earlier releases. docs/records.md lists what changed in each.

A legacy key or row id is a hash of a model directory or of the user's questions, so a record can be
migrated only when it is first opened with them.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .data import Item, hash_values
from .models import Checkpoint, LanguageModel
from .models.checkpoint import hash_files, list_model_files
from .records import Record, Row

LEGACY_GRADING = (  # 0.3.1 did not save a policy's grading.
    "the grading of uqnb 0.3.1, which is lenient unless it was set to exact: “30 days” passes for “7 days”"
)
MIGRATED_KEY_FIELDS = ("content", "equivalence", "choices", "max_new_tokens")
FUNCTION_DIGEST = re.compile(r"^(function \S+) [0-9a-f]{12}$")  # 0.4.0's digest changed with the Python version.


def migrate_policy(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a saved policy in the current format."""
    fields = _strip_function_digest(fields, "grading")
    if fields.get("grading") is None:
        fields["grading"] = LEGACY_GRADING
    if isinstance(fields.get("fitted_to"), dict):
        fields["fitted_to"] = _strip_function_digest(fields["fitted_to"], "equivalence")
    return fields


def migrate_policy_settings(
    fitted_to: dict[str, Any] | None, model: Checkpoint | LanguageModel
) -> dict[str, Any] | None:
    """Return a policy's `fitted_to` with the current key of `model`, if it holds the legacy key of that model."""
    if not fitted_to:
        return fitted_to
    # 0.3.1 saved no name for a user's own back end.
    return {"model": model.get_record_key()["model"]} | _migrate_content_hash(fitted_to, model)


def migrate_record(
    record: Record,
    model: Checkpoint | LanguageModel,
    items: Sequence[Item],
    file_items: Sequence[Item],
    is_stale: Callable[[Row], bool],
) -> None:
    """Bring the rows that the store holds under a legacy key or id into `record`.

    `items` are the user's questions, or empty for a benchmark, whose row ids never changed. `file_items` are all
    the questions of their file. No row is deleted, and an interrupted migration is completed by the next call.
    """
    for source in record.find_related_records(*MIGRATED_KEY_FIELDS):
        manifest = source.read_manifest() or {"runs": []}
        is_0_3 = any(re.match(r"0\.[0-3]\.", run.get("versions", {}).get("uqnb", "")) for run in manifest["runs"])
        current_ids = {_compute_legacy_id(record.key, item): item.id for item in items} if is_0_3 else {}
        source_key = _migrate_content_hash(_strip_function_digest(source.key, "equivalence"), model)
        if source.key == record.key:
            _rename_rows(record, current_ids)
        elif source_key == record.key or (is_0_3 and source_key == _get_legacy_task_key(record.key, file_items)):
            rows = [row | {"id": current_ids.get(row["id"], row["id"])} for row in source.read_table().to_pylist()]
            item_ids = {item.id for item in items}
            _copy_rows(source, record, [row for row in rows if not items or row["id"] in item_ids], is_stale)


def migrate_server_record(record: Record, weights: str) -> None:
    """Assign a record of 0.4.0, which has no fingerprint of its server, to the first server that opens it."""
    if record.matches_model("", {}):
        record.assign_weights(weights)
        warnings.warn(
            f"{record.directory} is from uqnb 0.4.0, and now belongs to this server. If it holds another model's "
            "responses, or blank ones from a server failure, delete it to measure it again.",
            stacklevel=2,
        )


def _rename_rows(record: Record, current_ids: Mapping[str, str]) -> None:
    """Rename the rows whose id is a key of `current_ids`, unless the new id is already in use."""
    stored_ids = set(record.read_rows()["id"]) if current_ids else set()
    legacy_ids = {new: old for old, new in current_ids.items() if old in stored_ids and new not in stored_ids}
    if legacy_ids:
        record.merge_parts(renamed_ids={old: new for new, old in legacy_ids.items()})


def _copy_rows(source: Record, target: Record, rows: list[Row], is_stale: Callable[[Row], bool]) -> None:
    """Append those of `rows` that `target` lacks, after the runs and grades that belong to them."""
    manifest = source.read_manifest()
    if not manifest or not all(target.matches_model(manifest["weights"], run) for run in manifest["runs"]):
        return
    valid_ids = {row["id"] for row in target.read_table().to_pylist() if not is_stale(row)}
    if not (rows := [row for row in rows if row["id"] not in valid_ids and not is_stale(row)]):
        return
    legacy_fields = {name: value for name, value in source.key.items() if value != target.key.get(name)}
    for run in manifest["runs"]:
        target.register_run(manifest["weights"], run | {"migrated_from": legacy_fields})
    for path in source.directory.glob("grades/*.parquet"):
        grades = source.read_grades(path.stem)
        if len(grades := grades[grades["id"].isin([row["id"] for row in rows])]):
            target.save_grades(path.stem, grades)
    target.append_rows(rows)
    target.merge_parts()


def _strip_function_digest(fields: dict[str, Any], name: str) -> dict[str, Any]:
    label = fields.get(name)
    return fields | ({name: FUNCTION_DIGEST.sub(r"\1", label)} if isinstance(label, str) else {})


def _migrate_content_hash(key: dict[str, Any], model: Checkpoint | LanguageModel) -> dict[str, Any]:
    """Replace the hash that 0.3.1 gave the model's directory, which covered every JSON file except policies."""
    directory = model.directory if isinstance(model, Checkpoint) else model.source_directory
    if not directory or key.get("content") in (None, content := model.get_record_key().get("content")):
        return key
    model_files = list_model_files(directory)
    json_files = set()
    for path in filter(Path.is_file, directory.glob("*.json")):
        with path.open("rb") as stream:
            if b'"target_error":' not in stream.read(200):
                json_files.add(path)
    # The directory of a loaded model may have been overwritten since, so both hashes must match.
    is_same_model = (hash_files(model_files), hash_files(model_files | json_files)) == (content, key["content"])
    return key | {"content": content} if is_same_model else key


def _get_legacy_task_key(key: dict[str, Any], file_items: Sequence[Item]) -> dict[str, Any]:
    """Return the key of 0.3.1's `evaluate`, which held the file's shared choices and a limit for its longest answer."""
    if key["kind"] != "metrics" or not file_items:
        return key
    choice_lists = {item.choices for item in file_items}
    shared_choices = list(choice_lists.pop()) if len(choice_lists) == 1 else []
    max_bytes = max(len(text.encode()) for item in file_items for text in (*item.answers, *item.choices))
    return key | {
        "choices": key["choices"] or shared_choices,
        "max_new_tokens": key["max_new_tokens"] or 2 ** (max_bytes + 7).bit_length(),
    }


def _compute_legacy_id(key: dict[str, Any], item: Item) -> str:
    """Return the row id that 0.3.1 gave `item`, which covered all of its gold answers."""
    if key["kind"] == "samples":
        return hash_values(item.question, item.answers)
    if key["kind"] == "metrics":
        return hash_values(item.question, item.answers, item.passage, item.choices, *filter(None, [item.solution]))
    return item.id
