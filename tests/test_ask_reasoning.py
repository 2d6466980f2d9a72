"""`ask` on sentences, chains of thought and deployed prompts."""

import math
from itertools import combinations

import pytest
from mocks import ScriptedModel

import uqnb
from uqnb import epistemic
from uqnb.errors import InputError
from uqnb.models import Completion, Identity, LanguageModel

PROBLEM = [{"question": "What is 3 times 4?", "answer": "12"}]


class ChatModel(LanguageModel):
    """Generates `texts`, one token for each word, and records every call."""

    identity = Identity("chat")

    def __init__(self, texts):
        self.texts, self.prompts, self.token_limits = texts, [], set()

    def chat(self, message):
        return f"[user]{message}[assistant]"

    def build_chat_prompt(self, message, exchanges=(), system_prompt="", thinking=False):
        return f"[system]{system_prompt}" + self.conversation(exchanges, message) + ("[thinking]" if thinking else "")

    def generate(self, prompts, max_new_tokens=16, stop=None, temperature=0.0, samples=1, seed=0):
        self.prompts += prompts
        self.token_limits.add(max_new_tokens)
        word_lists = [(text.partition(stop)[0] if stop else text).split(" ") for text in self.texts[:samples]]
        group = [Completion(" ".join(words[:max_new_tokens]), 0, len(words) > max_new_tokens) for words in word_lists]
        return [group for _ in prompts]

    def score(self, pairs, stop=None):
        self.prompts += [prompt for prompt, _ in pairs]
        return [-float(len(text)) for _, text in pairs]


def write_chain(answer, step_count=1):
    return "Take 3 groups of 4.\n" * step_count + f"Final answer: {answer}"


def compute_expected_doubt(answers):
    agreements = [first == second != "" for first, second in combinations(answers, 2)]
    return -math.log((sum(agreements) + 0.5) / (len(agreements) + 1))


@pytest.mark.parametrize("step_count", [1, 40])
@pytest.mark.parametrize("answers", [["12"] * 4, ["7", "12", "12", "12"], ["7", "12", "12", "9"]])
def test_ask_scores_chains_by_agreement_of_final_answers(answers, step_count):
    model = ChatModel([write_chain(answer, step_count + index) for index, answer in enumerate(answers)])
    (result,) = uqnb.ask(model, PROBLEM, k=4, reasoning="cot").to_dict("records")
    assert (result["response"], result["correct"], result["cut_off_samples"]) == ("12", True, 0)
    assert result["doubt"] == pytest.approx(compute_expected_doubt(answers))
    (prompt,) = set(model.prompts)
    assert prompt.startswith("[system][user]What is 3 times 4?\nSolve") and model.token_limits == {512}


def test_ask_uses_final_answers_as_hints_on_request():
    model = ChatModel([write_chain(12), write_chain(12, 2), write_chain(7)])
    doubt = uqnb.ask(model, PROBLEM, k=3, reasoning="cot").doubt[0]
    model.prompts.clear()
    scored = uqnb.ask(model, PROBLEM, k=3, reasoning="cot", scores=["doubt", "mi"])
    assert sorted(prompt.splitlines()[1] for prompt in model.prompts) == [
        f"One answer to this question is {answer}." for answer in (12, 7)
    ]
    assert (scored.doubt[0], scored.mi[0]) == (doubt, 0)


@pytest.mark.parametrize(
    ("question", "expected"), [("How many eggs are left?", "12"), ("Who won?", "Ann won the game with 12 eggs")]
)
def test_ask_reads_number_of_unmarked_solution_only_for_numeric_question(question, expected):
    model = ChatModel(["Take 3 groups of 4.\nAnn won the game with 12 eggs."])
    assert uqnb.ask(model, [question], k=1, reasoning="cot").response[0] == expected


def test_ask_reads_first_number_of_marked_sentence():
    model = ChatModel([write_chain("Ann makes $50 a day for 2 days.")])
    assert uqnb.ask(model, ["How much does Ann make a day?"], k=1, reasoning="cot").response[0] == "50"


def test_ask_extracts_answer_after_thinking():
    model = ChatModel(["<think>\nFinal answer: 7\nNo.\n</think>\n\nFinal answer: 12"])
    assert uqnb.ask(model, PROBLEM, k=1, reasoning="thinking").response[0] == "12"
    assert model.prompts[0].endswith("[thinking]") and model.token_limits == {4096}


def test_ask_reports_truncated_chains_and_ignores_their_numbers():
    model = ChatModel([f"The answer is 7\n{write_chain(12, 9)}"] * 3 + [write_chain(12)])
    with pytest.warns(UserWarning, match="3 of 4 samples were truncated at max_new_tokens=20"):
        (result,) = uqnb.ask(model, PROBLEM, k=4, reasoning="cot", max_new_tokens=20).to_dict("records")
    assert (result["response"], result["t0_response"], result["cut_off_samples"]) == ("12", "", 3)
    assert result["doubt"] == pytest.approx(compute_expected_doubt(["", "", "", "12"]))


def test_ask_fills_users_template_and_keeps_other_braces():
    model, rows = ChatModel(["oak"]), [{"question": "Which {passage}?", "passage": "An oak fell."}]
    uqnb.ask(model, rows, prompt=r"{passage} {question} Use \boxed{}.", system_prompt="Be brief.", scores=["doubt"])
    assert set(model.prompts) == {r"[system]Be brief.[user]An oak fell. Which {passage}? Use \boxed{}.[assistant]"}


@pytest.mark.parametrize(("has_template", "expected"), [(True, True), (False, False), (None, True)])
def test_sampling_loads_checkpoint_only_if_template_is_unknown(monkeypatch, has_template, expected):
    monkeypatch.setattr("uqnb.epistemic.api.has_chat_template", lambda checkpoint: has_template)
    monkeypatch.setattr("uqnb.epistemic.api.ensure_loaded", lambda checkpoint: ChatModel([]))
    measurement = epistemic.sampling("some/model", PROBLEM, reasoning="cot")
    assert measurement.key["chat"] == expected and isinstance(measurement.model, ChatModel) == (has_template is None)


def test_ask_puts_system_prompt_in_every_prompt():
    uqnb.ask(model := ChatModel(["oak", "elm"]), ["Tree?"], system_prompt="Be brief.")
    assert len(set(model.prompts)) == 4 and all(prompt.startswith("[system]Be brief.") for prompt in model.prompts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Q: {question}"}, "has no {passage}"),
        ({"prompt": "{passage}"}, "has no {question}"),
        ({"reasoning": "cto"}, "cot"),
        ({"reasoning": "cot", "scores": ["t0"]}, "no log-probabilities"),
        ({"reasoning": "cot", "method": "paper"}, "its own prompts"),
        ({"reasoning": "cot", "examples": PROBLEM}, "`examples` cannot"),
        ({"system_prompt": "Be brief.", "chat": False}, "need the chat template"),
    ],
)
def test_ask_rejects_invalid_prompt_options_before_generating(options, message):
    model = ChatModel(["oak"])
    with pytest.raises(InputError, match=message):
        uqnb.ask(model, [{"question": "Tree?", "passage": "An oak fell."}], **options)
    assert not model.prompts


@pytest.mark.parametrize("options", [{"reasoning": "cot"}, {"system_prompt": "Be brief."}, {"prompt": "{question}!"}])
def test_policy_supplies_prompt_options_and_rejects_others(options):
    model, rows = ChatModel(["12"] * 2), [{"question": f"Problem {i}?", "answer": "12"} for i in range(30)]
    policy, scored = epistemic.fit_policy(model, rows, k=2, **options)
    model.prompts.clear()
    assert uqnb.ask(model, rows, policy=policy).doubt.equals(scored.doubt) and not model.prompts
    with pytest.raises(InputError, match="calibrated with another"):
        uqnb.ask(model, rows, policy=policy, system_prompt="Be kind.")


@pytest.mark.parametrize("probability", [0.2, 1e-9])
def test_doubt_ranks_agreeing_sentences_above_short_inventions(probability):
    question = "What is the capital of Norway?"
    sentences = ["The capital of Norway is Oslo.", "The capital of Norway is **Oslo**.", "The capital is Oslo"]
    samples = [*sentences, "Bergen"]
    model = ScriptedModel(samples, dict.fromkeys(sentences, probability) | {"Bergen": 0.1})
    (result,) = uqnb.ask(model, [question], k=4).to_dict("records")
    assert result["response"] == "Oslo"
    assert result["doubt"] == pytest.approx(compute_expected_doubt(["Oslo"] * 3 + ["Bergen"]))
    assert result["doubt"] < uqnb.ask(ScriptedModel(["Bergen"], {"Bergen": 0.09}), [question], k=1).doubt[0]


def test_doubt_counts_characters_of_unspaced_sentences():
    scored = uqnb.ask(ScriptedModel(["中国的首都是北京。"] * 4, {"中国的首都是北京。": 1e-9}), ["首都?"], k=4)
    assert scored.doubt[0] == pytest.approx(compute_expected_doubt(["北京"] * 4))


def test_ask_serves_answer_in_place_of_echoed_question():
    samples = ["Q: What is the capital?", "The capital of Norway is Oslo."]
    model = ScriptedModel(samples, dict(zip(samples, [0.5, 1e-6], strict=True)))
    assert uqnb.ask(model, ["What is the capital of Norway?"], k=2).response[0] == "Oslo"


@pytest.mark.parametrize("template", ["{}", "Most of the trees there seem {}"])
def test_doubt_ranks_four_clusters_of_tiny_mass_as_uncertain(template):
    samples = [template.format(tree) for tree in ("oak", "elm", "ash", "yew")]
    model = ScriptedModel(samples, dict(zip(samples, [0.01, 1e-8, 1e-8, 1e-8], strict=True)))
    (result,) = uqnb.ask(model, ["Tree?"], k=4).to_dict("records")
    assert result["se"] < 1e-4 and result["clusters"] == 4 and result["doubt"] > math.log(10)
