"""Options that several commands share. Each has the name of its Python parameter, and is passed only if it is set."""

import inspect
import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import InputError
lazy from ..models import create_model_reference

type Options = dict[str, tuple[Any, Any]]  # the type and the `Option`, by name


def _build_panel(title: str, **options: tuple[Any, ...]) -> Options:
    """Return a group of options, each from its type, its help text and any flags that its name does not imply."""
    return {
        name: (value_type, Option(*flags, help=help_text, rich_help_panel=title, show_default=False))
        for name, (value_type, help_text, *flags) in options.items()
    }


MODEL_OPTIONS = _build_panel(
    "The model",
    chat=(bool, "Whether prompts go in its chat template. By default, only `evaluate` uses it.", "--chat/--no-chat"),
    dtype=(str, "float32 by default. bfloat16 halves the memory, and changes the probabilities."),
    device=(str, "Such as cpu or cuda:1. By default, the GPUs if there are any."),
    base_url=(str, "The URL of an OpenAI-compatible server that has the model, such as http://localhost:8000/v1."),
    samples_only=(bool, "Ask that server only for chat samples.", "--samples-only"),
    trust_remote_code=(bool, "Let the model run the code that it comes with.", "--trust-remote-code"),
)
FILE_OPTIONS = _build_panel(
    "The questions",
    columns=(list[str], "ROLE=HEADER, such as question=prompt.", "--column"),
    choices=(list[str], "One of the choices that every question has.", "--choice"),
    header=(str, "The columns of a file without a header row, such as question,answer."),
    encoding=(str, "The text encoding of the file, such as cp1250. By default, it is detected."),
    rows_in=(str, "The nested JSON lists that hold the questions, such as data.paragraphs.qas."),
    answer_format=(str, "How an answer names its choice: text, letter, index0 or index1."),
    answer_separator=(str, "The separator between several answers in one cell."),
    answer_after=(str, "The marker between a solution and its answer, such as ####."),
)
QUESTION_OPTIONS = _build_panel("The questions", n=(int, "Take only the first n.", "--n", "-n")) | FILE_OPTIONS
GRADING_OPTIONS = _build_panel(
    "Grading",
    grading=(str, "default, exact, paper, headline, or your own as FILE.py:FUNCTION."),
    judge=(str, "A model that decides the answers that the grader did not pass."),
    judge_base_url=(str, "The URL of an OpenAI-compatible server that has the judge."),
)
EQUIVALENCE_OPTIONS = _build_panel(
    "Grading",
    equivalence=(str, "When two samples are one answer: default, paper, entailment, or FILE.py:FUNCTION."),
)
PROMPT_OPTIONS = _build_panel(
    "The prompt",
    prompt=(str, r"Your own prompt template, with {question}, {passage}, {choices} and \n."),
    system_prompt=(str, "The system message of the chat template."),
    reasoning=(str, "off for the answer alone, cot for a step-by-step solution, or thinking for the thinking mode."),
    max_new_tokens=(int, "The maximum number of tokens to generate. The default depends on the prompt."),
)
MEASUREMENT_OPTIONS = MODEL_OPTIONS | QUESTION_OPTIONS | PROMPT_OPTIONS | GRADING_OPTIONS
SAMPLING_OPTIONS = EQUIVALENCE_OPTIONS | _build_panel(
    "Sampling",
    method=(str, "default, or paper for the paper's prompts, clustering, grading and response."),
    k=(int, "Samples for each question; 10 by default.", "--k", "-k"),
    temperature=(float, "The sampling temperature; 0.9 by default."),
    instruction=(str, "Your own instruction, put before the few-shot examples."),
    examples=(str, "Few-shot examples: hinted, unhinted, none, or a file of your own."),
    seed=(int, "The sampling seed; 0 by default."),
    tau=(float, "The token F1 at which the paper's equivalence joins two samples."),
    ignore_entity=(bool, "In the paper's equivalence, ignore a WordNet question's own words.", "--ignore-entity"),
    gamma1=(float, "The paper's γ1; 0 by default."),
    gamma2=(float, "The paper's γ2; 0 by default."),
    scores=(str, "The scores to compute, such as se,t0. Only what they need is measured."),
)
TASK_OPTIONS = _build_panel(
    "The task",
    method=(str, "default, or paper for the paper's single spelling of each choice and its token limits."),
    examples=(str, "Few-shot examples: how many, or a file of them."),
    random_labels=(bool, "As a control, give the few-shot examples random choices as answers.", "--random-labels"),
    top_tokens=(int, "How many of the most likely tokens at the answer position to keep in the rows."),
    confidence=(float, "The confidence level of the intervals; 0.95 by default."),
)


def add_options(options: Options) -> Callable[[Any], Any]:
    """Return a decorator that shows typer these `options` in place of a command's **options."""

    def replace_signature(command: Any) -> Any:
        *own_parameters, _ = inspect.signature(command).parameters.values()
        shared_parameters = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value_type | None, option]
            )
            for name, (value_type, option) in options.items()
        ]
        command.__signature__ = inspect.Signature([*own_parameters, *shared_parameters])
        return command

    return replace_signature


def parse_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options that were set, as Python arguments: those of `create_model_reference`, and the others."""
    settings = {name: value for name, value in options.items() if value is not None}
    for name in settings.keys() & {"prompt", "system_prompt", "instruction"}:
        settings[name] = re.sub(r"\\([\\n])", lambda match: match[1].replace("n", "\n"), settings[name])
    for name in settings.keys() & {"grading", "equivalence"}:
        if ".py:" in settings[name]:
            settings[name] = _load_function(settings[name])
    if judge_url := settings.pop("judge_base_url", ""):
        if "judge" not in settings:
            raise InputError("--judge-base-url needs --judge, the name of a model on that server.")
        settings["judge"] = create_model_reference(settings["judge"], base_url=judge_url)
    elif "judge" in settings:
        settings["judge"] = create_model_reference(settings["judge"], device=settings.get("device", "auto"))
    if "scores" in settings:
        settings["scores"] = settings["scores"].replace(",", " ").split()
    return {name: settings.pop(name) for name in settings.keys() & MODEL_OPTIONS.keys() - {"chat"}}, settings


def _load_function(reference: str) -> Callable[..., bool]:
    """Return the function that `reference`, of the form FILE.py:FUNCTION, names."""
    path, _, name = reference.rpartition(":")
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    function = runpy.run_path(path).get(name)
    if not callable(function):
        raise InputError(f"{path} defines no function named {name!r}.")
    return function
