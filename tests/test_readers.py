"""File formats, encodings, Hub datasets and Python objects as sources of rows."""

import itertools
import json
from datetime import date, datetime, time
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest

from uqnb import data, tables
from uqnb.data import readers
from uqnb.errors import InputError

ROWS = [["Who’s he, in Zürich?", "NA"], ["Code?", "007"], ["Half?", "1/2"], ["Code?", "007"]]
PLAIN_CSV = 'question,answer\n"Who’s he, in Zürich?",NA\nCode?,007\nHalf?,1/2\nCode?,007\n'
OBJECTS = [{"Question": question, "answer": answer} for question, answer in ROWS]


def load_items(source, **options):
    return data.load_dataset(source, data.FieldSpec(**options)).get_items()


def read_rows(source, **options):
    return [[item.question, *item.answers] for item in load_items(source, **options)]


def write_workbook(path, rows, number_formats=(), merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for address, number_format in number_formats:
        workbook.active[address].number_format = number_format
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save(path)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a b.csv", PLAIN_CSV),
        ("a.CSV", PLAIN_CSV.replace("\n", "\r")),
        ("a.csv", "My quiz, part 1\r\n\r\n Question ;ANSWERS;\r\n;;\r\n" + "\r\n".join(map(";".join, ROWS))),
        ("a.tsv", "question\tanswer\n" + "\n\n".join(map("\t".join, ROWS))),
        ("a.json", json.dumps(OBJECTS, ensure_ascii=False)),
        ("a.jsonl", "\n\n".join(json.dumps(row, ensure_ascii=False) for row in OBJECTS)),
    ],
)
def test_read_file_ignores_encoding_and_dialect(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_rows(tmp_path / name) == ROWS


def test_read_file_reads_parquet_text_and_single_column(tmp_path):
    pd.DataFrame(OBJECTS).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.txt").write_bytes("한국의 수도는 어디입니까?\n\nWho, me?\n".encode("cp949"))
    (tmp_path / "a.csv").write_text('question\nWho, me?\n"Who, you?"\n')
    assert read_rows(tmp_path / "a.parquet") == ROWS
    assert read_rows(tmp_path / "a.txt") == [["한국의 수도는 어디입니까?"], ["Who, me?"]]
    assert read_rows(tmp_path / "a.csv") == [["Who, me?"], ["Who, you?"]]


def test_read_workbook_skips_titles_and_other_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet()
    for row in [["Quiz"], [], ["Question", "Answer"], ["A?", 18], ["B?", True], ["C?", 0.1 + 0.2], ["D?", "007"]]:
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx") == [["A?", "18"], ["B?", "TRUE"], ["C?", "0.3"], ["D?", "007"]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer\nWhy?,x\n", "no column headed 'question'"),
        ("a.csv", "question,answer\nWhy?,x\n,y\n", "line 3: the question is empty"),
        ("a.csv", "question,answer\nWho, me?,x\n", "line 2 has more cells"),
        ("a.csv", 'question,answer\n"Who?,x\nWhy?,y\n', "quotation mark"),
        ("a.csv", "question,Question\nA?,B?\n", "two columns"),
        ("a.jsonl", '{"question": "A?"}\n{"question"\n', "line 2 cannot be parsed as JSON"),
        ("a.json", '{"data": [{"question": "A?"}]}', "--rows-in data"),
        ("a.json", '[{"prompt": "A?"}]', "no 'question' column, only prompt"),
        ("a.xlsx", "not a workbook", ""),
        ("a.parquet", "not parquet", ""),
        ("a.docx", "", "must end in"),
        ("a.txt", "Why?\n" * 6, "limit"),
        ("gone.csv", None, "No such file"),
    ],
)
def test_read_file_error_names_file_row_and_cause(tmp_path, monkeypatch, name, text, message):
    monkeypatch.setattr(readers, "MAX_ROWS", 5)
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_rows(tmp_path / name)


def test_load_dataset_rejects_file_with_only_header(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n")
    with pytest.raises(InputError, match="no questions in a.csv"):
        load_items(tmp_path / "a.csv")


def test_read_file_reads_shipped_example():
    assert read_rows(Path(__file__).parents[1] / "examples/questions.csv")[2][1:] == ["8", "eight"]


@pytest.mark.parametrize("working_directory", [".", "notebooks"])
def test_load_dataset_resolves_relative_path_from_root_or_notebooks(
    write_notebook, tmp_path, monkeypatch, working_directory
):
    (tmp_path / "top.txt").write_text("Top?")
    (tmp_path / "notebooks/beside.txt").write_text("Beside?")
    monkeypatch.chdir(tmp_path / working_directory)
    assert [read_rows(name)[0][0] for name in ("top.txt", "../top.txt", "beside.txt")] == ["Top?", "Top?", "Beside?"]
    assert read_rows("Why? " * 100) == [[("Why? " * 100).strip()]]


@pytest.mark.parametrize("answer", ["Łódź", "Dvořák"])
def test_read_file_rejects_ambiguous_code_page_unless_encoding_is_set(tmp_path, answer):
    path = tmp_path / "a.csv"
    path.write_bytes(f"question,answer\nWhich?,{answer}\n".encode("cp1250"))
    assert read_rows(path, encoding="cp1250") == [["Which?", answer]]
    with pytest.raises(InputError, match=r"may be .*1250.* --encoding"):
        read_rows(path)


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "--encoding cp1250"), ("latin-99", "unknown encoding")])
def test_read_file_rejects_incorrect_encoding(tmp_path, encoding, message):
    (tmp_path / "a.csv").write_bytes("question\nŁódź?\n".encode("cp1250"))
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "a.csv", encoding=encoding)


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.5, "0%", "50%"),
        (7, "000", "007"),
        (3.14, "0.##", "3.14"),
        (5, "[$USD] #,##0.00", "USD 5.00"),
        (2.5, "0", "3"),
        (-1234.5, "#,##0.00;[Red](#,##0.00)", "-1,234.50"),
        (123456789012345, "General", "123456789012345"),
        (12345, "0.00E+00", "12345"),
        (date(1945, 5, 1), "mmm yyyy", "May 1945"),
        (date(1945, 5, 8), "mm-dd-yy", "1945-05-08"),
        (date(1945, 5, 8), "d-mmm-yy", "8 May 1945"),
        (datetime(1945, 5, 8), "yyyy-mm-dd h:mm:ss", "1945-05-08"),
        (datetime(1945, 5, 8, 23, 1), "m/d/yy h:mm", "1945-05-08 23:01"),
        (time(15, 30), "h:mm:ss AM/PM", "3:30 PM"),
        (time(15, 30, 9), "h:mm:ss", "15:30:09"),
        (time(15, 21, 45), "h:mm", "15:21"),
        (time(0, 0), "h:mm", "0:00"),
        (-1234, '_("$"* #,##0_);_("$"* \\(#,##0\\)', "-$1,234"),
        (time(0, 3, 59), "mm:ss", "03:59"),
    ],
)
def test_read_workbook_applies_number_format(tmp_path, value, number_format, expected):
    path = write_workbook(tmp_path / "a.xlsx", [["question", "answer"], ["Q?", value]], [("B2", number_format)])
    assert read_rows(path) == [["Q?", expected]]


def test_read_workbook_copies_merged_passage_to_its_rows(tmp_path):
    rows = [["Quiz"], ["question", "passage"], ["A?", "First."], ["B?"], [], ["C?", "Second."], ["D?"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, merged_ranges=["A1:B1", "B3:B5"])
    assert [item.passage for item in load_items(path)] == ["First.", "First.", "Second.", ""]


def test_read_workbook_rejects_merged_question_with_several_answers(tmp_path):
    rows = [["question", "answer"], ["Name a metal.", "tin"], [None, "iron"]]
    with pytest.raises(InputError, match="row 3: the question is empty"):
        load_items(write_workbook(tmp_path / "a.xlsx", rows, merged_ranges=["A2:A3"]))


@pytest.mark.parametrize("question", ['"Hamlet" is by whom?', '"""Hamlet"" is by whom?"'])
def test_read_delimited_reads_tsv_with_and_without_quoting(tmp_path, question):
    (tmp_path / "a.tsv").write_text(f"question\tanswer\n{question}\tShakespeare\n")
    assert read_rows(tmp_path / "a.tsv") == [['"Hamlet" is by whom?', "Shakespeare"]]


def test_read_delimited_inverts_write_csv(tmp_path):
    rows = [["-5 + 3 = ?", "-2"], ["=A1?", "@me", "+x"], ["'-ing' marks what?", "a|b", "c"], ["-f' = ?", "ls | wc"]]
    frame = pd.DataFrame({"question": row[0], "answer": row[1:], "response": "-x"} for row in rows)
    tables.write_csv(frame, tmp_path / "a.csv")
    assert "'-5 + 3" in (tmp_path / "a.csv").read_text()
    assert read_rows(tmp_path / "a.csv") == rows


def test_read_delimited_keeps_apostrophe_of_quoted_word(tmp_path):
    (tmp_path / "a.csv").write_text("question\n'-ing' marks what?\n'Tis by whom?\n'-5 + 3 = ?\n")
    assert read_rows(tmp_path / "a.csv") == [["'-ing' marks what?"], ["'Tis by whom?"], ["-5 + 3 = ?"]]


def test_read_json_reads_object_keyed_by_id(tmp_path):
    rows = {"17": {"QUESTION": "A?", "answer": "yes"}, "23": {"QUESTION": "B?", "answer": "no"}}
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_rows(tmp_path / "a.json") == [["A?", "yes"], ["B?", "no"]]
    assert [item.source_row["id"] for item in load_items(tmp_path / "a.json")] == ["17", "23"]


def test_read_json_error_is_short_for_many_keys(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({f"id{number}": "Why?" for number in range(2000)}))
    with pytest.raises(InputError, match="no 'question' column") as error:
        load_items(tmp_path / "a.json")
    assert len(str(error.value)) < len(str(tmp_path)) + 400


def test_read_objects_reads_mapping_of_columns():
    assert read_rows({"question": ["A?", "B?"]}) == [["A?"], ["B?"]]


def test_read_objects_limits_infinite_stream():
    stream = datasets.IterableDataset.from_generator(lambda: ({"question": f"{n}?"} for n in itertools.count()))
    assert [item.question for item in data.load_dataset(stream, max_stream_rows=2).get_items()] == ["0?", "1?"]


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """Serve every Hub dataset from one local CSV file, and return the list of requests."""
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/test.csv").write_text("question,A,B,answer\nWho?,007,None,007\nWhat?,008,NA,NA\n")
    requests, load_from_directory = [], datasets.load_dataset

    def load_mock_dataset(name, config, split, **options):
        requests.append((name, config, split))
        return load_from_directory(str(tmp_path / "repository"), split=split, cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Otherwise, it reports the download count.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets, "load_dataset", load_mock_dataset)
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda name: ["test"])
    return requests


def test_read_hub_dataset_keeps_csv_cells_as_text(hub_requests):
    items = load_items("lab/set:test")
    assert [(item.choices, item.answers) for item in items] == [(("007", "None"), ("007",)), (("008", "NA"), ("NA",))]


@pytest.mark.parametrize(
    ("address", "expected_request", "row_count"),
    [
        ("lab/set:test[:1]", ("lab/set", None, "test[:1]"), 1),
        ("lab/set:easy:test[50%:]", ("lab/set", "easy", "test[50%:]"), 1),
        ("lab/set-v1.1", ("lab/set-v1.1", None, "test"), 2),
    ],
)
def test_read_hub_dataset_parses_address(hub_requests, address, expected_request, row_count):
    assert len(load_items(address)) == row_count and set(hub_requests) == {expected_request}


def test_load_dataset_reports_missing_file_without_hub_request(hub_requests):
    with pytest.raises(InputError, match="No such file"):
        load_items("lab/set.csv")
    assert not hub_requests
