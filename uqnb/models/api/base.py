"""Sampling, which every server supports, and scoring, for the servers that give log-probabilities."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError, PromptError
from ...records import are_same_weights
from ..base import (
    ChatTemplateModel,
    Completion,
    Stop,
    normalize_stop_strings,
    truncate_at_stop,
    validate_generate_arguments,
    validate_pairs,
)
from ..chat import ChatTemplate, Messages
from .client import Client, InvalidTextError, RejectedRequestError

# Servers truncate or penalize the distribution by default. Each ignores the fields that it does not know.
FULL_VOCABULARY_OPTIONS = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
EOS_TOKEN = re.compile(r"|</s>|<eos>|<[|｜]?\w*(end|eot|eom|return)[\w▁]*[|｜]?>")  # llama-server shows it as "".
PROBE_PROMPT = "The three largest cities in Europe are"
SAMPLING_PROBE_PROMPT, PROBE_TOKEN_COUNT = "Invent a name for a new planet.", 8
FAILED_FINISH_REASONS = re.compile("error|filter|abort|cancel|timeout|insufficient|safety", re.IGNORECASE)


class APIModel(ChatTemplateModel):
    client: Client
    supports_n = True  # whether one request may ask for several samples
    has_varied_samples = False  # whether the server has returned two different samples of one prompt

    @abstractmethod
    def _request_completions(self, prompt: str, max_tokens: int, **options: Any) -> list[Completion]:
        """Send one request, and return its completions, of which there is at least one."""

    @abstractmethod
    def _compute_fingerprint(self) -> str:
        """Probe the weights that the server has now, and return `records.format_server_fingerprint` of the result."""

    def require_unchanged(self) -> None:
        if self.identity and not are_same_weights(self.identity.weights, self._compute_fingerprint()):
            raise ModelError(
                f"{self.client.host} now serves another model as {self.label}, so the last batch was not saved. "
                "Restore the first model to resume, or connect again to measure the new one."
            )

    def _build_completion(self, text: str, finish_reason: str | None) -> Completion:
        """Raise PromptError if the server failed. Otherwise return the completion, with no lone surrogate."""
        is_unexplained = not text and finish_reason in (None, "tool_calls")
        if is_unexplained or FAILED_FINISH_REASONS.search(finish_reason or ""):
            raise PromptError(f"{self.client.host} gave no complete response: finish_reason is {finish_reason!r}.")
        valid_text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return Completion(valid_text, cut_off=finish_reason == "length")

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 16,
        stop: Stop = ("\n",),
        temperature: float = 0.0,
        samples: int = 1,
        seed: int = 0,
    ) -> list[list[Completion]]:
        """Return `samples` completions for each prompt. They have no `logprob`: use `score` for that."""
        prompts = validate_generate_arguments(prompts, max_new_tokens, temperature, samples, seed)
        stops, sample_count = normalize_stop_strings(stop), samples if temperature else 1
        groups = self.client.map_concurrently(
            lambda prompt: self._sample_prompt(prompt, max_new_tokens, stops, temperature, sample_count, seed), prompts
        )
        if sample_count > 1 and not self.has_varied_samples:  # The model may be certain, or the server greedy.
            self._sample_prompt(SAMPLING_PROBE_PROMPT, max(PROBE_TOKEN_COUNT, max_new_tokens), (), 1.0, 8, seed)
            if not self.has_varied_samples:
                raise ModelError(
                    f"{self.client.host} returns identical samples at temperature 1, so every answer would look "
                    f"certain. Enable sampling for {self.label} in the server: set do_sample, or raise top_k."
                )
        return groups if temperature else [completions * samples for completions in groups]

    def _sample_prompt(
        self, prompt: str, max_tokens: int, stops: tuple[str, ...], temperature: float, sample_count: int, seed: int
    ) -> list[Completion]:
        options: dict[str, Any] = {"temperature": temperature, "top_p": 1} | ({"stop": list(stops)} if stops else {})
        completions: list[Completion] = []
        tries_n = self.supports_n
        while (missing_count := sample_count - len(completions)) > 0:
            options["seed"] = _derive_seed(seed, prompt, len(completions))
            n_option = {"n": missing_count} if tries_n and missing_count > 1 else {}
            try:
                completions += self._request_completions(prompt, max_tokens, **options, **n_option)[:missing_count]
            except RejectedRequestError:
                if not n_option:
                    raise
                tries_n = False
        self.supports_n &= tries_n  # Only a success without `n` shows that `n`, not the prompt, was rejected.
        if len({completion.text for completion in completions}) > 1:
            self.has_varied_samples = True
        return [
            Completion(text := truncate_at_stop(raw.text, stops), cut_off=raw.cut_off and text == raw.text)
            for raw in completions
        ]

    def batch_size(self, tokens: float) -> int:
        return 4

    def get_run_notice(self, call_count: int) -> str:
        return f"This sends up to {call_count:,} requests to {self.client.host}."


class ScoredToken(NamedTuple):
    """One token of a continuation or, with empty `text`, the position after the continuation."""

    text: str
    logprob: float
    top_tokens: Sequence[tuple[str, float]]  # the text and log-probability of the most likely tokens at this position


class ScoringAPIModel(APIModel):
    scoring_concurrency: int | None = None  # in prompts. The default is the client's concurrency.

    def __init__(self, client: Client) -> None:
        self.client, self.chat_template = client, ChatTemplate(self._apply_chat_template)

    @abstractmethod
    def _apply_chat_template(self, messages: Messages, thinking: bool) -> str:
        """Render `messages` with the server's own chat template."""

    @abstractmethod
    def _score_tokens(self, prompt: str, continuations: Sequence[str], include_end: bool) -> list[list[ScoredToken]]:
        """Return the scored tokens of each continuation of `prompt`."""

    @abstractmethod
    def _get_completion_options(self, prompt: str) -> dict[str, Any]:
        """Return the fields that every completion request for `prompt` must have."""

    def _request_completions(self, prompt: str, max_tokens: int, **options: Any) -> list[Completion]:
        def parse_response(response: Any) -> list[Completion]:
            return [self._build_completion(choice["text"], choice["finish_reason"]) for choice in get_choices(response)]

        body = {"prompt": prompt, "max_tokens": max_tokens, **self._get_completion_options(prompt), **options}
        with suppress(InvalidTextError):
            return self.client.send_request("completions", body, parse_response)
        return [Completion("\ufffd", cut_off=True)]  # The model's own bytes are invalid, so a retry would not help.

    def _is_end_token(self, text: str) -> bool:
        return bool(EOS_TOKEN.fullmatch(text))

    def _generate_probe_text(self) -> str:
        """Return a greedy text, which distinguishes two models that are served under one name."""
        return self.generate([PROBE_PROMPT], PROBE_TOKEN_COUNT, None)[0][0].text

    def score(self, pairs: Sequence[tuple[str, str]], stop: Stop = None) -> np.ndarray:
        """Return each continuation's log-probability. Its end lacks at most the mass outside the top tokens."""
        pairs, stops = validate_pairs(pairs), normalize_stop_strings(stop)
        if self.supports("chat"):
            pairs = [(prompt, self.chat_template.add_response_prefix(prompt, text)) for prompt, text in pairs]
        # A prompt's trailing spaces belong to the continuation's first token.
        pairs = [(prompt.rstrip(" "), prompt[len(prompt.rstrip(" ")) :] + text) for prompt, text in pairs]
        texts_by_prompt: dict[str, list[str]] = {}
        for prompt, text in dict.fromkeys(pairs):
            texts_by_prompt.setdefault(prompt, []).append(text)

        def score_prompt(prompt: str) -> dict[str, float]:
            texts, logprobs = texts_by_prompt[prompt], {}
            for text, tokens in zip(texts, self._score_tokens(prompt, texts, bool(stops)), strict=True):
                logprobs[text] = self._sum_with_end(tokens, stops) if stops else sum(token.logprob for token in tokens)
                if stops and logprobs[text] == -np.inf:  # No end is among the top tokens, so score the stop string.
                    (tokens,) = self._score_tokens(prompt, [text + stops[0]], include_end=False)
                    logprobs[text] = sum(token.logprob for token in tokens)
            return logprobs

        results = self.client.map_concurrently(score_prompt, texts_by_prompt, self.scoring_concurrency)
        logprobs_by_prompt = dict(zip(texts_by_prompt, results, strict=True))
        return np.array([logprobs_by_prompt[prompt][text] for prompt, text in pairs], float)

    def _sum_with_end(self, tokens: Sequence[ScoredToken], stops: tuple[str, ...]) -> float:
        """Sum over the ways to end: at any position, one token may hold the remaining text and then a stop string."""
        path_logprobs, prefix_logprob = [-np.inf], 0.0
        for index, token in enumerate(tokens):
            remaining_text = "".join(later_token.text for later_token in tokens[index:])
            for text, logprob in token.top_tokens:
                ends_with_stop = text != remaining_text and truncate_at_stop(text, stops) == remaining_text
                if ends_with_stop or (index == len(tokens) - 1 and self._is_end_token(text)):
                    path_logprobs.append(prefix_logprob + logprob)
            prefix_logprob += token.logprob
        return float(np.logaddexp.reduce(path_logprobs))


def get_choices(response: Any) -> list[Any]:
    """Return the choices of a response, and raise IndexError if it has none."""
    return [response["choices"][0], *response["choices"][1:]]


def _derive_seed(seed: int, prompt: str, sample_index: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {sample_index} {prompt}".encode()).digest()[:4]) // 2
