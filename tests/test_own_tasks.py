"""`evaluate` on a user's questions, prompts and few-shot examples."""

import itertools
from dataclasses import replace

import datasets
import pandas as pd
import pytest
from mocks import FixedResponseModel
from reference import ReferenceModel

import uqnb
from uqnb import data, protocol
from uqnb.errors import InputError

COLOURS = [
    {"question": "Sky?", "choices": "red|light blue", "answer": "Light Blue"},
    {"question": "Grass?", "choices": '["green", "no", "grey"]', "answer": "green"},
]


def build_quiz(*answers):
    return pd.DataFrame({"question": [f"Q{i}?" for i in range(len(answers))], "answer": answers})


@pytest.mark.parametrize(
    ("answers", "text", "expected_grades", "is_closed"),
    [
        (["yes", "NO"], " Yes, it is.", [True, False], True),
        ([True, False], "\nfalse", [False, True], True),
        (["1,250", "7.50|8"], " It is 1250.00.\nOr 8", [True, False], False),
        (["007", "7"], " 7", [False, True], False),
        (["The Hague|Den Haag", "Den"], "\n den haag.\nQuestion", [True, False], False),
    ],
)
def test_evaluate_infers_task_from_gold_answers(answers, text, expected_grades, is_closed):
    report = uqnb.evaluate(FixedResponseModel(text), build_quiz(*answers))
    assert report.examples.generation_correct.tolist() == expected_grades
    assert ("forced_choice_em" in report.estimates) == is_closed != ("not applicable" in repr(report))


def test_evaluate_normalizes_unequal_choices_per_character():
    logprobs = {" red": -3, " light blue": -5, " green": -2, " no": -1, " grey": -9}
    values = uqnb.evaluate(FixedResponseModel(" green", logprobs), COLOURS).summary.value
    assert values[["forced_choice_em", "forced_choice_em_per_character", "gold_logprob"]].tolist() == [0, 1, -3.5]


def test_evaluate_distinguishes_choices_by_case():
    model = FixedResponseModel(" CO", {" Co": -1, " CO": -2})
    values = uqnb.evaluate(model, build_quiz("Co", "CO", "CO", "CO"), choices=["Co", "CO"]).summary.value
    assert values[["always_Co", "always_CO", "chose_Co", "generation_em"]].tolist() == [0.25, 0.75, 1, 0.75]


@pytest.mark.parametrize(("architecture", "chat"), [("rotary", False), ("grouped", True), ("encoder-decoder", False)])
def test_evaluate_choice_logprobs_match_reference_model(tiny, architecture, chat):
    prompt, space = "Question: Sky?\nChoices:\n- red\n- light blue\nAnswer:", " "
    if chat:
        prompt, space = f"user\n{prompt}\nassistant", ""
    expected = [ReferenceModel(tiny(architecture)).score(prompt, space + choice)[0] for choice in ("red", "light blue")]
    logprobs = uqnb.evaluate(tiny(architecture), COLOURS, chat=chat, method="paper").examples.choice_logprobs[0]
    assert logprobs.tolist() == pytest.approx(expected, abs=5e-3)


def test_next_tokens_matches_reference_model(lm, tiny):
    logprobs, tokens = (reference := ReferenceModel(tiny())).compute_logprobs("The capital", [])[-1].topk(5)
    texts, top_logprobs = zip(*lm.next_tokens(["The capital"], 5)[0], strict=True)
    assert list(texts) == [reference.tokenizer.decode([token]) for token in tokens]
    assert top_logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("headers", ["B,A,C", "Option 2,option_1,Option 3"])
def test_evaluate_reads_one_column_per_choice(tmp_path, headers):
    (tmp_path / "a.csv").write_text(f"question,{headers},answer\nSky?,blue,red,,b\nGrass?,no,red,green,C")
    rows = uqnb.evaluate(FixedResponseModel(" blue"), tmp_path / "a.csv").rows
    assert rows.gold_choice.tolist() == [1, 2] and rows.generation_correct.tolist() == [True, False]


def test_evaluate_keeps_literal_braces_in_prompt_and_question():
    rows = [{"Question": "Is {passage} $x_1$?", " Passage ": "{question}", "answer": "a"}]
    uqnb.evaluate(model := FixedResponseModel(""), rows, prompt='{passage} {"q": {question}} ')
    assert model.prompts == ['{question} {"q": Is {passage} $x_1$?}']


def test_evaluate_omits_passage_line_for_items_without_passage():
    rows = [{"question": "A?", "passage": "P.", "answer": "yes"}, {"question": "B?", "passage": "", "answer": "no"}]
    uqnb.evaluate(model := FixedResponseModel(""), rows)
    assert model.prompts == [
        "Passage: P.\nQuestion: A?\nAnswer yes or no.\nAnswer:",
        "Question: B?\nAnswer yes or no.\nAnswer:",
    ]


def test_evaluate_excludes_few_shot_examples():
    quiz = build_quiz("a", "b")
    with pytest.warns(UserWarning, match="few-shot examples: 1 of"):
        report = uqnb.evaluate(model := FixedResponseModel(""), quiz, examples=quiz[1:], prompt="{question}\n")
    assert model.prompts == ["Q1?\nb\n\nQ0?\n"] and "1 item excluded" in " ".join(repr(report).split())


@pytest.mark.parametrize(
    ("example", "is_leak"),
    [
        ({"question": "Sky?", "choices": "light blue|red", "answer": "light blue"}, True),
        ({"question": " sky", "choices": "red|light blue", "answer": "light blue"}, True),
        ({"question": "Sky?", "choices": "green|light blue", "answer": "light blue"}, True),
        ({"question": "Sky?", "choices": "up|down", "answer": "up"}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Excluded")
def test_evaluate_excludes_item_whose_answer_an_example_leaks(example, is_leak):
    report = uqnb.evaluate(FixedResponseModel(""), COLOURS, examples=[example])
    assert report.examples.question.tolist() == (["Grass?"] if is_leak else ["Sky?", "Grass?"])


def test_evaluate_keeps_item_that_differs_from_example_by_operator_or_decimal_point():
    rows = [{"question": question, "answer": "1"} for question in ("2-1?", "21?")]
    examples = [{"question": question, "answer": "3"} for question in ("2+1?", "2.1?")]
    assert len(uqnb.evaluate(FixedResponseModel(""), rows, examples=examples).rows) == 2


@pytest.mark.filterwarnings("ignore:Excluded")
def test_evaluate_excludes_leaked_benchmark_items(boolq):
    example = {"question": "Is 1 even?", "passage": boolq[1]["passage"], "answer": "no"}
    assert uqnb.evaluate(FixedResponseModel(""), "boolq", 3, examples=[example]).rows["rank"].tolist() == [0, 2]

    items = [data.Item(f"Q{index}?", ("tin",)) for index in range(3)]
    benchmark = data.Benchmark("metals", lambda: items, lambda item: item, few_shot_ids=(items[0].text_id,))
    assert items[0].text_id not in set(uqnb.evaluate(FixedResponseModel(""), benchmark, examples=1).rows.id)


@pytest.mark.parametrize(("yes_count", "no_count", "expected_yes_count"), [(4, 20, 2), (20, 4, 2), (2, 20, 1)])
@pytest.mark.filterwarnings("ignore:Excluded")
def test_evaluate_balances_examples_independently_of_row_order(yes_count, no_count, expected_yes_count):
    quiz, prefixes = build_quiz(*["no"] * no_count, *["yes"] * yes_count), set()
    for rows in (quiz, quiz[::-1]):
        report = uqnb.evaluate(model := FixedResponseModel(""), rows, examples=4)
        prefixes.add(model.prompts[0].rpartition("Question:")[0])
        assert set(report.examples.answer) == {"yes", "no"} and len(report.rows) == len(quiz) - 4
    (prefix,) = prefixes
    assert (prefix.count("Answer: Yes"), prefix.count("Answer: No")) == (expected_yes_count, 4 - expected_yes_count)


def test_evaluate_rejects_prompt_without_passage_unless_column_is_omitted(boolq):
    for task in ("boolq", [{"question": "A?", "passage": "P.", "answer": "yes"}]):
        with pytest.raises(InputError, match=r"must contain \{passage\}.* \(--column passage=\)"):
            uqnb.evaluate("no/model", task, 1, prompt="Q: {question}\nA:")
        assert len(uqnb.evaluate(FixedResponseModel(""), task, 1, prompt="{question}", columns=["passage="]).rows) == 1


def test_evaluate_reads_only_required_rows_of_endless_stream():
    stream = datasets.IterableDataset.from_generator(
        lambda: ({"question": f"Q{index}?", "answer": "tin"} for index in itertools.count())
    )
    with pytest.warns(UserWarning, match="few-shot examples: 1 of"):
        uqnb.evaluate(model := FixedResponseModel(""), stream, 2, examples="1", prompt="{question}")
    examples, questions = zip(*(prompt.split(" tin\n\n") for prompt in model.prompts), strict=True)
    assert sorted([*set(examples), *questions]) == ["Q0?", "Q1?", "Q2?"]


def test_metrics_keys_benchmark_examples_by_id_without_train_split(boolq, write_dataset, monkeypatch):
    train = [{"question": f"is {word} wet", "passage": "P.", "answer": word == "rain"} for word in ("sand", "rain")]
    example_id = data.BENCHMARKS["boolq"].item(train[1]).text_id
    monkeypatch.setitem(data.BENCHMARKS, "boolq", replace(data.BENCHMARKS["boolq"], few_shot_ids=(example_id,)))
    assert protocol.metrics("a/b", "boolq", examples=1, chat=False).key["examples"] == [example_id]
    write_dataset("boolq", "train", train)
    uqnb.evaluate(model := FixedResponseModel(""), "boolq", 1, examples=1)
    assert model.prompts[0].startswith("Passage: P.\nQuestion: is rain wet?\nAnswer yes or no.\nAnswer: Yes\n\nPassage")


def test_evaluate_keeps_benchmark_grades_with_recased_choices(boolq):
    report = uqnb.evaluate(FixedResponseModel(" Yes", {" no": -2, " yes": -1}), "boolq", 3, choices=["no", "yes"])
    assert report.rows.generation_correct.tolist() == report.rows.forced_choice_correct.tolist() == [True, False, True]


def test_evaluate_reads_mapped_columns_class_labels_and_repeated_rows():
    features = datasets.Features(
        text=datasets.Value("string"), answer=datasets.Value("int64"), label=datasets.ClassLabel(names=["bad", "good"])
    )
    rows = datasets.Dataset.from_dict({"text": ["A", "B", "A"], "answer": [7, 8, 9], "label": [1, 0, 1]}, features)
    report = uqnb.evaluate(
        FixedResponseModel(" good"), rows, columns={"question": "Text", "answer": "label"}, choices="bad|good"
    )
    assert report.examples[["question", "answer_given", "generation_correct"]].to_numpy().tolist() == [
        ["A", 7, True],
        ["B", 8, False],
        ["A", 9, True],
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("question,choices,answer\nA?,x|y,x\nB?,x|y,z", {}, r"a.csv, line 3: the answer 'z' is not a choice's text"),
        ("question,choices,answer\nA?,x|y,1", {}, "line 2: .* --answer-format index0"),
        (
            "question,choices,answer\nA?,x|y,x\nB?,,z",
            {},
            "line 3: it needs two or more different choices, .* got \\[\\]",
        ),
        ('question,choices,answer\nA?,"x, y",x', {}, "line 2: it needs two or more different choices"),
        ("question,answer\nA?,x\nB?,", {}, "line 3: there is no answer"),
        ("question,answer\nA?,x", {"columns": ["answer=gold"]}, "no 'gold' column"),
        ("question,answer\nA?,x", {"columns": ["qestion=x"]}, "Did you mean 'question'"),
        ("question,answer\nA?,x", {"prompt": "{passage} {question}"}, "prompt field 'passage'"),
        ("question,answer\nA?,x", {"prompt": "Q:"}, "prompt must contain {question}, got 'Q:'"),
        ("question,answer\nA?,x", {"examples": 1}, "none is left"),
        ("question,answer\nA?,x", {"method": "papr"}, "Did you mean 'paper'"),
        ("question,answer\nA?,x", {"reasoning": "on"}, "Unknown reasoning 'on'"),
        ("question,answer\nA?,x", {"system_prompt": "Hi.", "chat": False}, "need the chat template"),
        ("question,answer\nA?,x", {"confidence": 95}, "between 0 and 1"),
    ],
)
def test_evaluate_rejects_invalid_input_before_loading_model(tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        uqnb.evaluate(tmp_path / "no such model", tmp_path / "a.csv", **options)


def test_evaluate_measures_overwritten_file_again(lm, tmp_path):
    scores = []
    for passage in ("Rain is wet.", "Rain is dry."):
        (tmp_path / "a.csv").write_text(f"question,passage,answer\nIs it wet?,{passage},yes")
        scores.append(uqnb.evaluate(lm, tmp_path / "a.csv", max_new_tokens=2).summary.value["gold_logprob"])
    assert scores[0] != scores[1]
