"""`evaluate` on chat models: prefills, chains of thought, thinking mode and system prompts."""

import numpy as np
import pytest
from mocks import FixedResponseModel

import uqnb
from uqnb.errors import InputError
from uqnb.models import Completion, LanguageModel
from uqnb.reasoning import get_reasoning_mode

WORD_PROBLEM = [{"question": "Ann has 3 boxes of 6 eggs. How many eggs does she have?", "answer": "18"}]
YES_NO = [{"question": "Is tin a metal?", "answer": "yes"}]
STEPS = "There are 3 boxes.\n" + "Each box holds 6 eggs.\n" * 20


class ChatOnlyModel(LanguageModel):
    """Generates `text`, with one token for each word."""

    def __init__(self, text, context_length=np.inf):
        self.text, self.context_length, self.calls, self.pairs = text, context_length, [], []

    def chat(self, message):
        return self.build_chat_prompt(message)

    def build_chat_prompt(self, message, exchanges=(), system_prompt="", thinking=False):
        return f"[{system_prompt}][{message}]{'[thinking]' * thinking}"

    def room(self, prompts):
        return np.full(len(prompts), self.context_length)

    def generate(self, prompts, max_new_tokens, stop):
        self.calls += [(prompt, max_new_tokens, stop) for prompt in prompts]
        words = self.text.split(" ")
        return [[Completion(" ".join(words[:max_new_tokens]), cut_off=len(words) > max_new_tokens)] for _ in prompts]


class ChatModel(ChatOnlyModel):
    def score(self, pairs, stop=None):
        self.pairs += pairs
        return np.full(len(pairs), -1.0)


@pytest.mark.parametrize("model_class", [ChatModel, ChatOnlyModel])
@pytest.mark.parametrize("options", [{}, {"prompt": "{question}"}])
@pytest.mark.parametrize(
    ("ending", "is_correct"),
    [
        ("Final answer: 18", True),
        ("**Final answer:** 18 eggs", True),
        (r"So the total is $\boxed{18}$.", True),
        ("Altogether that makes 3 * 6 = 18.", True),
        ("3 * 6 = 18\nFinal answer: 19", False),
    ],
)
def test_evaluate_grades_final_answer_of_chat_model_by_default(model_class, options, ending, is_correct):
    rows = uqnb.evaluate(model_class(STEPS + ending), WORD_PROBLEM, **options).rows
    assert rows[["generation_correct", "cut_off"]].to_numpy().tolist() == [[is_correct, False]]


def test_evaluate_scores_gold_answer_without_reasoning():
    uqnb.evaluate(model := ChatModel("<think>Hm.</think>18"), WORD_PROBLEM, reasoning="thinking", system_prompt="Hi.")
    message = f"Question: {WORD_PROBLEM[0]['question']}\nAnswer with a number."
    assert model.pairs == [(f"[Hi.][{message}]Answer:", " 18")]
    assert model.calls == [(f"[Hi.][{message}\n{get_reasoning_mode('thinking').instruction}][thinking]", 4096, ())]


def test_evaluate_prefills_direct_answer_only_if_model_continues_text():
    message = "Question: Is tin a metal?\nAnswer yes or no."
    for model_class, prompt in [(ChatModel, f"[][{message}]Answer:"), (ChatOnlyModel, f"[][{message}\nAnswer:]")]:
        assert uqnb.evaluate(model := model_class(" **Yes**"), YES_NO).rows.generation_correct.all()
        assert model.calls[0][0] == prompt


def test_evaluate_sends_custom_prompt_verbatim_unless_reasoning_is_set():
    for reasoning, prompt in [(None, "[][Is tin a metal?]"), ("off", "[][Is tin a metal?]Answer:")]:
        uqnb.evaluate(model := ChatModel(""), YES_NO, prompt="{question}", reasoning=reasoning)
        assert model.calls[0][0] == prompt


@pytest.mark.parametrize(
    ("reasoning", "text", "is_correct"),
    [
        ("cot", "Perhaps 3 * 6 = 18 , but let me check that", False),
        ("cot", "Final answer: 18\n and more text that runs on", True),
        ("thinking", "<think>The answer is 18\n but let me check that again", False),
        ("thinking", "The answer is 18\n but let me check that again", False),
        ("thinking", "The answer is 5.</think>Final answer: 18\n and more text", True),
    ],
)
def test_evaluate_grades_truncated_reasoning_only_on_final_answer(reasoning, text, is_correct):
    report = uqnb.evaluate(ChatModel(text), WORD_PROBLEM, reasoning=reasoning, max_new_tokens=7)
    assert report.rows.generation_correct.tolist() == [is_correct]
    assert "truncated 1 generation." in report.to_dict()["reading"] and report.to_dict()["truncated"] == 1


def test_evaluate_fits_only_default_token_limit_to_context():
    uqnb.evaluate(model := ChatModel("", context_length=300), WORD_PROBLEM)
    assert model.calls[0][1] == 256
    with pytest.raises(InputError, match="too long for the context"):
        uqnb.evaluate(model, WORD_PROBLEM, max_new_tokens=512)


def test_evaluate_reads_choice_after_chain_of_thought(boolq):
    for task in ("boolq", YES_NO):
        model = FixedResponseModel(" No wait.\nIt is.\nFinal answer: yes")
        assert uqnb.evaluate(model, task, 1, reasoning="cot").rows.prediction.tolist() == ["Yes"]
        assert model.prompts[0].endswith(f"{get_reasoning_mode('cot').instruction}\nSolution:")


def test_evaluate_keeps_instruction_of_gsm8k(write_dataset):
    write_dataset("gsm8k", "test", [{"question": "Q?", "answer": "#### 18"}])
    for reasoning, ending in [(None, "Question: Q?\nSolution:]"), ("off", "Question: Q?]Final Answer:")]:
        report = uqnb.evaluate(
            model := ChatModel(f"{STEPS}**Final answer:** 18\nThat is 3 boxes."), "gsm8k", 1, reasoning=reasoning
        )
        assert model.calls[0][0].endswith(ending) and report.rows.generation_correct.all()


def test_evaluate_rejects_reasoning_for_text_completion():
    with pytest.raises(InputError, match="reasoning must be 'off' for lambada"):
        uqnb.evaluate("no/model", "lambada", reasoning="cot")


def test_metrics_keys_each_setting_separately():
    settings = [{}, {"method": "paper"}, {"reasoning": "off"}, {"reasoning": "thinking"}, {"system_prompt": "Hi."}]
    keys = [str(uqnb.protocol.metrics("no/model", WORD_PROBLEM, chat=True, **options).key) for options in settings]
    assert len(set(keys)) == len(settings)
