"""Uncertainty scores. Each is one function of a question's `Samples`, and needs no model."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from ..errors import InputError, create_unknown_name_error, require_between
from ..grading import Grading, get_grader, is_blank, token_f1
from ..records import Row
from .estimators import entropy, estimate_information_from_counts, mutual_information
from .sampling import PAPER_GRADE_COLUMNS, STAGES, AnswerKind, Samples

SHORT_LENGTH_LIMIT = 20  # The paper's filter keeps answers with fewer characters than this.
# For each answer that a score can serve, the column of its text and the column of its grade.
ANSWER_COLUMNS: dict[AnswerKind, tuple[str, str]] = {
    "response": ("response", "correct"),
    "likeliest": ("se_response", "se_correct"),
    "greedy": ("t0_response", "t0_correct"),
}
OTHER_COLUMNS = (
    *("id", "question", "clusters", "mass", "pair_agreement", "cut_off", "cut_off_samples", "short"),
    *("exact", "undecided", "abstained", "provenance", "p", "conditional"),
)
# The optional stage that each column of a record shows to have been measured.
STAGE_BY_COLUMN = {"conditional_logprobs": "hints", "conditional_counts": "hints", "true_logprob": "verdict"}


@dataclass(frozen=True)
class Score:
    """The definition of an uncertainty score."""

    name: str  # Its column.
    label: str  # Its name in figures and tables.
    function: Callable[[Samples], float]
    direction: int = 1  # 1 if a high value means uncertain, and -1 if a low value does.
    serves: AnswerKind = "response"  # The answer whose correctness it predicts.
    needs: Collection[str] = STAGES  # A subset of "hints" and "verdict".
    when_blank: float | None = None  # Its value for a blank answer. The default is infinite uncertainty.

    @property
    def needs_logprobs(self) -> bool:
        """Whether it cannot be estimated from sample counts."""
        return self.name == "t0" or "verdict" in self.needs

    def get_stages(self, uses_agreement: bool) -> Collection[str]:
        """Return `needs`. Where every row is scored by agreement, `doubt` needs no stage."""
        return () if uses_agreement and self.name == "doubt" else self.needs

    def compute_value(self, samples: Samples) -> float:
        if is_blank(samples.get_answer(self.serves)) and self.name not in samples.method.columns_accepting_blanks:
            return self.direction * math.inf if self.when_blank is None else self.when_blank
        return float(self.function(samples))


def _compute_information(samples: Samples) -> float:
    if samples.conditional_counts is not None and len(samples.p) > 1:
        return estimate_information_from_counts(samples.p, samples.conditional_counts)
    return mutual_information(samples.p, samples.conditional, samples.gamma1, samples.gamma2)


def _compute_doubt(samples: Samples) -> float:
    """Return M.I. − ln Z. Normalizing p hides how little probability the samples have, and ln Z restores it.

    A sentence's probability falls with its length, so sentences get −ln of the agreement between their answers.
    """
    if samples.uses_agreement:
        return -math.log(samples.pair_agreement)
    return _compute_information(samples) - samples.log_mass


BUILT_IN_SCORES = (
    Score("doubt", "Doubt", _compute_doubt, needs=["hints"]),
    Score("mi", "M.I.", _compute_information, needs=["hints"]),
    Score("se", "S.E.", lambda samples: entropy(samples.p), serves="likeliest", needs=[]),
    Score("t0", "T0", lambda samples: np.exp(samples.greedy_logprob), -1, "greedy", needs=[], when_blank=0),
    Score("sv", "S.V.", lambda samples: expit(samples.verdict), -1, "likeliest", ["verdict"], when_blank=0),
)
SCORES = {score.name: score for score in BUILT_IN_SCORES}


def add_score(score: Score) -> None:
    """Register `score` for `ask`, `calibrate` and the notebooks. It replaces an added score of the same name."""
    answer_columns = [column for columns in ANSWER_COLUMNS.values() for column in columns]
    if score.name in (*OTHER_COLUMNS, *answer_columns, *(built_in.name for built_in in BUILT_IN_SCORES)):
        raise InputError(f"name={score.name!r} is a built-in column. Give the score another name.")
    if score.direction not in (1, -1):
        raise InputError(f"direction must be 1 or -1, got {score.direction!r}.")
    if score.serves not in ANSWER_COLUMNS:
        raise create_unknown_name_error("value of `serves`", score.serves, ANSWER_COLUMNS)
    for stage in set(score.needs) - STAGES:
        raise create_unknown_name_error("value in `needs`", stage, sorted(STAGES))
    SCORES[score.name] = score


def chosen_scores(names: str | Iterable[str] | None = None) -> list[Score]:
    """Return the definitions of the named scores, or of every score."""
    names = [names] if isinstance(names, str) else list(names or SCORES)
    for name in names:
        if name not in SCORES:
            raise create_unknown_name_error("score", name, SCORES)
    return [SCORES[name] for name in dict.fromkeys(names)]


def score_labels() -> dict[str, str]:
    """Return the labels, by name, of the paper's four scores and of any added score."""
    return {name: score.label for name, score in SCORES.items() if name != "doubt"}


def direction(name: str) -> int:
    """Return 1 if a high value of the column `name` means uncertain, else -1. An unregistered column gives 1."""
    return SCORES[name].direction if name in SCORES else 1


def get_grade_column(name: str) -> str:
    """Return the column that grades the answer which the score `name` serves."""
    return ANSWER_COLUMNS[SCORES[name].serves if name in SCORES else "response"][1]


def scores(
    rows: pd.DataFrame,
    gamma1: float = 0.0,
    gamma2: float = 0.0,
    grading: Grading | None = None,
    threshold: float = token_f1.THRESHOLD,
    names: Iterable[str] | None = None,
    keep_distributions: bool = False,
) -> pd.DataFrame:
    """Return one row for each question, with the scores in `names`, or else every score that `rows` support.

    `rows` carry the grades of the `grading` that `sampling` received. Rows of the paper's method also store each of
    the paper's gradings: `grading` selects one, and `threshold` is the token F1 at which an answer is correct.
    `keep_distributions` adds the arrays `p` and, if the hints were measured, `conditional`.
    """
    require_between("threshold", threshold, 1e-9, 1)
    grades_column = _select_grades_column(rows, grading)
    if grades_column == "grades" and threshold != token_f1.THRESHOLD:
        raise InputError(f"threshold={threshold} applies only to the paper's gradings. Omit it, or use method='paper'.")
    uses_counts = rows["greedy_logprob"].isna().all()
    stages = {stage for column, stage in STAGE_BY_COLUMN.items() if column in rows}
    definitions = [
        score
        for score in chosen_scores(names)
        if names
        or (
            stages.issuperset(score.get_stages("uses_agreement" in rows)) and not (uses_counts and score.needs_logprobs)
        )
    ]

    def score_row(row: Row) -> Row:
        samples = Samples.of(row, gamma1, gamma2)
        indices = {kind: samples.get_answer_index(kind) for kind in ANSWER_COLUMNS}
        mass_has_blanks = "mass" in samples.method.columns_accepting_blanks and not uses_counts
        result = {
            "id": row["id"],
            **{column: samples.get_answer(kind) for kind, (column, _) in ANSWER_COLUMNS.items()},
            **{score.name: score.compute_value(samples) for score in definitions},
            "clusters": len(samples.p),
            "mass": np.exp(samples.logprobs).sum() if mass_has_blanks else math.exp(samples.log_mass),
            "pair_agreement": samples.pair_agreement if samples.uses_agreement else math.nan,
            "cut_off": row["cut_off"][indices["response"]],
            "cut_off_samples": sum(
                count for count, cut_off in zip(samples.counts, row["cut_off"], strict=False) if cut_off
            ),
            "short": max(row["greedy_length"], row["shortest_length"]) < SHORT_LENGTH_LIMIT,
        }
        if row["labels"]:
            grades = row[grades_column]
            result |= {column: grades[indices[kind]] >= threshold for kind, (_, column) in ANSWER_COLUMNS.items()}
            result["exact"] = row["exact"][indices["response"]]
            result["undecided"] = (
                grades_column == "grades" and "undecided" in row and row["undecided"][indices["response"]]
            )
        if keep_distributions:
            result |= {"p": samples.p, "conditional": samples.conditional} if "hints" in stages else {"p": samples.p}
        return result

    table = pd.DataFrame(map(score_row, rows.to_dict("records")))
    return table.assign(estimated_from="sample counts") if uses_counts else table


def _select_grades_column(rows: pd.DataFrame, grading: Grading | None) -> str:
    """Return the column of `rows` that `grading` produced, so that no grade appears under another grader's name."""
    grader = get_grader(grading) if grading else None
    if "grades" in rows and (not grader or (rows["graded_by"] == grader.label).all()):
        return "grades"
    column = PAPER_GRADE_COLUMNS.get(grader.name if grader else "headline")
    if column is None or "f1" not in rows:
        raise InputError(f"These rows were not graded by grading={grading!r}. Pass that grading to `sampling`.")
    return column
