"""Abstention policies with a guarantee, by Learn-then-Test: exact binomial tests in a fixed sequence."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import bdtr

from .. import data, migration, stats, workspace
from ..errors import InputError, create_unknown_name_error, require_fraction
from ..grading import describe_grader, is_blank
from ..records import are_same_weights
from .scores import direction

FIRST_TEST_COUNT = 100  # Answered questions in the first test. With far fewer, chance would end the sequence at once.
FIRST_TEST_FRACTION = 0.1  # Or this fraction of a large set, so that the first test gains power with the set's size.
GROWTH_FACTOR = 1.05  # Of the answered count, from one test to the next.
PROMPT_COLUMNS = ("question", "passage", "passages", "context", "choices", "options", "endings")
SCORE_DECIMALS = 2  # Of the scores in `provenance`. A table may be rounded this far, and keeps its model.
TABLE_READERS = {
    ".csv": lambda path: pd.read_csv(path, keep_default_na=False, na_values=[""]),
    ".jsonl": lambda path: pd.read_json(path, lines=True, dtype=False, precise_float=True),
    ".parquet": pd.read_parquet,
}
SETTING_DESCRIPTIONS = {"content": "set of model files", "weights": "set of weights", "logits": "logit precision"}

type Decision = tuple[
    str, Sequence[Any], bool
]  # "grading" or "equivalence", a user's function's arguments, its result.


@dataclass(frozen=True)
class Policy:
    """A rule that abstains at or beyond `threshold`, and on a blank response. Its field names are its JSON keys."""

    score: str
    threshold: float
    target_error: float
    delta: float
    questions: int  # The number of distinct calibration questions.
    answered: int  # How many of them this policy answers.
    errors: int  # How many of those answers are incorrect.
    fitted_to: dict[str, Any] | None = None  # The model and settings, if the scores came from `ask`.
    shortfall: str = ""  # Why no threshold is certified.
    grading: str = ""  # The grader's label, if the grades came from `ask`.
    direction: int = 1  # The score's direction.
    decisions: str = ""  # The hash that names the local file of the user's functions' decisions in calibration.

    def abstains(self, scored: pd.DataFrame) -> pd.Series:
        """Return whether the policy abstains on each row. Raise if `provenance` shows another model or setting."""
        if self.grading != migration.LEGACY_GRADING:  # Only `ask` can migrate the model key of 0.3.1.
            for settings in _list_distinct(cell.get("settings") for cell in _read_provenance(scored)):
                self.require_settings(settings or self.fitted_to or {})
        is_answered = _read_uncertainty(scored, self.score, self.direction, math.inf) < self.direction * self.threshold
        return pd.Series(~is_answered, scored.index, name=self.score)

    def load_decisions(self) -> list[Decision] | None:
        """Return the decisions of the user's functions in calibration, or None if their file is missing or altered."""
        path = _get_decisions_path(self.decisions)
        text = path.read_text() if path.is_file() else ""
        return json.loads(text) if data.hash_values(text) == self.decisions else None

    def require_settings(self, settings: dict[str, Any]) -> None:
        """Raise if `settings` differ from `fitted_to`. Weights are compared only if both sides know them."""
        expected = self.fitted_to or settings
        names = set(expected) | set(settings)
        weights = (expected.get("weights") or "", settings.get("weights") or "")
        if not all(weights) or are_same_weights(*weights):
            names.discard("weights")
        if changed := sorted(name for name in names if settings.get(name) != expected.get(name)):
            differences = " and another ".join(SETTING_DESCRIPTIONS.get(name, name) for name in changed)
            raise InputError(
                f"This policy was calibrated with another {differences}, so its guarantee does not hold. Use the model "
                "in its `fitted_to` and omit the settings, which the policy supplies, or calibrate again."
            )

    def __str__(self) -> str:
        guarantee = f"an error of at most {self.target_error:g} with probability {1 - self.delta:g}"
        grading = f"Answers were graded by {describe_grader(self.grading or 'the `correct` column as given')}."
        if not self.answered:
            summary = f"Always abstain: {self.questions} distinct questions did not certify {guarantee}."
            return " ".join(filter(None, [summary, self.shortfall, grading]))
        if math.isinf(self.threshold):
            rule = "Always answer, unless the response is blank"
        else:
            rule = f"Abstain when {self.score} is at {'least' if self.direction > 0 else 'most'} {self.threshold:.4g}"
        return (
            f"{rule}. That answers {self.answered} of the {self.questions} distinct calibration questions, "
            f"{self.errors} incorrectly. On questions from the same distribution, the answers have {guarantee}. "
            f"{grading}"
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the policy as JSON."""
        threshold = self.threshold if math.isfinite(self.threshold) else str(self.threshold)  # JSON has no infinity.
        with workspace.write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self) | {"threshold": threshold}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a policy that `save` wrote."""
        try:
            fields = json.loads(workspace.resolve_path(path).read_bytes())
            fields |= {name: float(fields[name]) for name in ("threshold", "target_error", "delta")}
            fields["fitted_to"] = dict(fields.get("fitted_to") or {}) or None
            fields.setdefault("direction", direction(fields["score"]))
            return cls(**migration.migrate_policy(fields))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read a policy from {path}: {error}") from error


def calibrate(
    scored: pd.DataFrame | str | PathLike[str], score: str | None = None, target_error: float = 0.1, delta: float = 0.05
) -> Policy:
    """Return the policy that answers the most questions, among those whose error rate is certified.

    With probability 1 − `delta`, the error among answered rows is at most `target_error`, on rows from the same
    distribution as `scored`. A threshold must pass the test both by rows and by distinct questions. Do not select the
    rows by their scores or grades, nor `score` and `target_error` by trying several on them. `score` defaults to
    "doubt", or to "mi" in a table without that column. For a column that is not a registered score, a high value
    means uncertain. The policy takes its model and grader from the column `provenance`. `scored` may be a file.
    """
    scored = scored if isinstance(scored, pd.DataFrame) else _read_table(scored)
    if "correct" not in scored:
        raise InputError("scored needs a `correct` column of True and False. Give every question a gold answer.")
    score = score or ("mi" if "mi" in scored and "doubt" not in scored else "doubt")
    sign, provenance = direction(score), _read_provenance(scored)
    rows = pd.DataFrame(
        {
            "uncertainty": _read_uncertainty(scored, score, sign),
            "error": ~stats.validate_grades("The column 'correct'", scored["correct"]),
        }
    )
    if np.isneginf(rows["uncertainty"]).any():
        raise InputError(f"A confident value of score={score!r} must be finite, got {-sign * math.inf}.")
    # A question is answered if any of its rows is, and incorrect if any is.
    questions = rows.groupby(_identify_questions(scored, provenance)).agg({"uncertainty": "min", "error": "any"})
    minimum_count = require_question_count(len(questions), target_error, delta)
    origin = _trace_origin(scored, score, provenance)
    policy = Policy(score, -sign * math.inf, target_error, delta, len(questions), 0, 0, direction=sign, **origin)

    uncertainty = np.sort(questions["uncertainty"][questions["uncertainty"] < math.inf])
    if (n := len(uncertainty)) < minimum_count:
        return replace(policy, shortfall=f"The model answers only {n}, and the test needs {minimum_count}.")
    first_count = max(minimum_count, min(FIRST_TEST_COUNT, n // 2), int(FIRST_TEST_FRACTION * n))
    # Rows follow the traffic, in which one incorrect question may be frequent. Distinct questions keep the copies of
    # a correct one from counting as independent evidence.
    for threshold in get_candidate_thresholds(uncertainty, first_count):
        for unit, table in (("answers", questions), ("rows, with duplicates,", rows)):
            errors = table["error"].to_numpy()[table["uncertainty"].to_numpy() < threshold]
            if bdtr(errors.sum(), len(errors), target_error) > delta:  # The sequence stops at the first failed test.
                allowed_count = (bdtr(np.arange(errors.sum()), len(errors), target_error) <= delta).sum() - 1
                shortfall = (
                    f"The {len(errors)} most confident {unit} include {errors.sum()} incorrect, and the test allows "
                    f"{allowed_count}."
                )
                return policy if policy.answered else replace(policy, shortfall=shortfall)
        errors = questions["error"].to_numpy()[questions["uncertainty"].to_numpy() < threshold]
        policy = replace(policy, threshold=float(sign * threshold), answered=len(errors), errors=int(errors.sum()))
    return policy


def fewest_answers(target_error: float, delta: float) -> int:
    """Return the minimum number of answers that can certify `target_error`, which requires all to be correct."""
    require_fraction("target_error", target_error, example=0.1)
    require_fraction("delta", delta, example=0.1)
    return math.ceil(math.log(delta) / math.log1p(-target_error))


def require_question_count(question_count: int, target_error: float, delta: float) -> int:
    """Return `fewest_answers`, and raise if `question_count` is smaller."""
    minimum_count = fewest_answers(target_error, delta)
    if question_count < minimum_count:
        raise InputError(
            f"target_error={target_error:g} at delta={delta:g} needs at least {minimum_count} questions, even with no "
            f"incorrect answer, and there are {question_count} distinct ones. Use several times {minimum_count}."
        )
    return minimum_count


def get_candidate_thresholds(sorted_uncertainty: np.ndarray, first_count: int) -> np.ndarray:
    """Return the thresholds to test, strictest first. They depend on the scores only, and never on the grades."""
    n = len(sorted_uncertainty)
    step_count = math.ceil(math.log(n / first_count, GROWTH_FACTOR))
    answered = np.minimum(np.round(first_count * GROWTH_FACTOR ** np.arange(step_count + 1)).astype(int), n)
    next_indices = np.searchsorted(sorted_uncertainty, sorted_uncertainty[answered - 1], side="right")
    return np.unique(np.append(sorted_uncertainty, np.inf)[next_indices])


def _read_table(path: str | PathLike[str]) -> pd.DataFrame:
    if not isinstance(path, str | PathLike) or (suffix := Path(path).suffix.lower()) not in TABLE_READERS:
        raise InputError(f"scored must be a DataFrame or a file in {', '.join(TABLE_READERS)}, got {path!r:.80}.")
    try:
        return TABLE_READERS[suffix](workspace.file(path))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read scores from {path}: {error}") from error


def _read_uncertainty(scored: pd.DataFrame, score: str, sign: int, missing: float = math.nan) -> np.ndarray:
    """Return `sign` × `score`, with `missing` for NaN. A blank response gets infinity, which no threshold answers."""
    if score not in scored:
        raise create_unknown_name_error("score", score, map(str, scored.columns))
    has_answer = (
        ~scored["response"].astype(object).fillna("").map(is_blank).to_numpy(bool) if "response" in scored else True
    )
    values = np.where(scored[score].isna(), sign * missing, scored[score].astype(object))
    return sign * stats.validate_scores(f"The column {score!r}", np.where(has_answer, values, sign * math.inf))


def _identify_questions(scored: pd.DataFrame, provenance: list[dict[str, Any]]) -> np.ndarray:
    """Return a value for each row that the duplicates of its question share."""
    if all(provenance):
        return np.array([cell["question"] for cell in provenance])
    columns = [column for column in scored if str(column).lower() in PROMPT_COLUMNS]
    if "question" not in map(str.lower, columns):
        return np.arange(len(scored))
    return np.array([_hash_question(*texts) for texts in scored[columns].to_numpy()])


def _hash_question(*texts: object) -> str:
    return data.hash_values(*(data.normalize_question(str(text)).rstrip("?. ") for text in texts))


# Provenance is a column, because `DataFrame.attrs` survives neither `merge` nor a file.


def add_provenance(
    scored: pd.DataFrame,
    items: Sequence[data.Item],
    settings: dict[str, Any],
    grading: str,
    score_names: Sequence[str],
    decisions: Sequence[Sequence[Decision]] = (),
) -> pd.DataFrame:
    """Add the column `provenance`: as JSON, the `settings`, the grader's label, and each row's question hash.

    A cell also repeats its row's grade and scores, which reveals an overwritten column.
    """
    value_rows = scored.filter([*score_names, "correct"]).astype(float).round(SCORE_DECIMALS).to_dict("index").values()
    cells = [
        {
            "settings": settings,
            "grading": grading,
            "question": _hash_question(item.question, item.passage, *item.choices),
            "values": values,
            **({"decisions": decisions[index]} if decisions else {}),
        }
        for index, (item, values) in enumerate(zip(items, value_rows, strict=True))
    ]
    return scored.assign(provenance=list(map(json.dumps, cells)))


def _read_provenance(scored: pd.DataFrame) -> list[dict[str, Any]]:
    """Parse the column `provenance`. A cell that `add_provenance` did not write gives an empty dict."""
    cells = scored["provenance"] if "provenance" in scored else [""] * len(scored)
    try:
        return [json.loads(cell) if str(cell).startswith('{"settings": ') else {} for cell in cells]
    except ValueError as error:
        raise InputError(f"The column `provenance` is damaged: {error}. Drop it, or score the rows again.") from error


def _trace_origin(scored: pd.DataFrame, score: str, provenance: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the policy's fields that hold for every row, and save the decisions of any function of the user's."""
    origin = {}
    for field, name, column in (("fitted_to", "settings", score), ("grading", "grading", "correct")):
        original_values = [cell.get("values", {}).get(column, math.nan) for cell in provenance]
        is_unchanged = np.allclose(scored[column].astype(float), original_values, rtol=0, atol=10**-SCORE_DECIMALS)
        if is_unchanged and len(sources := _list_distinct(cell[name] for cell in provenance)) == 1:
            origin[field] = sources[0]
    if all("decisions" in cell for cell in provenance):
        decisions = [decision for cell in provenance for decision in cell["decisions"]]
        origin["decisions"] = data.hash_values(text := json.dumps(decisions))
        workspace.get_local_directory(create=True)
        with workspace.write_atomically(_get_decisions_path(origin["decisions"])) as temporary_path:
            temporary_path.write_text(text)
    return origin


def _get_decisions_path(name: str) -> Path:
    """Return a path outside the policy and the records, which are shared: decisions hold the user's text."""
    return workspace.get_local_directory() / f"decisions-{name}.json"


def _list_distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())
