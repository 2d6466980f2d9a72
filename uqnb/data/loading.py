"""Load any source of questions into a validated dataset."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from os import PathLike
from os.path import lexists
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import pandas as pd

from .. import workspace
from ..errors import InputError, require_count
from ..escape import excerpt
from . import readers
from .benchmarks import BENCHMARKS, Benchmark, BenchmarkSubset, Dataset, get_benchmark
from .choices import CHOICE_HEADER, CHOICES_COLUMNS, attach_choices, find_choices, parse_choices
from .dataset import Item, UserDataset
from .fields import (
    LIST_SEPARATOR,
    LIST_TYPES,
    FieldSpec,
    deserialize_list,
    flatten_cell,
    format_cell,
    get_nested_field,
    validate_cell,
)

type Questions = str | PathLike[str] | Iterable[Any] | pd.DataFrame | Benchmark | Dataset
type SourceRows = dict[str, dict[str, Any]]  # By location.
# When an answer cell's text is parsed as a list. "strict" is "unambiguous" with an error for an ambiguous cell.
type ListMode = Literal["never", "always", "unambiguous", "strict"]

PASSAGE_COLUMNS = ("passage", "passages", "context")
# These may hold a number or a label instead, so they are passages only if a cell has MIN_PASSAGE_LENGTH characters.
POSSIBLE_PASSAGE_COLUMNS = ("contexts", "paragraph", "paragraphs")
MIN_PASSAGE_LENGTH = 20
LONG_TEXT_LENGTH = 200  # An unused column with this mean length, in characters, may be the passage.
# Columns with these names hold the answer or a model's output, which the model must not be shown.
OUTPUT_HEADER = re.compile("answer|solution|explanation|rationale|reasoning|response|generation|sample|completion")


def load_dataset(
    questions: Questions, field_spec: FieldSpec | None = None, max_stream_rows: int | None = None
) -> Dataset:
    """Load a benchmark, a file, a Hub dataset, Python objects or a single question.

    `max_stream_rows` limits the rows taken from a `datasets.IterableDataset`. Every other source is read in full.
    """
    if isinstance(questions, Dataset):
        return questions
    if isinstance(questions, Benchmark) or (isinstance(questions, str) and _is_benchmark_name(questions)):
        return BenchmarkSubset(get_benchmark(questions))
    if max_stream_rows is not None:
        require_count("n", max_stream_rows)
    field_spec = field_spec or FieldSpec()
    table = _read_table(questions, field_spec, max_stream_rows)
    if not table.rows:
        raise InputError(f"There are no questions in {table.title}.")
    return UserDataset(tuple(_build_items(table, field_spec)), table.title)


def _is_benchmark_name(text: str) -> bool:
    """Return whether `text` is meant as a benchmark's name: it is one, or it is a single word and not a path."""
    return text in BENCHMARKS or bool(
        re.fullmatch(r"[\w-]+", text, re.ASCII) and not lexists(workspace.resolve_path(text))
    )


def _read_table(source: Any, field_spec: FieldSpec, max_stream_rows: int | None) -> readers.Table:
    """Read `source`. A string that resembles neither a path nor a Hub address is a question."""
    if isinstance(source, str):
        is_path = lexists(workspace.resolve_path(source)) or readers.get_extension(source) in readers.READERS
        if not is_path and readers.HUB_ADDRESS.fullmatch(source):
            return readers.read_hub_dataset(source, field_spec)
        source = Path(source) if is_path or re.fullmatch(r"\S+\.\w+", source) else [source]
    if isinstance(source, PathLike):
        return readers.read_file(workspace.file(source), field_spec)
    return readers.read_objects(source, field_spec, max_stream_rows)


def _build_items(table: readers.Table, field_spec: FieldSpec) -> list[Item]:
    get_column_name = cache(field_spec.get_column_name)
    rows = {location: _rename_columns(row, location, get_column_name) for location, row in table.rows.items()}
    _resolve_field_columns(rows, field_spec)
    passage_columns = _find_passage_columns(rows, field_spec)
    shared_choices = parse_choices(field_spec.choices, "choices")
    row_choices = [shared_choices or find_choices(_lowercase_keys(row), location) for location, row in rows.items()]
    has_choices = any(row_choices)
    list_mode = _choose_list_mode(table, field_spec, has_choices)
    items = [_build_item(row, location, field_spec, passage_columns, list_mode) for location, row in rows.items()]
    if has_choices:
        return attach_choices(items, row_choices, field_spec.answer_format)
    _validate_open_answers(items, field_spec, table.has_list_type)
    return items


def _build_item(
    row: dict[str, Any], location: str, field_spec: FieldSpec, passage_columns: list[str], list_mode: ListMode
) -> Item:
    question, cells = _parse_question(row, location), _lowercase_keys(row)
    passage = _parse_passage(next((cells[name] for name in passage_columns if name in cells), None), location)
    answer, solution = cells.get("answer", cells.get("answerkey")), ""
    if field_spec.answer_after and isinstance(answer, str) and answer.strip():
        solution, marker, answer = answer.rpartition(field_spec.answer_after)
        if not marker:
            raise InputError(f"{location}: the answer does not contain answer_after, {field_spec.answer_after!r}.")
    if field_spec.answer_separator and isinstance(answer, str):
        answer = answer.split(field_spec.answer_separator)
    elif list_mode != "never" and isinstance(answer, str):
        answer = _deserialize_answers(answer.strip(), location, list_mode)
    answers = tuple(filter(None, flatten_cell(answer, location)))
    return Item(question, answers, passage, solution=solution.strip(), location=location, source_row=row)


# Columns


def _lowercase_keys(row: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): cell for name, cell in row.items()}


def _rename_columns(row: dict[str, Any], location: str, get_column_name: Callable[[str], str]) -> dict[str, Any]:
    """Validate `row`, and rename its keys. Two keys for one field, such as `answer` and `answers`, must agree."""
    validate_cell(row, location)
    renamed: dict[str, Any] = {}
    for header, cell in row.items():
        name = get_column_name(header)
        if name in renamed:
            previous, current = (set(flatten_cell(value, location)) - {""} for value in (renamed[name], cell))
            if previous and current and previous != current:
                raise InputError(
                    f"{location}: {header!r} and another key both give the {name}, and they disagree. "
                    f"Choose one, as in --column {name}={header}."
                )
            cell = cell if current else renamed[name]
        renamed[name] = cell
    return renamed


def _resolve_field_columns(rows: SourceRows, field_spec: FieldSpec) -> None:
    """Add a column for each field that is mapped to a nested one, such as answers.text, and require the others."""
    headers = list(dict.fromkeys(header for row in rows.values() for header in row))
    for field_name, header in ({"question": "question"} | field_spec.field_mapping).items():
        column, *path = header.split(".")
        if field_name == column == "question" and "question" not in headers and "messages" in headers:
            column = "messages"
        if field_name not in headers and (path or column == "messages"):
            for row in rows.values():
                row[field_name] = get_nested_field(row.get(field_spec.get_column_name(column)), path)
        has_values = any(row.get(field_name) is not None for row in rows.values())
        if header and not has_values and not (field_name == "question" and field_name in headers):
            raise InputError(
                f"{next(iter(rows))}: there is no {header!r} column, only {excerpt(', '.join(headers), 200)}. "
                f"Name the one to use (--column {field_name}=HEADER)."
            )


def _find_passage_columns(rows: SourceRows, field_spec: FieldSpec) -> list[str]:
    """Return the lower-case names that may hold a row's passage, by priority. Reject other long text columns."""
    if "passage" in field_spec.field_mapping:
        return ["passage"]
    lengths: dict[str, list[int]] = {}
    for row in rows.values():
        for name, cell in row.items():
            if length := _count_characters(cell):
                lengths.setdefault(name.lower(), []).append(length)
    names = [
        *PASSAGE_COLUMNS,
        *(name for name in POSSIBLE_PASSAGE_COLUMNS if max(lengths.get(name, [0])) >= MIN_PASSAGE_LENGTH),
    ]
    passage_column = next((name for name in names if name in lengths), "")
    used_columns = {"question", "question_given", "messages", "answer", "answer_given", passage_column}
    for name, values in lengths.items():
        if name in (*used_columns, *CHOICES_COLUMNS) or CHOICE_HEADER.fullmatch(name):
            continue
        if fmean(values) >= LONG_TEXT_LENGTH and not _is_part_of_question(rows, name):
            message = (
                f"The column {name!r} holds long text that the model would not be shown. If it is the passage, give "
                f"--column passage={name}. If not, give --column passage={passage_column}."
            )
            if not OUTPUT_HEADER.search(name):
                raise InputError(message)
            warnings.warn(message, stacklevel=2)
    return names


def _is_part_of_question(rows: SourceRows, name: str) -> bool:
    """Return whether every question contains its row's text in the column `name`, as with HellaSwag's ctx_a."""
    return all(str(row.get(name, "")) in str(row.get("question")) for row in map(_lowercase_keys, rows.values()))


def _count_characters(cell: Any) -> int:
    if isinstance(cell, Mapping):
        return _count_characters(list(cell.values()))
    if isinstance(cell, LIST_TYPES):
        return sum(map(_count_characters, cell))
    return len(cell) if isinstance(cell, str) else 0


# Cells


def _parse_question(row: dict[str, Any], location: str) -> str:
    """Return the question's text. If it is nested in an object or a message, store the text in `row` too."""
    match row.get("question"):
        case {"stem": stem} as question_object:  # As in ARC and CommonsenseQA.
            row |= {"question": stem, "question_given": question_object}
        case [{"role": "user", "content": content}]:
            row["question"] = content
        case [{"role": _}, *_]:
            raise InputError(
                f"{location}: the messages must be a single user turn. Put that turn in a question column."
            )
    if not isinstance(row.get("question"), str) or not row["question"].strip():
        raise InputError(f"{location}: the question is empty, or not text.")
    return format_cell(row["question"])


def _parse_passage(cell: Any, location: str) -> str:
    objects = [value for value in (cell if isinstance(cell, LIST_TYPES) else [cell]) if isinstance(value, Mapping)]
    if any("text" not in value for value in objects):
        raise InputError(
            f"{location}: the passage is an object. Name its field, as in --column passage=HEADER.FIELD, "
            "or use no passage with --column passage=."
        )
    return format_cell("\n".join(flatten_cell(cell, location)))


def _choose_list_mode(table: readers.Table, field_spec: FieldSpec, has_choices: bool) -> ListMode:
    if table.has_list_type:
        return "never"
    if has_choices or field_spec.answer_format == "text":
        return "unambiguous"
    headers = [header for header in next(iter(table.rows.values())) if field_spec.get_column_name(header) == "answer"]
    return "always" if any(str(header).strip().lower().endswith("answers") for header in headers) else "strict"


def _deserialize_answers(text: str, location: str, list_mode: ListMode) -> Any:
    """Parse an answer cell in a format without lists. `[1, 2, 3]`, `ls | wc -l` and `|x|` are ambiguous."""
    value, parts = deserialize_list(text, location), LIST_SEPARATOR.split(text)
    has_ambiguous_pipe = value == parts and any(not part or part != part.rstrip() for part in parts[:-1])
    is_unquoted_array = value != parts and "," in text and not re.search("['\"]", text)
    if list_mode == "always" or not (has_ambiguous_pipe or is_unquoted_array):
        return value
    if list_mode == "strict":
        raise InputError(
            f"{location}: {text[:60]!r} may be one answer or several. If it is one, give --answer-format text. "
            "If several, head the column 'answers', or write them as a|b."
        )
    return text


def _validate_open_answers(items: Sequence[Item], field_spec: FieldSpec, has_list_type: bool) -> None:
    """Reject gold answers that no correct response could match, so that a perfect model never silently scores 0."""
    if field_spec.answer_format == "text":
        return
    answers = [answer for item in items for answer in item.answers]
    letter_pattern = r"\(?[A-Ha-h][).]?" if len(answers) > 2 else r"\(?[A-H][).]?"  # One or two may be variables.
    if field_spec.answer_format or (answers and all(re.fullmatch(letter_pattern, answer) for answer in answers)):
        raise InputError(
            f"{items[0].location}: the answers seem to identify choices, but no column holds any. Name it "
            "(--column choices=HEADER), list them (--choice), or give --answer-format text if the answers are literal."
        )

    def find_answer(pattern: str) -> str:
        """Describe the first answer that matches `pattern`, with its location."""
        matches = (
            f"{item.location}: {text[:60]!r}" for item in items for text in item.answers if re.search(pattern, text)
        )
        return next(matches, "")

    if match := find_answer(r"(?m)\S\s+#### "):
        raise InputError(f"{match} is a solution that ends in the answer. Give --answer-after '####'.")
    if not has_list_type and not field_spec.answer_separator and (match := find_answer(r"\w\.?; +\w")):
        raise InputError(
            f"{match} may be several answers. If so, give --answer-separator ';'. If not, give --answer-format text."
        )
    if (comma_match := find_answer(r"^-?\d+,\d\d?$")) and (match := find_answer(r"^-?[1-9]\d{0,2}[.,]\d{3}$")):
        raise InputError(
            f"{comma_match} may be a list, or have a decimal comma, which would make {match} ambiguous. For a list, "
            "give --answer-format text. For a decimal comma, write the second without a thousands separator, "
            "or with a fourth decimal."
        )
    if has_list_type and not field_spec.answer_separator and (match := find_answer(r"^[^(|]+(\|[^)|]+)+$")):
        warnings.warn(
            f"{match} is read as one answer. For several, use a list or --answer-separator '|'.", stacklevel=2
        )
