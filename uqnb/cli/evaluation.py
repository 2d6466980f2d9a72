"""The commands that evaluate a user's model on their questions. Each saves its results before it prints them."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import pandas as pd

from .. import workspace
from ..errors import InputError
from .options import (
    EQUIVALENCE_OPTIONS,
    FILE_OPTIONS,
    GRADING_OPTIONS,
    MEASUREMENT_OPTIONS,
    SAMPLING_OPTIONS,
    TASK_OPTIONS,
    add_options,
    parse_options,
)
lazy from .. import epistemic, protocol
lazy from ..data.fields import format_cell
lazy from ..escape import escape_terminal
lazy from ..models import create_model_reference
lazy from ..tables import write_csv

app = typer.Typer()

MAX_PRINTED_RESPONSES = 10  # of a log
MODEL_HELP = "A Hub name, NAME@REVISION, or a directory."
# typer ignores these aliases if they are written as `type` statements.
ModelName = Annotated[str, typer.Argument(help=MODEL_HELP)]
CardDirectory = Annotated[Path | None, typer.Option(help="A new directory for the card and the rows.")]
ScoresFile = Annotated[Path | None, typer.Option(help="Save every column to this new .csv file.")]
SamplesFile = Annotated[Path | None, typer.Option(help="Save every sample and its cluster to this new .csv file.")]


@app.command("evaluate")
@add_options(MEASUREMENT_OPTIONS | TASK_OPTIONS)
def evaluate_command(
    models: Annotated[list[str], typer.Argument(help=f"{MODEL_HELP} Several are compared.")],
    task: Annotated[str, typer.Argument(help="boolq, gsm8k, arc_easy, lambada, a file, or OWNER/NAME:SPLIT.")],
    other_tasks: Annotated[list[str] | None, typer.Option("--task", help="Another task, for one table of all.")] = None,
    output: CardDirectory = None,
    **options: Any,
) -> None:
    """Make the evaluation card: generation exact match, forced choice and gold log-probability."""
    _require_new_directory(output)
    model_options, settings = parse_options(options)
    references = [create_model_reference(model, **model_options) for model in models]
    result = protocol.evaluate(references, [task, *other_tasks] if other_tasks else task, **settings)
    _save_and_print_card(result if len(result.reports) > 1 else result.reports[0], result.reports, output)


@app.command("import-lm-eval")
def import_lm_eval_command(
    paths: Annotated[list[Path], typer.Argument(help="samples_*.jsonl files, or directories that contain them.")],
    filter_name: Annotated[str, typer.Option("--filter", help="By default, the generative task's first.")] = "",
    metric: Annotated[str, typer.Option(help="The generative task's metric; by default exact_match.")] = "",
    confidence: Annotated[float, typer.Option(help="The confidence level of the intervals.")] = 0.95,
    output: CardDirectory = None,
) -> None:
    """Make the evaluation card from lm-eval's --log_samples output, with no model."""
    _require_new_directory(output)
    report = protocol.load_lm_eval_report(paths, filter_name=filter_name, metric=metric, confidence=confidence)
    _save_and_print_card(report, [report], output)


@app.command("ask")
@add_options(MEASUREMENT_OPTIONS | SAMPLING_OPTIONS)
def ask_command(
    model: ModelName,
    questions: Annotated[str, typer.Argument(help="A question, a file, a data set's name, or OWNER/NAME:SPLIT.")],
    policy: Annotated[Path | None, typer.Option(help="From `uqnb calibrate`. It includes its own settings.")] = None,
    output: ScoresFile = None,
    samples: SamplesFile = None,
    **options: Any,
) -> None:
    """Answer questions, with their uncertainty scores."""
    _require_new_files({"--output": output, "--samples": samples}, ".csv")
    model_options, settings = parse_options(options)
    loaded_policy = epistemic.Policy.load(policy) if policy else None
    if loaded_policy and loaded_policy.fitted_to and "dtype" in loaded_policy.fitted_to:
        model_options.setdefault("dtype", loaded_policy.fitted_to["dtype"])
    reference = create_model_reference(model, **model_options)
    scored = epistemic.ask(reference, questions, policy=loaded_policy, keep_samples=bool(samples), **settings)
    _save_tables(scored, output, samples)

    _print_responses(scored, has_policy=bool(policy))
    if "estimated_from" in scored:
        print("These scores are estimated from sample counts.", file=sys.stderr)
    if loaded_policy:
        print(f"The policy: {escape_terminal(str(loaded_policy))}", file=sys.stderr)


@app.command("score-responses")
@add_options(FILE_OPTIONS | GRADING_OPTIONS | EQUIVALENCE_OPTIONS)
def score_responses_command(
    log: Annotated[Path, typer.Argument(help="A file with the columns question, response and samples.")],
    reasoning: Annotated[str | None, typer.Option(help="off if line 1 is the answer, or cot for the last.")] = None,
    output: ScoresFile = None,
    **options: Any,
) -> None:
    """Score the uncertainty of logged responses, with no model, and print the most uncertain."""
    _require_new_files({"--output": output}, ".csv")
    scored = epistemic.score_responses(log, reasoning=reasoning, **parse_options(options)[1])
    output = output or workspace.get_unused_directory("scores", log.name) / "scores.csv"
    output.parent.mkdir(parents=True, exist_ok=True)
    write_csv(scored, output)
    _print_responses(scored.nlargest(MAX_PRINTED_RESPONSES, "doubt"))
    print(f"\nThe scores of all {len(scored):,} responses are in {output}")


@app.command("calibrate")
@add_options(MEASUREMENT_OPTIONS | SAMPLING_OPTIONS)
def calibrate_command(
    model: ModelName,
    questions: Annotated[str, typer.Argument(help="A file with question and answer columns, or a data set's name.")],
    target_error: Annotated[float, typer.Option(help="The maximum error rate among answered questions.")] = 0.1,
    delta: Annotated[float, typer.Option(help="The probability that the guarantee fails.")] = 0.05,
    score: Annotated[str, typer.Option(help="doubt, mi, se, t0 or sv.")] = "doubt",
    output: Annotated[Path, typer.Option(help="A new .json file for the policy.")] = Path("policy.json"),
    samples: SamplesFile = None,
    **options: Any,
) -> None:
    """Find when a model should abstain, from questions with answers."""
    _require_new_files({"--output": output}, ".json")
    _require_new_files({"--samples": samples}, ".csv")
    model_options, settings = parse_options(options)
    reference = create_model_reference(model, **model_options)
    policy, scored = epistemic.fit_policy(
        reference, questions, score, target_error, delta, keep_samples=bool(samples), **settings
    )
    _save_tables(scored, None, samples)
    policy.save(output)
    print(f"{policy}\nSaved as {output}.")


def _require_new_directory(output: Path | None) -> None:
    if output and output.exists():
        raise InputError(f"--output {output} exists. Choose a new directory.")


def _save_and_print_card(card: protocol.Card, reports: list[protocol.Report], output: Path | None) -> None:
    """Save `card` and the rows of `reports`. If there are several reports, each also gets a numbered card."""
    output_directory = output or workspace.get_unused_directory("cards", f"{reports[0].model} {reports[0].task}")
    output_directory.absolute().parent.mkdir(parents=True, exist_ok=True)
    with workspace.write_atomically(output_directory) as temporary_directory:
        if len(reports) > 1:
            card.save(temporary_directory / "card")
        for number, report in enumerate(reports, 1):
            suffix = f"-{number}" if len(reports) > 1 else ""
            report.save(temporary_directory / f"card{suffix}")
            is_public = report.measurement and report.measurement.dataset.is_public
            write_csv(report.rows if is_public else report.examples, temporary_directory / f"rows{suffix}.csv")
    print(f"{card}\n\nThe card, as HTML, Markdown, LaTeX and JSON, and its rows are in {output_directory}")


def _require_new_files(paths_by_option: dict[str, Path | None], suffix: str) -> None:
    """Check the output paths before any measuring starts."""
    resolved_paths = [path.resolve() for path in paths_by_option.values() if path]
    has_duplicates = len(set(resolved_paths)) < len(resolved_paths)
    for option, path in paths_by_option.items():
        if path and (path.exists() or path.suffix != suffix or not path.parent.is_dir() or has_duplicates):
            raise InputError(
                f"Cannot write {path}. Give {option} a new name that ends in {suffix}, in a directory that exists."
            )


def _save_tables(scored: pd.DataFrame, output_path: Path | None, samples_path: Path | None) -> None:
    if samples_path:
        columns = list(epistemic.SAMPLE_COLUMNS)
        samples = scored[["question", *columns]].explode(columns).rename(columns=epistemic.SAMPLE_COLUMNS)
        write_csv(samples.set_axis(samples.index + 1).reset_index(names="row"), samples_path)
        scored = scored.drop(columns=columns)
    if output_path:
        write_csv(scored, output_path)


def _print_responses(scored: pd.DataFrame, has_policy: bool = False) -> None:
    labels = {score.name: score.label for score in epistemic.chosen_scores(scored.attrs["scores"])}
    for row in scored.to_dict("records"):
        fields = [f"{label} {row[name]:.3f}" for name, label in labels.items()]
        if row.get("correct") in (True, False):
            fields.append("correct" if row["correct"] else "undecided" if row.get("undecided") else "incorrect")
        print(escape_terminal(row["question"]), _format_response(row, has_policy), "  ".join(fields), sep="\n  ")


def _format_response(row: dict[str, Any], has_policy: bool) -> str:
    if not (text := format_cell(row["response"])):
        return "(abstains; it gives no answer)" if has_policy else "(no answer)"
    response = escape_terminal(text) + ("…" if row.get("cut_off") is True else "")
    return f"(abstains; it would say: {response})" if has_policy and row["abstained"] else response
