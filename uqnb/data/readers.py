"""Read a file, a Hub dataset or Python objects into rows, each with its location for error messages."""

import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import chardet
import pandas as pd
import pyarrow.parquet as pq
lazy import datasets
lazy import openpyxl
lazy import xlfmt

from ..errors import InputError
from ..escape import unescape_formula
from .benchmarks import summarize_error
from .fields import LIST_TYPES, FieldSpec

MAX_BYTES, MAX_ROWS = 10**9, 10**6
MAX_TITLE_ROWS = 100  # The header must be within this many rows of the top.
# The candidates for detection: Unicode, and the Windows code pages.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp874", "cp932", "gb18030", "cp949", "big5hkscs"]
ENCODINGS += [f"cp{page}" for page in range(1250, 1259)]
MIN_CONFIDENCE_RATIO = 3  # of a detected encoding, over any other that gives different text
# OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT. SPLIT may have a slice, as in test[:100].
HUB_ADDRESS = re.compile(r"[A-Za-z][\w-]*/[\w.-]+|[\w.-]+/[\w.-]+(:[\w.+-]+){1,2}(\[[-\d:%]+\])?", re.ASCII)
# A field that continues after its closing quote, as in `"Hamlet" is by whom?`. Only an unquoted TSV has one.
LITERAL_QUOTES = re.compile(r'(?:^|\t)"[^"\t\n]+" *[^"\s]')
QUOTED_WORD = re.compile(r"'[^'\s]+'")  # As in `'-ing' marks which form?`.
OUTPUT_COLUMNS = {"response", "generation"}  # Every CSV of questions that uqnb writes has one.

type LocatedRows = Iterator[tuple[str, dict[str, Any]]]  # Pairs such as ("line 3", cells by header).


class Table(NamedTuple):
    rows: dict[str, dict[str, Any]]  # By location.
    has_list_type: bool  # Whether the format has lists. If not, a cell may hold a list as text.
    title: str


def _require_row_limit(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise InputError(f"There are more than {MAX_ROWS:,} rows, which is the limit. Split them.")


# Python objects and the Hub


def read_objects(source: Any, field_spec: FieldSpec, max_stream_rows: int | None = None) -> Table:
    """Read a DataFrame, a mapping of columns, a `datasets` dataset, or an iterable of questions or mappings."""
    has_list_type = True
    if isinstance(source, Mapping | pd.DataFrame):
        source = pd.DataFrame(source).to_dict("records")
        # A DataFrame that was read from a CSV file holds its lists as text.
        has_list_type = any(isinstance(cell, LIST_TYPES) for row in source for cell in row.values())
    elif hasattr(source, "features"):
        has_list_type = source.info.builder_name != "csv"
        source = _read_hub_rows(source, max_stream_rows)
    return Table(dict(_expand_objects(_number_rows("Row", source), field_spec)), has_list_type, "your questions")


def _read_hub_rows(dataset: Any, max_stream_rows: int | None) -> list[dict[str, Any]]:
    """Return the rows of a Dataset or an IterableDataset, with class labels as their names."""
    if isinstance(dataset, datasets.IterableDataset):
        rows = list(islice(dataset, max_stream_rows or MAX_ROWS + 1))
        _require_row_limit(len(rows))
    else:
        _require_row_limit(len(dataset))
        rows = dataset.to_list()
    for column, feature in (dataset.features or {}).items():
        if label_names := getattr(feature, "names", None):
            for row in rows:
                row[column] = label_names[row[column]] if row[column] is not None and row[column] >= 0 else None
    return rows


def read_hub_dataset(address: str, field_spec: FieldSpec) -> Table:
    name, *parts = re.split(r":(?![^\[]*\])", address)
    config = parts[0] if len(parts) == 2 else None
    try:
        splits = parts[-1:] or datasets.get_dataset_split_names(name)
        dataset = _download_split(name, config, splits[0]) if len(splits) == 1 else None
    except Exception as error:  # Each layer of a download raises its own exception types.
        raise InputError(
            f"{address} is not a local file, and cannot be loaded from the Hub ({summarize_error(error)}). "
            "Check the name and the network. A Hub dataset is written OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT."
        ) from error
    if dataset is None:
        raise InputError(f"{name} has the splits {', '.join(map(str, splits))}. Choose one, as in {name}:{splits[-1]}.")
    return read_objects(dataset, field_spec)._replace(title=address)


def _download_split(name: str, config: str | None, split: str) -> Any:
    """Load a split. Parse CSV files again as strings, since type inference turns "007" into 7 and "None" into null."""
    dataset = datasets.load_dataset(name, config, split=split)
    if dataset.info.builder_name != "csv":
        return dataset
    features = datasets.Features(
        (column, feature if isinstance(feature, datasets.ClassLabel) else datasets.Value("string"))
        for column, feature in dataset.features.items()
    )
    return datasets.load_dataset(name, config, split=split, features=features, keep_default_na=False, na_values=[""])


def _number_rows(unit: str, values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{unit} {number}", value) for number, value in enumerate(values, 1))


def _expand_objects(values: Iterable[tuple[str, Any]], field_spec: FieldSpec) -> LocatedRows:
    """Yield the rows in each value, following `rows_in`. A value that is not an object is a question."""
    path = field_spec.rows_in.split(".") if field_spec.rows_in else []
    for location, value in values:
        for row_location, row in _flatten_nested_lists(location, value, path):
            yield row_location, dict(row) if isinstance(row, Mapping) else {"question": row}


def _flatten_nested_lists(location: str, value: Any, path: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield the objects at `path`, each with its ancestors' fields, so that SQuAD's questions get their context."""
    if not path:
        yield location, value
        return
    if not isinstance(value, Mapping) or not isinstance(value.get(path[0]), list):
        raise InputError(f"{location} has no list named {path[0]!r}. Check --rows-in.")
    parent_fields = {key: cell for key, cell in value.items() if key != path[0]}
    for child_location, child in _number_rows(f"{location}, {path[0]}", value[path[0]]):
        row = parent_fields | dict(child) if isinstance(child, Mapping) else child
        yield from _flatten_nested_lists(child_location, row, path[1:])


# Files


def get_extension(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, field_spec: FieldSpec) -> Table:
    extension = get_extension(path.name)
    if extension not in READERS:
        raise InputError(f"{path}: a file of questions must end in one of {', '.join(READERS)}, and may add .gz.")
    try:
        content = _read_bytes(path)
        source = io.BytesIO(content) if extension in (".xlsx", ".parquet") else _decode_text(content, field_spec)
        rows = {
            f"{path}, {location}": row for location, row in islice(READERS[extension](source, field_spec), MAX_ROWS + 1)
        }
        _require_row_limit(len(rows))
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Give the file's encoding, as in --encoding cp1250.") from error
    except (OSError, EOFError, ValueError, LookupError, RecursionError, BadZipFile) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return Table(rows, extension in (".json", ".jsonl", ".parquet"), path.name)


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size <= MAX_BYTES:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) <= MAX_BYTES:
            return content
    raise InputError("it is over the limit of 1 GB. Split it.")


def _decode_text(content: bytes, field_spec: FieldSpec) -> str:
    """Decode `content` with universal newlines."""
    encoding = field_spec.encoding or _detect_encoding(content)
    return io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")


def _detect_encoding(content: bytes) -> str:
    """Return the most likely encoding. Raise UnicodeError if one that is nearly as likely gives other text."""
    results = chardet.detect_all(content, True, max_bytes=len(content) + 1, include_encodings=ENCODINGS)
    min_confidence = results[0]["confidence"] / MIN_CONFIDENCE_RATIO
    encodings = [name for result in results if (name := result["encoding"]) and result["confidence"] >= min_confidence]
    if not encodings:
        raise UnicodeError("it is not text in any known encoding")
    if len(encodings) > 1 and len({content.decode(encoding, "replace") for encoding in encodings}) > 1:
        raise UnicodeError(f"it is not Unicode, and may be {' or '.join(encodings[:3])}, which give different text")
    return encodings[0]


def _is_header(cells: list[str], field_spec: FieldSpec) -> bool:
    return "question" in map(field_spec.get_column_name, cells)


def _read_below_header(rows: Iterable[tuple[str, list[str]]], field_spec: FieldSpec) -> LocatedRows:
    """Yield the non-empty rows below the header: `field_spec.header`, or else the first row with a question column."""
    filled_rows = ((location, cells) for location, cells in rows if "".join(cells).strip() not in ("", "```"))
    top_rows = (cells for _, cells in islice(filled_rows, MAX_TITLE_ROWS))
    header = field_spec.header_row or next((cells for cells in top_rows if _is_header(cells, field_spec)), [])
    if not header:
        raise InputError(
            f"there is no column headed {field_spec.field_mapping.get('question', 'question')!r}. Name the column "
            "(--column question=HEADER) or, if there is no header row, give one (--header question,answer). "
            "A plain list can be saved as .txt."
        )
    names = list(map(field_spec.get_column_name, header))
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"two columns are headed {duplicates[0]!r}. Rename one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    for location, cells in filled_rows:
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{location} has more cells than the header. Name every column, and quote text that has the separator."
            )
        # Concatenated files repeat their header. Comparing the first cell is a fast filter.
        if (
            cells[0].strip().lower() != header[0].strip().lower()
            or list(map(field_spec.get_column_name, cells)) != names
        ):
            yield (
                location,
                {name: cell for name, cell in zip(header, cells + [""] * width, strict=False) if name.strip()},
            )


def _read_delimited(text: str, field_spec: FieldSpec) -> LocatedRows:
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(MAX_BYTES)

    def score_delimiter(delimiter: str) -> int:
        """Return the header's width or, if `header` is given, minus the first row's deviation from its width."""
        if field_spec.header_row:
            first_row = next(csv.reader(filter(str.strip, lines), delimiter=delimiter, skipinitialspace=True), [])
            return -abs(len(first_row) - len(field_spec.header_row))
        rows = (next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)) for line in lines)
        return next((len(cells) for cells in islice(rows, MAX_TITLE_ROWS) if _is_header(cells, field_spec)), 0)

    delimiter = max("\t,;|", key=score_delimiter)  # With one column, the tab wins, so commas stay in the question.
    is_unquoted = delimiter == "\t" and any(map(LITERAL_QUOTES.search, lines))
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=None if is_unquoted else '"', skipinitialspace=True, strict=True
    )
    try:
        for location, row in _read_below_header(((f"line {reader.line_num}", cells) for cells in reader), field_spec):
            yield location, _unescape_formulas(row)
    except csv.Error as error:
        raise InputError(
            f"by line {reader.line_num}, a quotation mark is unmatched or not doubled ({error})."
        ) from error


def _unescape_formulas(row: dict[str, str]) -> dict[str, str]:
    """Remove the apostrophes that escape formulas. Outside uqnb's own output, keep one that opens a quoted word."""
    is_own_output = not OUTPUT_COLUMNS.isdisjoint(row)
    return {
        unescape_formula(header): unescape_formula(cell) if is_own_output or not QUOTED_WORD.match(cell) else cell
        for header, cell in row.items()
    }


def _split_lines(text: str) -> list[tuple[str, str]]:
    lines = list(map(str.strip, text.split("\n")))
    _require_row_limit(len(lines) - lines.count(""))
    return [(location, line) for location, line in _number_rows("line", lines) if line]


def _read_plain_text(text: str, field_spec: FieldSpec) -> LocatedRows:
    """Read one question per line or, as Excel saves "Unicode Text", a tab-separated table."""
    lines = _split_lines(text)
    has_header = any(_is_header(line.split("\t"), field_spec) for _, line in lines[:MAX_TITLE_ROWS] if "\t" in line)
    is_table = has_header or field_spec.header_row or (lines and all("\t" in line for _, line in lines))
    if is_table or (lines and _is_header([lines[0][1]], field_spec)):
        return _read_delimited(text, field_spec)
    return _expand_objects(lines, field_spec)


def _read_workbook(file: io.BytesIO, field_spec: FieldSpec) -> LocatedRows:
    with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
        headers = {
            sheet.title: header for sheet in workbook.worksheets if (header := _find_sheet_header(sheet, field_spec))
        }
        if len(headers) > 1:
            raise InputError(f"the sheets {' and '.join(map(repr, headers))} each hold questions. Keep one.")
        title, header = next(iter(headers.items()), (workbook.worksheets[0].title, []))
        rows = list(_read_sheet(workbook[title]))
    # Rows that share a merged question are not separate questions, so that column is not filled.
    question_columns = [number for number, name in enumerate(header, 1) if _is_header([name], field_spec)]
    merged_ranges = openpyxl.load_workbook(file)[title].merged_cells.ranges  # Read-only mode does not expose them.
    _fill_merged_cells(rows, [cells for cells in merged_ranges if cells.min_col not in question_columns])
    return _read_below_header(_number_rows("row", rows), field_spec)


def _read_sheet(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write incorrect dimensions.
    return ([_format_workbook_cell(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows())


def _find_sheet_header(sheet: Any, field_spec: FieldSpec) -> list[str]:
    """Return the header of a sheet that holds questions, or an empty list."""
    top_rows = filter(any, islice(_read_sheet(sheet), MAX_TITLE_ROWS))
    return next(
        (
            field_spec.header_row or cells
            for cells in top_rows
            if field_spec.header_row or _is_header(cells, field_spec)
        ),
        [],
    )


def _fill_merged_cells(rows: list[list[str]], merged_ranges: Iterable[Any]) -> None:
    """Copy the value of each merged range down its first column, into the rows that are not empty."""
    for merged_range in merged_ranges:
        column = merged_range.min_col - 1
        spanned_rows = rows[merged_range.min_row - 1 : merged_range.max_row]
        for cells in filter(any, spanned_rows):
            cells += [""] * (column + 1 - len(cells))
            cells[column] = "".join(spanned_rows[0][column : column + 1])


def _format_workbook_cell(value: Any, number_format: str | None) -> str:
    """Return a cell as it is displayed (50%, 007, May 1945), unless its display would lose or obscure the value."""
    if not isinstance(value, int | float | date | time):
        return "" if value is None else str(value)
    # The section for negative numbers may show no minus sign, and padding would separate the sign from the digits.
    number_format = re.sub(r'("[^"]*"|\\.)|[_*].', r"\1", number_format or "General").partition(";")[0]
    codes = re.sub(r'"[^"]*"|\[[^\]]*\]|\\.', "", number_format).lower()
    if isinstance(value, datetime | time):
        return _format_workbook_date(value, codes)
    if not isinstance(value, bool | date) and ("0" not in codes or re.search(r"e[-+]|/", codes)):
        return f"{value:.15g}"  # General, scientific and fraction formats round to the column's width.
    return xlfmt.format_value(value, number_format).strip()


def _format_workbook_date(value: datetime | time, codes: str) -> str:
    """Return the parts that `codes` displays, with a four-digit year and in a locale-independent order."""
    date_codes = re.sub(r"h+:m+(:s+)?|m+:s+|am/pm", "", codes)
    parts = [code for code in ("d", "mmmm", "yyyy") if code[0] in date_codes]
    date_format = "yyyy-mm-dd" if len(parts) == 3 and "mmm" not in date_codes else " ".join(parts)
    value = value.replace(second=value.second if "s" in codes else 0, microsecond=0)  # Excel truncates; xlfmt rounds.
    if "h" in codes:
        date_format += f" h:mm{':ss' if value.second else ''}{' AM/PM' if 'am/pm' in codes else ''}"
    return xlfmt.format_value(value, date_format or codes).strip().removesuffix(" 0:00")


def _find_list_path(value: Any, field_spec: FieldSpec) -> list[str]:
    """Return the keys of the nested lists that appear to lead to the questions, as a suggestion for `rows_in`."""
    if not isinstance(value, dict):
        return []
    if any(_is_header([key], field_spec) and not isinstance(cell, list) for key, cell in value.items()):
        return []
    for key, cell in value.items():
        if (
            key != "messages"
            and isinstance(cell, list)
            and cell
            and (isinstance(cell[0], dict) or _is_header([key], field_spec))
        ):
            return [key, *_find_list_path(cell[0], field_spec)]
    return []


def _read_json(text: str, field_spec: FieldSpec) -> LocatedRows:
    try:
        value, end = json.JSONDecoder(parse_float=str).raw_decode(text.strip())
    except ValueError as error:
        raise InputError(f"it cannot be parsed as JSON: {error}.") from error
    if end < len(text.strip()):  # More values follow the first.
        return _read_json_lines(text, field_spec)
    if not field_spec.rows_in and (path := _find_list_path(value, field_spec)):
        raise InputError(f"it holds one object, not a list of questions. Try --rows-in {'.'.join(path)}.")
    is_keyed_by_id = isinstance(value, dict) and all(isinstance(row, dict) for row in value.values())
    if is_keyed_by_id and not _is_header(list(value), field_spec):
        return _expand_objects(((f"item {key!r}", {"id": key} | row) for key, row in value.items()), field_spec)
    return _expand_objects(_number_rows("item", value if isinstance(value, list) else [value]), field_spec)


def _read_json_lines(text: str, field_spec: FieldSpec) -> LocatedRows:
    for location, line in _split_lines(text):
        try:
            value = json.loads(line, parse_float=str)  # 1.50 keeps its digits.
        except ValueError as error:
            raise InputError(f"{location} cannot be parsed as JSON: {error}.") from error
        yield from _expand_objects([(location, value)], field_spec)


def _read_parquet(file: io.BytesIO, field_spec: FieldSpec) -> LocatedRows:
    parquet_file = pq.ParquetFile(file)
    _require_row_limit(parquet_file.metadata.num_rows)
    return _expand_objects(_number_rows("row", parquet_file.read().to_pylist()), field_spec)


READERS: dict[str, Callable[[Any, FieldSpec], LocatedRows]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".xlsx": _read_workbook,
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".parquet": _read_parquet,
    ".txt": _read_plain_text,
}
