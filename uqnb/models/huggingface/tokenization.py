"""Conversion between text and token ids: start tokens, the boundary of prompt and continuation, and stop strings."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ...errors import InputError
from ..base import truncate_at_stop
from ..chat import TEMPLATE_DATE, ChatTemplate, Messages, get_template_options
from .runner import TokenIds

CURRENT_DATE_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")  # in a chat template
FINGERPRINT_TEXT = "Naïve  café: 1,234.5!\n\n서울"


class StopTokens:
    r"""The tokens that end a text.

    With a newline as the stop string, "D.C." can end in two ways. The model may generate "." and then a token that
    starts with a newline, or it may generate ".\n" as one token. The first stop token has the suffix "", and the second
    has the suffix ".": a token's suffix is its text before the stop string.
    """

    def __init__(self, strings: tuple[str, ...], token_texts: Sequence[str], eos_token_ids: Iterable[int]) -> None:
        self.strings = strings
        self.max_stop_tokens = max((len(stop.encode()) for stop in strings), default=0)  # A token is at least a byte.
        self.ids_by_suffix = {"": sorted(eos_token_ids)}
        self.suffix_by_id = dict.fromkeys(self.ids_by_suffix[""], "")
        self.partial_stop_ids: list[int] = []  # These may complete a stop string that earlier tokens began.
        last_characters = {stop[-1] for stop in strings} | {"\ufffd"}  # U+FFFD marks an incomplete character.
        for token_id, text in enumerate(token_texts):
            if token_id in self.suffix_by_id or last_characters.isdisjoint(text):
                continue
            if (suffix := truncate_at_stop(text, strings)) != text:
                self.ids_by_suffix.setdefault(suffix, []).append(token_id)
                self.suffix_by_id[token_id] = suffix
            else:
                self.partial_stop_ids.append(token_id)
        self.max_suffix_length = max(map(len, self.ids_by_suffix))

    def find_suffixes(self, text: str) -> list[str]:
        """Return the suffixes of `text` that a stop token can hold, from the empty suffix up."""
        suffixes = (text[len(text) - length :] for length in range(min(len(text), self.max_suffix_length) + 1))
        return [suffix for suffix in suffixes if suffix in self.ids_by_suffix]


class TextCodec:
    """A tokenizer with the special tokens and chat template of its model."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.tokenizer, self.chat_template = tokenizer, ChatTemplate(self._apply_chat_template)
        self.is_encoder_decoder = model.config.is_encoder_decoder
        declared_ids = getattr(model.generation_config, "eos_token_id", None)
        eos_token_ids = [tokenizer.eos_token_id, *(declared_ids if isinstance(declared_ids, list) else [declared_ids])]
        self.eos_token_ids = {token_id for token_id in eos_token_ids if token_id is not None}

        # Some tokenizers add or drop a space at the start of a text.
        # Text that continues a prompt is therefore decoded after an anchor token.
        (letter_ids,) = self._encode_texts(["a"])
        self._anchor_ids = [] if self.is_encoder_decoder else letter_ids
        self._anchor_length = len(self._decode_unanchored(self._anchor_ids))

        ids_with_special_tokens = tokenizer("a")["input_ids"]
        letter_index = ids_with_special_tokens.index(letter_ids[0])
        self._start_ids = ids_with_special_tokens[:letter_index]
        self._end_ids = ids_with_special_tokens[letter_index + len(letter_ids) :] if self.is_encoder_decoder else []

    def _encode_texts(self, texts: Sequence[str]) -> list[TokenIds]:
        distinct_texts = list(dict.fromkeys(texts))
        if not distinct_texts:
            return []
        encoded = self.tokenizer(distinct_texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        ids_by_text = dict(zip(distinct_texts, encoded["input_ids"], strict=True))
        return [ids_by_text[text] for text in texts]

    def _decode_unanchored(self, token_ids: TokenIds) -> str:
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def _add_special_tokens(self, token_ids: TokenIds) -> TokenIds:
        """Add exactly one start token if the tokenizer uses one, or if `token_ids` is empty."""
        start_ids = [] if token_ids[: len(self._start_ids)] == self._start_ids else self._start_ids
        if prompt_ids := start_ids + token_ids + self._end_ids:
            return prompt_ids
        for token_id in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token_id is not None:
                return [token_id]
        raise InputError("A prompt must not be '' for this model, whose tokenizer has no start token.")

    def encode_prompts(self, prompts: Sequence[str]) -> list[TokenIds]:
        return [self._add_special_tokens(token_ids) for token_ids in self._encode_texts(prompts)]

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[TokenIds, TokenIds]]:
        """Encode (prompt, continuation) pairs. A prompt's trailing spaces belong to the continuation's first token."""
        texts = [prompt + continuation for prompt, continuation in pairs]
        prompts = [prompt.rstrip(" ") if continuation else prompt for prompt, continuation in pairs]
        continuations = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
        if self.is_encoder_decoder:
            return list(zip(self.encode_prompts(prompts), self._encode_texts(continuations), strict=True))
        encoded = zip(self._encode_texts(prompts), self._encode_texts(texts), continuations, strict=True)
        return [
            (self._add_special_tokens(prompt_ids), self._encode_continuation(prompt_ids, text_ids, continuation))
            for prompt_ids, text_ids, continuation in encoded
        ]

    def _encode_continuation(self, prompt_ids: TokenIds, text_ids: TokenIds, continuation: str) -> TokenIds:
        """Return the tokens after the prompt. If a token spans the boundary, the prompt keeps its own tokens."""
        if text_ids[: len(prompt_ids)] == prompt_ids:
            return text_ids[len(prompt_ids) :]
        newline_ids, anchored_ids, bare_ids = self._encode_texts(["\n", "\n" + continuation, continuation])
        return anchored_ids[len(newline_ids) :] if anchored_ids[: len(newline_ids)] == newline_ids else bare_ids

    def decode_tokens(self, token_ids: TokenIds) -> str:
        return self._decode_unanchored(self._anchor_ids + token_ids)[self._anchor_length :]

    @cached_property
    def token_texts(self) -> list[str]:
        sequences = [[*self._anchor_ids, token_id] for token_id in range(len(self.tokenizer))]
        if self.tokenizer.is_fast:
            texts = self.tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)
        else:
            texts = [self._decode_unanchored(sequence) for sequence in sequences]
        return [text[self._anchor_length :] for text in texts]

    def _apply_chat_template(self, messages: Messages, thinking: bool) -> str:
        source = self.tokenizer.get_chat_template()
        source = CURRENT_DATE_CALL.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source)
        return self.tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, add_generation_prompt=True, **get_template_options(thinking)
        )

    def find_stop_tokens(self, strings: tuple[str, ...]) -> StopTokens:
        return StopTokens(strings, self.token_texts if strings else [], self.eos_token_ids)

    def compute_fingerprint(self) -> str:
        """Return a digest of everything that determines a text's tokens and its end."""
        parts = [sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template, sorted(self.eos_token_ids)]
        return hashlib.sha256(json.dumps([*parts, self.encode_prompts([FINGERPRINT_TEXT])]).encode()).hexdigest()[:16]
