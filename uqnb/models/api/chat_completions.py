"""OpenAI's chat route, for a server that gives only samples: a hosted API, Ollama or `transformers serve`."""

import json
import math
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from ...errors import InputError, ModelError, PromptError
from ...records import format_server_fingerprint
from ..base import REFUSAL_TEXT, Completion, Identity
from ..chat import build_messages, get_template_options
from .base import FULL_VOCABULARY_OPTIONS, PROBE_PROMPT, PROBE_TOKEN_COUNT, APIModel, get_choices
from .client import Client, RejectedRequestError

MESSAGES_PREFIX, THINKING_PREFIX = "\0", "\1"  # Each marks a prompt that is a JSON list of messages.
# Hosted APIs reject some of these groups. Each is probed together with the accepted ones, as a run sends them.
OPTION_GROUPS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.01},
    {"temperature": 0},
    {"top_p": 1},
    {"stop": ["\n"]},
    {"seed": 0},
    FULL_VOCABULARY_OPTIONS,
    {"chat_template_kwargs": get_template_options()},
)
TRANSFORMERS_OPTIONS = {"generation_config": json.dumps({"do_sample": True, "top_k": 0, "repetition_penalty": 1.0})}
FINGERPRINT_PROMPTS = ("Write a line of a poem.", "Begin a story.", "State a surprising fact.", "Describe a machine.")


class ChatResponse(NamedTuple):
    choices: list[tuple[str, str, str | None]]  # the content, reasoning and finish reason of each
    served_name: str
    prompt_token_count: int  # 0 if the server does not report it
    has_reasoning: bool
    is_ollama: bool


class ChatCompletionsModel(APIModel):
    def __init__(self, client: Client) -> None:
        self.client, self.token_limit_field = client, "max_tokens"
        self.accepted_options: dict[str, Any] = {}
        try:
            response = self._send_request(PROBE_PROMPT, PROBE_TOKEN_COUNT)
        except RejectedRequestError:
            self.token_limit_field = "max_completion_tokens"
            response = self._send_request(PROBE_PROMPT, PROBE_TOKEN_COUNT)
        self.served_name, self.is_ollama = response.served_name, response.is_ollama
        self._probe_options(response)

        # Prompts up to this length in characters are known to be read whole. Without token counts, none is checked.
        has_token_counts = self._count_padded_tokens(PROBE_PROMPT) > response.prompt_token_count
        self.checked_length = len(PROBE_PROMPT) if has_token_counts else math.inf
        self._require_whole_prompt = lru_cache(maxsize=1024)(self._check_truncation)

        is_full = self.accepted_options.keys() & {"top_k", "generation_config"}
        sampling = "asked for the whole vocabulary" if is_full else "the server's own top-k and min-p"
        if "temperature" not in self.accepted_options:
            sampling = "the server's own temperature"
            warnings.warn(f"{client.label} rejects `temperature`, so even a greedy response is a sample.", stacklevel=2)
        settings = {"server": "chat samples", "served_as": self.served_name, "sampling": sampling}
        self.identity = Identity(client.label, settings, self._compute_fingerprint())

    def _probe_options(self, response: ChatResponse) -> None:
        """Set `accepted_options`. Its temperature is the lowest that the server accepts."""
        groups = list(OPTION_GROUPS)
        if "@" in response.served_name:  # `transformers serve` reports NAME@REVISION, and decodes greedily by default.
            groups.append(TRANSFORMERS_OPTIONS)
        if response.has_reasoning:  # Ollama and hosted APIs ignore `chat_template_kwargs`.
            groups.append({"reasoning_effort": "none"})
        for group in groups:
            with suppress(RejectedRequestError):
                self._send_request(PROBE_PROMPT, PROBE_TOKEN_COUNT, **(self.accepted_options | group))
                self.accepted_options |= group

    def _select_options(self, prompt: str, **options: Any) -> dict[str, Any]:
        """Return the fixed options, and those of `options` that the server accepts."""
        selected = {name: value for name, value in self.accepted_options.items() if name != "stop"} | options
        selected["temperature"] = max(options["temperature"], self.accepted_options.get("temperature", 0))
        if prompt.startswith(THINKING_PREFIX):
            selected["chat_template_kwargs"] = get_template_options(thinking=True)
            selected.pop("reasoning_effort", None)
        return {name: value for name, value in selected.items() if name in (*self.accepted_options, "n")}

    def _send_request(self, prompt: str, token_limit: int, padding: str = "", **options: Any) -> ChatResponse:
        """Send `prompt`, with `padding` after its first user message."""
        is_json = prompt.startswith((MESSAGES_PREFIX, THINKING_PREFIX))
        messages = json.loads(prompt[1:]) if is_json else build_messages([], prompt)
        next(message for message in messages if message["role"] == "user")["content"] += padding
        body = {"messages": messages, self.token_limit_field: token_limit, **options}
        return self.client.send_request("chat/completions", body, self._parse_response)

    def _parse_response(self, response: Any) -> ChatResponse:
        choices, usage = list(map(_parse_choice, get_choices(response))), response.get("usage") or {}
        hidden_token_count = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        return ChatResponse(
            choices,
            served_name=PurePath(response.get("model") or self.client.model).name,
            prompt_token_count=int(usage.get("prompt_tokens") or 0),
            has_reasoning=bool(hidden_token_count or choices[0][1] or "<think>" in choices[0][0]),
            is_ollama=response.get("system_fingerprint") == "fp_ollama",
        )

    def _send_greedy_probe(self, prompt: str) -> ChatResponse:
        return self._send_request(prompt, PROBE_TOKEN_COUNT, **self._select_options(prompt, temperature=0))

    def _hash_greedy_texts(self) -> list[int]:
        responses = self.client.map_concurrently(self._send_greedy_probe, FINGERPRINT_PROMPTS, concurrency=1)
        for _, _, finish_reason in (response.choices[0] for response in responses):
            self._build_completion("probe", finish_reason)  # A failure must not be taken for another model.
        return [zlib.crc32(ascii(response.choices[0][:2]).encode()) for response in responses]

    @cached_property
    def _is_deterministic(self) -> bool:
        return self._hash_greedy_texts() == self._hash_greedy_texts()

    def _compute_fingerprint(self) -> str:
        """Identify the weights by Ollama's digest or, for other servers, by the address and a few greedy texts."""
        if self.is_ollama:
            return format_server_fingerprint(self.client.send_request("/api/tags", None, self._parse_digest), [], 0)
        text_hashes = self._hash_greedy_texts() if self._is_deterministic else []
        return format_server_fingerprint(self.client.root_url, text_hashes, 0)

    def _parse_digest(self, response: Any) -> str:
        digests = {model["name"].lower().removesuffix(":latest"): model["digest"] for model in response["models"]}
        return digests[self.client.model.lower().removesuffix(":latest")]

    def _count_padded_tokens(self, prompt: str) -> float:
        """Return the token count of `prompt` with more words, or infinity if the server rejects it."""
        with suppress(RejectedRequestError):
            options = self._select_options(prompt, temperature=0)
            return self._send_request(prompt, 1, " a b c d", **options).prompt_token_count
        return math.inf

    def _check_truncation(self, prompt: str, token_count: int) -> None:
        """Raise if more words give no more tokens: the server then drops text, or whole turns, without an error."""
        if self._count_padded_tokens(prompt) <= token_count:
            raise PromptError(
                f"{self.client.host} truncates the prompt to {token_count} tokens. Raise the server's context length "
                "(num_ctx in Ollama), or shorten the prompt."
            )
        if not self.is_ollama:  # It is known to truncate, and a prompt with fewer characters may have more tokens.
            self.checked_length = max(self.checked_length, len(prompt))

    @cached_property
    def _has_thinking_mode(self) -> bool:
        messages = build_messages([], "How many primes are below 50?")
        return self._send_greedy_probe(THINKING_PREFIX + json.dumps(messages)).has_reasoning

    def build_chat_prompt(
        self, message: str, exchanges: Sequence[tuple[str, str]] = (), system_prompt: str = "", thinking: bool = False
    ) -> str:
        if thinking and not self._has_thinking_mode:
            raise InputError(f"reasoning='thinking' needs a thinking model, and {self.label} shows no reasoning.")
        prefix = THINKING_PREFIX if thinking else MESSAGES_PREFIX
        return prefix + json.dumps(build_messages(exchanges, message, system_prompt))

    def _request_completions(self, prompt: str, max_tokens: int, **options: Any) -> list[Completion]:
        response = self._send_request(prompt, max_tokens, **self._select_options(prompt, **options))
        if response.served_name != self.served_name:
            raise ModelError(f"{self.client.host} now serves {response.served_name}, not {self.served_name}.")
        if len(prompt) > self.checked_length and response.prompt_token_count:
            self._require_whole_prompt(prompt, response.prompt_token_count)
        completions = []
        for text, reasoning, finish_reason in response.choices:
            is_unfinished = not text and (finish_reason == "length" or (reasoning and finish_reason == "stop"))
            if is_unfinished and not prompt.startswith(THINKING_PREFIX):
                raise (ModelError if response.has_reasoning else PromptError)(
                    f"{self.label} gave no answer within max_new_tokens={max_tokens}, as happens when a model reasons "
                    "first. Set reasoning='thinking', or disable thinking in the server."
                )
            if prompt.startswith(THINKING_PREFIX) and text != REFUSAL_TEXT and (reasoning or is_unfinished):
                text = f"<think>\n{reasoning}" + (f"\n</think>\n\n{text}" if text else "")  # as a local model has it
            completions.append(self._build_completion(text, finish_reason))
        return completions


def _parse_choice(choice: Any) -> tuple[str, str, str | None]:
    """Return the content, reasoning and finish reason. The content may be null, a string, or a list of parts."""
    message, finish_reason = choice["message"], choice.get("finish_reason")
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    if not isinstance(content, str) or not isinstance(finish_reason, str | None):
        raise TypeError("content and finish_reason must be strings.")
    if message.get("refusal") or finish_reason == "refusal":
        return REFUSAL_TEXT, "", "stop"
    return content, str(message.get("reasoning_content") or message.get("reasoning") or ""), finish_reason
