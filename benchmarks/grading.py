"""Compare each grader with human judgments: `python benchmarks/grading.py ANSWERS.parquet`.

The table has the columns set, question, response, answers and right. docs/grading.md says where ours comes from.
The default rule and the judge were tuned on half of its questions, and this reports the other half, and the
model-written cases in data/hard_grading_cases.jsonl.
"""

import argparse
import hashlib
import time

import pandas as pd

from uqnb import grading, judging, load_model, stats, workspace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("--tuning", action="store_true", help="Report the half that the rule was tuned on.")
parser.add_argument("--entailment", type=int, metavar="N", help="Compare the equivalences, on N short answers.")
parser.add_argument("--judge", metavar="MODEL", help="Report the default rule followed by this judge.")
parser.add_argument("--rows", type=int, metavar="N", help="Report a seeded random sample of N rows of each set.")
options = parser.parse_args()

judged = pd.read_parquet(options.table)
is_tuning = judged.question.map(lambda question: hashlib.sha256(question.encode()).digest()[0] % 2 == 0)
judged = judged[is_tuning == options.tuning]
if not options.tuning and not options.entailment:
    hard_cases = pd.read_json(workspace.file("data/hard_grading_cases.jsonl"), lines=True, dtype=False)
    judged = pd.concat([judged, hard_cases.assign(set="hard cases")], ignore_index=True)

if options.entailment:
    # A response that people judged correct is equivalent to the only gold answer.
    short_rows = judged[(judged["set"] != "evouna-sentences") & (judged.answers.map(len) == 1)]
    subsets = {"one gold answer": short_rows.sample(options.entailment, random_state=0)}
    equivalences = {name: grading.get_equivalence(name) for name in ("paper", "default", "entailment")}
    graders = {
        name: lambda response, answers, question, grader=grader: (
            "correct" if grader(response, answers[0], question) else "incorrect"
        )
        for name, grader in equivalences.items()
    }
    equivalences["entailment"]("Load", "the model", "first")  # Keep model loading out of the timing.
else:
    subsets = {title: rows.sample(frac=1, random_state=0)[: options.rows] for title, rows in judged.groupby("set")}
    names = ["default"] if options.judge else ["paper", "exact", "default"]
    graders = {name: grading.get_grader(name).get_verdict for name in names}

judge = load_model(options.judge) if options.judge else None
table = []
for title, rows in subsets.items():
    for name, grader in graders.items():
        start = time.perf_counter()
        inputs = rows.response, rows.answers.map(list), rows.question
        verdicts = pd.Series(judging.apply_judge(judge, map(grader, *inputs, strict=True), *inputs), rows.index)
        passed = verdicts == "correct"
        milliseconds = 1000 * (time.perf_counter() - start) / len(rows)
        table.append(
            {
                "Set": title,
                "Answers": len(rows),
                "Grader": judging.get_judged_label(name, judge),
                "Agreement": f"{stats.wilson(passed == rows.right):.1%}",
                "Incorrect answers passed": f"{stats.wilson(passed[~rows.right]):.1%}",
                "Correct answers failed": f"{stats.wilson(~passed[rows.right]):.1%}",
                "Undecided": f"{(verdicts == 'undecided').mean():.1%}",
                "ms per answer": f"{milliseconds:.2g}",
            }
        )
print(pd.DataFrame(table).to_markdown(index=False, disable_numparse=True))
