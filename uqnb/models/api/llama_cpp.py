"""llama.cpp's server. It cannot score a prompt, so a continuation is forced and scored one token at a time."""

import hashlib
import math
from collections.abc import Sequence
from operator import itemgetter
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from ...records import format_server_fingerprint
from ..base import Capability, Identity
from ..chat import Messages, get_template_options
from .base import FULL_VOCABULARY_OPTIONS, PROBE_PROMPT, ScoredToken, ScoringAPIModel
from .client import Client, UnsupportedRequestError

TOP_TOKEN_COUNT = 64
FORCING_BIAS = 1000.0  # the logit bias that forces a token
PROBE_TOLERANCE = 0.2  # nats
FINGERPRINT_TOLERANCE = 0.02  # nats
FALLBACK_TEMPLATE_PREFIX = "{%-formessageinmessages-%}{{-'<|im_start|>'+message.role"  # without whitespace


type TokensById = dict[int, tuple[str, float]]  # the text and log-probability of each token


class LlamaCppModel(ScoringAPIModel):
    supports_n = False  # The server rejects more samples than it has slots.

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        # With one item per slot, an item's prompt is still cached at the next call, so it is processed only once.
        model_path, self.template_source, self.largest_batch = client.send_request(
            f"/props?model={quote(client.model, safe='')}",  # With --models-dir, this loads the model.
            None,
            lambda props: (PurePath(props["model_path"]), props.get("chat_template") or "", int(props["total_slots"])),
            is_probe=True,
        )
        client.concurrency = self.largest_batch
        self.probe_ids = self._tokenize_text(PROBE_PROMPT)[0]
        # This token is forced where only the top tokens are needed.
        self.filler_id = self._tokenize_text("a", add_special=False)[0][-1]
        self.keeps_idle_slots = self._probe_idle_slots()
        # Otherwise, concurrent requests would clear each other's cached prompts at every token.
        self.scoring_concurrency = None if self.keeps_idle_slots else 1
        self._require_unbiased_logprobs()

        self.vocabulary_size, byte_count = client.send_request("models", None, self._parse_model_sizes)
        settings = {"server": "llama-server", "file": model_path.name, "bytes": byte_count}
        settings["trial"] = self._generate_probe_text()
        template_digest = hashlib.sha256(self.template_source.encode()).hexdigest()[:16]
        provenance = {"tokenizer": template_digest, "top_tokens": TOP_TOKEN_COUNT}
        self.identity = Identity(client.label, settings, self._compute_fingerprint(), provenance)

    def _parse_model_sizes(self, response: Any) -> tuple[int, int]:
        """Return the vocabulary size and the byte count. A server with one model ignores the requested name."""
        named = [model for model in response["data"] if self.client.model in (model["id"], *model.get("aliases", ()))]
        return itemgetter("n_vocab", "size")((named or response["data"])[0]["meta"])

    def _compute_fingerprint(self) -> str:
        top_tokens = self._force_token(self.probe_ids, self.filler_id, cache_prompt=False)
        logprobs = sorted((logprob for _, logprob in top_tokens.values()), reverse=True)
        return format_server_fingerprint("", logprobs, FINGERPRINT_TOLERANCE)

    def _probe_idle_slots(self) -> bool:
        """Return whether an idle slot keeps its prompt. Without -np, a request to another slot clears it."""
        body = {"prompt": self.probe_ids, "n_predict": 1, "logit_bias": [[self.filler_id, FORCING_BIAS]]}
        for slot in (0, self.client.concurrency - 1, 0):
            processed_count = self.client.send_request(
                "/completion",
                body | {"id_slot": slot},
                lambda result: int(result["timings"]["prompt_n"]),
                is_probe=True,
            )
        return processed_count < len(self.probe_ids)

    def _require_unbiased_logprobs(self) -> None:
        """Require a forced token to have the log-probability that it has when it is not forced."""
        tokens = self._force_token(self.probe_ids, self.filler_id)
        token_id = max(tokens.keys() - {self.filler_id}, key=lambda index: (tokens[index][0].strip().isalpha(), index))
        forced_tokens = self._force_token(self.probe_ids, token_id, top_count=1)
        if abs(forced_tokens.get(token_id, ("", math.inf))[1] - tokens[token_id][1]) > PROBE_TOLERANCE:
            raise UnsupportedRequestError(f"{self.client.host} cannot score a forced token.")

    def supports(self, capability: Capability) -> bool:
        # For a model without a chat template, the server reports its own fallback template.
        is_fallback = "".join(self.template_source.split()).startswith(FALLBACK_TEMPLATE_PREFIX)
        return bool(self.template_source) and not is_fallback if capability == "chat" else super().supports(capability)

    def get_run_notice(self, call_count: int) -> str:
        return (
            f"This sends {self.client.host} up to {call_count:,} texts to generate or score. "
            "Scoring takes one request per token."
        )

    def _apply_chat_template(self, messages: Messages, thinking: bool) -> str:
        body = {"messages": messages, "chat_template_kwargs": get_template_options(thinking)}
        return self.client.send_request("/apply-template", body, itemgetter("prompt"))

    def _get_completion_options(self, prompt: str) -> dict[str, Any]:
        """Pin each thread to a slot. If idle slots are cleared, the server selects one and restores its prompt."""
        slot = self.client.worker_index if self.keeps_idle_slots else -1
        return FULL_VOCABULARY_OPTIONS | {"cache_prompt": True, "id_slot": slot}

    def _tokenize_text(self, text: str, add_special: bool = True) -> tuple[list[int], list[str]]:
        """Return the token ids and their texts. A partial character, sent as a list of bytes, becomes U+FFFD."""
        body = {"content": text, "add_special": add_special, "with_pieces": True}
        return self.client.send_request("/tokenize", body, _parse_pieces)

    def _force_token(
        self, token_ids: list[int], forced_id: int, top_count: int = TOP_TOKEN_COUNT, **options: Any
    ) -> TokensById:
        """Return the forced token and the `top_count` most likely ones, with log-probabilities before the bias."""
        body = {"prompt": token_ids, "n_predict": 1, "n_probs": top_count, "temperature": 0}
        body |= {"logit_bias": [[forced_id, FORCING_BIAS]], **self._get_completion_options(""), **options}
        return self.client.send_request("/completion", body, _parse_top_tokens)

    def _score_tokens(self, prompt: str, continuations: Sequence[str], include_end: bool) -> list[list[ScoredToken]]:
        prompt_ids = self._tokenize_text(prompt)[0]
        cache: dict[tuple[int, ...], TokensById] = {}  # the known next tokens after each prefix of a continuation

        def score_token(prefix_ids: list[int], token_id: int | None, text: str) -> ScoredToken:
            known_tokens = cache.setdefault(tuple(prefix_ids), {})
            # The server cannot generate a partial character, so such a token is looked up in ever longer top lists.
            forced_id = self.filler_id if token_id is None or "\ufffd" in text else token_id
            for top_count in (TOP_TOKEN_COUNT, 2048, self.vocabulary_size):
                if not known_tokens or (token_id is not None and token_id not in known_tokens):
                    count = min(top_count, self.vocabulary_size)
                    known_tokens |= self._force_token(prompt_ids + prefix_ids, forced_id, count)
            return ScoredToken(text, 0.0 if token_id is None else known_tokens[token_id][1], [*known_tokens.values()])

        results = []
        for continuation in continuations:
            token_ids, pieces = self._tokenize_text(prompt + continuation)
            if token_ids[: len(prompt_ids)] == prompt_ids:
                token_ids, pieces = token_ids[len(prompt_ids) :], pieces[len(prompt_ids) :]
            else:  # A token spans the boundary.
                token_ids, pieces = self._tokenize_text(continuation, add_special=False)
            tokens = [score_token(token_ids[:index], token_ids[index], piece) for index, piece in enumerate(pieces)]
            results.append([*tokens, score_token(token_ids, None, "")] if include_end else tokens)
        return results


def _parse_pieces(response: Any) -> tuple[list[int], list[str]]:
    pieces = [token["piece"] if isinstance(token["piece"], str) else "\ufffd" for token in response["tokens"]]
    return [token["id"] for token in response["tokens"]], pieces


def _parse_top_tokens(response: Any) -> TokensById:
    """Use U+FFFD for a partial character, which the server shows as "", like an EOS token."""
    forced = response["completion_probabilities"][0]
    return {
        token["id"]: (token["token"] or ("\ufffd" if token.get("bytes") else ""), float(token["logprob"]))
        for token in (forced, *forced["top_logprobs"])
    }
