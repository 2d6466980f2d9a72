"""The interface through which `Measurement` keys, measures and grades an experiment's rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from .data import Item
from .models import Capability, LanguageModel
from .records import Row


class Experiment(ABC):
    kind: ClassVar[str]  # the directory of its records in a store
    text_columns: ClassVar[tuple[str, ...]] = ()  # columns that hold generated text
    greedy_column: ClassVar[str | None] = None  # the text column that holds the greedy response
    postprocessing_fields: ClassVar[tuple[str, ...]] = ()  # fields of the key that do not change the responses

    @abstractmethod
    def get_record_key(self) -> dict[str, Any]:
        """Return every setting that can change a row."""

    @abstractmethod
    def estimate_token_count(self, item: Item) -> float:
        """Return roughly how many tokens the model processes for `item`."""

    @abstractmethod
    def measure_items(
        self, lm: LanguageModel, items: Sequence[Item], stored_rows: Sequence[Row] | None = None
    ) -> list[Row]:
        """Return one row per item. In verification, `stored_rows` holds the random samples to reuse."""

    def complete_rows(
        self, lm: LanguageModel, items: Sequence[Item], cached_rows: Sequence[Sequence[Row]]
    ) -> list[Row]:
        """Return one row per item, reusing the responses in each item's rows under other `postprocessing_fields`."""
        return self.measure_items(lm, items)

    def estimate_call_count(self, item: Item) -> int:
        """Return an upper bound on the number of texts that the model generates or scores for `item`."""
        return 10

    def get_required_capabilities(self) -> list[Capability]:
        return ["score"]

    def get_context_requirements(self, lm: LanguageModel, items: Sequence[Item]) -> list[tuple[str, int]]:
        """Return each item's longest prompt and the token count that must fit after it, or [] to skip the check."""
        return []

    def build_greedy_pair(self, lm: LanguageModel, item: Item, greedy_text: str) -> tuple[str, str]:
        """Return the (prompt, continuation) pair that produced `greedy_text`."""
        raise NotImplementedError

    @property
    def is_thinking(self) -> bool:
        """Whether the prompts enable the model's thinking mode. Otherwise a <think> block is an error."""
        return False

    # A user's function may change between calls, so its stored results are never trusted.

    @property
    def uses_custom_grader(self) -> bool:
        """Whether grades depend on a user's function. They are then computed on every read, and never stored."""
        return False

    @property
    def uses_custom_equivalence(self) -> bool:
        """Whether rows depend on a user's function. Every cached row is then checked with `is_stale`."""
        return False

    def is_stale(self, item: Item, row: Row) -> bool:
        return False

    # The papers' own grades never change, so they are stored in a benchmark's rows.
    # Any other grade is computed from the rows, and stored beside them.

    def compute_fixed_grades(self, item: Item, row: Row) -> Row:
        return {}

    @property
    def grader_label(self) -> str:
        """The label of the grader behind `compute_grades`, or "" if the fixed grades suffice."""
        return ""

    def compute_grades(self, item: Item, row: Row) -> Row:
        return {}


def score_groups(
    lm: LanguageModel, groups: Sequence[Sequence[tuple[str, str]]], stop: str | None = None
) -> list[np.ndarray]:
    """Score all groups of pairs in one call, so that the model can batch them and share their prefixes."""
    pairs = [pair for group in groups for pair in group]
    logprobs = np.asarray(lm.score(pairs, stop=stop) if pairs else [], float)
    return np.split(logprobs, np.cumsum([len(group) for group in groups])[:-1])
