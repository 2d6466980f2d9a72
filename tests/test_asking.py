"""`ask`, `calibrate` and `evaluate` with their defaults, on a user's questions."""

import math
import subprocess
import sys

import pandas as pd
import pytest
from commands import run_command
from mocks import FixedResponseChatModel, FixedResponseModel, ScriptedModel

import uqnb
from uqnb import data, epistemic, protocol
from uqnb.errors import InputError
from uqnb.models import Completion, Identity
from uqnb.tables import write_csv

NORWAY = [{"question": "What is the capital of Norway?", "answer": "Oslo"}]


def set_identity(model, name="mock"):
    model.identity = Identity(name)
    return model


def test_calibrate_certifies_nothing_from_shared_word():
    rows = [{"question": f"How long is loan {i}?", "answer": "7 days"} for i in range(40)]
    policy = uqnb.calibrate(uqnb.ask(ScriptedModel(["30 days"]), rows))
    assert (policy.score, policy.answered) == ("doubt", 0) and "the default rule" in str(policy)


def test_ask_clusters_only_equivalent_answers():
    model = ScriptedModel(["Narva River", "Mississippi River", "the Narva"], copying=1)
    (result,) = uqnb.ask(model, ["Which river?"], keep_samples=True).to_dict("records")
    clusters = dict(zip(result["samples"], result["sample_clusters"], strict=True))
    assert clusters["Narva River"] == clusters["the Narva"] != clusters["Mississippi River"]
    assert "Narva" in result["response"] and result["mi"] == pytest.approx(math.log(3) - 2 / 3 * math.log(2))


def test_ask_computes_doubt_as_mi_minus_log_mass():
    (result,) = uqnb.ask(ScriptedModel(["oak", "elm"], {"oak": 0.1, "elm": 0.1}, copying=1), ["Tree?"]).to_dict(
        "records"
    )
    assert result["doubt"] == pytest.approx(math.log(2) - math.log(0.2))


@pytest.mark.parametrize("score", ["doubt", "mi", "se", "t0", "sv"])
def test_policy_abstains_on_blank_response(score):
    rows = [{"question": f"Capital {i}?", "answer": "Oslo"} for i in range(40)]
    answered, blank = (uqnb.ask(ScriptedModel([text]), rows) for text in ("Oslo", ""))
    policy = uqnb.calibrate(answered, score)
    assert not policy.abstains(answered).any() and policy.abstains(blank).all()
    assert (blank.response == "").all() and blank[score][0] == (0 if score in ("t0", "sv") else math.inf)


@pytest.mark.parametrize(
    "text", ["\nOslo", "One answer to question Q is Oslo.", "The capital of Norway is Oslo.", "A: **Oslo**"]
)
def test_ask_extracts_answer_from_response(text):
    (result,) = uqnb.ask(ScriptedModel([text]), NORWAY).to_dict("records")
    assert (result["response"], result["correct"]) == ("Oslo", True)


def test_ask_includes_passage_instruction_and_examples_in_every_prompt():
    model, examples = ScriptedModel(["oak", "elm"]), [{"question": "Which bird?", "answer": "wren"}]
    uqnb.ask(model, [{"question": "Tree?", "passage": "An oak fell."}], instruction="Be brief.", examples=examples)
    assert len(set(model.prompts)) == 4  # No hint, each of two hints, and self-verification.
    for prompt in model.prompts:
        assert (
            prompt.startswith("Be brief.") and "An oak fell." in prompt and "wren" in prompt and "Venus" not in prompt
        )


def test_ask_stores_different_passages_as_different_rows(lm):
    rows = [{"question": "Is it?", "passage": passage} for passage in ("The sky is blue.", "Paris")]
    assert uqnb.ask(lm, rows, k=2).t0.nunique() == 2


def test_ask_and_evaluate_exclude_question_from_own_examples(write_dataset):
    examples = [{"question": "what is the capital of  Norway?", "answer": "oslo"}]
    with pytest.warns(UserWarning, match="excluded from its own prompt"):
        uqnb.ask(model := ScriptedModel(["Bergen"]), NORWAY, examples=examples)
    assert not any("oslo" in prompt for prompt in model.prompts)

    write_dataset("gsm8k", "test", [{"question": f"What is {i} and 1?", "answer": f"#### {i + 1}"} for i in range(3)])
    with pytest.warns(UserWarning, match="few-shot examples: 1 of"):
        report = uqnb.evaluate(
            FixedResponseModel("1"), "gsm8k", 3, examples=[{"question": "What is 0 and 1?", "answer": "1"}]
        )
    assert report.rows.generation_correct.tolist() == [False, False]


def test_calibrate_counts_duplicate_questions_once():
    with pytest.raises(InputError, match="there are 1 distinct"):
        uqnb.calibrate(uqnb.ask(ScriptedModel(["Oslo"]), NORWAY * 30))


def test_ask_and_evaluate_regrade_without_model_calls():
    assert uqnb.ask(model := set_identity(ScriptedModel(["Oslo, Norway"])), NORWAY).correct[0]
    model.prompts.clear()
    assert not uqnb.ask(model, [NORWAY[0] | {"answer": "Bergen"}]).correct[0]
    assert not uqnb.ask(model, NORWAY, grading="exact").correct[0]
    assert not uqnb.ask(model, NORWAY, grading=lambda response, answers, question: False).correct[0]
    assert not model.prompts

    assert uqnb.evaluate(
        fixed_model := set_identity(FixedResponseModel(" Oslo, Norway")), NORWAY
    ).rows.generation_correct[0]
    assert not uqnb.evaluate(fixed_model, NORWAY, grading="exact").rows.generation_correct[0]
    assert len(fixed_model.prompts) == 1


def test_evaluate_measures_and_reports_only_new_row(tiny):
    extended_rows = [*NORWAY, {"question": "Motto?", "answer": "liberty and equality " * 20}]
    uqnb.evaluate(model := set_identity(FixedResponseModel(" Oslo")), NORWAY)
    uqnb.evaluate(model, extended_rows)
    assert len(model.prompts) == 2
    with pytest.raises(InputError, match="Row 2 .*Motto"):
        uqnb.evaluate(tiny("learned"), extended_rows, chat=False)


def test_ask_measures_only_required_stages():
    scored = uqnb.ask(model := ScriptedModel(["oak", "elm"]), ["Tree?"], scores=["se", "t0"])
    assert len(set(model.prompts)) == 1 and "mi" not in scored and scored.se[0] == pytest.approx(math.log(2))


def test_ask_clusters_by_custom_equivalence():
    model = set_identity(ScriptedModel(["oak", "elm"]))
    assert uqnb.ask(model, ["Tree?"]).clusters[0] == 2
    assert uqnb.ask(model, ["Tree?"], equivalence=lambda first, second: True).clusters[0] == 1


def test_ask_requires_entailment_in_both_directions(monkeypatch):
    pairs = {("Tree? oak", "Tree? quercus"), ("Tree? quercus", "Tree? oak"), ("Tree? oak", "Tree? plant")}
    monkeypatch.setattr("uqnb.grading.graders.is_entailed", lambda *pair: pair in pairs)
    assert uqnb.ask(ScriptedModel(["oak", "quercus", "plant"]), ["Tree?"], equivalence="entailment").clusters[0] == 2


def test_evaluate_uses_chat_template_by_default(tiny):
    assert [protocol.metrics(tiny(), NORWAY, chat=chat).key["chat"] for chat in (None, False)] == [True, False]
    uqnb.evaluate(model := FixedResponseChatModel("Oslo"), NORWAY)
    assert model.prompts[0].startswith("user\n")


def test_ask_applies_policy_settings_and_rejects_conflicts():
    rows = [{"question": f"Capital {i}?", "answer": "Oslo"} for i in range(40)]
    model = set_identity(ScriptedModel(["Oslo"]))
    policy = uqnb.calibrate(uqnb.ask(model, rows, k=3, instruction="Be brief.", grading="exact"))
    assert not uqnb.ask(model, NORWAY, policy=policy).abstained[0] and model.prompts[-1].startswith("Be brief.")
    for other, settings in [
        (set_identity(ScriptedModel(["Oslo"]), "other"), {}),
        (model, {"k": 4}),
        (model, {"grading": "paper"}),
    ]:
        with pytest.raises(InputError, match="calibrated with another"):
            uqnb.ask(other, NORWAY, policy=policy, **settings)


def test_ask_rejects_model_without_logprobs_before_generating():
    class GenerateOnlyModel:
        def generate(self, *arguments):
            pytest.fail("generate was called.")

    with pytest.raises(InputError, match="gives no log-probabilities"):
        uqnb.ask(GenerateOnlyModel(), NORWAY, scores=["t0"])


def test_ask_command_accepts_options_and_writes_samples(tiny, tmp_path):
    (tmp_path / "rules.py").write_text("def accept_all(response, answers):\n    return True\n")
    (tmp_path / "q.csv").write_text("Why?,because\nWho?,me")
    options = "--header question,answer --grading rules.py:accept_all --temperature 2 -k 3 --seed 1 --scores se,t0"
    process = run_command("ask", tiny(), "q.csv", *options.split(), "--output=a.csv", "--samples=s.csv", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    field_spec = data.FieldSpec(header="question,answer")
    rows = epistemic.sampling(
        tiny(), data.load_dataset(tmp_path / "q.csv", field_spec), k=3, temperature=2, seed=1
    ).rows()
    samples, answers = pd.read_csv(tmp_path / "s.csv"), pd.read_csv(tmp_path / "a.csv")
    assert samples.groupby("row").cluster.agg(list).tolist() == [list(clusters) for clusters in rows.clusters]
    assert answers.correct.all() and "mi" not in answers


def test_ask_command_saves_output_when_stdout_is_closed(tiny, tmp_path):
    arguments = [sys.executable, "-u", "-m", "uqnb", "ask", tiny(), "Why?", "-k", "2", "--output", tmp_path / "a.csv"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
    assert pd.read_csv(tmp_path / "a.csv").question.tolist() == ["Why?"]


def test_write_csv_leaves_no_partial_file_when_disk_is_full(tmp_path, monkeypatch):
    def write_partial_file(frame, path, **options):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", write_partial_file)
    with pytest.raises(OSError, match="No space"):
        write_csv(pd.DataFrame({"a": [1]}), tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())


TREES = {"oak": 0.4, "quercus": 0.3, "elm": 0.2}


def create_tree_model():
    return set_identity(ScriptedModel(list(TREES), TREES, copying=0.5))


def create_equivalence(synonyms):
    """Return a function whose name and code stay the same when the list `synonyms` changes."""

    def are_synonyms(first, second):
        return {first, second} in synonyms

    return are_synonyms


def get_hints(prompts):
    """Return the hints in the last paragraph of the answer prompts. A prompt without a hint gives ""."""
    messages = [prompt.rpartition("\n\n")[2] for prompt in prompts if "True or False" not in prompt]
    return {message.partition("question Q is ")[2].partition(".")[0] for message in messages}


def test_ask_runs_only_new_hints_when_equivalence_changes():
    model = create_tree_model()
    uqnb.ask(model, ["Tree?"], equivalence=create_equivalence([{"oak", "quercus"}]))
    assert get_hints(model.prompts) == {"", "oak", "elm"}
    model.prompts.clear()
    reused = uqnb.ask(model, ["Tree?"])
    assert get_hints(model.prompts) == {"quercus"} and len(set(model.prompts)) == 1
    fresh = uqnb.ask(ScriptedModel(list(TREES), TREES, copying=0.5), ["Tree?"])
    pd.testing.assert_frame_equal(reused.drop(columns="provenance"), fresh.drop(columns="provenance"))


def test_ask_verifies_again_when_most_likely_answer_changes():
    uqnb.ask(model := create_tree_model(), ["Tree?"])
    model.prompts.clear()
    assert uqnb.ask(model, ["Tree?"], equivalence=create_equivalence([{"quercus", "elm"}])).response[0] == "quercus"
    (prompt,) = set(model.prompts)
    assert prompt.endswith("is quercus. Is the above answer to question Q correct? Answer True or False. A:")


def test_ask_reuses_samples_when_scores_are_added():
    uqnb.ask(model := create_tree_model(), ["Tree?"], scores=["se"])
    model.prompts.clear()
    assert uqnb.ask(model, ["Tree?"]).mi[0] > 0 and get_hints(model.prompts) == set(TREES)


@pytest.mark.parametrize("settings", [{"seed": 1}, {"k": 5}, {"instruction": "Be brief."}, {"method": "paper"}])
def test_ask_samples_again_when_sampling_settings_change(settings):
    uqnb.ask(model := create_tree_model(), ["Tree?"])
    model.prompts.clear()
    uqnb.ask(model, ["Tree?"], **settings)
    assert get_hints(model.prompts) == {"", *TREES}


def test_ask_combines_reused_and_new_rows_in_one_batch(lm, monkeypatch, tmp_path):
    questions, settings = ["Why?", "Is the sky blue?", "Name a capital."], {"k": 4, "max_new_tokens": 3}
    uqnb.ask(lm, questions[1:2], equivalence=lambda first, second: len(first) == len(second), **settings)
    reused = uqnb.ask(lm, questions, **settings)
    monkeypatch.setenv("UQNB_RESULTS", str(tmp_path / "other"))
    pd.testing.assert_frame_equal(reused, uqnb.ask(lm, questions, **settings), atol=1e-3)


def test_ask_applies_custom_equivalence_again_when_its_data_changes():
    model, equivalence = create_tree_model(), create_equivalence(synonyms := [{"oak", "quercus"}])
    assert uqnb.ask(model, ["Tree?"], equivalence=equivalence).clusters[0] == 2
    synonyms.clear()
    model.prompts.clear()
    assert uqnb.ask(model, ["Tree?"], equivalence=equivalence).clusters[0] == 3
    assert get_hints(model.prompts) == {"quercus"}
    model.prompts.clear()
    assert uqnb.ask(model, ["Tree?"], equivalence=equivalence).clusters[0] == 3 and not model.prompts


def test_sampling_recounts_hinted_samples_when_custom_equivalence_changes():
    class GenerateOnlyModel:
        identity, call_count = Identity("mock"), 0

        def generate(self, prompts, max_new_tokens, stop, temperature=0.0, samples=1, seed=0):
            self.call_count += 1
            texts = [["oak", "elm"] if get_hints([prompt]) == {""} else ["oak", "quercus"] for prompt in prompts]
            return [[Completion(text) for text in group[:samples]] for group in texts]

    model, equivalence = GenerateOnlyModel(), create_equivalence(synonyms := [])

    def get_counts():
        row = epistemic.sampling(model, ["Tree?"], k=2, equivalence=equivalence).rows().iloc[0]
        assert list(row["responses"]) == ["elm", "oak"]
        return epistemic.Samples.of(row).conditional_counts.tolist()

    assert get_counts() == [[0, 1], [0, 1]]
    synonyms.append({"oak", "quercus"})
    model.call_count = 0
    assert get_counts() == [[0, 2], [0, 2]] and not model.call_count


def test_ask_applies_custom_grader_again_when_its_data_changes():
    model, accepted = set_identity(ScriptedModel(["Bergen"])), []

    def is_accepted(response, answers):
        return response in accepted

    assert not uqnb.ask(model, NORWAY, grading=is_accepted).correct[0]
    accepted.append("Bergen")
    assert uqnb.ask(model, NORWAY, grading=is_accepted).correct[0]


def test_ask_requires_policys_custom_equivalence():
    rows = [{"question": f"Tree {i}?", "answer": "oak"} for i in range(40)]
    model, equivalence = create_tree_model(), create_equivalence([])
    policy = uqnb.calibrate(uqnb.ask(model, rows, equivalence=equivalence))
    with pytest.raises(InputError, match="clusters by your function are_synonyms"):
        uqnb.ask(model, ["Tree?"], policy=policy)
    assert not uqnb.ask(model, ["Tree?"], policy=policy, equivalence=equivalence).abstained[0]
    with pytest.raises(InputError, match="another equivalence"):
        uqnb.ask(model, ["Tree?"], policy=policy, equivalence="default")


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("C", {"choices": ["iron", "lead", "tin"], "answer": "tin"}, True),
        ("B", {"choices": ["iron", "lead", "tin"], "answer": "tin"}, False),
        ("I don't know", {"answer": "I don't know"}, True),
        ("I don't know", {"answer": "tin"}, False),
    ],
)
def test_ask_grades_choice_letters_and_refusals(text, fields, expected):
    assert uqnb.ask(ScriptedModel([text]), [{"question": "Which metal?", **fields}]).correct[0] == expected
