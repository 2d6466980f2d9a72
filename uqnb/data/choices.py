"""Find each row's choices, and resolve its gold answer to one of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from ..errors import InputError
from .dataset import Item
from .fields import ANSWER_FORMATS, deserialize_list, flatten_cell, get_nested_field

CHOICES_COLUMNS = ("choices", "options", "endings")
CHOICE_HEADER = re.compile(r"([a-z])|(?:choice|option|ending)[ _]?([a-z]|\d+)")
LABEL_SEQUENCES = (list(ascii_lowercase), list(map(str, range(100))), list(map(str, range(1, 100))))


class Choice(NamedTuple):
    label: str  # Its letter, unless the file gives another label.
    text: str  # An empty choice keeps its index, so that later letters do not shift.


def find_choices(row: Mapping[str, Any], location: str) -> list[Choice]:
    """Return the choices of `row`, whose keys are lower case: from one column, the question, or a column each."""
    nested = get_nested_field([row.get("question"), row.get("question_given")], ["choices"])
    cell = next((row[name] for name in CHOICES_COLUMNS if name in row), nested and nested[0])
    return parse_choices(_collect_choice_columns(row) if cell is None else cell, location)


def parse_choices(cell: Any, location: str) -> list[Choice]:
    cell = deserialize_list(cell, location)
    labels = get_nested_field(cell, ["label"])
    if isinstance(cell, Mapping) and all(len(str(key)) == 1 for key in cell):  # {"A": "iron", "B": "tin"}
        labels, cell = list(cell), list(cell.values())
    texts = flatten_cell(cell, location)
    labels = [*ascii_uppercase, *[""] * len(texts)] if labels is None else flatten_cell(labels, location)
    return list(map(Choice, labels, texts, strict=False)) if any(texts) else []


def _collect_choice_columns(row: Mapping[str, Any]) -> list[Any]:
    """Return the cells of consecutive columns such as A, B, … or Option 1, … or choice0, …."""
    cells = {match[1] or match[2]: cell for name, cell in row.items() if (match := CHOICE_HEADER.fullmatch(name))}
    for labels in LABEL_SEQUENCES:
        count = next((index for index, label in enumerate(labels) if label not in cells), len(labels))
        if count > 1:
            return [cells[label] for label in labels[:count]]
    return []


def attach_choices(items: Sequence[Item], row_choices: Sequence[list[Choice]], answer_format: str) -> list[Item]:
    """Give each item its choices, and replace its gold answer with the text of the choice that it identifies."""
    rows = []
    for item, choices in zip(items, row_choices, strict=True):
        texts = tuple(dict.fromkeys(choice.text for choice in choices if choice.text))
        if len(texts) < 2:
            raise InputError(
                f"{item.location}: it needs two or more different choices, with | between them, got {list(texts)}."
            )
        rows.append((replace(item, choices=texts), choices))
    answered_rows = [(item, choices) for item, choices in rows if item.answers]
    gold_texts = iter(_resolve_answers(answered_rows, answer_format) if answered_rows else [])
    return [replace(item, answers=(next(gold_texts),)) if item.answers else item for item, _ in rows]


def _resolve_answer(item: Item, choices: Sequence[Choice], answer_format: str) -> str:
    """Return the text of the choice that the item's answer identifies in `answer_format`, or "" if there is none."""
    answer = "|".join(item.answers)
    if answer_format == "text":
        return answer if any(choice.text.casefold() == answer.casefold() for choice in choices) else ""
    if answer_format == "letter":
        return next((choice.text for choice in choices if choice.label.upper() == answer.strip("().").upper()), "")
    index = int(answer) - int(answer_format[-1]) if re.fullmatch(r"\d{1,9}", answer) else -1
    return choices[index].text if 0 <= index < len(choices) else ""


def _resolve_answers(rows: Sequence[tuple[Item, list[Choice]]], answer_format: str) -> list[str]:
    """Resolve every answer in one format. Numeric answers, and formats that disagree, need `answer_format`."""
    resolved = {name: [_resolve_answer(item, choices, name) for item, choices in rows] for name in ANSWER_FORMATS}
    valid_formats = [name for name, texts in resolved.items() if all(texts)]
    if answer_format in valid_formats:
        return resolved[answer_format]
    if answer_format or not valid_formats:
        closest_format = answer_format or min(resolved, key=lambda name: resolved[name].count(""))
        item, choices = rows[resolved[closest_format].index("")]
        advice = (
            "Give a choice's text in every row, or its letter, or its number with --answer-format index0 or index1."
        )
        raise InputError(
            f"{item.location}: the answer {'|'.join(item.answers)[:60]!r} is not {ANSWER_FORMATS[closest_format]}. "
            f"The choices are {[choice.text[:60] for choice in choices]}. "
            + (f"Every answer fits --answer-format {valid_formats[0]}." if valid_formats else advice)
        )
    if "letter" in valid_formats:  # Numbers that the file gives as labels are not indices.
        valid_formats = [name for name in valid_formats if not name.startswith("index")]
    distinct_results = {tuple(map(str.casefold, resolved[name])) for name in valid_formats}
    if len(distinct_results) == 1 and valid_formats[0] in ("text", "letter"):
        return resolved[valid_formats[0]]
    item = rows[0][0]
    index_formats = ["index0", "index1"] if item.answers[0].isdecimal() else []
    options = [
        f"{name} if it is {text}" for name, text in ANSWER_FORMATS.items() if name in valid_formats + index_formats
    ]
    raise InputError(
        f"{item.location}: the answer {item.answers[0]!r} is ambiguous. Give --answer-format {', or '.join(options)}."
    )
