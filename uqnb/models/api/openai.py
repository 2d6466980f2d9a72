"""OpenAI's completions route, on a server that echoes the log-probabilities of a prompt."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from operator import itemgetter
from typing import Any

from ...records import format_server_fingerprint
from ..base import Capability, Identity
from ..chat import Messages, build_messages, get_template_options
from .base import FULL_VOCABULARY_OPTIONS, PROBE_PROMPT, ScoredToken, ScoringAPIModel
from .client import Client, UnsupportedRequestError

TOP_TOKEN_COUNT = 20  # vLLM's default maximum
PROBE_TOLERANCE = 0.25  # nats per token, which allows for half precision
FINGERPRINT_TOLERANCE = 0.13  # nats: one rounding step of a bfloat16 logit, which can vary with the batch
FINGERPRINT_TEXT = (
    "Quartz owls index 47 rivers; def blue(): Answer yes, Paris said no"  # sensitive, since it is unlikely
)
SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")


class CompletionsModel(ScoringAPIModel):
    """A server that echoes the log-probabilities of a prompt's tokens, as vLLM and SGLang do."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.example_chat_prompt, self._is_forced_end = "", cache(self._probe_end_token)
        self._require_aligned_logprobs()
        messages, is_lossless = build_messages([], "{message}"), True
        with suppress(UnsupportedRequestError):
            self.example_chat_prompt = self._apply_chat_template(messages, thinking=False)
            is_lossless = self._tokenize_text(self.example_chat_prompt) == self._tokenize_messages(messages, False)
        if not is_lossless:  # as with Mistral's tokenizer
            message = f"{client.host} reads control tokens as plain text, so only its chat samples are used."
            warnings.warn(f"{message} For log-probabilities, start vLLM with --tokenizer-mode hf.", stacklevel=2)
            raise UnsupportedRequestError(message)
        settings = {"server": "prompt log-probabilities", "trial": self._generate_probe_text()}
        self.identity = Identity(client.label, settings, self._compute_fingerprint(), {"top_tokens": TOP_TOKEN_COUNT})

    def _require_aligned_logprobs(self) -> None:
        """Require generated text to have the same log-probabilities when it is echoed as a prompt."""

        def parse_response(response: Any) -> tuple[str, list[float]]:
            (choice,) = response["choices"]
            return "".join(choice["text"]), list(map(float, choice["logprobs"]["token_logprobs"]))

        body = {"prompt": PROBE_PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 1, **FULL_VOCABULARY_OPTIONS}
        text, logprobs = self.client.send_request("completions", body, parse_response, is_probe=True)
        pairs = list(zip(self._score_tokens(PROBE_PROMPT, [text], include_end=False)[0], logprobs, strict=False))
        if not pairs or any(abs(token.logprob - logprob) > PROBE_TOLERANCE for token, logprob in pairs):
            raise UnsupportedRequestError(f"{self.client.host} echoes other log-probabilities than it generates.")

    def _compute_fingerprint(self) -> str:
        weights_paths = []
        with suppress(UnsupportedRequestError):  # vLLM reports the Hub name or directory that it loaded.
            weights_paths = self.client.send_request("models", None, self._parse_weights_paths, is_probe=True)
        logprobs = [token.logprob for token in self._echo_tokens(FINGERPRINT_TEXT)[1:-1]]
        return format_server_fingerprint(str(weights_paths), logprobs, FINGERPRINT_TOLERANCE)

    def _parse_weights_paths(self, response: Any) -> list[str]:
        return [model["root"] for model in response["data"] if model["id"] == self.client.model]

    def _is_end_token(self, text: str) -> bool:
        return bool(SPECIAL_TOKEN.fullmatch(text)) and self._is_forced_end(text)

    def _probe_end_token(self, text: str) -> bool:
        """Force the token, and return whether generation stops. If it cannot be forced, judge it by its name."""
        with suppress(UnsupportedRequestError):
            if len(token_ids := self._tokenize_text(text)) == 1:
                options = {"temperature": 0, "logit_bias": {str(token_ids[0]): 100}}
                return not self._request_completions(PROBE_PROMPT, 2, **options)[0].cut_off
        return super()._is_end_token(text)

    def supports(self, capability: Capability) -> bool:
        return bool(self.example_chat_prompt) if capability == "chat" else super().supports(capability)

    def _tokenize_text(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return self.client.send_request("/tokenize", body, itemgetter("tokens"), is_probe=True)

    def _tokenize_messages(self, messages: Messages, thinking: bool) -> list[int]:
        options = get_template_options(thinking)
        body = {"messages": messages, "add_generation_prompt": True, "chat_template_kwargs": options}
        return self.client.send_request("/tokenize", body, itemgetter("tokens"), is_probe=not self.example_chat_prompt)

    def _apply_chat_template(self, messages: Messages, thinking: bool) -> str:
        body = {"tokens": self._tokenize_messages(messages, thinking)}
        return self.client.send_request("/detokenize", body, itemgetter("prompt"))

    def _get_completion_options(self, prompt: str) -> dict[str, Any]:
        is_chat = self.example_chat_prompt and prompt.startswith(self.example_chat_prompt.partition("{message}")[0])
        return FULL_VOCABULARY_OPTIONS | {"add_special_tokens": not is_chat}  # A chat prompt already has a BOS token.

    def _echo_tokens(self, text: str) -> list[ScoredToken]:
        """Return the scored tokens of `text`, followed by the position after it."""
        body = {"prompt": text, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": TOP_TOKEN_COUNT}
        return self.client.send_request("completions", body | self._get_completion_options(text), _parse_echo)

    def _score_tokens(self, prompt: str, continuations: Sequence[str], include_end: bool) -> list[list[ScoredToken]]:
        prompt_tokens, results = self._echo_tokens(prompt)[:-1], []
        for continuation in continuations:
            tokens = self._echo_tokens(prompt + continuation)
            token_pairs = zip(prompt_tokens, tokens, strict=False)
            shared_count = len(list(takewhile(lambda pair: pair[0].text == pair[1].text, token_pairs)))
            # If a token spans the boundary, subtract the log-probabilities of the prompt tokens that it replaces.
            corrections = [ScoredToken("", -token.logprob, []) for token in prompt_tokens[shared_count:]]
            results.append(corrections + tokens[shared_count : None if include_end else -1])
        return results


def _parse_echo(response: Any) -> list[ScoredToken]:
    """Use U+FFFD for a partial character, which the server shows as "". Only the first token may lack a value."""
    logprobs, count = response["choices"][0]["logprobs"], response["usage"]["prompt_tokens"]
    if not 0 < count <= len(logprobs["tokens"]):
        raise ValueError("The prompt is not echoed.")
    columns = zip(logprobs["tokens"], [0.0, *logprobs["token_logprobs"][1:]], logprobs["top_logprobs"], strict=True)
    tokens = [
        ScoredToken(text or "\ufffd", float(logprob), [(key or "\ufffd", top[key]) for key in top or ()])
        for text, logprob, top in columns
    ]
    return [*tokens[:count], ScoredToken("", 0.0, tokens[count].top_tokens if len(tokens) > count else [])]
