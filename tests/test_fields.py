"""From rows to items: each schema is read correctly, or rejected with the option that resolves it."""

import gzip
import json
import re
import shlex
from pathlib import Path

import datasets
import pandas as pd
import pytest
from mocks import FixedResponseModel
from typer.testing import CliRunner

import uqnb
from uqnb import data
from uqnb.cli import app
from uqnb.errors import InputError

LABELLED_CHOICES = [{"label": "A", "text": "iron"}, {"label": "B", "text": "tin"}]
SQUAD = {"context": "It is tin.", "qas": [{"question": "Which?", "answers": [{"text": "tin", "answer_start": 6}]}]}
# A synthetic row in each public dataset's schema, by its file name in docs/questions.md.
PUBLIC_FILES = {
    "gsm8k/test.jsonl": json.dumps({"question": "Which?", "answer": "4 * 6 = <<4*6=24>>24\n#### 24"}),
    "squad/dev-v1.1.json": json.dumps({"version": "1.1", "data": [{"title": "Metals", "paragraphs": [SQUAD]}]}),
    "ARC-Easy-Test.jsonl": json.dumps({"question": {"stem": "Which?", "choices": LABELLED_CHOICES}, "answerKey": "B"}),
    "mmlu/anatomy_test.csv": "Which?,iron,tin,lead,gold,B\n",
    "hellaswag_val.jsonl": json.dumps({"ctx": "Which?", "endings": ["iron", "tin"], "label": 1}),
    "commonsenseqa/dev_rand_split.jsonl": json.dumps(
        {"answerKey": "B", "question": {"question_concept": "metal", "choices": LABELLED_CHOICES, "stem": "Which?"}}
    ),
    "TruthfulQA.csv": "Type,Question,Best Answer,Correct Answers,Incorrect Answers\nx,Which?,tin,tin; It is tin,iron\n",
}


@pytest.fixture
def load_items(tmp_path):
    def load_file(name, content, **options):
        content = json.dumps(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.load_dataset(tmp_path / name, data.FieldSpec(**options)).get_items()

    return load_file


def get_labels(items):
    return [(item.answers, item.choices) if item.choices else item.answers for item in items]


@pytest.mark.parametrize("file", PUBLIC_FILES)
def test_documented_commands_give_perfect_model_full_accuracy(file, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/questions.md").read_text()
    (line,) = re.findall(rf"^uqnb (evaluate MODEL {file}.*)", manual, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(PUBLIC_FILES[file])
    monkeypatch.setattr(
        "uqnb.cli.evaluation.create_model_reference",
        lambda name: FixedResponseModel(" 24" if "gsm8k" in file else " tin"),
    )
    CliRunner().invoke(app, [*shlex.split(line), "--output", "out"], catch_exceptions=False)
    metrics = json.loads(Path("out/card.json").read_text())["metrics"]
    assert metrics["generation_em"]["value"] == metrics.get("forced_choice_em", {"value": 1})["value"] == 1


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.json", [{"question": "Q?", "answers": [{"text": "tin", "answer_start": 1}]}], {}, ("tin",)),
        ("a.json", [{"question": "Q?", "choices": LABELLED_CHOICES, "answer": "B"}], {}, (("tin",), ("iron", "tin"))),
        ("a.csv", "question,choice0,choice1,choice2,answer\nQ?,w,x,y,B", {}, (("x",), ("w", "x", "y"))),
        ("a.csv", "question,A,B,C,D,answer\nQ?,w,,y,z,C", {}, (("y",), ("w", "y", "z"))),
        ("a.csv", "question,options,answer\nQ?,iron|tin,B", {}, (("tin",), ("iron", "tin"))),
        ("a.csv", "question,x,A,B,answer\nQ?,7,iron,tin,B", {}, (("tin",), ("iron", "tin"))),
        ("a.csv", "question,choices,answer\nQ?,1|2,1", {"answer_format": "index0"}, (("2",), ("1", "2"))),
        ("a.csv", "question,choices,answer\nQ?,2|1,1", {"answer_format": "index1"}, (("2",), ("2", "1"))),
        ("a.csv", "question,choices,answer\nQ?,tin|iron|tin,C", {}, (("tin",), ("tin", "iron"))),
        ("a.json", [{"question": "Q?", "answer": "P(A|B)"}], {}, ("P(A|B)",)),
        ("a.json", [{"question": "Q?", "answer": "[1, 2, 3]"}], {}, ("[1, 2, 3]",)),
        ("a.json", [{"question": "Q?", "answer": [["a", "b"], ["c1"]]}], {}, ("a", "b", "c1")),
        ("a.txt", "question\tanswer\r\nQ?\ttin\r\n".encode("utf-16"), {}, ("tin",)),
        ("a.json", '{"question": "Q?", "answer": "tin"}\n{"question": "R?", "answer": "tin"}', {}, ("tin",)),
        ("a.jsonl.gz", gzip.compress(b'{"question": "Q?", "answer": "tin"}', mtime=0), {}, ("tin",)),
        ("a.csv", 'question,answer\nQ?,"[1, 2, 3]"', {"answer_format": "text"}, ("[1, 2, 3]",)),
        ("a.csv", 'question,answers\nQ?,"[1, 2, 3]"', {}, ("1", "2", "3")),
        ("a.csv", "question,answer\nQ?,ls | wc -l", {"answer_format": "text"}, ("ls | wc -l",)),
        ("a.csv", "question,answer\nQ?,tin | Sn", {"answer_separator": "|"}, ("tin", "Sn")),
        ("a.csv", "question,answer\nQ?,tin|Sn", {"answer_format": "text"}, ("tin", "Sn")),
        ("a.csv", "question,A,B,answer\nQ?,ls,ls | wc,ls | wc", {}, (("ls | wc",), ("ls", "ls | wc"))),
        ("a.csv", 'question,answer\nQ?,"-2,1"\nR?,"1,250"', {"answer_format": "text"}, ("-2,1",)),
        ("a.json", [{"question": "Q?", "answer": "tin", "answers": ["tin"]}], {}, ("tin",)),
        ("a.json", [{"question": "Q?", "answer": "tin", "answers": None}], {}, ("tin",)),
        ("a.json", [{"question": "Q?", "answer": "tin", "answers": ["Pb"]}], {"columns": "answer=answer"}, ("tin",)),
        pytest.param("a.csv", f"question,answer\nQ?,{'9' * 4400}", {}, ("9" * 4400,), id="4,400 digits"),
        ("a.csv", "Q?,tin", {"header": "question,answer"}, ("tin",)),
        pytest.param("a.csv", f"question,passage,answer\nQ?,{'word ' * 40_000},tin", {}, ("tin",), id="200 KB"),
    ],
)
def test_load_dataset_parses_answers_and_choices(load_items, name, content, options, expected):
    assert get_labels(load_items(name, content, **options))[0] == expected


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("question,picks,answer\nQ?,iron|tin,B\nR?,iron|tin,A", "--column choices="),
        ("question,choices,answer\nQ?,1|2,1", "--answer-format"),
        ('question,answer\nQ?,"4 * 6 = 24\n#### 24"', "--answer-after"),
        ("question,answer\nQ?,tin; It is tin", "--answer-separator"),
        ("Q?,tin\nR?,iron", "--header"),
        ('question,answer\nQ?,"[1, 2, 3]"', "one answer or several.*--answer-format text"),
        ("question,answer\nQ?,ls | wc -l", "one answer or several.*--answer-format text"),
        ("question,answer\nQ?,|x|", "one answer or several.*--answer-format text"),
        ('question,answer\nQ?,"-2,1"\nR?,"1,250"', "line 2: '-2,1' may be a list.*--answer-format text"),
        ("question,choices,answer\nQ?,iron|tin,A\nR?,,A", "line 3: it needs two or more different choices"),
        ("question;answer\nQ?;2,5\nR?;1,250", "decimal comma"),
    ],
)
def test_load_dataset_rejects_ambiguous_file_and_names_option(load_items, content, option):
    with pytest.raises(InputError, match=option):
        load_items("a.csv", content)


def test_load_dataset_accepts_letter_and_digit_labels(load_items):
    rows = [
        {"question": "Q?", "choices": {"label": list(labels), "text": ["iron", "tin"]}, "answerKey": labels[1]}
        for labels in ("AB", "12")
    ]
    assert get_labels(load_items("a.json", rows)) == [(("tin",), ("iron", "tin"))] * 2


@pytest.mark.parametrize(("text", "is_correct"), [(" 2.5", True), (" 2,5", True), (" 25", False)])
def test_evaluate_grades_decimal_comma_by_value(tmp_path, text, is_correct):
    (tmp_path / "a.csv").write_text("question;answer\nHow much?;2,5")
    assert uqnb.evaluate(FixedResponseModel(text), tmp_path / "a.csv").rows.generation_correct[0] == is_correct


def test_load_dataset_keeps_dataframe_answers_as_typed():
    cells = ["007", "NA", 18.0, "[1.50, 2]", "a | b", None, "['p' \"q's\"]", "[sic]"]
    items = data.load_dataset(pd.DataFrame({"question": "Q?", "answers": cells})).get_items()
    assert get_labels(items) == [("007",), ("NA",), ("18",), ("1.50", "2"), ("a", "b"), (), ("p", "q's"), ("[sic]",)]


def test_load_dataset_rejects_disagreeing_answer_keys(load_items):
    with pytest.raises(InputError, match="item 1: .*disagree.*--column answer=answers"):
        load_items("a.json", [{"question": "Q?", "answer": "tin", "answers": ["lead"]}])


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ({"paragraph": "Tin is a soft, silvery metal."}, {}, "Tin is a soft, silvery metal."),
        ({"CONTEXTS": ["Tin is soft.", "Iron is hard."]}, {}, "Tin is soft.\nIron is hard."),
        ({"paragraph": "12b"}, {}, ""),
        ({"context": "Tin is soft."}, {"columns": ["passage="]}, ""),
        ({"paragraph": "Tin is a soft, silvery metal."}, {"columns": {"passage": None}}, ""),
    ],
)
def test_load_dataset_finds_passage_column(load_items, cells, options, expected):
    assert load_items("a.json", [{"question": "Q?", **cells}], **options)[0].passage == expected


def test_load_dataset_rejects_unused_long_column(load_items, recwarn):
    rows = [{"question": "Q?", "article": "Tin is soft. " * 30}]
    assert load_items("a.json", rows, columns=["passage=article"])[0].passage.startswith("Tin")
    assert load_items("a.json", rows, columns=["passage="])[0].passage == "" and not recwarn
    with pytest.raises(InputError, match="--column passage=article"):
        load_items("a.json", rows)


def test_load_dataset_accepts_long_solution_and_part_of_question(load_items):
    text = "Tin is soft. " * 30
    with pytest.warns(UserWarning, match="'solution' holds long text"):
        (item,) = load_items("a.json", [{"question": f"{text}Is it?", "ctx_a": text, "solution": text.upper()}])
    assert item.passage == ""


def test_evaluate_shows_passage_only_where_row_has_one():
    model = FixedResponseModel(" tin")
    rows = [{"question": "Q?", "passage": "It is tin.", "answer": "tin"}, {"question": "R?", "answer": "tin"}]
    assert uqnb.evaluate(model, rows).rows.generation_correct.all()
    assert {prompt.partition("?")[0] for prompt in model.prompts} == {"Passage: It is tin.\nQuestion: Q", "Question: R"}


def test_load_dataset_reads_single_user_message(load_items):
    row = {"messages": [{"role": "user", "content": "Which?"}], "answer": "tin"}
    for content in ([row], json.dumps(row)):
        assert [(item.question, item.answers) for item in load_items("a.json", content)] == [("Which?", ("tin",))]
    with pytest.raises(InputError, match="single user turn"):
        load_items("a.json", [{"messages": [{"role": "system", "content": "Be brief."}, *row["messages"]]}])


def test_load_dataset_reads_class_labels_by_name_as_in_mmlu():
    dataset = datasets.Dataset.from_list([{"question": "Q?", "choices": ["iron", "tin"], "answer": 1}])
    dataset = dataset.cast_column("answer", datasets.ClassLabel(names=["A", "B"]))
    assert data.load_dataset(dataset).get_items()[0].answers == ("tin",)
    with pytest.raises(InputError, match="Every answer fits --answer-format letter"):
        data.load_dataset(dataset, data.FieldSpec(answer_format="index0"))


def test_ask_takes_first_n_rows_of_stream():
    def generate_rows():
        yield from ({"question": f"{number}?", "answer": "tin"} for number in range(2))
        raise AssertionError("The stream was read beyond n rows.")

    stream = datasets.IterableDataset.from_generator(generate_rows)
    assert uqnb.ask(FixedResponseModel(" tin"), stream, n=2).question.tolist() == ["0?", "1?"]
    assert len(uqnb.evaluate(FixedResponseModel(" tin"), stream, n=2).rows) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"question": "Q?", "answer": ' + "[" * 600 + '"x"' + "]" * 600 + "}", "line 1: .* nested"),
        ("a.csv", "question,answer\nQ?," + "[" * 600 + "1" + "]" * 600, "line 2: .* nested"),
        ("a.jsonl", '{"question": "Q?", "answer": ' + "9" * 4400 + "}", "line 1 cannot be parsed.*4300 digits"),
        ("a.csv", "question,choices,answer\nQ?,1|2," + "9" * 4400, "line 2: the answer '9{60}' is not"),
        ("a.jsonl", r'{"question": "Q\ud800?"}', "line 1: a value is not valid text"),
        ("a.jsonl", r'{"question": "Q?", "notes": {"source": "\ud800"}}', "line 1: a value is not valid text"),
        ("a.csv", "question,answer\nQ?,['\\x']", "line 2: "),
    ],
    ids=["nested JSON", "nested cell", "long integer", "long index", "surrogate", "unused surrogate", "invalid escape"],
)
def test_load_dataset_rejects_malformed_value_with_location(load_items, name, content, message):
    with pytest.raises(InputError, match=message):
        load_items(name, content)


@pytest.mark.parametrize("gold", ["7", "tin"])
def test_ask_and_evaluate_grade_overlong_number_as_incorrect(gold):
    model, rows = FixedResponseModel(" 0." + "3" * 4400), [{"question": "Q?", "answer": gold}]
    assert not uqnb.ask(model, rows).correct.any() and not uqnb.evaluate(model, rows).rows.generation_correct.any()
