"""Public benchmarks: where each comes from, how a row becomes an item, and which subset a measurement uses."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
lazy import datasets

from ..errors import InputError, create_unknown_name_error, require_count
from ..records import Row
from . import wordnet
from .dataset import Item, UserDataset, hash_values
from .quotes import redact_text, restore_text

type SourceRow = Mapping[str, Any]  # A row in the schema of the benchmark's authors.


@dataclass(frozen=True)
class Hub:
    """A dataset on the Hugging Face Hub. If UQNB_DATA is set, $UQNB_DATA/DIRECTORY/SPLIT.parquet is read instead."""

    directory: str
    path: str
    config: str | None
    splits: tuple[str, ...]

    def __call__(self) -> list[SourceRow]:
        return [row for split in self.splits for row in self._load_split(split)]

    def _load_split(self, split: str) -> list[SourceRow]:
        if data_directory := os.environ.get("UQNB_DATA"):
            path = Path(data_directory, self.directory, f"{split}.parquet").expanduser()
            if not path.is_file():
                raise InputError(f"UQNB_DATA is set, but {path} does not exist. Put it there, or unset UQNB_DATA.")
            return pq.read_table(path).to_pylist()
        try:
            return datasets.load_dataset(self.path, self.config, split=split).to_list()
        except Exception as error:  # Each layer of a download raises its own exception types.
            raise InputError(
                f"Cannot download {self.path} ({summarize_error(error)}). Check the network, or set UQNB_DATA to a "
                f"directory that contains {self.directory}/{split}.parquet."
            ) from error


def summarize_error(error: Exception) -> str:
    """Return the start of a library's error message, on one line."""
    return " ".join(str(error).splitlines()[:2])[:300].rstrip(". ") or type(error).__name__


@dataclass(frozen=True)
class Benchmark:
    """A public dataset. Its records hold grades and none of its text, so figures need no copy of it."""

    name: str
    rows: Callable[[], Iterable[Any]]  # A Hub, or any function that returns the source rows.
    item: Callable[[Any], Item]  # Converts one source row.
    n: int | None = None  # The default subset size. None means every item.
    shuffled: bool = True  # Whether subsets take items in id order, which is pseudorandom, or in source order.

    # The remaining fields configure `evaluate`.
    prompt: str = "Question: {question}\n"  # May also contain {passage} and {choices}.
    scoring_cue: str = "Answer:"  # Ends the prompt under which answers are scored.
    generation_cue: str = "Answer:"  # Ends the prompt from which the model generates.
    choices: tuple[str, ...] = ()  # Set if every item has the same choices.
    parser: str | Callable[[str], str | None] = "first line"  # A key of `protocol.PARSERS`, or an answer extractor.
    max_new_tokens: int = 32
    training_rows: Callable[[], Iterable[Any]] | None = None
    few_shot_ids: tuple[str, ...] = ()  # The ids of the few-shot examples among `training_rows`.

    def get_items(self) -> Sequence[Item]:
        """Return the distinct items, in the order that subsets take them."""
        return _load_items(self.rows, self.item, self.shuffled, os.environ.get("UQNB_DATA"))

    def get_few_shot_example(self, item_id: str) -> Item:
        training_items = _load_items(self.training_rows or self.rows, self.item, False, os.environ.get("UQNB_DATA"))
        if example := next((item for item in training_items if item.id == item_id), None):
            return example
        raise InputError(
            f"Few-shot example {item_id} is not in your copy of {self.name}'s train split. Use a complete copy."
        )


@cache
def _load_items(
    load_rows: Callable[[], Iterable[Any]],
    convert_row: Callable[[Any], Item],
    shuffled: bool,
    data_directory: str | None,
) -> tuple[Item, ...]:
    """Load, convert and deduplicate rows. `data_directory` is used only as part of the cache key."""
    items_by_id: dict[str, Item] = {}
    for item in map(convert_row, load_rows()):
        if isinstance(item.answers, str):
            raise InputError(f"An item's answers must be a list or a tuple, not the string {item.answers!r}.")
        item = replace(item, answers=tuple(map(str, item.answers)), choices=tuple(map(str, item.choices)))
        items_by_id.setdefault(item.text_id, replace(item, id=item.text_id))
    return tuple(items_by_id[item_id] for item_id in (sorted(items_by_id) if shuffled else items_by_id))


@dataclass(frozen=True)
class BenchmarkSubset:
    """The first `n` items of a benchmark. Rows store their `rank`, so selecting them needs no copy of the items."""

    benchmark: Benchmark
    n: int | None = None
    excluded_ids: frozenset[str] = frozenset()
    is_public = True

    @property
    def name(self) -> str:
        return self.benchmark.name

    title = name

    @property
    def is_local(self) -> bool:
        return not isinstance(self.benchmark.rows, Hub) and self.benchmark.name not in BENCHMARKS

    @property
    def size(self) -> int:
        return self.n or self.benchmark.n or len(self.get_items())

    def get_items(self) -> Sequence[Item]:
        return self.benchmark.get_items()

    def take_first(self, n: int | None) -> Self:
        if n is not None:
            require_count("n", n)
        return replace(self, n=n or self.n)

    def exclude_examples(self, examples: Sequence[Item]) -> Self:
        """Compare ids, and also the text of the examples that have any, which needs a copy of the benchmark."""
        keys = {key for example in examples if example.question for key in example.leak_keys}
        leaked_items = [item for item in self.get_items() if keys & item.leak_keys] if keys else []
        return replace(self, excluded_ids=frozenset(item.id for item in [*examples, *leaked_items]))

    def assign_ids(self, compute_id: Callable[[Item], str]) -> Self:
        return self  # A benchmark's ids are fixed.

    def select_rows(self, stored_rows: pd.DataFrame) -> tuple[pd.DataFrame, int]:
        rows = stored_rows[stored_rows["rank"] < self.size].sort_values(["rank", "id"])[: self.size]
        return rows[~rows["id"].isin(self.excluded_ids)].reset_index(drop=True), self.size - len(rows)

    def get_missing_items(self, stored_rows: pd.DataFrame) -> list[Item]:
        """Assign the unused ranks to items that have no stored row. Stored rows keep their ranks."""
        items, stored_ids = self.get_items(), set(stored_rows["id"])
        candidates = [item for item in items if item.id not in stored_ids]
        unused_ranks = np.setdiff1d(np.arange(min(self.size, len(items) + 1)), stored_rows["rank"]).tolist()
        if len(unused_ranks) > len(candidates):
            raise InputError(f"n is {self.size}, but {self.name} has only {len(items)} items.")
        return [
            replace(item, rank=rank, location=f"Item {rank + 1}")
            for item, rank in zip(candidates, unused_ranks, strict=False)
        ]

    def get_row_items(self, rows: pd.DataFrame) -> list[Item]:
        items_by_id = {item.id: item for item in self.get_items()}
        if missing_count := sum(item_id not in items_by_id for item_id in rows["id"]):
            raise InputError(f"{missing_count} of these items are not in your copy of {self.name}.")
        return [items_by_id[item_id] for item_id in rows["id"]]

    def join_inputs(
        self, rows: pd.DataFrame, text_columns: Sequence[str], reserved: Iterable[str] = ()
    ) -> pd.DataFrame:
        items = self.get_row_items(rows)
        restored_rows = [
            self.restore_quotes(item, row, text_columns)
            for item, row in zip(items, rows.to_dict("records"), strict=True)
        ]
        return _build_item_table(items).join(pd.DataFrame(restored_rows).drop(columns="id")).set_axis(rows.index)

    def redact_quotes(self, item: Item, row: Row, text_columns: Sequence[str]) -> Row:
        redacted = {column: redact_text(row[column], item.text) for column in text_columns if column in row}
        return {"id": item.id, "rank": item.rank, **row, **redacted}

    def restore_quotes(self, item: Item, row: Row, text_columns: Sequence[str]) -> Row:
        return row | {column: restore_text(row[column], item.text) for column in text_columns if column in row}

    def compute_fingerprint(self) -> str:
        return hash_values(sorted((item.id, sorted(item.answers)) for item in self.get_items()))

    def require_answers(self) -> None:
        """Do nothing, so that the benchmark is not loaded."""


Dataset = UserDataset | BenchmarkSubset  # the items of one measurement


def get_benchmark(name: str | Benchmark) -> Benchmark:
    if isinstance(name, Benchmark):
        return name
    if name not in BENCHMARKS:
        raise create_unknown_name_error("dataset", name, BENCHMARKS)
    return BENCHMARKS[name]


def load(name: str | Benchmark) -> pd.DataFrame:
    """Return a benchmark's items as a table, in the order that subsets take them."""
    return _build_item_table(get_benchmark(name).get_items())


def join_text(rows: pd.DataFrame, name: str | Benchmark, said: Sequence[str] = ()) -> pd.DataFrame:
    """Join a benchmark's questions and answers to a record's `rows`, and restore quotes in the columns `said`."""
    return BenchmarkSubset(get_benchmark(name)).join_inputs(rows, said)


def _build_item_table(items: Sequence[Item]) -> pd.DataFrame:
    """Return the columns id, question, passage, choices and answer, omitting any that is empty."""
    columns: dict[str, list] = {
        "id": [item.id for item in items],
        "question": [item.question for item in items],
        "passage": [item.passage for item in items],
        "choices": [list(item.choices) for item in items],
        "answer": [list(item.answers) for item in items],
    }
    return pd.DataFrame({name: values for name, values in columns.items() if any(values)})


# The built-in benchmarks


def _convert_boolq_row(row: SourceRow) -> Item:
    return Item(row["question"], ("Yes" if row["answer"] else "No",), row["passage"])


def _convert_gsm8k_row(row: SourceRow) -> Item:
    steps, _, number = row["answer"].rpartition("####")
    solution = re.sub(r"<<.*?>>", "", steps).strip()  # Remove the calculator annotations.
    return Item(row["question"], (number.strip().replace(",", ""),), solution=solution)


def _convert_arc_row(row: SourceRow) -> Item:
    choices = dict(zip(row["choices"]["label"], row["choices"]["text"], strict=True))
    return Item(row["question"], (choices[row["answerKey"]],), choices=tuple(dict.fromkeys(choices.values())))


def _convert_lambada_row(row: SourceRow) -> Item:
    context, _, last_word = row["text"].rpartition(" ")
    return Item(context, (last_word,))


def _convert_triviaqa_row(row: SourceRow) -> Item:
    question = row["question"].strip()
    if '""' in question:  # CSV quoting that the source did not undo, often with the enclosing pair.
        is_enclosed = question.startswith('"') and question.endswith('"')
        question = (question[1:-1] if is_enclosed else question).replace('""', '"')
    return Item(question, tuple(dict.fromkeys([row["answer"]["value"], *row["answer"]["aliases"]])))


def _convert_ambigqa_row(row: SourceRow) -> Item:
    annotations = row["annotations"]
    answer_lists = annotations["answer"] + [answers for pairs in annotations["qaPairs"] for answers in pairs["answer"]]
    return Item(row["question"], tuple(dict.fromkeys(answer for answers in answer_lists for answer in answers)))


def _load_geonames_rows() -> list[SourceRow]:
    """Read the packaged table, which data/make_geonames.py writes."""
    return pq.read_table(Path(__file__).with_name("geonames.parquet")).to_pylist()


BOOLQ = Hub("boolq", "google/boolq", "default", ("validation",))
GSM8K = Hub("gsm8k", "openai/gsm8k", "main", ("test",))
TRIVIAQA = Hub("triviaqa", "mandarjoshi/trivia_qa", "rc.web.nocontext", ("validation",))

BUILT_IN_BENCHMARKS = [
    Benchmark(
        "boolq",
        BOOLQ,
        _convert_boolq_row,
        n=100,
        shuffled=False,
        prompt="Passage: {passage}\nQuestion: {question}?\nAnswer yes or no.\n",
        choices=("Yes", "No"),
        parser="first word",
        max_new_tokens=8,
        training_rows=replace(BOOLQ, splits=("train",)),
        # The first by id among those with short passages. Half are yes.
        few_shot_ids=tuple(
            "002d0358fdb0534f 00de4fc8f0a6cb2d 016345f65b36378b 006825fc7e15046f "
            "01c0c7b457fdc852 01670466ac67a568 01c9a7a478350886 01747a048c0067ce".split()
        ),
    ),
    Benchmark(
        "gsm8k",
        GSM8K,
        _convert_gsm8k_row,
        n=300,
        shuffled=False,
        prompt='Solve the following problem step by step. End with "Final Answer: <number>".\n\nQuestion: {question}\n',
        scoring_cue="Final Answer:",
        generation_cue="Solution:",
        parser="final number",
        max_new_tokens=256,
        training_rows=replace(GSM8K, splits=("train",)),
        few_shot_ids=tuple(
            "000a2c63f8913e63 000b0d48844802b3 00192510b233856e 0023c9b45dcd9049 "
            "0023cb1c6c982214 0043247af5515c7e 0044037582277403 004bccd152dd35a7".split()
        ),
    ),
    Benchmark(
        "arc_easy",
        Hub("arc_easy", "allenai/ai2_arc", "ARC-Easy", ("test",)),
        _convert_arc_row,
        n=500,
        parser="choice",
        max_new_tokens=24,
    ),
    Benchmark(
        "lambada",
        Hub("lambada", "EleutherAI/lambada_openai", "default", ("test",)),
        _convert_lambada_row,
        n=1000,
        prompt="{question}",
        scoring_cue="",
        generation_cue="",
        parser="next word",
        max_new_tokens=8,
    ),
    Benchmark("triviaqa", TRIVIAQA, _convert_triviaqa_row),
    Benchmark("triviaqa-train", replace(TRIVIAQA, splits=("train",)), _convert_triviaqa_row),
    Benchmark("ambigqa", Hub("ambigqa", "sewon/ambig_qa", "light", ("train", "validation")), _convert_ambigqa_row),
    Benchmark("wordnet", wordnet.load_synset_groups, wordnet.build_item),
    Benchmark("geonames", _load_geonames_rows, lambda row: Item(row["question"], tuple(row["answers"]))),
]
BENCHMARKS = {benchmark.name: benchmark for benchmark in BUILT_IN_BENCHMARKS}
