"""Score the responses and samples in a user's log, with no model."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .. import data
from ..data.fields import deserialize_list, flatten_cell, format_cell
from ..errors import InputError
from ..grading import Equivalence, Grader, Grading, extract_answer, get_equivalence, get_grader, warn_if_many_undecided
from ..judging import apply_judge, get_judged_label
from ..models import ModelLike
from ..reasoning import get_reasoning_mode
from ..records import Row
from .calibration import add_provenance
from .estimators import cluster_probabilities, entropy
from .sampling import cluster_answers

LOG_FIELDS = ("response", "samples", "logprobs")
LOG_SCORES = ("doubt", "se")


class LogFieldSpec(data.FieldSpec):
    """Also accepts `LOG_FIELDS` in `columns`. No model reads a log, so by default no column is a passage."""

    def __post_init__(self) -> None:
        question_columns = {name: header for name, header in self.field_mapping.items() if name not in LOG_FIELDS}
        data.FieldSpec(question_columns, answer_format=self.answer_format)  # This validates them.

    @cached_property
    def field_mapping(self) -> dict[str, str]:
        return {"response": "response", "samples": "samples", "passage": ""} | super().field_mapping


def score_responses(
    log: data.Questions,
    *,
    judge: ModelLike | None = None,
    reasoning: str | None = None,
    grading: Grading = "default",
    equivalence: Equivalence = "default",
    **field_options: Any,
) -> pd.DataFrame:
    """Score the uncertainty of each logged response by its agreement with the logged samples.

    Args:
        log: A file, a DataFrame or a list of rows, with `question`, `response` and `samples`, a list of at least two
            other responses to the question. Optional: `answer`, and `logprobs`, the log-probability of each sample.
        judge: A model that decides the responses that `grading` did not pass.
        reasoning: Which line is the answer, in a response of several lines that marks none: the first for "off", and
            the last for "cot" or "thinking". By default, the whole response is the answer.
        grading: The name of a grader, or a function of (response, answers, question).
        equivalence: The name of a rule for whether two answers agree, or a function of (first, second, question).
        **field_options: The fields of `data.FieldSpec`. `columns` may also name `response`, `samples` and `logprobs`.

    Returns:
        The log's columns, with `response` unchanged, and these:
        `extracted_answer`: the part of the response that is graded and compared, or "" if it gives no answer.
        `agreement`: the fraction of the samples that give the same answer.
        `doubt`, `se`: −ln of the smoothed agreement, and the samples' semantic entropy. High means uncertain.
        `clusters`, `mass`: the number of different sampled answers and, with `logprobs`, their total probability.
        `correct`, `undecided`: the grades, if there are gold answers.
    """
    grader, equivalence_rule = get_grader(grading), get_equivalence(equivalence)
    dataset = data.load_dataset(log, LogFieldSpec.from_options(field_options))
    items = dataset.get_items()
    has_logprobs = any(name.lower() == "logprobs" for item in items for name in item.source_row)
    results = pd.DataFrame(_score_item(item, has_logprobs, equivalence_rule, reasoning) for item in items)
    grader_label = get_judged_label(grader.label, judge) if any(item.answers for item in items) else ""
    if grader_label:
        results = results.join(_grade_answers(items, results["extracted_answer"].tolist(), grader, judge))
    scored = dataset.join_inputs(results.assign(id=""), (), reserved=["se_correct", "provenance"])
    scored.attrs["scores"] = list(LOG_SCORES)
    settings = {
        "source": "log",
        "equivalence": equivalence_rule.label,
        "logprobs": has_logprobs,
        "reasoning": reasoning,
    }
    return add_provenance(scored, items, settings, grader_label, LOG_SCORES)


def _parse_item(item: data.Item, has_logprobs: bool) -> tuple[str, list[str], list[float]]:
    """Return the row's response, its samples, and their log-probabilities or []."""
    location, cells = item.location, {name.lower(): cell for name, cell in item.source_row.items()}
    if not pd.api.types.is_scalar(cells.get("response", [])):
        raise InputError(f"{location}: the response is missing, or is not text. Give it as one string.")
    samples = flatten_cell(deserialize_list(cells.get("samples"), location), location)
    if len(samples) < 2:
        raise InputError(
            f"{location}: samples must be a list of at least 2 responses, got {cells.get('samples')!r:.60}. "
            "In a spreadsheet or CSV file, write it as JSON."
        )
    texts = flatten_cell(deserialize_list(cells.get("logprobs", []), location), location)
    logprobs = np.asarray(pd.to_numeric(texts, errors="coerce"), float)
    if has_logprobs and (len(logprobs) != len(samples) or not (np.isfinite(logprobs) & (logprobs <= 0)).all()):
        raise InputError(
            f"{location}: logprobs must have one summed log-probability, at most 0, for each of the {len(samples)} "
            f"samples, got {cells.get('logprobs')!r:.60}. To ignore the column, give --column logprobs=."
        )
    return format_cell(cells["response"]), samples, logprobs.tolist()


def _extract_logged_answer(response: str, question: str, reasoning: str | None) -> str:
    if reasoning:
        return extract_answer(response, question, is_reasoning=bool(get_reasoning_mode(reasoning).instruction))
    # The prompt is unknown, so no line is assumed to be the answer: samples could agree on "Sure!" and nothing else.
    first, last = (extract_answer(response, question, is_reasoning) for is_reasoning in (False, True))
    return first if first == last else " ".join(response.rpartition("</think>")[2].split())


def _score_item(item: data.Item, has_logprobs: bool, equivalence: Grader, reasoning: str | None) -> Row:
    response, samples, logprobs = _parse_item(item, has_logprobs)
    counts = Counter(samples)
    # As in `ask`, a repeated sample's probability counts once, and the most probable sample starts the first cluster.
    frequencies = {sample: math.log(count / len(samples)) for sample, count in counts.items()}
    logprob_by_sample = dict(zip(samples, logprobs, strict=True)) if has_logprobs else frequencies
    distinct_samples = sorted(counts, key=lambda sample: (-logprob_by_sample[sample], sample))
    *answers, answer = (
        _extract_logged_answer(text, item.question, reasoning) for text in [*distinct_samples, response]
    )
    *clusters, response_cluster = cluster_answers([*answers, answer], equivalence, item.question)

    sample_counts = np.array([counts[sample] for sample in distinct_samples])
    agreeing_count = sample_counts[np.equal(clusters, response_cluster)].sum() if answer else 0
    distinct_logprobs = np.array([logprob_by_sample[sample] for sample in distinct_samples])
    scores = {
        "extracted_answer": answer,
        "doubt": -math.log((agreeing_count + 0.5) / (len(samples) + 1)) if answer else math.inf,
        "se": entropy(cluster_probabilities(distinct_logprobs, clusters)) if answer and any(answers) else math.inf,
        "agreement": agreeing_count / len(samples),
        "clusters": len(set(clusters)),
    }
    return scores | {"mass": np.exp(distinct_logprobs) @ list(map(bool, answers))} if has_logprobs else scores


def _grade_answers(
    items: Sequence[data.Item], answers: Sequence[str], grader: Grader, judge: ModelLike | None
) -> pd.DataFrame:
    """Return `correct` and `undecided`, by row index, for the rows that have a gold answer."""
    rows = [
        (answer, list(item.answers), item.question, item.choices) for answer, item in zip(answers, items, strict=True)
    ]
    graded_rows = {index: row for index, row in enumerate(rows) if items[index].answers}
    responses, gold_answers, questions, choices = zip(*graded_rows.values(), strict=True)
    rule_verdicts = list(map(grader.get_verdict, responses, gold_answers, questions, choices, strict=True))
    verdicts = pd.Series(apply_judge(judge, rule_verdicts, responses, gold_answers, questions), list(graded_rows))
    warn_if_many_undecided(verdicts == "correct", verdicts == "undecided")
    return pd.DataFrame({"correct": verdicts == "correct", "undecided": verdicts == "undecided"})
