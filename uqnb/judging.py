"""The judge: a language model that decides, by forced choice, the responses that a grader did not pass."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from . import grading
from .data import Item, UserDataset, hash_values
from .experiment import Experiment, score_groups
from .measurement import Measurement
from .models import Capability, LanguageModel, ModelLike, resolve_model
from .records import Row

INSTRUCTION = (
    "Grade a response to a question against the gold answer. The response is Right if its final answer means the same "
    "as a gold answer, in any wording, with or without further detail. It is Wrong if it gives another answer, value "
    "or unit, denies the gold answer, lists several guesses, or gives no answer. Reply with one word: Right or Wrong."
)
TEMPLATE = "Question: {}\nGold answer: {}\nResponse: {}"
MAX_GOLD_ANSWERS = 10
MARGIN = 0.5  # The log-odds of "Right" above which a response is correct. Chosen on the tuning half, with the prompt.


class Judging(Experiment):
    """Measure the log-odds of "Right" against "Wrong". An item's `question` is the filled-in `TEMPLATE`."""

    kind: ClassVar[str] = "verdicts"

    def get_record_key(self) -> dict[str, Any]:
        return {"instruction": INSTRUCTION, "template": TEMPLATE}

    def estimate_token_count(self, item: Item) -> float:
        return 20 + len(item.question) / 4

    def get_required_capabilities(self) -> list[Capability]:
        return []

    def get_context_requirements(self, lm: LanguageModel, items: Sequence[Item]) -> list[tuple[str, int]]:
        return [(_build_prompt(lm, item), 4) for item in items]

    def measure_items(
        self, lm: LanguageModel, items: Sequence[Item], stored_rows: Sequence[Row] | None = None
    ) -> list[Row]:
        prompts = [_build_prompt(lm, item) for item in items]
        if lm.supports("score"):
            words = ("Right", "Wrong") if lm.supports("chat") else (" Right", " Wrong")
            groups = score_groups(lm, [[(prompt, word) for word in words] for prompt in prompts])
            log_odds = [float(right - wrong) for right, wrong in groups]
        else:
            texts = [completion.text for (completion,) in lm.generate(prompts, 4)]
            log_odds = [math.inf if re.fullmatch(r"\W*right\W*", text, re.I) else -math.inf for text in texts]
        return [{"id": item.id, "log_odds": value} for item, value in zip(items, log_odds, strict=True)]


def _build_prompt(lm: LanguageModel, item: Item) -> str:
    message = f"{INSTRUCTION}\n\n{item.question}"
    return lm.chat(message) if lm.supports("chat") else f"{message}\nGrade:"


def apply_judge(
    judge: ModelLike | None,
    verdicts: Iterable[grading.Verdict],
    responses: Iterable[str],
    gold_answers: Iterable[Sequence[str]],
    questions: Iterable[str],
) -> list[grading.Verdict]:
    """Return `verdicts`, with `judge` deciding each one that is not "correct", unless its response is blank."""
    results, items = list(verdicts), {}
    if judge is None:
        return results
    for index, (response, answers, question) in enumerate(zip(responses, gold_answers, questions, strict=True)):
        if results[index] != "correct" and len(answers) and not grading.is_blank(response):
            shown_answers = sorted(answers, key=lambda answer: answer.casefold() not in str(response).casefold())
            message = TEMPLATE.format(
                question, " | ".join(shown_answers[:MAX_GOLD_ANSWERS]), " ".join(str(response).split())
            )
            items[index] = Item(message, id=hash_values(message), location=f"The judge's prompt for row {index + 1}")
    if items:
        rows = Measurement(Judging(), resolve_model(judge), UserDataset(tuple(items.values()))).rows()
        for index, log_odds in zip(items, rows["log_odds"], strict=True):
            results[index] = "correct" if log_odds > MARGIN else "incorrect"
    return results


def get_judged_label(label: str, judge: ModelLike | None) -> str:
    return label if judge is None else f"{label}{grading.JUDGED_BY}{resolve_model(judge).label}"


def grade(response: str, answers: str | Iterable[str], question: str = "", judge: ModelLike | None = None) -> bool:
    """Return whether `response` gives one of the gold `answers`.

    The default rule fails closed: it passes no response that it cannot decide. With `judge`, that model decides.
    """
    gold_answers = grading.list_gold_answers(answers)
    verdict = grading.get_grader("default").get_verdict(response, gold_answers, question)
    return apply_judge(judge, [verdict], [response], [gold_answers], [question]) == ["correct"]
