"""Entry points: from a model, questions and settings to a measurement, a table of scores, or a policy."""

import json
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from .. import data, migration
from ..errors import InputError, create_unknown_name_error, require_between, require_count
from ..grading import (
    JUDGED_BY,
    Equivalence,
    Grading,
    Verdict,
    describe_grader,
    get_equivalence,
    get_grader,
    is_outdated_label,
    token_f1,
    warn_if_many_undecided,
)
from ..judging import apply_judge, get_judged_label
from ..measurement import Measurement
from ..models import Checkpoint, LanguageModel, ModelLike, ensure_loaded, has_chat_template, resolve_model
from ..reasoning import get_reasoning_mode
from .calibration import Decision, Policy, add_provenance, calibrate, require_question_count
from .prompts import EXAMPLES, Example, Examples, PaperPrompts, TemplatePrompts, load_examples
from .sampling import METHODS, Samples, Sampling
from .scores import ANSWER_COLUMNS, chosen_scores
from .scores import scores as score_rows

# The sizes are constants because analyzing stored records must not load a dataset.
DATASET_SIZES = {"triviaqa": 9951, "ambigqa": 12038, "wordnet": 5510, "geonames": 410}
SCORE_VERSION = 2  # Increment it when the default method extracts, selects or scores answers differently.
GAMMA_NAMES = ("gamma1", "gamma2")
LINE_TOKENS, DEPLOYED_LINE_TOKENS = 16, 64  # The default `max_new_tokens` under our prompt, and under the user's.
# A user's column never takes one of these names, even if the result has no such column.
RESERVED_COLUMNS = [
    *(grade_column for _, grade_column in ANSWER_COLUMNS.values()),
    "exact",
    "undecided",
    "abstained",
    "provenance",
]
# The list columns that `keep_samples` adds, each with the name of one of its entries.
SAMPLE_COLUMNS = {
    "samples": "sample",
    "sample_counts": "drawn",
    "sample_probabilities": "probability",
    "sample_clusters": "cluster",
}


def ask(
    model: ModelLike,
    questions: data.Questions,
    k: int | None = None,
    *,
    n: int | None = None,
    policy: Policy | str | PathLike[str] | None = None,
    scores: Sequence[str] | None = None,
    keep_samples: bool = False,
    judge: ModelLike | None = None,
    reasoning: str | None = None,
    system_prompt: str | None = None,
    prompt: str | None = None,
    instruction: str | None = None,
    examples: Examples | None = None,
    chat: bool | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    grading: Grading | None = None,
    equivalence: Equivalence | None = None,
    method: str | None = None,
    tau: float | None = None,
    ignore_entity: bool | None = None,
    gamma1: float | None = None,
    gamma2: float | None = None,
    **field_options: Any,
) -> pd.DataFrame:
    """Answer each question, and score the answer's uncertainty. An option that is None takes its default.

    Args:
        model: A Hub name, a directory, or a loaded model.
        questions: A list, a DataFrame, a file, or the name of a dataset.
        k: The number of samples for each question. The default is 10.
        n: Use only the first n questions.
        policy: A `Policy`, or the path of a saved one. It supplies its own settings, and adds the column `abstained`.
        scores: The names of the scores to compute. Only the model calls that they need are run. The default is all,
            or with `reasoning`, "doubt" and "se".
        keep_samples: Add each question's samples, with their counts, probabilities and clusters.
        judge: A model that decides the answers that the grader does not pass.
        reasoning: "off" (the default) for the answer alone, "cot" for steps first, or "thinking" for thinking mode.
        system_prompt: The system message of the chat template.
        prompt: Your own template, with {question}, and with {passage} and {choices} if the questions have them.
        instruction: Text that precedes the prompt.
        examples: Few-shot examples: "hinted" (the default), "unhinted", "none", or questions with answers.
        chat: Whether to apply the chat template. By default, only with `reasoning`, `system_prompt` or `prompt`.
        temperature: The sampling temperature. The default is 0.9.
        max_new_tokens: The default is 16; 64 with `system_prompt` or `prompt`; 512 for "cot"; 4096 for "thinking".
        seed: The sampling seed. The default is 0.
        grading: "default", "exact", "paper", "headline", or a function of (response, answers, question).
        equivalence: "default", "paper", "entailment", or a function of (first, second, question).
        method: "default", or "paper" for the paper's prompts, clustering, grading and response.
        tau: The token F1 at which the paper's equivalence joins two samples.
        ignore_entity: In the paper's equivalence, ignore a WordNet question's own words.
        gamma1: The smoothing of the numerator in `mutual_information`. The default is 0.
        gamma2: The smoothing of its denominator. The default is 0.
        **field_options: The options for reading a file, such as `columns`: the fields of `data.FieldSpec`.

    Returns:
        One row for each question, with its own columns and these:
        `response`: the answer, or "" if there is none. `se_response` and `t0_response` are those scores' answers.
        `doubt`, `mi`, `se`: M.I. − ln(mass), mutual information and semantic entropy. High means uncertain.
        `t0`, `sv`: the probability of the greedy answer, and of "True" in self-verification. Low means uncertain.
        `clusters`, `mass`: the number of different answers, and the total probability of the samples.
        `pair_agreement`: for sentences and reasoning, the probability that two samples agree. `doubt` is then its −ln.
        `cut_off`, `cut_off_samples`: whether the response reached `max_new_tokens`, and how many samples did.
        `short`: the question passes the paper's length filter.
        `provenance`: the model, settings and grader, which `calibrate` reads.
        `correct`, `exact`, `se_correct`, `t0_correct`: the grades, if there are gold answers.
        `undecided`: the grader could not decide `response`, which then counts as incorrect.
    """
    # Resolve the inputs.
    names = {*SAMPLING_DEFAULTS, *GAMMA_NAMES} - {"scores"}
    settings = {name: value for name, value in locals().items() if name in names and value is not None}
    policy = Policy.load(policy) if isinstance(policy, str | PathLike) else policy
    if policy:
        model, settings = _merge_policy_settings(policy, model, settings)
    score_names = _select_scores(scores, settings.get("reasoning"), policy.score if policy else "")
    gammas = {name: settings.pop(name, 0.0) for name in GAMMA_NAMES}
    for name, value in gammas.items():
        require_between(name, value, 0)
    measurement = sampling(model, questions, n, scores=score_names, **settings, **field_options)
    if policy:
        policy = replace(policy, fitted_to=migration.migrate_policy_settings(policy.fitted_to, measurement.model))
        measurement = _validate_policy(policy, measurement, gammas, judge)

    # Load the cached rows, measure the missing rows, grade them and score them.
    scored = _build_result(measurement, gammas, score_names, keep_samples, judge)
    return scored.assign(abstained=policy.abstains(scored)) if policy else scored


def fit_policy(
    model: ModelLike,
    questions: data.Questions,
    score: str = "doubt",
    target_error: float = 0.1,
    delta: float = 0.05,
    n: int | None = None,
    **settings: Any,
) -> tuple[Policy, pd.DataFrame]:
    """Run `ask` and then `calibrate`, but validate the arguments of `calibrate` before any row is measured."""
    settings["scores"] = _select_scores(settings.get("scores"), settings.get("reasoning"), score)
    if chosen_scores(score)[0].needs_logprobs and isinstance(model, LanguageModel):
        model.require_capabilities(["score"])
    dataset = data.load_dataset(questions, data.FieldSpec.from_known_options(settings), n).take_first(n)
    dataset.require_answers()
    question_count = dataset.size if dataset.is_public else len({item.text_id for item in dataset.get_items()})
    require_question_count(question_count, target_error, delta)
    scored = ask(model, dataset, **settings)
    return calibrate(scored, score, target_error, delta), scored


def sampling(
    model: ModelLike,
    questions: data.Questions,
    n: int | None = None,
    *,
    method: str = "default",
    k: int = 10,
    temperature: float = 0.9,
    reasoning: str = "off",
    system_prompt: str = "",
    prompt: str = "",
    examples: Examples = "hinted",
    instruction: str = "",
    chat: bool | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    equivalence: Equivalence | None = None,
    tau: float | None = None,
    ignore_entity: bool = False,
    grading: Grading | None = None,
    scores: Sequence[str] | None = None,
    **field_options: Any,
) -> Measurement:
    """Define the measurement that samples k answers, clusters them, and scores each after every cluster's hint.

    `method="paper"` selects the paper's prompts and response, and its token F1 for `equivalence` and `grading`.
    `tau` and `ignore_entity` configure that equivalence, and select it. Only the stages that `scores` need are
    measured. With `reasoning` or `prompt` there are no few-shot examples. `ask` documents each option.
    """
    if method not in METHODS:
        raise create_unknown_name_error("method", method, METHODS)
    mode, has_template = get_reasoning_mode(reasoning), bool(prompt) or reasoning != "off"
    if method == "paper" and (has_template or system_prompt):
        raise InputError("method='paper' has its own prompts. Omit `method`, or reasoning, prompt and system_prompt.")
    if max_new_tokens is None:
        max_new_tokens = mode.max_new_tokens or (DEPLOYED_LINE_TOKENS if prompt or system_prompt else LINE_TOKENS)
    require_count("k", k)
    require_count("max_new_tokens", max_new_tokens)
    require_count("seed", seed, minimum=0)
    require_between("temperature", temperature, 0)
    config, has_f1_options = METHODS[method], tau is not None or ignore_entity
    equivalence_rule = get_equivalence(equivalence or ("paper" if has_f1_options else config.equivalence))
    if has_f1_options and equivalence_rule.name != "paper":
        raise InputError(
            f"tau and ignore_entity apply only to equivalence='paper', got equivalence={equivalence!r}. Omit them."
        )
    tau = token_f1.THRESHOLD if tau is None else tau
    require_between("tau", tau, 0, 1)

    lm, definitions = resolve_model(model), chosen_scores(_select_scores(scores, reasoning))
    is_sampling_only = isinstance(lm, LanguageModel) and not lm.supports("score")
    if uses_counts := is_sampling_only or reasoning != "off":
        if scores and (names := [score.name for score in definitions if score.needs_logprobs]):
            source = lm.label if is_sampling_only else f"reasoning={reasoning!r}"
            raise InputError(f"{source} gives no log-probabilities of answers, which {names[0]!r} needs. Use 'doubt'.")
        definitions = [score for score in definitions if not score.needs_logprobs]
    if system_prompt or mode.thinking:
        if chat is False:
            raise InputError("system_prompt and reasoning='thinking' need the chat template. Omit chat=False.")
        chat = True
    elif is_sampling_only or (has_template and chat is None):
        chat = chat or (has_chat_template(lm) if isinstance(lm, Checkpoint) else None)
        if chat is None:  # Offline, the cached files may not show whether a checkpoint has a template.
            lm = ensure_loaded(lm)
            chat = lm.supports("chat")

    field_spec = data.FieldSpec.from_options(field_options)
    few_shot_examples = load_examples(examples, field_spec)
    if has_template and few_shot_examples not in EXAMPLES.values():
        raise InputError("`examples` cannot be used with reasoning or prompt. Write the examples into `prompt`.")
    prompts = (TemplatePrompts if has_template else config.prompts_class)(
        () if has_template else few_shot_examples, bool(chat), instruction.strip(), system_prompt, prompt, reasoning
    )
    grader = get_grader(grading or config.grading)
    experiment = Sampling(
        config, prompts, k, temperature, max_new_tokens, seed, equivalence_rule, tau, ignore_entity, grader, uses_counts
    )
    dataset = data.load_dataset(questions, field_spec, n).take_first(n).assign_ids(prompts.compute_row_id)
    _warn_of_omitted_text(dataset, prompts)

    # A complete record with every stage also serves any subset of the scores.
    measurement = Measurement(experiment, lm, dataset)
    stages = config.required_stages.union(*(score.get_stages(experiment.is_reasoning) for score in definitions))
    if stages == experiment.stages or (measurement.manifests and not measurement.count_missing_rows()):
        return measurement
    return replace(measurement, experiment=replace(experiment, stages=stages))


SAMPLING_DEFAULTS = sampling.__kwdefaults__ or {}


def question_sets(
    model: ModelLike, n: int, questions: data.Questions = "", wordnet_ratio: int = 1, **settings: Any
) -> dict[str, Measurement]:
    """Define, by title, the measurements of the paper's three datasets, or of `questions`, which all need an answer.

    A dataset with fewer than `n` questions gives them all, except that TriviaQA then uses its larger train split.
    `method` defaults to "paper" for the paper's datasets, and to "default" for `questions`.
    """
    if not isinstance(questions, str) or questions:
        settings["method"] = settings.get("method") or "default"
        measurement = sampling(model, questions, n, **settings)
        measurement.dataset.require_answers()
        return {measurement.dataset.title: measurement}
    require_count("n", n)
    require_count("wordnet_ratio", wordnet_ratio)
    settings["method"] = settings.get("method") or "paper"
    return {
        "TriviaQA": sampling(model, "triviaqa" if n <= DATASET_SIZES["triviaqa"] else "triviaqa-train", n, **settings),
        "AmbigQA": sampling(model, "ambigqa", min(n, DATASET_SIZES["ambigqa"]), **settings),
        "WordNet": sampling(model, "wordnet", min(n * wordnet_ratio, DATASET_SIZES["wordnet"]), **settings),
    }


def geonames(model: ModelLike, n: int, **settings: Any) -> Measurement:
    """Define the measurement of at most `n` GeoNames questions, which have many correct answers.

    `grading` defaults to "default": with so many gold answers, token F1 would pass most incorrect responses.
    """
    settings["grading"] = settings.get("grading") or "default"
    return sampling(model, "geonames", min(n, DATASET_SIZES["geonames"]), **settings)


def _select_scores(scores: Sequence[str] | None, reasoning: str | None, required_name: str = "") -> list[str]:
    """Return the names of the scores to compute, with `required_name`, or [] for every score that the model supports.

    With `reasoning`, `mi` is opt-in: it samples k more chains of thought for each cluster.
    """
    names = scores or (["doubt", "se"] if reasoning not in (None, "off") else [])
    required_scores = chosen_scores(required_name) if required_name not in ("", "clusters", "mass") else []
    return list(dict.fromkeys(score.name for score in [*chosen_scores(names), *required_scores])) if names else []


def _warn_of_omitted_text(dataset: data.Dataset, prompts: PaperPrompts) -> None:
    items = () if dataset.is_public else dataset.get_items()
    if any((item.passage or item.choices) and not prompts.format_context(item) for item in items):
        warnings.warn("method='paper' shows the model no passage and no choices. method='default' does.", stacklevel=3)
    if count := sum(len(prompts.select_examples(item)) < len(prompts.examples) for item in items):
        message = f"{count} of the questions are also few-shot examples. Each is excluded from its own prompt."
        warnings.warn(message, stacklevel=3)


def _build_result(
    measurement: Measurement,
    gammas: dict[str, float],
    score_names: list[str],
    keep_samples: bool,
    judge: ModelLike | None,
) -> pd.DataFrame:
    """Score the measurement's rows, and join the result to the user's own columns."""
    experiment, dataset, rows = measurement.experiment, measurement.dataset, measurement.rows()
    assert isinstance(experiment, Sampling)
    fixed_grading = None if "grades" in rows else experiment.grader.name
    scored = score_rows(rows, gammas["gamma1"], gammas["gamma2"], fixed_grading, names=score_names)
    score_names = score_names or [score.name for score in chosen_scores() if score.name in scored]
    if keep_samples:
        sample_lists = [
            [samples.responses, samples.counts.tolist(), np.exp(samples.logprobs).tolist(), samples.clusters.tolist()]
            for samples in map(Samples.of, rows.to_dict("records"))
        ]
        scored = scored.join(pd.DataFrame(sample_lists, columns=list(SAMPLE_COLUMNS)))
    is_deployed = experiment.prompts.system_prompt or isinstance(experiment.prompts, TemplatePrompts)
    if is_deployed and (count := scored["cut_off_samples"].sum()):
        warnings.warn(
            f"{count} of {len(scored) * experiment.k} samples were truncated at max_new_tokens="
            f"{experiment.max_new_tokens}. A truncated chain of thought has no answer. Raise max_new_tokens.",
            stacklevel=3,
        )

    text_columns = [*(text_column for text_column, _ in ANSWER_COLUMNS.values()), "samples"]
    scored, items = dataset.join_inputs(scored, text_columns, RESERVED_COLUMNS), dataset.get_row_items(rows)
    decisions = [
        _list_decisions(experiment, item, dataset.restore_quotes(item, row, experiment.text_columns), result)
        for item, row, result in zip(items, rows.to_dict("records"), scored.to_dict("records"), strict=True)
        if experiment.uses_custom_grader or experiment.uses_custom_equivalence
    ]
    if "correct" in scored:
        scored = _judge_answers(scored, items, experiment, judge) if judge is not None else scored
        graded = scored.dropna(subset="correct")
        warn_if_many_undecided(graded["correct"], graded["undecided"])
    scored = scored[list(dict.fromkeys(["question", "response", *score_names, *scored]))]
    settings, traced_names = _get_settings(measurement, gammas), [*score_names, "clusters", "mass"]
    scored = add_provenance(
        scored, items, settings, get_judged_label(experiment.grader.label, judge), traced_names, decisions
    )
    scored.attrs = {"scores": score_names}
    return scored


def _judge_answers(
    scored: pd.DataFrame, items: list[data.Item], experiment: Sampling, judge: ModelLike
) -> pd.DataFrame:
    """Return `scored` with `judge` deciding each of its three answers that the grader did not pass."""
    cells = [
        (index, *columns) for index, item in enumerate(items) if item.answers for columns in ANSWER_COLUMNS.values()
    ]
    cases: list[tuple[Verdict, str, Sequence[str], str]] = []
    for index, text_column, grade_column in cells:
        text, item = scored.at[index, text_column], items[index]
        is_undecided = experiment.grader.get_verdict(text, item.answers, item.question, item.choices) == "undecided"
        verdict: Verdict = "correct" if scored.at[index, grade_column] else "undecided" if is_undecided else "incorrect"
        cases.append((verdict, text, item.answers, item.question))
    for (index, _, grade_column), verdict in zip(cells, apply_judge(judge, *zip(*cases, strict=True)), strict=True):
        scored.loc[index, [grade_column, "undecided"]] = [verdict == "correct", False]
    return scored


def _list_decisions(
    experiment: Sampling, item: data.Item, row: dict[str, Any], result: dict[str, Any]
) -> list[Decision]:
    """Return the calls to the user's functions on which the scores and grade in `result` depend."""
    decisions = experiment.list_equivalence_decisions(item, row) if experiment.uses_custom_equivalence else []
    if experiment.uses_custom_grader and item.answers and result["response"]:
        decisions.append(("grading", [result["response"], item.answers, item.question], result["correct"]))
    return decisions


def _get_settings(measurement: Measurement, gammas: dict[str, float]) -> dict[str, Any]:
    """Return everything that the scores' distribution depends on, in the form of a saved policy's `fitted_to`."""
    key = measurement.model.get_record_key() | measurement.experiment.get_record_key() | gammas
    settings = {name: value for name, value in key.items() if name not in ("seed", "skipped")}
    version = {"score_version": SCORE_VERSION} if "method" in key else {}  # The paper's method never changes.
    return json.loads(json.dumps(settings | version | {"weights": measurement.weights}))


def _parse_settings(policy: Policy) -> dict[str, Any]:
    """Invert `_get_settings`, and add the grader. The name of a user's function is parsed as "function"."""
    fitted_to = policy.fitted_to or {}
    if "examples" not in fitted_to:
        raise InputError(
            "This policy names no model to check: its scores were changed, or are not from one model's `ask` with the "
            "column `provenance` intact. Calibrate on such a table, or apply the policy with policy.abstains(table)."
        )
    try:
        labels = {"equivalence": fitted_to.get("equivalence", "paper"), "grading": _get_grading_label(policy)}
        return {
            **{name: fitted_to[name] for name in SAMPLING_DEFAULTS if name in fitted_to},
            **{name: fitted_to[name] for name in GAMMA_NAMES},
            **{name: label.partition(" ")[0].rstrip(",") for name, label in labels.items() if label},
            "prompt": fitted_to.get("template", ""),
            "method": fitted_to.get("method", "paper"),
            "examples": tuple(Example(**fields) for fields in fitted_to["examples"]),
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read a policy whose `fitted_to` is damaged: {error!r}.") from error


def _get_grading_label(policy: Policy) -> str:
    return "" if policy.grading == migration.LEGACY_GRADING else policy.grading


def _merge_policy_settings(
    policy: Policy, model: ModelLike, overrides: dict[str, Any]
) -> tuple[ModelLike, dict[str, Any]]:
    """Return the model in the policy's dtype, and the policy's settings updated by `overrides`.

    `_validate_policy` then rejects any override that conflicts with the policy.
    """
    settings, fitted_to = _parse_settings(policy), policy.fitted_to or {}
    if any(map(is_outdated_label, (_get_grading_label(policy), fitted_to.get("equivalence", "")))) or (
        settings["method"] == "default" and fitted_to.get("score_version") != SCORE_VERSION
    ):
        raise _create_recalibration_error(
            policy, model, "was calibrated under an older rule for grading or scoring answers"
        )
    if settings["equivalence"] == "function" and "equivalence" not in overrides:
        raise InputError(f"This policy clusters by your {fitted_to['equivalence']}. Pass it as `equivalence`.")
    if {"equivalence", "tau"} & overrides.keys():  # The two form one setting, so the policy never supplies just one.
        del settings["equivalence"]
        if overrides.get("equivalence", "paper") != "paper":
            settings.pop("tau", None)
    if settings.get("grading") == "function":
        del settings["grading"]
    if isinstance(model, str | PathLike) and "dtype" in fitted_to:
        model = Checkpoint(str(model), dtype=fitted_to["dtype"])
    return model, settings | overrides


def _validate_policy(
    policy: Policy, measurement: Measurement, gammas: dict[str, float], judge: ModelLike | None
) -> Measurement:
    """Raise unless `policy` was calibrated with the same model, settings, grader and functions as `measurement`.

    The weights are compared last, since without a record that needs the model. Return a measurement that then holds
    the loaded model.
    """
    experiment, dataset, settings = measurement.experiment, measurement.dataset, _get_settings(measurement, gammas)
    assert isinstance(experiment, Sampling)
    policy.require_settings(settings)
    is_graded = dataset.is_public or any(item.answers for item in dataset.get_items())
    label = get_judged_label(experiment.grader.label, judge)
    if is_graded and _get_grading_label(policy) not in ("", label):
        raise InputError(
            f"This policy was calibrated with another grading, {describe_grader(policy.grading)}, and these answers "
            f"would be graded by {describe_grader(label)}. Set `grading` and `judge` as in the calibration."
        )

    # A function that repeats every decision of the calibration would give the same policy, whatever its code.
    functions = {"equivalence": experiment.equivalence} if experiment.uses_custom_equivalence else {}
    if experiment.uses_custom_grader and experiment.grader.label == policy.grading.partition(JUDGED_BY)[0]:
        functions["grading"] = experiment.grader
    if (decisions := policy.load_decisions() if functions else []) is None:
        path = f"results/local/decisions-{policy.decisions or '*'}.json"
        cause = f"cannot be checked against your function without the file that `calibrate` saves, {path}"
        raise _create_recalibration_error(policy, measurement.model, cause)
    for name, arguments, expected in decisions:
        if name in functions and functions[name](*arguments) != expected:
            cause = f"was calibrated when your {functions[name].label} gave {expected} for {arguments[:2]!r:.100}"
            raise _create_recalibration_error(policy, measurement.model, f"{cause}, and it now gives {not expected}")

    if settings["weights"] or measurement.mode == "build":
        return measurement
    lm = ensure_loaded(measurement.model)
    policy.require_settings(settings | {"weights": lm.identity.weights if lm.identity else None})
    return replace(measurement, model=lm)


def _create_recalibration_error(policy: Policy, model: ModelLike, cause: str) -> InputError:
    """Return an error with the command that fits `policy` again. A policy does not name the user's files."""
    reference, settings, fitted_to = resolve_model(model), _parse_settings(policy), policy.fitted_to or {}
    grader_label, _, judge_name = policy.grading.partition(JUDGED_BY)
    labels = {"equivalence": fitted_to.get("equivalence", ""), "grading": grader_label}
    options = settings | {
        "examples": next((name for name in EXAMPLES if EXAMPLES[name] == settings["examples"]), "EXAMPLES_FILE"),
        **{name: f"FILE.py:{label.split()[1]}" for name, label in labels.items() if label.startswith("function ")},
        "dtype": fitted_to.get("dtype", "float32"),
        "judge": judge_name,
        "score": policy.score,
        "target_error": policy.target_error,
        "delta": policy.delta,
    }
    defaults = SAMPLING_DEFAULTS | {"equivalence": "default", "grading": "default", "dtype": "float32"}
    arguments = [
        str(reference.directory or reference.label) if isinstance(reference, Checkpoint) else reference.label,
        "CALIBRATION_FILE",
    ]
    for name, value in options.items():
        if value and value != defaults.get(name) or (name == "temperature" and not value):
            arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return InputError(
        f"This policy {cause}, so its guarantee may not hold. Calibrate again from the stored samples, with any "
        f"--seed, -n or file option that you used: uqnb calibrate {shlex.join(arguments)} --output new-policy.json"
    )
