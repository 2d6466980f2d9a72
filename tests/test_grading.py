"""Answer extraction, the default grader and equivalence, and users' own functions."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from uqnb import grading
from uqnb.errors import InputError
from uqnb.grading import are_equivalent, grade
from uqnb.grading.normalization import tokenize_answer

DIFFERENT_PAIRS = [
    ("30 days", "7 days", ""),
    ("7 weeks", "7 days", ""),
    ("Geneva Conventions", "Hague Conventions", ""),
    ("oak", "white oak", "Name a type of oak."),
    ("red oak", "white oak", "Name a type of oak."),
    ("not Oslo", "Oslo", ""),
    ("It isn't Oslo.", "Oslo", ""),
    ("Oslo is not the capital.", "Oslo", "What is the capital of Norway?"),
    ("Bergen, not Oslo", "Oslo", ""),
    ("Oslo or Bergen", "Oslo", ""),
    ("non-metal", "metal", ""),
    ("Narva River", "Mississippi River", ""),
    ("Hudson Bay", "Hudson River", ""),
    ("Lake Erie", "Lake Huron", ""),
    ("la Seine", "la Loire", ""),
    ("11 months", "16-18 months", ""),
    ("16-18 months", "18 months", ""),
    ("It is Oslo", "It is Rome", ""),
    ("x<3", "x>3", ""),
    ("x<3", "3", ""),
    ("x-1", "x+1", ""),
    ("j+1", "i+1", ""),
    ("O", "O-", ""),
    ("O+", "O-", ""),
    ("AB negative", "AB", ""),
    ("23", "2^3", ""),
    ("23", "2³", ""),
    ("2", "√2", ""),
    ("√2", "2", ""),
    ("½", "12", ""),
    ("1 2", "12", ""),
    ("-5", "5", ""),
    ("44 BC", "44", ""),
    ("3.5", "35", ""),
    ("25", "2,5", ""),
    ("7", "007", ""),
    ("5 km", "5 miles", ""),
    ("100 °F", "100 °C", ""),
    ("9 m", "9 m^2", ""),
    ("5 pm", "5 am", ""),
    ("5 million", "5 billion", ""),
    ("5 million", "5", ""),
    ("more than 7 days", "7 days", ""),
    ("before 1945", "1945", ""),
    ("C", "C++", ""),
    ("C#", "C++", ""),
    ("vitamin", "vitamin A", ""),
    ("vitamin C", "vitamin A", ""),
    ("vitamin D deficiency", "vitamin A deficiency", ""),
    ("9 May 1945", "8 May 1945", "When did the war end?"),
    ("1945", "8 May 1945", "On what date did the war end?"),
    ("02/01/2024", "01/02/2024", ""),
    ("Janet Jackson", "Michael Jackson", "Who sang Thriller?"),
    ("Michael Jordan and Janet Jackson", "Michael Jackson", "Who sang Thriller?"),
    ("John Adams", "John Quincy Adams", "Who was the sixth president?"),
    ("John Quincy Adams", "John Adams", "Who was the second president?"),
    ("George W. Bush", "George H. W. Bush", "Who won in 1988?"),
    ("Henry VII", "Henry VIII", ""),
    ("World War I", "World War II", ""),
    ("West Virginia", "Virginia", ""),
    ("Virginia", "West Virginia", ""),
    ("York", "New York", ""),
    ("carbon dioxide", "carbon", ""),
    ("dioxide", "carbon dioxide", "Which gas do plants take in?"),
    ("Paris, Texas", "Paris, France", "Where is the Louvre?"),
    ("A camel lasts longer than a rat.", "a rat", "Which lasts longer, a camel or a rat?"),
    ("No idea", "no", ""),
    ("北京", "南京", ""),
    ("かき", "かぎ", ""),
    ("+", "-", ""),
    # Part of an expression
    (r"\boxed{4\pi}", "4", ""),
    (r"4\pi", "4", r"What is the area, in terms of \pi?"),
    ("O(n!)", "O(n)", ""),
    ("5x+4", "5x+3", "Simplify 2x + 3x + 3."),
    ("5x", "5", "Solve for x."),
    (r"5\text{ cm}", r"5\text{ m}", ""),
    (r"0.0000001 \cdot 2", "0", ""),
    # Sign, order and brackets
    (r"-\frac{1}{2}", r"\frac{1}{2}", ""),
    ("(5, 2)", "(2, 5)", ""),
    ("(0, 1]", "[0, 1)", ""),
    ("(0,1)", "[0,1]", ""),
    ("Mars, Earth, Venus", "Venus, Earth, Mars", "Order Earth, Mars and Venus."),
    # Normalization must keep the value
    ("150/100 mmHg", "120/80 mmHg", ""),
    ("$5m", "$5", ""),
    ("¥100", "$100", ""),
    ("Python 3.1", "Python 3.10", ""),
    ("CO", "Co", ""),
    ("5 mW", "5 MW", ""),
    ("ano", "año", ""),
    ("3万", "3", ""),
    # An unknown unit
    ("5 mmol", "5 mg", ""),
    ("5 mg/kg", "5 mg", ""),
    ("2 hours 30 minutes", "2 hours", ""),
    ("3 Millionen", "3", ""),
    # Several answers
    ("Paris, London, Rome, Berlin", "Rome", ""),
    ("3, 4 or 5", "3", "Is it 3, 4 or 5?"),
    ("3 and 4", "3", "What is the smaller factor of 12, 4 and 6?"),
    (r"\boxed{9, 40}", "9", ""),
    (r"\boxed{3} or \boxed{4}", "4", ""),
    ("ANSWER: C, D", "C", ""),
    ("Mars, Venus", "Mars", "Which is larger, Mars or Venus?"),
    # A mention is no answer
    ("Canberra. Actually, no, it is Sydney.", "Canberra", ""),
    ("Avoid aspirin", "aspirin", ""),
    ("Avoid aspirin", "aspirin", "What should a person take?"),
    ("Not 12", "12", "How many are not red?"),
    ("Some say the answer is 12", "12", ""),
    ("Basic has phone support, unlike Pro.", "Pro", "Which plan has phone support?"),
    ("Janet Jackson", "Michael Jackson", "Who is Janet's brother?"),
    # A modifier
    ("attempted murder", "murder", ""),
    ("Kansas City", "Kansas", "In which city or state is it?"),
    ("The son of Henry Ford", "Henry Ford", "Who founded it?"),
    ("over 100", "100", ""),
    # Denial in another language
    ("nicht Berlin", "Berlin", ""),
    ("Nicht Oslo, sondern Bergen", "Oslo", ""),
    ("1988년 아닙니다.", "1988년", ""),
    ("不是北京", "北京", "首都是不是上海?"),
]
EQUIVALENT_PAIRS = [
    ("51", "51.0", ""),
    ("6", "six", ""),
    ("1,250", "one thousand two hundred and fifty", ""),
    ("2.5 million", "2,500,000", ""),
    ("2,5", "2.5", ""),
    ("½", "0.5", ""),
    ("50%", "fifty percent", ""),
    ("325 mg", "325mg", ""),
    ("1 km", "1,000 metres", ""),
    ("100 °C", "100 degrees Celsius", ""),
    ("$5", "5 dollars", ""),
    ("–5", "minus five", ""),
    ("8", "8 legs", "How many legs has a spider?"),
    ("ice-skater", "ice skater", ""),
    ("B-12", "B12", ""),
    ("H₂O", "H2O", ""),
    ("(A)", "A", ""),
    ("O-", "O negative", ""),
    ("x < 3", "x<3", ""),
    ("l'Italie", "Italie", ""),
    ("8 May 1945", "May 8th, 1945", ""),
    ("1945-05-08", "the eighth of May 1945", ""),
    ("25/12/2020", "Dec. 25, 2020", ""),
    ("1939–45", "1939 to 1945", ""),
    ("J. K. Rowling", "J.K. Rowling", ""),
    ("Henry the Eighth", "Henry VIII", ""),
    ("It is Oslo.", "Oslo", ""),
    ("The capital of Norway is Oslo.", "Oslo", "What is the capital of Norway?"),
    ("**Beyoncé**", "BEYONCE", ""),
    ("U.S.A.", "the United States", ""),
    ("colours", "color", ""),
    ("세종 대왕", "세종대왕", ""),
    ("北京。", "北京", ""),
    ("+", "+", ""),
    ("Narva", "the Narva River", "Name a river of Estonia."),
    ("Sao Paulo", "São Paulo", ""),
    ("서울입니다.", "서울", ""),
    ("中国的首都是北京。", "北京", "中国的首都是哪里?"),
    ("90 degrees", r"90^\circ", ""),
    ("3/4", r"\frac34", ""),
    ("1861-1865", "1861–65", ""),
    ("7万", "70000", ""),
    ("5 ml", "5 mL", ""),
    ("50%", "0.5", ""),
    ("90 km/h", "25 m/s", ""),
    ("0 °C", "32 °F", ""),
    ("1 + 2x", "2x+1", ""),
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", ""),
    ("2√2", r"\sqrt{8}", ""),
    ("2^10", "1024", ""),
]
# The response says less than the gold answer, or differs from it in a way that only a gold answer can settle.
ONE_WAY_PAIRS = [
    ("Shakespeare", "William Shakespeare", ""),
    ("Curie", "Marie Curie", "Which chemist found radium?"),
    ("Thomas Edison", "Thomas Alva Edison", "Who made the phonograph?"),
    ("Narva", "the Narva River", ""),
    ("London", "London, UK", "Where is Soho?"),
    ("Argent", "the British band Argent", "Who sang it?"),
    ("The treaty was signed on June 28, 1919.", "1919", "When was the treaty signed?"),
    ("It was signed on May 8th, 1945.", "8 May 1945", "When was it signed?"),
    ("Mary Shelley wrote Frankenstein.", "Mary Shelley", "Who wrote Frankenstein?"),
    ("Final answer: 24 for 6 pots", "24", "How many seeds do 6 pots need?"),
    ("1945", "8 May 1945", "When did the war end?"),
    ("A rat can.", "a rat", "Which lasts longer, a camel or a rat?"),
    ("No, it does not.", "no", ""),
    ("3 + 4 = 7", "7", ""),
    ("$18", "18", "Each egg costs $2. How much does she earn?"),
    (r"\boxed{004}", "4", ""),
    ("70.000", "70000", ""),
    ("The expression is False.", "False", "Evaluate the expression: not True"),
    ("Yes", "true", ""),
    ("I don't know", "I don't know", ""),
    ("(B) tin", "(B)", "Which is Sn?\nOptions:\n(A) iron\n(B) tin\n(C) lead"),
]


@pytest.mark.parametrize(("response", "gold", "question"), DIFFERENT_PAIRS)
def test_grade_and_are_equivalent_reject_different_answer(response, gold, question):
    assert not grade(response, [gold], question) and not are_equivalent(response, gold, question)


@pytest.mark.parametrize(("first", "second", "question"), EQUIVALENT_PAIRS)
def test_grade_and_are_equivalent_accept_other_spelling(first, second, question):
    assert (
        grade(first, [second], question)
        and grade(second, [first], question)
        and are_equivalent(first, second, question)
    )


@pytest.mark.parametrize(("response", "gold", "question"), ONE_WAY_PAIRS)
def test_grade_accepts_short_form_or_sentence(response, gold, question):
    assert grade(response, [gold], question)


@pytest.mark.parametrize(("response", "gold", "question"), DIFFERENT_PAIRS)
def test_exact_grader_rejects_different_answer(response, gold, question):
    assert not grading.get_grader("exact")(response, [gold], question)


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        ("It is Oslo.", "Oslo", "correct"),
        ("Bergen", "Oslo", "incorrect"),
        ("", "Oslo", "incorrect"),
        ("5 km", "5 miles", "incorrect"),
        ("-5", "5", "incorrect"),
        ("Not Bergen, but Oslo.", "Oslo", "undecided"),
        ("Avoid aspirin", "aspirin", "undecided"),
        ("It was written by Mary Shelley in 1818.", "Mary Shelley", "undecided"),
        ("Thomas Alva Edison", "Thomas Edison", "undecided"),
    ],
)
def test_get_verdict_separates_undecided_from_incorrect(response, gold, expected):
    assert grading.get_grader("default").get_verdict(response, [gold], "Who or what?") == expected


@pytest.mark.parametrize(
    ("response", "expected"), [("B", "correct"), ("tin", "correct"), ("A", "incorrect"), ("Never tin", "undecided")]
)
def test_get_verdict_reads_choice(response, expected):
    assert grading.get_grader("default").get_verdict(response, ["tin"], "Sn?", ["iron", "tin"]) == expected


@pytest.mark.parametrize(
    ("text", "value", "part"),
    [
        ("3/4", 0.75, "4"),
        ("5 1/2", 5.5, "2"),
        ("2e3", 2000, "3"),
        ("–5", -5, "5"),
        ("答案是-5", -5, "5"),
        (r"\boxed{4{,}500}", 4500, "500"),
        ("**Final Answer**: 24", 24, "6"),
        ("11\nQ: What is 2 + 2?\nAnswer: 4", 11, "4"),
        (r"So \boxed{24} is what fills 6 pots", 24, "6"),
        ("6 pots hold 4 each.\nThe answer is 6 * 4 = 24.", 24, "6"),
    ],
)
def test_extract_number_reads_whole_marked_number(text, value, part):
    assert float(grading.extract_number(text)) == value
    assert grade(grading.extract_answer(text), [str(value)]) and not grade(text, [part])


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        ("A good guess is C", "A|B|C|D", None),
        ("It is C", "iron|zinc|tin", "tin"),
        ("ANSWER: $C$", "iron|zinc|tin", "tin"),
        ("ANSWER: c", "iron|zinc|tin", "tin"),
        (r"\boxed{\text{C}}", "iron|zinc|tin", "tin"),
        ("The answer is C because it is Sn.", "iron|zinc|tin", "tin"),
        ("정답: C", "iron|zinc|tin", "tin"),
        ("The answer is C. Lead is Pb.", "iron|lead|tin", "tin"),
        ("ANSWER: C, D", "iron|zinc|tin|lead", None),
        ("tin. No, it is iron.", "iron|zinc|tin", None),
        ("tin is wrong", "iron|zinc|tin", None),
        ("tin", "(A)iron|(B)tin", "(B)tin"),
        ("(B) tin", "(A)iron|(B)tin", "(B)tin"),
        ("Yes, there is no doubt.", "Yes|No", "Yes"),
        ("A. It is the first.", "A|B|C|D", "A"),
        ("B or C", "A|B|C|D", None),
        ("B. tin", "iron|tin|zinc", "tin"),
        ("The answer is tin", "iron|tin|zinc", "tin"),
        ("It is not iron.", "iron|tin|zinc", None),
        ("Both iron and tin are metals.", "iron|tin|zinc", None),
        ("No idea", "Yes|No", None),
        (" New York, of course", "New|New York", "New York"),
        (" Newton", "New|New York", None),
        (" - **C++**", "C|C++", "C++"),
        ("\n- C\n- C++", "C|C++", None),
        (" 1.5", "1|-1", None),
        (" -1", "1|-1", "-1"),
    ],
)
def test_extract_choice_returns_one_choice_or_none(text, choices, expected):
    assert grading.extract_choice(text, choices.split("|"), lettered=True) == expected


@pytest.mark.parametrize("response", ["", " \n", "...", None, float("nan"), "I don't know."])
def test_grade_rejects_blank_response(response):
    assert grading.is_blank(response) and not grade(response, ["", "...", "nan", "None", "know"])


def test_cluster_responses_separates_people_with_one_surname():
    names = ["Adams", "John Adams", "Samuel Adams", "JOHN ADAMS."]
    assert grading.cluster_responses(names, grading.get_equivalence("default"), "Who was it?") == [0, 0, 1, 0]


WORDS = sorted({word for row in DIFFERENT_PAIRS + EQUIVALENT_PAIRS for text in row[:2] for word in text.split()})
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join)
QUESTIONS = st.sampled_from(["", "Who was it?", "When was it?", "Where is the oak?", "How many days?"])


@given(TEXTS | st.text(), TEXTS | st.text(), QUESTIONS)
@example("1/0", "1e999", "")
@example("9" * 5000, "0/0", "")
def test_are_equivalent_is_symmetric_and_reflexive(first, second, question):
    assert are_equivalent(first, second, question) == are_equivalent(second, first, question) and are_equivalent(
        first, first, question
    )


@given(st.sampled_from(DIFFERENT_PAIRS + EQUIVALENT_PAIRS) | st.tuples(TEXTS, TEXTS, QUESTIONS))
def test_grade_ignores_spacing(row):
    response, gold, question = row
    assert grade(f"  {response.replace(' ', '  ')}\t", [gold], question) == grade(response, [gold], question)


UNKNOWN_TOKENS = (
    st.text("bcdfgjkqvwxz", min_size=4, max_size=8)
    | st.sampled_from(["nicht", "Avoid", "unlike", "mmol", "아닙니다", "не", r"\theta", r"\infty"])
    | st.sampled_from("∞≈¬∂§†₩✗~@^")
)


@settings(max_examples=500, deadline=None)
@given(st.sampled_from(DIFFERENT_PAIRS + EQUIVALENT_PAIRS + ONE_WAY_PAIRS), UNKNOWN_TOKENS, st.integers(0, 20))
def test_grade_never_accepts_unknown_word_or_symbol(row, token, index):
    """Whether or not the response was correct before. Only text outside a marked answer is not read."""
    response, gold, question = row
    assume(grading.extract_marked_answer(response) is None and not grading.is_blank(response))
    assume(token not in question)
    words = response.split()
    words.insert(index % (len(words) + 1), token)
    assert not grade(" ".join(words), [gold], question)
    assert not are_equivalent(" ".join(words), gold, question) or "who" in question.lower() or "chemist" in question


@settings(deadline=None)
@given(st.sampled_from(DIFFERENT_PAIRS) | st.tuples(TEXTS, TEXTS, QUESTIONS), UNKNOWN_TOKENS, st.integers(0, 20))
def test_grade_stays_false_after_adding_unknown_word_or_symbol(row, token, index):
    response, gold, question = row
    assume(not grade(response, [gold], question) and token not in gold + question)
    words = response.split()
    words.insert(index % (len(words) + 1), token)
    assume(grading.extract_marked_answer(" ".join(words)) is None)
    assert not grade(" ".join(words), [gold], question)


def test_grade_tokenizes_few_of_many_aliases():
    aliases = ["".join(letters) + "ville" for letters in product("bcdghjklmp", "aeiou", "bcdghjklmp", "aeiou", "dklm")]
    tokenize_answer.cache_clear()
    assert grade("It is Bacadville.", aliases) and not grade("Oslo", aliases)
    assert len(aliases) == 10_000 and tokenize_answer.cache_info().misses < 100


def test_grade_compares_expressions_outside_main_thread():
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(grade, "(y+1)^2", ["y^2 + 2y + 1"]).result()


@pytest.mark.parametrize("response", ["9^{9^{9^9}}", "((((9^99)^99)^99)^99)^99", "(99999999!)+1", "(a+b+c+x+y)^{99}"])
def test_grade_does_not_evaluate_huge_expression(response):
    assert not grade(response, ["2^3"])


@given(
    st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=2, max_size=2, unique=True),
    st.sampled_from(["{}", "{:,}", "{} days", "It is {} kg.", "${}", "about {} people"]),
)
def test_grade_rejects_different_numbers(numbers, template):
    first, second = map(template.format, numbers)
    assert not are_equivalent(first, second) and not grade(first, [second])
    assert abs(Fraction(grading.extract_number(first))) == abs(Fraction(numbers[0]))


@pytest.mark.parametrize(
    "text",
    ["9" * 4400, "0." + "3" * 4400, "1" + ",000" * 1500, "1/" + "7" * 4400, "1" + ",000" * 200 + ".5 cats", "4\ud800x"],
    ids=["integer", "decimal", "grouped", "fraction", "above float range", "lone surrogate"],
)
@pytest.mark.parametrize("name", ["default", "exact", "paper"])
def test_graders_reject_unparsable_text_without_raising(text, name):
    grader = grading.get_grader(name)
    assert not grader(text, ["7 dogs"], "How many?") and not grader("7 dogs", [text], "How many?")
    assert grader(text, [text], "How many?")
    assert str(grading.extract_number(text)) != "7"


@pytest.mark.parametrize(
    ("response", "question", "expected"),
    [
        ("One answer to question Q is 200.", "How many?", "200"),
        ("The capital of Peru is **Lima**.\nQ: And of Chile?", "What is the capital of Peru?", "Lima"),
        ("The capital is not Lima.", "What is the capital?", "The capital is not Lima"),
        ("Tin is heavier.", "Which is heavier, tin or iron?", "Tin is heavier"),
        ("Washington, D.C.", "Where?", "Washington, D.C."),
        ("Q: What is the capital of Chile?", "What is the capital of Peru?", ""),
        ("I don't know.", "Why?", ""),
        ("[refusal]", "Why?", ""),
        ("<think>The answer is 3.\nNo.</think>\n\n4\nThat is all.", None, "4"),
        ("The answer is 3?</think>4", "How many?", "4"),
        ("<think>The answer is 3.", None, ""),
        ("First add.\n2 + 2 = 4.\n**Final answer:** 4.\n\nQuestion: And 3 + 3?\nAnswer: 6", "How many?", "4"),
        ("\n It is Lima.\nIt is in Peru.", None, "It is Lima."),
        ("6 * 4 = 24.\nFinal answer: 24 pots", None, "24 pots"),
    ],
)
def test_extract_answer_removes_surrounding_text(response, question, expected):
    assert grading.extract_answer(response, question) == expected


def test_extract_answer_returns_last_line_of_reasoning():
    answer = grading.extract_answer("She has 3 boxes.\nSo she has 3 * 6 = 18 eggs.\n", is_reasoning=True)
    assert grading.extract_number(answer) == "18"


async def _accept_asynchronously(response, answers):
    return True


@pytest.mark.filterwarnings("ignore:coroutine")
@pytest.mark.parametrize("value", ["no", 0.05, 1.0, (False, "why"), None, [True], _accept_asynchronously])
def test_grader_rejects_invalid_return_value(value):
    function = value if callable(value) else lambda response, answers: value
    for grader in (grading.get_grader(function), grading.get_equivalence(function)):
        with pytest.raises(InputError, match="returned <coroutine" if callable(value) else re.escape(repr(value))):
            grader("Oslo", ["Oslo"], "")


@pytest.mark.parametrize(("value", "expected"), [(np.True_, "correct"), (0, "incorrect"), ("undecided", "undecided")])
def test_get_verdict_accepts_boolean_or_verdict(value, expected):
    assert grading.get_grader(lambda response, answers: value).get_verdict("Oslo", ["Oslo"]) == expected


def test_is_outdated_label_detects_only_other_versions():
    assert all(map(grading.is_outdated_label, ["default 1", "default 1, after parse", "exact", "entailment 1"]))
    assert not any(map(grading.is_outdated_label, ["default 2, judged by a/b", "exact 2", "paper", "function f", ""]))


def test_describe_undecided_gives_upper_bound_and_names_judge_if_many():
    correct = np.arange(100) < 50
    assert grading.describe_undecided(correct, np.zeros(100, bool)) == ""
    assert grading.describe_undecided(correct, np.arange(100) >= 98).endswith("accuracy would be 0.52.")
    grading.warn_if_many_undecided(correct, np.arange(100) >= 98)
    with pytest.warns(UserWarning, match="12 of 100 answers are undecided.* 0.62.* judge="):
        grading.warn_if_many_undecided(correct, np.arange(100) >= 88)


def test_get_equivalence_applies_current_function_and_labels_it_by_name():
    synonyms = []

    def is_synonym(first, second):
        return {first, second} in synonyms

    equivalence = grading.get_equivalence(is_synonym)
    assert equivalence.label == "function is_synonym" and equivalence.is_custom
    assert not equivalence("car", "auto", "What?")
    synonyms.append({"car", "auto"})
    assert equivalence("car", "auto", "What?")


def test_get_grader_passes_question_to_function_that_takes_it():
    def starts_like_question(response, answers, question, length):
        return response[:length] == question[:length]

    grader = grading.get_grader(partial(starts_like_question, length=2))
    assert grader("Who", [], "Why?") and not grader("We", [], "Why?")
    assert grading.describe_grader(grader.label) == "your function partial"


def test_get_grader_keeps_stored_labels_and_suggests_name():
    graders = [grading.get_grader(name) for name in ("default", "exact", "paper", "headline")]
    assert [grader.label for grader in graders] == ["default 2", "exact 2", "paper", "headline"]
    assert not any(grader.is_custom for grader in graders)
    with pytest.raises(InputError, match="Did you mean 'exact'"):
        grading.get_grader("exakt")


def test_grade_imports_no_model_code_or_solver_for_words():
    code = "import sys, uqnb.grading as g; g.grade('It is 7.', ['8']); "
    code += "print({'torch', 'uqnb.models', 'sympy', 'pint'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
