"""The values of `reasoning=`, which `ask` and `evaluate` share."""

from typing import NamedTuple

from .errors import create_unknown_name_error


class ReasoningMode(NamedTuple):
    instruction: str  # follows the question
    max_new_tokens: int | None  # the default; None leaves it to the task
    thinking: bool  # whether the chat template enables the model's thinking mode


FINAL_ANSWER_INSTRUCTION = 'End with a line of the form "Final answer: <answer>".'
REASONING_MODES = {
    "off": ReasoningMode("", None, thinking=False),
    "cot": ReasoningMode(f"Solve this in a few short steps. {FINAL_ANSWER_INSTRUCTION}", 512, thinking=False),
    "thinking": ReasoningMode(FINAL_ANSWER_INSTRUCTION, 4096, thinking=True),
}


def get_reasoning_mode(name: str) -> ReasoningMode:
    if name not in REASONING_MODES:
        raise create_unknown_name_error("reasoning", str(name), REASONING_MODES)
    return REASONING_MODES[name]
