"""Graders, which decide whether a response is correct, and equivalences, which decide whether two responses agree.

The default grader fails closed: a response that mentions a gold answer among unknown words is undecided, and counts
as incorrect. docs/grading.md has examples and error rates.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import InputError, create_unknown_name_error
from . import token_f1
from .extraction import REFUSAL, extract_answer, extract_choice, extract_marked_answer, is_blank
from .matching import is_same_text, matches_answer, mentions_answer, select_candidates
lazy from ..models.entailment import is_entailed

DEFAULT_RULE_VERSION = "2"  # Increment it with any change in this package that can alter a grade or a cluster.
CUSTOM_NAME = "function"
JUDGED_BY = ", judged by "  # In a label, it separates the grader from the judge's name.
MANY_UNDECIDED_FRACTION = 0.05

type Verdict = Literal["correct", "incorrect", "undecided"]
type Grading = str | Callable[..., bool | Verdict]  # A name, or a function of (response, answers, question).
type Equivalence = str | Callable[..., bool]  # A name, or a function of (first, second, question).

# Every valid return value of a grading or equivalence function. 0, 1 and numpy's booleans equal the first two.
VERDICTS: dict[object, Verdict] = {
    **{True: "correct", False: "incorrect"},
    **{"correct": "correct", "incorrect": "incorrect", "undecided": "undecided"},
}


def grade(response: str, answers: str | Iterable[str], question: str = "") -> bool:
    """Return whether the default rule finds `response` correct."""
    return _apply_default_rule(response, answers, question) == "correct"


def list_gold_answers(answers: str | Iterable[str]) -> list[str]:
    return list(map(str, [answers] if isinstance(answers, str | int | float) else answers))


def _apply_default_rule(response: str, answers: str | Iterable[str], question: str) -> Verdict:
    gold_answers = list_gold_answers(answers)
    if is_blank(response):  # A refusal is correct if the gold answer is one too.
        is_refusal = bool(REFUSAL.match(str(response).strip().lower()))
        return VERDICTS[is_refusal and any(REFUSAL.match(answer.lower()) for answer in gold_answers)]
    text = str(response)
    # 70.000 is also German for 70000, and 004 is also 4.
    readings = {
        text,
        marked := extract_marked_answer(text) or text,
        re.sub(r"(?<=\d)\.(?=000\b)|^0+(?=\d+$)", "", marked),
    }
    pairs = [
        (reading, alternative)
        for reading in readings
        for answer in select_candidates(reading, tuple(gold_answers))
        for alternative in _list_alternatives(answer, question)
    ]
    if any(matches_answer(*pair, question, is_gold=True) for pair in pairs):
        return "correct"
    return "undecided" if any(mentions_answer(*pair, question) for pair in pairs) else "incorrect"


def _list_alternatives(answer: str, question: str) -> list[str]:
    """Return `answer`, the halves of "hit points or health points", and the option that "(B)" labels in `question`."""
    option = re.fullmatch(r"\([A-Z]\)", answer) and re.search(
        rf"{re.escape(answer)} *(.+?)(?= *\([A-Z]\)|$)", question, re.M
    )
    if option:
        return [answer, option[0], option[1]]
    halves = answer.split(" or ")
    return [answer, *halves] if question and len(halves) > 1 and all(" " in half for half in halves) else [answer]


def are_equivalent(first: str, second: str, question: str = "") -> bool:
    """Return whether two responses give the same answer. Unlike in `grade`, neither may be more precise."""
    if is_blank(first) or is_blank(second):
        return is_blank(first) and is_blank(second)
    first, second = (extract_marked_answer(response) or response for response in (first, second))
    return any(matches_answer(*pair, question, is_gold=False) for pair in ((first, second), (second, first)))


def is_exact_match(response: str, answers: Iterable[str], question: str = "") -> bool:
    """Return whether `response` equals a gold answer after normalization."""
    return any(is_same_text(response, answer) for answer in select_candidates(response, tuple(answers)))


def _passes_token_f1(response: str, answers: Sequence[str], question: str) -> bool:
    return token_f1.compute_best_f1(response, answers) >= token_f1.THRESHOLD


def _entail_each_other(first: str, second: str, question: str) -> bool:
    if is_exact_match(first, [second]):
        return True
    first, second = f"{question} {first}", f"{question} {second}"
    return is_entailed(first, second) and is_entailed(second, first)


@dataclass(frozen=True)
class Grader:
    """A grader or an equivalence, with the label that record keys, stored grades and policies hold."""

    name: str
    version: str  # For a user's function, its name.
    function: Callable[[str, Any, str], object]

    @property
    def label(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def is_custom(self) -> bool:
        """Whether this is a user's function. Its label does not identify its behaviour, so never reuse its results."""
        return self.name == CUSTOM_NAME

    def __call__(self, response: str, reference: Any, question: str) -> bool:
        return self._call_function(response, reference, question) == "correct"

    def get_verdict(
        self,
        response: str,
        answers: Sequence[str],
        question: str = "",
        choices: Sequence[str] = (),
        lettered: bool = True,
    ) -> Verdict:
        """Grade `response`. The default grader reads one of `choices` from it, if `lettered` also by its letter."""
        if self.name != "default":
            return "incorrect" if is_blank(response) else self._call_function(response, list(answers), question)
        if not choices:
            return _apply_default_rule(response, answers, question)
        if (choice := extract_choice(response, choices, lettered, question)) is not None:
            return VERDICTS[choice in answers]
        return (
            "undecided"
            if any(mentions_answer(extract_answer(response), answer, question) for answer in answers)
            else "incorrect"
        )

    def _call_function(self, response: str, reference: Any, question: str) -> Verdict:
        value = self.function(response, reference, question)
        if isinstance(value, float) or not isinstance(value, Hashable) or value not in VERDICTS:
            raise InputError(
                f"{self.label} returned {value!r:.80} for the response {response!r:.80}. "
                "It must return True, False or 'undecided', and must not be async."
            )
        return VERDICTS[value]


GRADERS = {
    "default": Grader("default", DEFAULT_RULE_VERSION, _apply_default_rule),
    "exact": Grader("exact", DEFAULT_RULE_VERSION, is_exact_match),
    # These two differ only on WordNet, which `epistemic.sampling` grades with the item's entity.
    "paper": Grader("paper", "", _passes_token_f1),
    "headline": Grader("headline", "", _passes_token_f1),
}
EQUIVALENCES = {
    "default": Grader("default", DEFAULT_RULE_VERSION, are_equivalent),
    "paper": Grader("paper", "", lambda first, second, question: _passes_token_f1(first, [second], question)),
    "entailment": Grader("entailment", DEFAULT_RULE_VERSION, _entail_each_other),
}


def get_grader(grading: Grading) -> Grader:
    return _resolve_grader(grading, "grading", GRADERS)


def get_equivalence(equivalence: Equivalence) -> Grader:
    return _resolve_grader(equivalence, "equivalence", EQUIVALENCES)


def _resolve_grader(value: Grading, parameter_name: str, registry: dict[str, Grader]) -> Grader:
    if not callable(value):
        if value not in registry:
            raise create_unknown_name_error(parameter_name, str(value), registry)
        return registry[value]
    function_name = get_function_name(value)
    try:
        inspect.signature(value).bind("response", "reference", "question")
    except TypeError:  # The function does not take the question.
        return Grader(CUSTOM_NAME, function_name, lambda response, reference, question: value(response, reference))
    return Grader(CUSTOM_NAME, function_name, value)


def get_function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def is_outdated_label(label: str) -> bool:
    """Return whether `label` names another version of a built-in grader or equivalence."""
    name, _, version = label.partition(",")[0].partition(" ")
    return name in GRADERS | EQUIVALENCES and version != (GRADERS | EQUIVALENCES)[name].version


def describe_grader(label: str) -> str:
    """Return a phrase that completes "graded by …"."""
    grader_label, _, judge_name = label.partition(JUDGED_BY)
    name, _, version = grader_label.partition(" ")
    token_f1_description = "the paper's token F1, which is lenient: “30 days” passes for “7 days”"
    return {
        "default": f"the default rule, version {version}",
        "exact": "exact match",
        "paper": token_f1_description,
        "headline": token_f1_description,
        CUSTOM_NAME: f"your function {version.partition(' ')[0]}",
    }.get(name, grader_label) + (f", and then by the judge {judge_name}" if judge_name else "")


def describe_undecided(correct: Collection[bool], undecided: Collection[bool]) -> str:
    """Return the number of undecided answers and the accuracy if all were correct, or "" if there is none."""
    if not (count := sum(undecided)):
        return ""
    verbs = "is undecided, and counts" if count == 1 else "are undecided, and count"
    is_many = count >= MANY_UNDECIDED_FRACTION * len(undecided)
    return (
        f"{count} of {len(undecided)} answers {verbs} as incorrect. "
        f"If all were correct, accuracy would be {(sum(correct) + count) / len(undecided):.2f}."
    ) + (" To decide them, set judge= (--judge) to a model." if is_many else "")


def warn_if_many_undecided(correct: Collection[bool], undecided: Collection[bool]) -> None:
    if sum(undecided) >= max(1, MANY_UNDECIDED_FRACTION * len(undecided)):
        warnings.warn(describe_undecided(correct, undecided), stacklevel=3)


def cluster_responses(
    responses: Sequence[str], equivalence: Callable[[str, str, str], bool], question: str = ""
) -> list[int]:
    """Return each response's cluster index: that of the first cluster whose every member is equivalent to it.

    Order `responses` by descending probability. With single linkage, "Adams" would join John to Samuel Adams.
    """
    clusters: list[list[str]] = []
    cluster_indices = []
    for response in responses:
        matches = (
            index
            for index, members in enumerate(clusters)
            if all(equivalence(response, member, question) for member in members)
        )
        cluster_index = next(matches, len(clusters))
        if cluster_index == len(clusters):
            clusters.append([])
        clusters[cluster_index].append(response)
        cluster_indices.append(cluster_index)
    return cluster_indices
