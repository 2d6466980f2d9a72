"""Which column holds each field of an item, and how a cell is parsed into text."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ..errors import InputError, create_unknown_name_error

FIELD_NAMES = ("question", "answer", "choices", "passage")
ANSWER_FORMATS = {
    "text": "a choice's text",
    "letter": "a choice's letter",
    "index0": "a choice's number, counted from 0",
    "index1": "a choice's number, counted from 1",
}
LIST_TYPES = (list, tuple, set, np.ndarray)
MAX_NESTING_DEPTH = 20
STRING_LITERAL = r"'(?:[^'\\\n]|\\.)*'" + r'|"(?:[^"\\\n]|\\.)*"'
LIST_SEPARATOR = re.compile(r"\|(?![^(|]*\))")  # A pipe, unless it is in parentheses, as in P(A|B).


@dataclass(frozen=True)
class FieldSpec:
    """How to read a user's questions. Each field is an option of `ask`, `calibrate` and `evaluate`."""

    columns: Mapping[str, str] | Sequence[str] = ()  # {"question": "prompt"} or, from a command, ["question=prompt"].
    choices: str | Sequence[str] = ()  # The choices of every item.
    header: str | Sequence[str] = ()  # The column names, for a file without a header row.
    rows_in: str = ""  # The path of nested JSON lists that hold the questions, such as "data.paragraphs.qas".
    answer_format: str = ""  # How an answer identifies its choice: a key of ANSWER_FORMATS.
    answer_separator: str = ""  # Separates the answers in one cell.
    answer_after: str = ""  # The marker between a solution and its answer, such as "####".
    encoding: str = ""  # The encoding of a text file. By default, it is detected.

    def __post_init__(self) -> None:
        if self.answer_format and self.answer_format not in ANSWER_FORMATS:
            raise create_unknown_name_error("answer_format", self.answer_format, ANSWER_FORMATS)
        for field_name, header in self.field_mapping.items():
            if not header and field_name != "passage":  # "passage=" means that no column is the passage.
                raise InputError(f"columns must be FIELD=HEADER, such as question=prompt, got {field_name!r}.")
            if field_name not in FIELD_NAMES:
                raise create_unknown_name_error("field in columns", field_name, FIELD_NAMES)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build the spec from a function's remaining keyword arguments. Raise InputError for an unknown one."""
        option_names = [option.name for option in fields(cls)]
        for name in options:
            if name not in option_names:
                raise create_unknown_name_error("option", name, option_names)
        return cls(**{name: value for name, value in options.items() if value is not None})

    @classmethod
    def from_known_options(cls, options: Mapping[str, Any]) -> Self:
        """Build the spec from keyword arguments, ignoring those that are not its fields."""
        return cls.from_options({option.name: options.get(option.name) for option in fields(cls)})

    @cached_property
    def field_mapping(self) -> dict[str, str]:
        """The header of each field that `columns` names."""
        if isinstance(self.columns, Mapping):
            pairs = list(self.columns.items())
        else:
            assignments = [self.columns] if isinstance(self.columns, str) else self.columns
            pairs = [assignment.partition("=")[::2] for assignment in assignments]
        return {field_name.strip().lower(): str(header or "").strip() for field_name, header in pairs}

    @property
    def header_row(self) -> list[str]:
        return self.header.split(",") if isinstance(self.header, str) and self.header else list(self.header)

    def get_column_name(self, header: object) -> str:
        """Map a header to its field's name, ignoring case, whitespace and a plural. Other headers are unchanged.

        A header gains the suffix "_given" if it names a field that `columns` maps to another header.
        """
        text = str(header).strip()
        normalized = " ".join(text.casefold().split())
        for field_name, field_header in self.field_mapping.items():
            if field_header and normalized == field_header.casefold():
                return field_name
        if (singular := normalized.removesuffix("s")) in ("question", "answer"):
            return f"{singular}_given" if singular in self.field_mapping else singular
        return f"{text}_given" if normalized in self.field_mapping else text


def validate_cell(cell: Any, location: str, depth: int = 0) -> None:
    """Raise InputError for a value that could not be tokenized or written to an output file."""
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"{location}: a value is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it.")
    if isinstance(cell, str | int):
        try:
            str(cell).encode()
        except ValueError as error:  # A lone surrogate, or an integer above Python's digit limit.
            raise InputError(f"{location}: a value is not valid text ({error}). Correct or remove it.") from error
    elif isinstance(cell, Mapping | list | tuple):
        for element in [*cell, *cell.values()] if isinstance(cell, Mapping) else cell:
            validate_cell(element, location, depth + 1)


def format_cell(cell: Any) -> str:
    """Return a scalar as text, without the invisible differences that change its tokenization."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.replace("\xa0", " ").replace("\r\n", "\n")).strip()
    if cell is None or pd.isna(cell):
        return ""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


def flatten_cell(cell: Any, location: str) -> list[str]:
    """Return every text in a scalar or in nested lists, including empty ones. An object gives its `text` field."""
    if isinstance(cell, Mapping):
        if "text" not in cell:
            raise InputError(
                f"{location}: answers and choices must be text or a list, not an object with "
                f"{', '.join(map(str, cell))[:200]}. Name its field, as in --column answer=HEADER.FIELD."
            )
        return flatten_cell(cell["text"], location)
    if isinstance(cell, LIST_TYPES):
        return [text for element in cell for text in flatten_cell(element, location)]
    return [format_cell(cell)]


def deserialize_list(cell: Any, location: str) -> Any:
    """Parse a list that was written as text: as JSON, as pandas writes one, or with | between its elements."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    value: Any = LIST_SEPARATOR.split(cell)
    try:
        if re.match(r"""\[?\{'\w+':""", text):
            value = ast.literal_eval(text)
        elif text.startswith(("[", '{"')):
            try:
                value = json.loads(text, parse_int=str, parse_float=str)
            except ValueError:
                if re.fullmatch(rf"\[(?:(?:{STRING_LITERAL})[,\s]*)+\]", text):  # numpy writes no commas.
                    value = [ast.literal_eval(literal) for literal in re.findall(STRING_LITERAL, text)]
    except (ValueError, SyntaxError, RecursionError) as error:
        raise InputError(f"{location}: cannot parse {text[:60]!r} as a list or an object. Write it as JSON.") from error
    validate_cell(value, location)
    return value


def parse_list(cell: Any, location: str) -> list[str]:
    """Return the non-empty elements of a list, or of one that was written as text."""
    return list(filter(None, flatten_cell(deserialize_list(cell, location), location)))


def get_nested_field(cell: Any, path: list[str]) -> Any:
    """Return the field at `path` of an object, or of each object in a list. Return None if there is none."""
    if not path:
        return cell
    if isinstance(cell, LIST_TYPES):
        return [value for element in cell if (value := get_nested_field(element, path)) is not None] or None
    return get_nested_field(cell.get(path[0]), path[1:]) if isinstance(cell, Mapping) else None
