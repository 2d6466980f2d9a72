"""The judge, with mock models whose log-odds are known."""

import numpy as np
import pandas as pd
import pytest

import uqnb
from uqnb import grading, judging
from uqnb.models import Completion, Identity, LanguageModel


class GeneratingJudge(LanguageModel):
    """Replies with the last word of the response under judgment."""

    def __init__(self):
        self.prompts = []

    def generate(self, prompts, *arguments, **options):
        self.prompts += prompts
        return [[Completion(prompt.removesuffix("\nGrade:").split()[-1])] for prompt in prompts]


class ScoringJudge(GeneratingJudge):
    """Its log-odds of "Right" are the last word of the response under judgment."""

    identity = Identity("lab/judge")

    def chat(self, message):
        return message

    def score(self, pairs, stop=None):
        self.prompts += [prompt for prompt, word in pairs if word == "Right"]
        return np.array([float(prompt.split()[-1]) - 20 if word == "Right" else -20.0 for prompt, word in pairs])


def judge_responses(judge, responses, answers=("Oslo",)):
    verdicts = [grading.get_grader("default").get_verdict(response, answers) for response in responses]
    return judging.apply_judge(judge, verdicts, responses, [answers] * len(responses), ["Where?"] * len(responses))


def test_apply_judge_returns_verdicts_without_judge():
    assert judge_responses(None, ["Oslo", "Oslo 9", "Bergen"]) == ["correct", "undecided", "incorrect"]


def test_apply_judge_decides_only_unpassed_nonblank_responses(results):
    judge = ScoringJudge()
    responses = ["Oslo", "", "Oslo 9", "Oslo -9", "Christiania 9", "Bergen 0.1", "Oslo 9"]
    verdicts = judge_responses(judge, responses)
    assert [verdict == "correct" for verdict in verdicts] == [True, False, True, False, True, False, True]
    assert "undecided" not in verdicts and len(judge.prompts) == 4


def test_apply_judge_reuses_stored_verdicts_and_stores_no_text(results):
    judge_responses(ScoringJudge(), ["Christiania 9"])
    judge = ScoringJudge()
    assert judge_responses(judge, ["Bergen -9", "Christiania 9"]) == ["incorrect", "correct"]
    assert len(judge.prompts) == 1
    (path,) = results.rglob("verdicts/*/rows.parquet")
    assert list(pd.read_parquet(path)) == ["id", "log_odds"]


def test_apply_judge_runs_again_after_gold_answer_changes(results):
    judge = ScoringJudge()
    judge_responses(judge, ["Bergen 9"])
    judge_responses(judge, ["Bergen 9"], answers=("Rome",))
    assert len(judge.prompts) == 2


def test_apply_judge_shows_mentioned_gold_answer_among_many(results):
    judge = ScoringJudge()
    judge_responses(judge, ["Oslo 9"], answers=(*(f"Town{index}" for index in range(1000)), "Oslo"))
    assert "Gold answer: Oslo | Town0" in judge.prompts[0] and "Town99" not in judge.prompts[0]


@pytest.mark.parametrize(("reply", "expected"), [("Right.", True), ("Wrong", False), ("Rightly", False)])
def test_grade_uses_reply_of_judge_that_cannot_score(results, reply, expected):
    assert uqnb.grade(f"Christiania {reply}", "Oslo", judge=GeneratingJudge()) is expected


def test_grade_loads_no_judge_when_rule_passes(results, forbid_model_loading):
    forbid_model_loading()
    assert uqnb.grade("It is Oslo.", ["Oslo"], judge="lab/judge") is True


def test_get_judged_label_names_judge():
    label = judging.get_judged_label("default 2", ScoringJudge())
    assert grading.describe_grader(label) == "the default rule, version 2, and then by the judge lab/judge"
    assert judging.get_judged_label("default 2", None) == "default 2"
