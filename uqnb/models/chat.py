"""Chat templates, rendered so that the prompt ends exactly where the answer begins."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property, lru_cache
from itertools import chain, cycle
from typing import Any

from ..errors import InputError, ModelError

type Messages = list[dict[str, Any]]
TEMPLATE_DATE = date(2024, 7, 26)  # for templates that would insert the current date
PROBE_MESSAGE, PROBE_RESPONSE = "Which?", "This one"  # placeholders, to find the text that a template adds


def get_template_options(thinking: bool = False) -> dict[str, bool | str]:
    return {"enable_thinking": thinking, "thinking": thinking, "date_string": TEMPLATE_DATE.strftime("%d %b %Y")}


def build_messages(exchanges: Sequence[tuple[str, str]], message: str, system_prompt: str = "") -> Messages:
    turns = zip(cycle(["user", "assistant"]), [*chain.from_iterable(exchanges), message])
    system_turns = [("system", system_prompt)] if system_prompt else []
    return [{"role": role, "content": text} for role, text in chain(system_turns, turns)]


def _wrap_contents(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


class ChatTemplate:
    def __init__(self, render: Callable[[Messages, bool], str]) -> None:
        """Wrap `render(messages, thinking)`, which returns the messages' text followed by the generation prompt."""
        self._render_messages, self._render = render, lru_cache(maxsize=4096)(self._render_turns)

    def _render_turns(self, *turns: Any, thinking: bool = False) -> str:
        """Render `build_messages(*turns)`, with each content in the form that the template reads."""
        messages = build_messages(*turns)
        return self._render_messages(_wrap_contents(messages) if self._needs_content_parts else messages, thinking)

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether the template drops a content that is a string, as those of Idefics3 and SmolVLM do."""
        messages = build_messages((), PROBE_MESSAGE)
        if PROBE_MESSAGE in self._render_messages(messages, False):
            return False
        if PROBE_MESSAGE in self._render_messages(_wrap_contents(messages), False):
            return True
        raise ModelError("The model's chat template omits the user's message from the prompt. Use chat=False.")

    def render_prompt(
        self, exchanges: Sequence[tuple[str, str]], message: str, system_prompt: str = "", thinking: bool = False
    ) -> str:
        """Return the prompt. Without `thinking`, close any reasoning block that the template opens regardless."""
        if thinking and "<think>" not in self._prompt_suffix:
            raise InputError("reasoning='thinking' needs a chat template with a <think> block. Use reasoning='cot'.")
        if thinking:
            return self._render(tuple(exchanges), message, system_prompt, thinking=True)
        prompt = self._render(tuple(exchanges), message, system_prompt) + self._response_prefix.rstrip(" ")
        return f"{prompt.rstrip()}\n\n</think>\n\n" if prompt.rstrip().endswith("<think>") else prompt

    def add_response_prefix(self, prompt: str, response: str) -> str:
        """Add the space that some templates, such as Mistral's, put in the first token of a response."""
        needs_space = self._response_prefix.endswith(" ") and response and not response[0].isspace()
        return f" {response}" if needs_space and prompt.endswith(self._prompt_suffix) else response

    @cached_property
    def _response_prefix(self) -> str:
        """The text between the generation prompt and the response in a longer conversation."""
        try:
            prompt = self._render((), PROBE_MESSAGE)
            conversation = self._render(((PROBE_MESSAGE, PROBE_RESPONSE),), PROBE_MESSAGE)
        except Exception:  # A template may reject a conversation with any error. `render_prompt` then reports it.
            return ""
        is_extension = conversation.startswith(prompt) and PROBE_RESPONSE in conversation
        return conversation[len(prompt) : conversation.rindex(PROBE_RESPONSE)] if is_extension else ""

    @cached_property
    def _prompt_suffix(self) -> str:
        return self.render_prompt([], PROBE_MESSAGE).rpartition(PROBE_MESSAGE)[2]
