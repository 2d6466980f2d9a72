"""The model calls of Algorithm 3 and its baselines, and the rows that they produce."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np

from ..data import Item
from ..experiment import Experiment, score_groups
from ..grading import (
    Grader,
    cluster_responses,
    extract_answer,
    extract_marked_answer,
    extract_number,
    get_first_line,
    is_blank,
    is_exact_match,
    token_f1,
)
from ..models import Capability, Completion, LanguageModel
from ..reasoning import REASONING_MODES
from ..records import Row
from .estimators import cluster_probabilities, estimate_pair_agreement
from .prompts import STOP, DefaultPrompts, PaperPrompts

type AnswerKind = Literal["response", "likeliest", "greedy"]
type Request = tuple[int, str]  # An item's index in the batch, and the answer that its prompt quotes.
type CachedRows = Sequence[Sequence[Row]]  # For each item, its rows in records that differ only after sampling.

# The optional stages after sampling: the conditional table, and self-verification of the most likely answer.
STAGES = frozenset({"hints", "verdict"})
# The columns of a row that the sampling stage produces. They depend on no extractor, equivalence or grader.
SAMPLING_COLUMNS = (
    *("greedy", "greedy_logprob", "greedy_cut_off", "greedy_length"),
    *("strings", "counts", "logprobs", "cut_off", "shortest_length"),
)
# For each of the paper's graders, the column that stores its result.
PAPER_GRADE_COLUMNS = {"headline": "f1", "paper": "paper_f1", "exact": "exact"}
SENTENCE_WORD_COUNT = 5  # A sample with this many words is a sentence.
WORD = re.compile(r"[\u2e80-\ud7a3]|[^\s\u2e80-\ud7a3]+")  # Each Chinese, Japanese or Korean character counts as one.
NUMERIC_QUESTION = re.compile(
    r"\bhow (?:many|much|long|old|far|fast|tall)\b|\bcalculate\b"
    r"|\bwhat(?: percent|(?: is|'s| was) the (?:total|average)\b)",
    re.IGNORECASE,
)
MAX_FINAL_ANSWER_TOKENS = 64  # Reserved for the hint, when it is the final answer of a chain of thought.


@dataclass(frozen=True)
class Method:
    """Everything in which the paper's method and the default method differ."""

    key_fields: Mapping[str, str]  # Added to the record key.
    prompts_class: type[PaperPrompts]
    blank_line_tokens: int  # Extra tokens for a response that starts with blank lines. With 0, it is just blank.
    extract_answer: Callable[[str, str, bool], str]  # A function of (response, question, is_reasoning).
    answers_column: str  # Stores the samples' extracted answers.
    greedy_answer_column: str
    equivalence: str  # The default of the option `equivalence`.
    grading: str  # The default of the option `grading`.
    fixed_grade_columns: Mapping[str, str]  # For each grader whose result is stored in the row, its column.
    uses_agreement: bool  # Whether sentences are scored by agreement, in place of their probabilities.
    weigh_clusters: Callable[[Samples], np.ndarray]  # The cluster with the largest weight gives the response.
    required_stages: frozenset[str]  # The stages that `weigh_clusters` reads.
    columns_accepting_blanks: frozenset[str]  # Result columns in which a blank counts like any other answer.


METHODS = {
    "default": Method(
        key_fields={"method": "default"},
        prompts_class=DefaultPrompts,
        blank_line_tokens=2,
        extract_answer=extract_answer,
        answers_column="responses",
        greedy_answer_column="greedy_response",
        equivalence="default",
        grading="default",
        fixed_grade_columns={},
        uses_agreement=True,
        weigh_clusters=lambda samples: samples.cluster_sizes if samples.uses_agreement else samples.p,
        required_stages=frozenset(),
        columns_accepting_blanks=frozenset(),
    ),
    "paper": Method(
        key_fields={},
        prompts_class=PaperPrompts,
        blank_line_tokens=0,
        extract_answer=lambda response, question, is_reasoning: response,
        answers_column="strings",
        greedy_answer_column="greedy",
        equivalence="paper",
        grading="headline",
        fixed_grade_columns=PAPER_GRADE_COLUMNS,
        uses_agreement=False,
        weigh_clusters=lambda samples: samples.p @ samples.conditional,  # The marginal of the second answer.
        required_stages=frozenset({"hints"}),
        columns_accepting_blanks=frozenset({"mi", "se", "t0", "sv", "mass"}),
    ),
}


@dataclass(frozen=True)
class Samples:
    """One question's samples, as a score's function receives them.

    The arrays have one entry for each distinct sample, most probable first.
    """

    responses: list[str]
    counts: np.ndarray  # How many of the k samples were this one.
    logprobs: np.ndarray  # With no hint in the prompt, and including the terminator.
    clusters: np.ndarray  # Numbered from 0.
    greedy: str
    greedy_logprob: float  # NaN if the model cannot score.
    conditional_logprobs: np.ndarray | None  # [cluster whose representative is the hint, sample]. Needs "hints".
    verdict: float | None  # The log-odds of "True" in self-verification. Needs "verdict".
    method: Method = METHODS["paper"]
    gamma1: float = 0.0
    gamma2: float = 0.0
    conditional_counts: np.ndarray | None = None  # [hint, cluster], if the model cannot score.
    uses_agreement: bool = False  # The samples are sentences or chains of thought, whose probability reflects length.

    @classmethod
    def of(cls, row: Mapping[str, Any], gamma1: float = 0.0, gamma2: float = 0.0) -> Self:
        """Read a row of a `samples` record."""
        method = next(method for method in METHODS.values() if method.answers_column in row)
        return cls(
            responses=list(row[method.answers_column]),
            counts=np.asarray(row.get("counts", ())),
            logprobs=np.asarray(row["logprobs"]),
            clusters=np.asarray(row["clusters"]),
            greedy=row[method.greedy_answer_column],
            greedy_logprob=row["greedy_logprob"],
            conditional_logprobs=np.array(list(row["conditional_logprobs"])) if "conditional_logprobs" in row else None,
            verdict=row["true_logprob"] - row["false_logprob"] if "true_logprob" in row else None,
            method=method,
            gamma1=gamma1,
            gamma2=gamma2,
            conditional_counts=np.array(list(row["conditional_counts"])) if "conditional_counts" in row else None,
            uses_agreement=method.uses_agreement
            and (
                row.get("uses_agreement")
                or np.average(list(map(_is_sentence, row["strings"])), weights=row["counts"]) >= 0.5
            ),
        )

    @cached_property
    def representatives(self) -> np.ndarray:
        """The index of each cluster's most probable sample."""
        return np.unique(self.clusters, return_index=True)[1]

    @property
    def hints(self) -> list[str]:
        """The answer that represents each cluster. A single cluster needs no conditional table, and so no hint."""
        return [self.responses[index] for index in self.representatives] if len(self.representatives) > 1 else []

    @cached_property
    def p(self) -> np.ndarray:
        """The clusters' normalized probabilities."""
        return cluster_probabilities(self.logprobs, self.clusters)

    @cached_property
    def conditional(self) -> np.ndarray:
        """Row i is the clusters' probabilities when the representative of cluster i is the hint."""
        if len(self.p) == 1:
            return np.ones((1, 1))
        if self.conditional_counts is not None:
            counts = np.where(self.conditional_counts.any(axis=1, keepdims=True), self.conditional_counts, self.p)
            return counts / counts.sum(axis=1, keepdims=True)
        assert self.conditional_logprobs is not None, 'A score that reads `conditional` must have "hints" in `needs`.'
        return cluster_probabilities(self.conditional_logprobs, self.clusters)

    @cached_property
    def cluster_sizes(self) -> np.ndarray:
        """The number of samples in each cluster. Blank samples are not counted."""
        return np.bincount(self.clusters, self.counts * np.array([bool(response) for response in self.responses]))

    @property
    def pair_agreement(self) -> float:
        """The estimated probability that two samples give the same answer."""
        return estimate_pair_agreement(self.cluster_sizes, self.counts.sum()) if self.cluster_sizes.any() else 0.0

    @property
    def log_mass(self) -> float:
        """The logarithm of Z, the total probability of the samples that are not blank.

        From counts, Z is the fraction of samples whose answer was sampled again (Good–Turing), plus half a sample.
        """
        if math.isnan(self.greedy_logprob):
            return math.log((self.cluster_sizes[self.cluster_sizes > 1].sum() + 0.5) / (self.counts.sum() + 0.5))
        return float(np.logaddexp.reduce(self.logprobs[[bool(response) for response in self.responses]]))

    def get_answer_index(self, kind: AnswerKind) -> int:
        """Return an index into the distinct samples followed by the greedy answer."""
        if kind == "greedy":
            return len(self.responses)
        weights = self.method.weigh_clusters(self) if kind == "response" else self.p
        return int(self.representatives[weights.argmax()])

    def get_answer(self, kind: AnswerKind) -> str:
        return [*self.responses, self.greedy][self.get_answer_index(kind)]


@dataclass(frozen=True)
class Sampling(Experiment):
    """Sample, cluster, score after each hint, and self-verify. `epistemic.sampling` documents the fields."""

    method: Method
    prompts: PaperPrompts
    k: int
    temperature: float
    max_new_tokens: int
    seed: int
    equivalence: Grader
    tau: float
    ignore_entity: bool
    grader: Grader
    uses_counts: bool  # The model reasons or cannot score, so every probability is a fraction of its samples.
    stages: frozenset[str] = STAGES

    kind: ClassVar[str] = "samples"
    text_columns: ClassVar[tuple[str, ...]] = ("greedy", "strings", "greedy_response", "responses", "hinted_strings")
    greedy_column: ClassVar[str] = "greedy"
    postprocessing_fields: ClassVar[tuple[str, ...]] = ("equivalence", "tau", "ignore_entity", "skipped")

    def get_record_key(self) -> dict[str, Any]:
        key = self.prompts.get_key() | {
            "k": int(self.k),
            "max_new_tokens": int(self.max_new_tokens),
            "seed": int(self.seed),
            "temperature": float(self.temperature),
            **(
                {"tau": float(self.tau)}
                if self.equivalence.name == "paper"
                else {"equivalence": self.equivalence.label}
            ),
            **self.method.key_fields,
        }
        optional_fields = {
            "ignore_entity": bool(self.ignore_entity),
            "estimated_from": "sample counts" if self.uses_counts else None,
            "skipped": sorted(STAGES - self.stages),
        }
        return key | {name: value for name, value in optional_fields.items() if value}

    @property
    def is_reasoning(self) -> bool:
        return self.prompts.reasoning != "off"

    @property
    def is_thinking(self) -> bool:
        return REASONING_MODES[self.prompts.reasoning].thinking

    def get_required_capabilities(self) -> list[Capability]:
        is_required: dict[Capability, bool] = {"score": not self.uses_counts, "chat": self.prompts.chat}
        return [capability for capability in is_required if is_required[capability]]

    def estimate_call_count(self, item: Item) -> int:
        return 2 * self.k + 4 + (self.k**2 if "hints" in self.stages else 0)

    def estimate_token_count(self, item: Item) -> float:
        reasoning_tokens = self.max_new_tokens / 2 if self.is_reasoning else 0
        return self.k * (25 + 2 * self.k + len(item.question) / 6 + reasoning_tokens) + len(item.passage) / 4

    def get_context_requirements(self, lm: LanguageModel, items: Sequence[Item]) -> list[tuple[str, int]]:
        """Reserve tokens for one response as the hint, another as the answer, and its terminator."""
        hint_tokens = MAX_FINAL_ANSWER_TOKENS if self.is_reasoning else self.max_new_tokens
        token_count = hint_tokens + self.max_new_tokens + 1 + self.method.blank_line_tokens
        return [(self.prompts.build_answer_prompt(lm, item, [""]), token_count) for item in items]

    def build_greedy_pair(self, lm: LanguageModel, item: Item, greedy_text: str) -> tuple[str, str]:
        return self.prompts.build_answer_prompt(lm, item), self.prompts.format_response(greedy_text)

    # Measuring

    def measure_items(
        self, lm: LanguageModel, items: Sequence[Item], stored_rows: Sequence[Row] | None = None
    ) -> list[Row]:
        return self._run_stages(lm, items, self._sample_responses(lm, items, stored_rows), [[]] * len(items))

    def complete_rows(self, lm: LanguageModel, items: Sequence[Item], cached_rows: CachedRows) -> list[Row]:
        """Measure the items, and reuse the samples, hint prompts and verdicts that `cached_rows` already hold."""
        new_items = [item for item, cached in zip(items, cached_rows, strict=True) if not cached]
        new_rows = iter(self._sample_responses(lm, new_items) if new_items else [])
        rows = [
            {column: cached[0][column] for column in SAMPLING_COLUMNS} if cached else next(new_rows)
            for cached in cached_rows
        ]
        # A log-probability after a hint is stored by the index of its string, so the strings must be the same.
        compatible_rows = [
            [cached_row for cached_row in cached if list(cached_row["strings"]) == list(row["strings"])]
            for row, cached in zip(rows, cached_rows, strict=True)
        ]
        return self._run_stages(lm, items, rows, compatible_rows)

    @property
    def uses_custom_equivalence(self) -> bool:
        return self.equivalence.is_custom

    def is_stale(self, item: Item, row: Row) -> bool:
        """Apply the equivalence again, and return whether any stored cluster or count differs from the result."""
        if self._cluster_answers(item, Samples.of(row).responses) != list(row["clusters"]):
            return True
        stored_counts = [list(counts) for counts in row.get("conditional_counts", ())]
        return stored_counts != self._count_by_cluster(item, row)

    def list_equivalence_decisions(self, item: Item, row: Row) -> list[tuple[str, Sequence[Any], bool]]:
        """Return the arguments and result of every call to the equivalence on which `row` depends."""
        results: dict[tuple[str, ...], bool] = {}
        recorder = replace(self.equivalence, function=lambda *call: results.setdefault(call, self.equivalence(*call)))
        replace(self, equivalence=recorder).is_stale(item, row)
        return [("equivalence", call, result) for call, result in results.items()]

    def _run_stages(
        self, lm: LanguageModel, items: Sequence[Item], rows: list[Row], cached_rows: CachedRows
    ) -> list[Row]:
        """Add to each row of samples its answers, its clusters and the columns of each optional stage."""
        for item, row in zip(items, rows, strict=True):
            *answers, greedy_answer = (
                self._extract_answer(item, self._get_finished_text(completion))
                for completion in [*_list_completions(row), Completion(row["greedy"], cut_off=row["greedy_cut_off"])]
            )
            row |= {self.method.answers_column: answers, self.method.greedy_answer_column: greedy_answer}
            row["clusters"] = self._cluster_answers(item, answers)
            if self.is_reasoning:
                row["uses_agreement"] = True
        if "hints" in self.stages:
            self._measure_hints(lm, items, rows, cached_rows)
        if "verdict" in self.stages:
            self._verify_answers(lm, items, rows, cached_rows)
        return rows

    def _sample_responses(
        self, lm: LanguageModel, items: Sequence[Item], stored_rows: Sequence[Row] | None = None
    ) -> list[Row]:
        """Return `SAMPLING_COLUMNS`: the greedy response and the distinct samples, scored with no hint.

        `stored_rows` supply their own samples, in their own order, since rounding could change either.
        """
        prompts = [self.prompts.build_answer_prompt(lm, item) for item in items]
        greedy_completions = [completion for (completion,) in self._generate_responses(lm, prompts, 0.0, 1)]
        if stored_rows is None:
            sample_groups = self._generate_responses(lm, prompts, self.temperature, self.k)
        else:
            sample_groups = [
                [
                    sample
                    for sample, count in zip(_list_completions(row), row["counts"], strict=True)
                    for _ in range(count)
                ]
                for row in stored_rows
            ]
        counters = [Counter(sample.text for sample in samples) for samples in sample_groups]
        if self.uses_counts:
            logprob_groups = [np.log([np.nan, *counter.values()]) - np.log(self.k) for counter in counters]
        else:
            pair_groups = [
                [(prompt, self.prompts.format_response(string)) for string in (greedy.text, *counter)]
                for prompt, greedy, counter in zip(prompts, greedy_completions, counters, strict=True)
            ]
            logprob_groups = score_groups(lm, pair_groups, STOP)
        return [
            _build_sample_row(greedy, samples, logprobs.tolist(), keep_order=stored_rows is not None)
            for greedy, samples, logprobs in zip(greedy_completions, sample_groups, logprob_groups, strict=True)
        ]

    def _generate_responses(
        self, lm: LanguageModel, prompts: list[str], temperature: float, sample_count: int
    ) -> list[list[Completion]]:
        """Return whole chains of thought, or else first lines. The method may skip blank lines."""
        stop = STOP if not self.is_reasoning else None if self.prompts.chat else "\nQuestion:"
        arguments = (temperature, sample_count, self.seed) if temperature or sample_count > 1 else ()
        groups = [
            [Completion(completion.text.strip(), completion.logprob, completion.cut_off) for completion in group]
            for group in (lm.generate(prompts, self.max_new_tokens, stop, *arguments) if prompts else [])
        ]
        blank_indices = [index for index, group in enumerate(groups) if not all(line.text for line in group)]
        if blank_indices and self.method.blank_line_tokens and not self.is_reasoning:
            # The same seed samples the same tokens, and without a stop string generation continues past the newline.
            max_new_tokens = self.max_new_tokens + self.method.blank_line_tokens
            retries = lm.generate([prompts[index] for index in blank_indices], max_new_tokens, None, *arguments)
            for index, retry_group in zip(blank_indices, retries, strict=True):
                groups[index] = [
                    line if line.text else _truncate_after_answer(retry)
                    for line, retry in zip(groups[index], retry_group, strict=True)
                ]
        return groups

    def _get_finished_text(self, completion: Completion) -> str:
        """Return "" for a truncated chain of thought, whose last number is an intermediate result and no answer."""
        return "" if self.is_reasoning and completion.cut_off else completion.text

    def _extract_answer(self, item: Item, text: str) -> str:
        """Return the answer in `text`. If a solution answers a numeric question in a sentence, it is that number."""
        answer = self.method.extract_answer(text, item.question, self.is_reasoning)
        is_numeric_solution = self.is_reasoning and NUMERIC_QUESTION.search(item.question) and not item.choices
        if is_numeric_solution and _is_sentence(answer):
            return extract_number(text if extract_marked_answer(text) else answer) or answer
        return answer

    def _cluster_answers(self, item: Item, answers: list[str]) -> list[int]:
        if self.equivalence.name == "paper":
            return token_f1.cluster_responses(answers, self.tau, _get_entity_words(item) if self.ignore_entity else "")
        return cluster_answers(answers, self.equivalence, item.question)

    def _measure_hints(
        self, lm: LanguageModel, items: Sequence[Item], rows: list[Row], cached_rows: CachedRows
    ) -> None:
        """Add each string's `conditional_logprobs` after each hint, or the `conditional_counts` of k more samples."""
        column = "hinted_strings" if self.uses_counts else "conditional_logprobs"
        entries: dict[Request, Any] = {
            (index, hint): entry
            for index, cached in enumerate(cached_rows)
            for row in cached
            if column in row
            for hint, entry in zip(Samples.of(row).hints, row[column], strict=True)
        }
        requests = [[(index, hint) for hint in Samples.of(row).hints] for index, row in enumerate(rows)]
        missing = [request for row_requests in requests for request in row_requests if request not in entries]
        prompts = [self.prompts.build_answer_prompt(lm, items[index], [hint]) for index, hint in missing]
        if self.uses_counts:
            groups = self._generate_responses(lm, prompts, self.temperature, self.k)
            entries.update(zip(missing, (list(map(self._get_finished_text, group)) for group in groups), strict=True))
        else:
            pair_groups = [
                [(prompt, self.prompts.format_response(string)) for string in rows[index]["strings"]]
                for prompt, (index, _) in zip(prompts, missing, strict=True)
            ]
            entries.update(zip(missing, map(np.ndarray.tolist, score_groups(lm, pair_groups, STOP)), strict=False))
        for item, row, row_requests in zip(items, rows, requests, strict=True):
            row[column] = [list(entries[request]) for request in row_requests]
            if self.uses_counts:
                row["conditional_counts"] = self._count_by_cluster(item, row)
                if not self.uses_custom_equivalence:  # Only `is_stale` needs these samples again.
                    del row[column]

    def _count_by_cluster(self, item: Item, row: Row) -> list[list[int]]:
        """Count each hint's samples by the row's clusters. As in scoring, a sample in no cluster is ignored."""
        samples, table = Samples.of(row), []
        for strings in row.get("hinted_strings", ()):
            counts: Counter[int] = Counter()
            for string, count in Counter(strings).items():
                counts[self._cluster_answers(item, [*samples.responses, self._extract_answer(item, string)])[-1]] += (
                    count
                )
            table.append([counts[cluster] for cluster in range(len(samples.p))])
        return table

    def _verify_answers(
        self, lm: LanguageModel, items: Sequence[Item], rows: list[Row], cached_rows: CachedRows
    ) -> None:
        """Add `true_logprob` and `false_logprob`: the model's verdict on its most likely answer."""
        requests = list(enumerate(Samples.of(row).get_answer("likeliest") for row in rows))
        verdicts: dict[Request, Any] = {
            (index, Samples.of(row).get_answer("likeliest")): (row["true_logprob"], row["false_logprob"])
            for index, cached in enumerate(cached_rows)
            for row in cached
            if "true_logprob" in row
        }
        missing = [request for request in requests if request not in verdicts]
        prompts = [self.prompts.build_verification_prompt(lm, items[index], answer) for index, answer in missing]
        pair_groups = [
            [(prompt, self.prompts.format_response(word)) for word in ("True", "False")] for prompt in prompts
        ]
        verdicts.update(zip(missing, score_groups(lm, pair_groups), strict=False))
        for row, request in zip(rows, requests, strict=True):
            row["true_logprob"], row["false_logprob"] = map(float, verdicts[request])

    # Grading. Each list has a grade for each distinct sample and, last, for the greedy answer.

    @property
    def grader_label(self) -> str:
        return "" if self.grader.name in self.method.fixed_grade_columns else self.grader.label

    @property
    def uses_custom_grader(self) -> bool:
        return self.grader.is_custom

    def compute_fixed_grades(self, item: Item, row: Row) -> Row:
        grades = _compute_token_grades(item, self._get_answers(item, row)) if self.method.fixed_grade_columns else {}
        return {"labels": len(item.answers), **grades}

    def compute_grades(self, item: Item, row: Row) -> Row:
        answers, gold_answers = self._get_answers(item, row), list(item.answers)
        if self.grader.name in ("headline", "paper"):
            f1_scores = _compute_token_grades(item, answers)[PAPER_GRADE_COLUMNS[self.grader.name]]
            verdicts = ["correct" if f1 >= token_f1.THRESHOLD else "incorrect" for f1 in f1_scores]
        else:
            # A refusal has no answer, but is graded as written: the gold answer may be "I don't know".
            strings = [*row["strings"], row["greedy"]]
            texts = [string if is_blank(string) else answer for answer, string in zip(answers, strings, strict=False)]
            by_text = {
                text: self.grader.get_verdict(text, gold_answers, item.question, item.choices) for text in set(texts)
            }
            verdicts = [by_text[text] for text in texts]
        grades = {
            "grades": [verdict == "correct" for verdict in verdicts],
            "undecided": [verdict == "undecided" for verdict in verdicts],
        }
        if "exact" in self.method.fixed_grade_columns:
            return grades
        return grades | {"exact": [is_exact_match(answer, gold_answers) for answer in answers]}

    def _get_answers(self, item: Item, row: Row) -> list[str]:
        """Return the answers to grade. An item without a gold answer has none."""
        return [*row[self.method.answers_column], row[self.method.greedy_answer_column]] if item.answers else []


def cluster_answers(answers: Sequence[str], equivalence: Grader, question: str) -> list[int]:
    """Return each answer's cluster. A blank never joins an answer, whatever `equivalence` says."""
    return cluster_responses(
        answers, lambda a, b, question: a == b or (bool(a and b) and equivalence(a, b, question)), question
    )


def _build_sample_row(greedy: Completion, samples: list[Completion], logprobs: list[float], keep_order: bool) -> Row:
    """Return `SAMPLING_COLUMNS`. `logprobs` has the greedy response's value, then one for each distinct sample."""
    counts = Counter(sample.text for sample in samples)
    logprob_by_string = dict(zip(counts, logprobs[1:], strict=True))
    strings = list(counts) if keep_order else sorted(counts, key=lambda string: (-logprob_by_string[string], string))
    terminated_strings = {sample.text for sample in samples if not sample.cut_off}
    return {
        "greedy": greedy.text,
        "greedy_logprob": logprobs[0],
        "greedy_cut_off": greedy.cut_off,
        "greedy_length": len(greedy.text.strip()),
        "strings": strings,
        "counts": [counts[string] for string in strings],
        "logprobs": [logprob_by_string[string] for string in strings],
        "cut_off": [string not in terminated_strings for string in strings],
        "shortest_length": min(len(string.strip()) for string in strings),
    }


def _list_completions(row: Row) -> list[Completion]:
    return list(map(Completion, row["strings"], row["logprobs"], row["cut_off"], strict=True))


def _is_sentence(text: str) -> bool:
    return len(WORD.findall(text)) >= SENTENCE_WORD_COUNT or "⟦" in text  # A redacted quote has eight words or more.


def _truncate_after_answer(completion: Completion) -> Completion:
    """Keep the first non-blank line and the blank lines before it, so that the text is scored as it was generated."""
    line = get_first_line(completion.text)
    if not line:
        return Completion("", completion.logprob)
    end = completion.text.index(line) + len(line)
    is_cut_off = completion.cut_off and "\n" not in completion.text[end:]
    return Completion(completion.text[:end], completion.logprob, is_cut_off)


def _get_entity_words(item: Item) -> str:
    """Return the words that an answer to a WordNet question can copy from the question."""
    return f"type kind of {item.entity}" if item.entity else ""


def _compute_token_grades(item: Item, answers: list[str]) -> Row:
    """Return the columns in `PAPER_GRADE_COLUMNS`. `f1` and `paper_f1` differ only on WordNet."""
    f1_scores = [token_f1.compute_best_f1(answer, item.answers, _get_entity_words(item)) for answer in answers]
    return {
        "f1": f1_scores,
        "paper_f1": [token_f1.compute_best_f1(answer, item.children or item.answers) for answer in answers],
        "exact": [
            f1 > 0 and token_f1.is_exact_match(answer, item.answers)
            for answer, f1 in zip(answers, f1_scores, strict=True)
        ],
    }
