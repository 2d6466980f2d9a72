"""Extract the answer from a response: its text, its number, or the choice that it selects."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from .matching import matches_answer
from .normalization import is_numeric, tokenize_answer

BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
MARKER = re.compile(
    r"(?:final\s+answer|(?P<lead>\b[a-z][a-z' ]{0,40} )??\banswer(?=[*\s]*(?::|is\b))|####|(?:정답|答案)(?=[:：是]))"
    r"(?:[*\s:：是]|is\b)*(?P<answer>[^\n]*)",
    re.IGNORECASE,
)
# After any other words, as in "Some say the answer is 4", a marker does not assert its answer.
MARKER_LEAD = re.compile(
    r"(?:(?:so|thus|hence|therefore|and|then|i think|the|my|our|correct|right|best|final) )*", re.I
)
REFUSAL = re.compile(
    r"(?:sorry,? )?i(?: do not| don['’]t) know\b|i(?: am|['’]m) (?:not |un)sure\b"
    r"|i (?:cannot|can['’]t) (?:answer|say)\b"
)
API_REFUSAL_TEXT = "[refusal]"  # What a server model stores when its API refuses to answer.
CHOICE_LABEL = re.compile(r"\(([A-Z])\)\s*(?=\S)")  # As in the choice "(B) tin".
CHOICE_START = r"""\s*(?:[-*•] )?(?i:option |choice )?(?:\\text(?:bf)?\{|[*"'“($])*"""
CLAUSE_END = r"""[*"'”$}]*(?:\s*$|\)|[.,;:!](?!\w)|\s+(?:because|since|[-–—(](?!\d)))"""
# Text of the sampling prompt that a model writes before its answer, or in place of one.
ANSWER_PREFIX = re.compile(
    r"(?:(?:one|another|an|the) (?:\w+ )?answer (?:to (?:the )?(?:question|Q)(?: Q)? )?is\b:?|(?:A|Answer):)\s*", re.I
)
NEXT_TURN = re.compile(r"Q:|Question:|Passage:|Choices:|Consider the following|Provide an answer", re.I)


def extract_answer(response: str, question: str | None = None, is_reasoning: bool = False) -> str:
    """Return the answer in `response`, after any <think> block and before any invented next turn. It may be empty.

    It is the marked answer, or else the first line, or the last line if `is_reasoning`. Without `question` it is
    verbatim: `evaluate` grades this text. With `question` it is reduced to a short answer, as "The capital of Peru
    is Lima." to "Lima": `ask` clusters this text, and puts it in hint prompts.
    """
    text = _get_visible_turn(response)
    answer = extract_marked_answer(text) or get_first_line(text.rpartition("\n")[2] if is_reasoning else text)
    if question is None:
        return answer
    while prefix := ANSWER_PREFIX.match(answer):
        answer = answer[prefix.end() :]
    answer = _remove_restated_question(answer, question.casefold())
    answer = answer.replace("**", "").strip() if answer.count("**") > 1 else answer.strip()
    ends_in_abbreviation = re.search(r"\b[A-Za-z]\.[A-Za-z]\.$|\b(?:Jr|Sr|Inc|Ltd)\.$", answer)
    answer = answer if ends_in_abbreviation else answer.removesuffix(".")
    return "" if NEXT_TURN.match(answer) or is_blank(answer) else answer


def _remove_restated_question(sentence: str, question: str) -> str:
    """Return the complement of `sentence` if its subject only repeats the lower-case `question`."""
    subject, *complements = re.split(r" (?:is|are|was|were) ", sentence, maxsplit=1)
    is_restated = set(re.findall(r"\w+", subject.casefold())) <= {"the", "it", *re.findall(r"\w+", question)}
    has_alternatives = " or " in question  # Then the subject may be the answer.
    if complements and is_restated and not has_alternatives and not re.search(r"\bnot?\b", complements[0]):
        return complements[0]
    return sentence


def _get_visible_turn(response: str) -> str:
    """Remove the thinking, which runs to the end if its block is not closed, and any next turn."""
    text = response.rpartition("</think>")[2].partition("<think>")[0].strip()
    return "" if text == API_REFUSAL_TEXT else re.split(r"\s(?:Q|Question|Passage):", text, maxsplit=1)[0].strip()


def get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0].strip()


def extract_marked_answer(text: str) -> str | None:
    r"""Return the content of the last \boxed{…}, or the text after the last "Final answer:" or "the answer is".

    Several boxes on one line are one answer.
    """
    text = _get_visible_turn(text)
    if lines := [boxes for line in text.splitlines() if (boxes := BOXED.findall(line))]:
        return ", ".join(dict.fromkeys(lines[-1]))
    answers = [
        match["answer"] if MARKER_LEAD.fullmatch(match["lead"] or "") else match[0]
        for match in MARKER.finditer(text)
        if match["answer"].strip()
    ]
    return answers[-1].strip() if answers else None


def is_blank(response: object) -> bool:
    """Return whether `response` is missing, empty, only punctuation, or a refusal such as "I don't know"."""
    if not isinstance(response, str):
        return response is None or response != response
    return not response.strip().strip(" .…_?\"'`") or bool(REFUSAL.match(" ".join(response.lower().split())))


def extract_number(text: str) -> str | None:
    """Return, as a decimal, the first number of the marked answer, or else the last number of the first line."""
    marked_tokens = tokenize_answer((extract_marked_answer(text) or "").rpartition("=")[2])
    return next(filter(is_numeric, [*marked_tokens, *reversed(tokenize_answer(extract_answer(text)))]), None)


def is_number(text: str) -> bool:
    """Return whether `text` is one number, with an optional currency sign. A code such as 007 is not a number."""
    tokens = tokenize_answer(text.strip(" $€£"))
    return len(tokens) == 1 and is_numeric(tokens[0]) and bool(re.fullmatch(r"[-−–$€£\d.,/ ]+", text))


def extract_choice(text: str, choices: Sequence[str], lettered: bool = False, question: str = "") -> str | None:
    """Return the choice that is the first clause of the answer in `text`, or else the only choice that matches it.

    Set `lettered` if the prompt listed the choices in order: a lone "B" then selects the second.
    """
    if re.match(r"\s*[-*•] .*\n[-*•]", text):  # The model continues the prompt's list, and selects nothing.
        return None
    answer = extract_answer(text)
    spellings = {
        spelling.removesuffix(".") or spelling: choice
        for choice in choices
        for spelling in (*CHOICE_LABEL.split(choice, maxsplit=1)[1:], choice)
    }
    letters = dict(zip(ascii_uppercase, choices, strict=False)) if lettered else {}
    # The longest spelling wins, and case breaks a tie.
    for spelling in sorted(letters | spellings, key=lambda text: (-len(text), text not in answer)):
        if match := re.match(rf"{CHOICE_START}(?i:{re.escape(spelling)}){CLAUSE_END}", answer):
            choice, remainder = (letters | spellings)[spelling], answer[match.end() :]
            others = "|".join(re.escape(text) for text, other in (letters | spellings).items() if other != choice)
            names_another = others and re.search(rf"(?<![\w'’.-])(?i:{others}){CLAUSE_END}", remainder)
            return None if names_another else choice
    matches = {choice for text, choice in spellings.items() if matches_answer(answer, text, question, is_gold=False)}
    matches |= {choice for letter, choice in letters.items() if re.fullmatch(rf"It is \(?{letter}\)?\.?", answer)}
    return matches.pop() if len(matches) == 1 else None
