"""`evaluate` and `metrics`: from models, a task and its options to measurements and reports."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, overload

from .. import data, workspace
from ..data import BenchmarkSubset, Dataset, FieldSpec, Item
from ..errors import InputError, create_unknown_name_error, require_count, require_fraction
from ..grading import Grading, get_function_name, get_grader, warn_if_many_undecided
from ..measurement import Measurement
from ..models import Checkpoint, LanguageModel, ModelLike, ensure_loaded, has_chat_template, resolve_model
from .comparison import Comparison, ResultTable
from .report import Report
from .task import PROMPT_FIELD, Task, compute_example_id

METHODS = ("default", "paper")


@overload
def evaluate(model: ModelLike, task: data.Questions, n: int | None = None, **options: Any) -> Report: ...
@overload
def evaluate(
    model: list[Any] | tuple[Any, ...], task: data.Questions, n: int | None = None, **options: Any
) -> Comparison: ...
def evaluate(
    model: ModelLike | Sequence[ModelLike],
    task: data.Questions,
    n: int | None = None,
    *,
    confidence: float = 0.95,
    judge: ModelLike | None = None,
    **options: Any,
) -> Report | Comparison | ResultTable:
    """Report generation exact match, forced choice and gold log-probability, measuring any rows that are not stored.

    Args:
        model: A Hub name, NAME@REVISION, a directory, or a loaded model. A list of them gives a `Comparison`.
        task: "boolq", "gsm8k", "arc_easy", "lambada", a `Benchmark`, or your questions with their answers.
            A list of tasks gives a `ResultTable` of models by tasks.
        n: Evaluate the first n items. The default is the benchmark's usual number, or every row.
        confidence: The level of the confidence intervals.
        judge: A model that decides the answers that the grader does not pass.
        chat: Whether to apply the chat template. By default it is applied if the model has one.
        prompt: Your own template, with {question} and optionally {passage} and {choices}.
        system_prompt: The system message of the chat template.
        reasoning: "off" for the answer alone, "cot" for a step-by-step solution, or "thinking" for the model's
            thinking mode. The default is "cot" for GSM8K and for a chat model on numeric answers, and otherwise "off".
        method: "paper" scores one spelling of each choice, and gives a chat model no prefill and no extra tokens.
            The default is "paper" for Pythia on a built-in benchmark, and otherwise "default".
        examples: A file of few-shot examples, or how many to take from the train split or from your rows.
        random_labels: As a control, give the few-shot examples randomly assigned choices.
        max_new_tokens: The token limit of a generation.
        top_tokens: How many of the most likely tokens at the answer position to keep in the rows.
        grading: The name of a grader, or a function of (response, answers, question).

    The fields of `data.FieldSpec`, such as `columns` and `choices`, are options too.
    """
    require_fraction("confidence", confidence, example=0.95)
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not models:
        raise InputError("model is an empty list. Give at least one model.")
    is_task_list = isinstance(task, list | tuple) and task and not any(isinstance(row, Mapping) for row in task)
    tasks: list[Any] = list(task) if is_task_list else [task]  # type: ignore[arg-type]
    by_model = zip(*(build_measurements(models, questions, n, **options) for questions in tasks), strict=True)
    reports = []
    for measurements in by_model:
        _measure_with_one_load(measurements)
        reports += [Report.of(measurement, confidence, judge) for measurement in measurements]
    for report in reports:
        warn_if_many_undecided(report.rows["generation_correct"], report.rows["undecided"])
    if is_task_list:
        return ResultTable(reports, len(tasks))
    return Comparison(reports) if isinstance(model, list | tuple) else reports[0]


def _measure_with_one_load(measurements: Sequence[Measurement]) -> None:
    """Measure the missing rows of one checkpoint on several tasks, each of which would otherwise load it again."""
    first, lm = measurements[0], None
    if len(measurements) > 1 and isinstance(first.model, Checkpoint) and first.mode != "build":
        for measurement in filter(Measurement.count_missing_rows, measurements):
            lm = lm or ensure_loaded(first.model)
            measurement.measure_and_save(lm, measurement.get_missing_items())


def metrics(model: ModelLike, task: data.Questions, n: int | None = None, **options: Any) -> Measurement:
    """Define the measurement behind `evaluate`, without running it. It lacks only `confidence` and `judge`."""
    return build_measurements([model], task, n, **options)[0]


def build_measurements(
    models: Iterable[ModelLike], questions: data.Questions, n: int | None = None, **options: Any
) -> list[Measurement]:
    """Define one measurement for each model. The questions are read once, and checked before any model loads."""
    examples = options.get("examples", 0)
    if isinstance(examples, str) and (examples.isdecimal() or not examples):  # from the command line
        options["examples"] = examples = int(examples or 0)
    example_count = examples if isinstance(examples, int) else 0
    require_count("examples", example_count, minimum=0)
    max_stream_rows = n + example_count if isinstance(n, int) and n > 0 else n
    dataset = data.load_dataset(questions, FieldSpec.from_known_options(options), max_stream_rows)
    dataset.require_answers()
    task = _build_task(dataset, **options)
    subset = dataset.exclude_examples(task.examples).take_first(n).assign_ids(task.compute_row_id)
    file_items = () if dataset.is_public else tuple(dataset.get_items())

    references = list(map(resolve_model, models))
    # Models that are compared share one method, which each model's own command must then name.
    is_reproduction = {dataset.name in data.BENCHMARKS and _is_pythia(model) for model in references}
    if len(is_reproduction) > 1:
        options["method"] = options.get("method") or "default"
    method = options.get("method") or ("paper" if all(is_reproduction) else "default")
    if method not in METHODS:
        raise create_unknown_name_error("method", method, METHODS)
    has_choices = task.choices or task.parser == "choice" or (dataset.is_local and dataset.get_items()[0].choices)
    cli_arguments = _format_cli_arguments(questions, subset.size, options)
    task = replace(task, cli_arguments=cli_arguments, sum_spellings=method == "default" and bool(has_choices))

    measurements = []
    for model in references:
        plain, with_chat = (
            Measurement(_adapt_task(task, model, chat, method, options), model, subset, file_items=file_items)
            for chat in (False, True)
        )
        measurements.append(with_chat if _should_use_chat(task, options, plain, with_chat) else plain)
    return measurements


def _is_pythia(model: Checkpoint | LanguageModel) -> bool:
    """Return whether `model` is one of paper B's, as published on the Hub."""
    return model.label.startswith("EleutherAI/pythia-") and "revision" in model.get_record_key()


def _is_chat_only(model: Checkpoint | LanguageModel) -> bool:
    """Return whether `model` applies its chat template to every prompt, as a chat server does."""
    return isinstance(model, LanguageModel) and model.supports("chat") and not model.supports("score")


def _adapt_task(
    task: Task, model: Checkpoint | LanguageModel, chat: bool, method: str, options: Mapping[str, Any]
) -> Task:
    """Apply the settings that depend on the chat template: the prefill, the reasoning and the token limit."""
    task, reasoning = replace(task, chat=chat), options.get("reasoning")
    if chat and method == "default" and task.parser != "next word":
        if reasoning and not task.scoring_cue:  # A user's prompt is sent verbatim unless `reasoning` is set.
            task = replace(task, prompt=f"{task.prompt}\n", scoring_cue="Answer:", generation_cue="Answer:")
        task = task.adapt_to_chat(can_prefill=not _is_chat_only(model))
        if task.scoring_cue and (task.parser == "number" or task.generation_cue != task.scoring_cue):
            reasoning = reasoning or "cot"
    task = task.apply_reasoning(reasoning) if reasoning else task
    limit = options.get("max_new_tokens")
    return replace(task, max_new_tokens=limit, extended_token_limit=None) if limit else task


def _build_task(
    dataset: Dataset,
    *,
    chat: bool | None = None,  # These three are applied for each model.
    method: str | None = None,
    reasoning: str | None = None,
    system_prompt: str | None = None,
    prompt: str | None = None,
    examples: int | data.Questions = 0,
    random_labels: bool = False,
    max_new_tokens: int | None = None,
    top_tokens: int = 0,
    grading: Grading | None = None,
    **field_options: Any,
) -> Task:
    field_spec = FieldSpec.from_options(field_options)
    if isinstance(dataset, BenchmarkSubset):
        task = Task.from_benchmark(dataset.benchmark)
        choices = tuple(data.parse_list(field_spec.choices, "choices")) or task.choices
        if sorted(map(str.casefold, choices)) != sorted(map(str.casefold, task.choices)):
            raise InputError(
                f"For {dataset.name}, choices can only change the case or order of {list(task.choices)}, "
                f"got {list(choices)}."
            )
        task = replace(task, choices=choices)
    else:
        task = Task.from_items(dataset.get_items())

    if prompt:
        _validate_prompt(prompt, task, field_spec)
        task = replace(task, prompt=prompt.rstrip(" "), scoring_cue="", generation_cue="")
    if max_new_tokens is not None:
        require_count("max_new_tokens", max_new_tokens)
    if task.parser == "next word" and reasoning not in (None, "off"):
        raise InputError(f"reasoning must be 'off' for {dataset.name}, a text completion task, got {reasoning!r}.")
    require_count("top_tokens", top_tokens, minimum=0)
    task = _add_examples(task, examples, dataset, field_spec)
    if random_labels and not (task.examples and task.get_choices(task.examples[0])):
        raise InputError("random_labels needs few-shot examples and a task with choices. Set examples, or unset it.")
    grader = get_grader(grading) if grading else None
    return replace(
        task, top_tokens=top_tokens, random_labels=random_labels, grader=grader, system_prompt=system_prompt or ""
    )


def _validate_prompt(prompt: str, default_task: Task, field_spec: FieldSpec) -> None:
    """Check the fields of `prompt` against the default prompt, which shows the fields that the items have."""
    known_fields = set(PROMPT_FIELD.findall(default_task.prompt))
    if default_task.choices or default_task.parser == "choice":
        known_fields.add("choices")
    for field in re.findall(r"\{(\w+)\}", prompt):
        if field not in known_fields:
            raise create_unknown_name_error("prompt field", field, sorted(known_fields))
    if "{question}" not in prompt:
        raise InputError(f"prompt must contain {{question}}, got {prompt!r}.")
    if "passage" in known_fields and "{passage}" not in prompt and field_spec.field_mapping.get("passage") != "":
        raise InputError(
            f"prompt must contain {{passage}}, because the questions have passages, got {prompt!r}. "
            "To omit them, set columns={'passage': ''} (--column passage=)."
        )


def _add_examples(task: Task, examples: int | data.Questions, dataset: Dataset, field_spec: FieldSpec) -> Task:
    if not isinstance(examples, int):
        items = _load_examples(examples, task, field_spec)
    elif isinstance(dataset, BenchmarkSubset):
        ids = dataset.benchmark.few_shot_ids
        if examples > len(ids):
            raise InputError(
                f"examples must be at most {len(ids)} for {dataset.name!r}, got {examples}. "
                "To use more few-shot examples, set examples to a file path."
            )
        placeholders = tuple(Item("", id=example_id) for example_id in ids[:examples])
        return replace(task, examples=placeholders, example_source=dataset.benchmark)
    else:
        items = _sample_examples(dataset.get_items(), examples, task) if examples else []
    return replace(task, examples=tuple(replace(item, id=compute_example_id(item)) for item in items))


def _sample_examples(items: Sequence[Item], count: int, task: Task) -> list[Item]:
    """Take `count` distinct items, from each label in turn, in a pseudorandom order that their text seeds.

    A label is the gold choice's index. The last item of a label is taken last, so that the label is still evaluated.
    """
    items_by_label: dict[int, list[Item]] = defaultdict(list)
    for _, item in sorted({item.text_id: item for item in items}.items()):
        choices = task.get_choices(item)
        items_by_label[choices.index(task.get_gold_answer(item)) if choices else 0].append(item)
    priorities = {
        item: (item is group[-1], index, item.text_id)
        for group in items_by_label.values()
        for index, item in enumerate(group)
    }
    return sorted(sorted(priorities, key=priorities.__getitem__)[:count], key=compute_example_id)


def _load_examples(source: data.Questions, task: Task, field_spec: FieldSpec) -> Sequence[Item]:
    """Load few-shot examples with the task's choices, so that an answer that is not a choice is rejected."""
    dataset = data.load_dataset(source, replace(field_spec, choices=field_spec.choices or task.choices))
    if dataset.is_public:
        raise InputError(f"examples must be a number or your own questions, got the benchmark {dataset.name!r}.")
    dataset.require_answers()
    items = dataset.get_items()
    for field in PROMPT_FIELD.findall(task.prompt):
        if not any(getattr(item, field) for item in items):
            raise InputError(
                f"{items[0].location}: examples needs a {field} column, because the prompt has {{{field}}}."
            )
    return [replace(item, choices=()) if task.choices else item for item in items]


def _should_use_chat(task: Task, options: Mapping[str, Any], plain: Measurement, with_chat: Measurement) -> bool:
    """Resolve `chat` for one model, without loading its weights if its records or tokenizer files can tell."""
    model, chat, is_text_completion = plain.model, options.get("chat"), task.parser == "next word"
    if _is_chat_only(model):
        if is_text_completion:
            raise InputError(f"{model.label} only replies to chat messages, and this task needs text completion.")
        return True
    if task.system_prompt or options.get("reasoning") == "thinking":
        if chat is False:
            raise InputError("system_prompt and reasoning='thinking' need the chat template, got chat=False.")
        return True
    if chat is not None or is_text_completion:
        return bool(chat)
    if not isinstance(model, Checkpoint):
        return model.supports("chat")
    if with_chat.manifests:
        return True
    has_template = has_chat_template(model)
    if has_template is None and plain.mode != "build" and plain.count_missing_rows():
        return ensure_loaded(model).supports("chat")  # If the model is unavailable, this raises with the cause.
    return bool(has_template)


def _format_cli_arguments(questions: data.Questions, item_count: int, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Convert the questions and options of `evaluate` to the arguments of `uqnb evaluate` that follow the models."""
    arguments = [_format_source(questions, "QUESTIONS.csv"), "-n", str(item_count)]
    for name, value in sorted(options.items()):
        flag = f"--{name.replace('_', '-')}"
        if name == "columns":
            for field, header in FieldSpec(value or ()).field_mapping.items():
                arguments += ["--column", f"{field}={header}"]
        elif name == "choices":
            arguments += [word for choice in data.parse_list(value, "choices") for word in ("--choice", choice)]
        elif name == "chat" and value is not None:
            arguments.append("--chat" if value else "--no-chat")
        elif name == "examples" and (not isinstance(value, int) or value):
            arguments += [flag, _format_source(value, "EXAMPLES.csv")]
        elif name in ("prompt", "system_prompt") and value:
            arguments += [flag, value.replace("\\", r"\\").replace("\n", r"\n")]
        elif callable(value):
            arguments += [flag, f"FILE.py:{get_function_name(value)}"]
        elif value is True:
            arguments.append(flag)
        elif value:
            arguments += [flag, ",".join(value) if isinstance(value, list | tuple) else str(value)]
    return tuple(arguments)


def _format_source(source: object, placeholder: str) -> str:
    """Return a name or path that is safe to share, or `placeholder` for questions that are in memory."""
    return workspace.get_shareable_path(str(source)) if isinstance(source, str | PathLike | int) else placeholder
