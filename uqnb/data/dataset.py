"""An item, and a user's own dataset. `BenchmarkSubset` has the same members, which are documented here."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from ..errors import InputError, require_count
from ..records import Row

PUNCTUATION = re.compile(r"""[?!.,:;¿¡。"'“”‘’](?!\d)|\s""")  # Operators and decimal points change a question.


@dataclass(frozen=True)
class Item:
    """One question. Its text identifies it, never its row number."""

    question: str
    answers: tuple[str, ...] = ()  # Every accepted gold answer.
    passage: str = ""
    choices: tuple[str, ...] = ()
    solution: str = ""  # The steps to the answer, shown when the item is a few-shot example.
    entity: str = ""  # The subject of a WordNet question.
    children: tuple[str, ...] = ()  # The direct hyponyms of `entity`, which are paper A's labels.

    # The dataset sets the remaining fields.
    id: str = ""  # The id of the item's row in a record.
    rank: int | None = None  # The item's index in a benchmark subset.
    location: str = ""  # For error messages, such as "quiz.csv, line 3".
    source_row: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Every column of the user's row.

    @property
    def text(self) -> str:
        return "\n".join([self.question, self.passage, *self.choices])

    @property
    def text_id(self) -> str:
        """A hash of `text` that duplicates of the question have in common."""
        return hash_values(normalize_question(self.text))

    @property
    def leak_keys(self) -> set[tuple[str, frozenset[str]]]:
        """An example leaks the answer of any item with which it shares a key.

        They have the same question and passage, apart from punctuation, and the same choices or first gold answer.
        """
        text = PUNCTUATION.sub("", normalize_question(f"{self.question} {self.passage}"))
        groups = [self.choices, self.answers[:1]]
        return {(text, frozenset(map(normalize_question, group))) for group in groups}


def hash_values(*values: object) -> str:
    """Return a 16-digit hash of JSON-serializable values. Stored row ids depend on its exact output."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def normalize_question(text: str) -> str:
    """Remove differences in case, whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class UserDataset:
    """A user's questions, in their order and with their duplicates, and their mapping to the rows of a record."""

    items: tuple[Item, ...]
    title: str = "your questions"  # for display
    excluded_count: int = 0
    name = "own"  # in a record's key
    is_public = False  # A public dataset's records hold grades in place of its text, so figures need no copy of it.
    is_local = True  # A local dataset needs no download. It may have been edited, so it is graded on every read.

    @property
    def size(self) -> int:
        """The number of rows requested."""
        return len(self.items)

    def get_items(self) -> Sequence[Item]:
        """Return every item that a record of this dataset may hold."""
        return self.items

    def take_first(self, n: int | None) -> Self:
        """Return the dataset limited to its first `n` items, or unchanged if `n` is None."""
        if n is not None:
            require_count("n", n)
        return replace(self, items=self.items[:n])

    def exclude_examples(self, examples: Sequence[Item]) -> Self:
        """Return the dataset without the items whose answer a few-shot example leaks."""
        keys = {key for example in examples for key in example.leak_keys}
        items = tuple(item for item in self.items if not keys or keys.isdisjoint(item.leak_keys))
        return replace(self, items=items, excluded_count=self.size - len(items))

    def assign_ids(self, compute_id: Callable[[Item], str]) -> Self:
        """Return the dataset with the experiment's row ids, which hash what the model sees."""
        return replace(self, items=tuple(replace(item, id=compute_id(item)) for item in self.items))

    def select_rows(self, stored_rows: pd.DataFrame) -> tuple[pd.DataFrame, int]:
        """Return the requested rows among `stored_rows`, in item order, and the number that are missing."""
        ids = pd.DataFrame({"id": [item.id for item in self.items]}, dtype=str)
        rows = ids.merge(stored_rows, on="id").drop(columns="rank", errors="ignore")
        return rows, self.size - len(rows)

    def get_missing_items(self, stored_rows: pd.DataFrame) -> list[Item]:
        """Return the distinct requested items that have no row in `stored_rows`."""
        stored_ids = set(stored_rows["id"])
        return list({item.id: item for item in self.items if item.id not in stored_ids}.values())

    def get_row_items(self, rows: pd.DataFrame) -> list[Item]:
        """Return the item of each of the selected `rows`."""
        return list(self.items)

    def join_inputs(
        self, rows: pd.DataFrame, text_columns: Sequence[str], reserved: Iterable[str] = ()
    ) -> pd.DataFrame:
        """Return the dataset's columns followed by those of `rows`, with quotes restored in `text_columns`.

        An input column gains the suffix "_given" if its name is in `rows` or in `reserved`.
        """
        results = rows.drop(columns="id")
        new_names = {name: f"{name}_given" for name in (*results, *reserved)}
        return pd.DataFrame([item.source_row for item in self.items]).rename(columns=new_names).join(results)

    def redact_quotes(self, item: Item, row: Row, text_columns: Sequence[str]) -> Row:
        """Return `row` as a record stores it: with its id, and without any text of a public dataset."""
        return {"id": item.id, **row}

    def restore_quotes(self, item: Item, row: Row, text_columns: Sequence[str]) -> Row:
        """Return `row` with the text that `redact_quotes` removed."""
        return row

    def compute_fingerprint(self) -> str | None:
        """Return a hash of the gold answers that stored grades depend on, or None if no grades are stored."""
        return None

    def require_answers(self) -> None:
        """Raise InputError if an item has no gold answer."""
        for item in self.items:
            if not item.answers:
                raise InputError(f"{item.location}: there is no answer. Grading needs one for every question.")
