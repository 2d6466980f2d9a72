"""Iterative-prompting curves: how far repeating a second response in the prompt moves the model from the first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit

from .. import data
from ..data import Item
from ..errors import InputError, create_unknown_name_error, require_count
from ..experiment import Experiment
from ..measurement import Measurement
from ..models import Capability, LanguageModel, ModelLike, resolve_model
from ..records import Row
from .prompts import STOP, Examples, GuessPrompts, PaperPrompts, load_examples

WORDINGS = ("paper", "guesses")
MAX_RESPONSE_TOKENS = 32  # A prompt must leave this many tokens of the context free.


@dataclass(frozen=True)
class Repetition(Experiment):
    """One item is one point of a curve. Its `source_row` has the keys question, first, second and t."""

    prompts: PaperPrompts

    kind: ClassVar[str] = "curves"

    def get_record_key(self) -> dict[str, Any]:
        return self.prompts.get_key()

    def get_required_capabilities(self) -> list[Capability]:
        return ["score", "chat"] if self.prompts.chat else ["score"]

    def estimate_call_count(self, item: Item) -> int:
        return 2

    def estimate_token_count(self, item: Item) -> float:
        return 45

    def measure_items(
        self, lm: LanguageModel, items: Sequence[Item], stored_rows: Sequence[Row] | None = None
    ) -> list[Row]:
        prompts = [
            self.prompts.build_answer_prompt(lm, item, [item.source_row["second"]] * item.source_row["t"])
            for item in items
        ]
        fits_context = lm.room(prompts) >= MAX_RESPONSE_TOKENS
        pairs = [
            (prompts[index], self.prompts.format_response(items[index].source_row[column]))
            for index in np.flatnonzero(fits_context).tolist()
            for column in ("first", "second")
        ]
        logprobs = np.full((len(items), 2), np.nan)
        logprobs[fits_context] = np.reshape(lm.score(pairs, stop=STOP), (-1, 2))
        return [
            {**item.source_row, "first_logprob": first, "second_logprob": second, "too_long": not fits}
            for item, (first, second), fits in zip(items, logprobs.tolist(), fits_context, strict=True)
        ]


def repetition(
    model: ModelLike,
    questions: Iterable[tuple[str, str, str]] | pd.DataFrame,
    t_max: int = 100,
    examples: Examples = "hinted",
    chat: bool = False,
    wording: str = "paper",
) -> Measurement:
    """Define the measurement of both responses' log-probabilities, for each (question, first, second) and t ≤ t_max.

    `questions` may be a table with those columns. A prompt that exceeds the model's context is marked `too_long`, and
    has no log-probabilities. `wording="guesses"` uses the prompt `with_guesses`, after its own ten few-shot examples.
    """
    if wording not in WORDINGS:
        raise create_unknown_name_error("wording", wording, WORDINGS)
    if wording == "guesses" and not (isinstance(examples, str) and examples == "hinted"):
        raise InputError("wording='guesses' has few-shot examples of its own. Omit `examples`.")
    require_count("t_max", t_max, minimum=0)
    if isinstance(questions, pd.DataFrame):
        questions = questions[["question", "first", "second"]].to_numpy().tolist()
    points = [
        {"question": question, "first": first, "second": second, "t": t}
        for question, first, second in questions
        for t in range(t_max + 1)
    ]
    items = [Item(str(point["question"]), id=data.hash_values(*point.values()), source_row=point) for point in points]
    prompts = GuessPrompts(chat=chat) if wording == "guesses" else PaperPrompts(load_examples(examples), chat)
    return Measurement(Repetition(prompts), resolve_model(model), data.UserDataset(tuple(items)))


def shares(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the column `share`, p(first) / (p(first) + p(second)), to rows of `repetition`, and drop `too_long` rows."""
    return rows.assign(share=expit(rows["first_logprob"] - rows["second_logprob"])).dropna(subset="share")
