"""`score` and `generate` for a Hugging Face model, the same for every architecture."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import batched, takewhile
from typing import Any

import numpy as np
import torch
import transformers

from ...errors import InputError, ModelError
from ..base import (
    Capability,
    ChatTemplateModel,
    Completion,
    Stop,
    normalize_stop_strings,
    validate_generate_arguments,
    validate_pairs,
)
from .decoding import Decoder, Generation, MergingDecoder
from .memory import get_batch_limits
from .probing import get_context_length, select_runners
from .runner import LogitsRequest, ModelRunner, TokenIds, compute_logprobs
from .static_cache import StaticCacheDecoder
from .tokenization import StopTokens, TextCodec

CHUNK_SIZE = 2048  # requests that are tokenized and run at a time, which bounds the memory of a large call
FIRST_BATCH_FLOPS = 8e12  # under a minute on two CPU cores
MAX_FIRST_BATCH_SIZE = 50
GPU_SPEEDUP = 20  # over two CPU cores
MIN_STATIC_CACHE_TOKENS = 64  # the `max_new_tokens` from which the static cache is faster than the prefix cache


class HuggingFaceModel(ChatTemplateModel):
    """A loaded model. Create one with `uqnb.load_model`, and use it from one thread at a time."""

    def __init__(self, model: Any, tokenizer: Any, label: str, is_trainable: bool = False) -> None:
        self.model, self.codec, self._label = model, TextCodec(tokenizer, model), label
        self.chat_template = self.codec.chat_template
        # Inference mode is faster, but a tensor that the model caches in it cannot be used in training.
        self._disable_gradients = torch.no_grad if is_trainable else torch.inference_mode
        self.parameter_count: int = model.num_parameters()
        self.device: torch.device = model.device
        self.context_length = get_context_length(model.config)
        self.limits = get_batch_limits(model)
        with self._disable_gradients():
            self.prefix_runner, self.max_cached_length, self.padded_runner = select_runners(model, self.limits)
        self._get_stop_tokens = cache(self.codec.find_stop_tokens)
        self._recent_generations: deque[Generation] = deque(maxlen=2)  # Their texts are often scored next.

    def __repr__(self) -> str:
        return f"<{self.label}, {str(self.model.dtype).removeprefix('torch.')}, on {self.device}>"

    @property
    def label(self) -> str:
        return self._label

    def get_provenance(self, commit: str | None = None) -> dict[str, Any]:
        versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
        tokenizer = self.codec.compute_fingerprint()
        return {"commit": commit, "device": self.device.type, "versions": versions, "tokenizer": tokenizer}

    def supports(self, capability: Capability) -> bool:
        return capability != "chat" or bool(self.codec.tokenizer.chat_template)

    def batch_size(self, tokens: float) -> int:
        speedup = 1 if self.device.type == "cpu" else GPU_SPEEDUP
        item_flops = 2 * self.parameter_count * tokens
        return int(np.clip(speedup * FIRST_BATCH_FLOPS / item_flops, 1, speedup * MAX_FIRST_BATCH_SIZE))

    def score(self, pairs: Sequence[tuple[str, str]], stop: Stop = None) -> np.ndarray:
        """Return the summed natural-log probability of each continuation after its prompt.

        With `stop`, it includes the continuation's end: an EOS token, any token that starts with a stop string, or a
        token that holds both the continuation's last characters and a stop string.
        """
        pairs, stops = validate_pairs(pairs), self._get_stop_tokens(normalize_stop_strings(stop))
        endings = []  # each way to end a continuation: its index, and the suffix that its stop token holds
        for index, (prompt, text) in enumerate(pairs):
            pairs[index] = prompt, self.chat_template.add_response_prefix(prompt, text)
            endings += [(index, suffix) for suffix in stops.find_suffixes(text)] if stops.strings else [(index, "")]

        def encode_chunk(chunk: Sequence[tuple[int, str]]) -> list[tuple[TokenIds, TokenIds]]:
            texts = [(pairs[index][0], pairs[index][1].removesuffix(suffix)) for index, suffix in chunk]
            encoded = self.codec.encode_pairs(texts)
            for (index, _), (prompt_ids, continuation_ids) in zip(chunk, encoded, strict=True):
                if not continuation_ids and not stops.strings:
                    raise InputError(f"pairs[{index}] has an empty continuation, so there is nothing to score.")
                self._require_context(index, pairs[index][0], prompt_ids, len(continuation_ids) + bool(stops.strings))
            return encoded

        scores = np.full(len(pairs), -np.inf)
        for chunk, encoded in _encode_in_chunks(endings, encode_chunk):
            indices, suffixes = zip(*chunk, strict=True)
            logprobs = np.full(len(chunk), np.nan)
            if stops.strings:
                logprobs[:] = [self._get_generated_logprob(*pair, stops) for pair in encoded]
                logprobs[list(map(bool, suffixes))] = np.nan
            missing = np.flatnonzero(np.isnan(logprobs))
            stop_ids = [stops.ids_by_suffix[suffixes[index]] for index in missing] if stops.strings else []
            logprobs[missing] = self._run_with_retry(self._score_tokens, [encoded[i] for i in missing], stop_ids)
            np.logaddexp.at(scores, list(indices), logprobs)
        return scores

    def _get_generated_logprob(self, prompt_ids: TokenIds, continuation_ids: TokenIds, stops: StopTokens) -> float:
        """Return the log-probability of the tokens and their end if the model has just generated them, or else NaN."""
        key = (len(continuation_ids), *prompt_ids, *continuation_ids)
        recent = (generation.stopped_logprobs for generation in self._recent_generations if generation.stops is stops)
        return next((logprobs[key] for logprobs in recent if key in logprobs), np.nan)

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 16,
        stop: Stop = ("\n",),
        temperature: float = 0.0,
        samples: int = 1,
        seed: int = 0,
    ) -> list[list[Completion]]:
        """Return `samples` completions of each prompt: greedy at temperature 0, else from the whole vocabulary."""
        prompts = validate_generate_arguments(prompts, max_new_tokens, temperature, samples, seed)
        stops = self._get_stop_tokens(normalize_stop_strings(stop))
        generation = Generation(self.codec, max_new_tokens, stops, temperature, samples if temperature else 1, seed)

        def encode_chunk(chunk: Sequence[tuple[int, str]]) -> list[TokenIds]:
            encoded = self.codec.encode_prompts([prompt for _, prompt in chunk])
            for (index, prompt), prompt_ids in zip(chunk, encoded, strict=True):
                self._require_context(index, prompt, prompt_ids, max_new_tokens)
            return encoded

        results = []
        for chunk, encoded in _encode_in_chunks(list(enumerate(prompts)), encode_chunk):
            results += self._run_with_retry(self._generate_chunk, [prompt for _, prompt in chunk], encoded, generation)
        if stops.strings and len(prompts) <= CHUNK_SIZE:
            self._recent_generations.append(generation)
        # A text that can end in several ways was generated in one of them, and has the probability of them all.
        ambiguous = [
            (index, sample)
            for index, completions in enumerate(results)
            for sample, completion in enumerate(completions)
            if not completion.cut_off and len(stops.find_suffixes(completion.text.rstrip())) > 1
        ]
        logprobs = self.score([(prompts[index], results[index][sample].text) for index, sample in ambiguous], stop)
        for (index, sample), logprob in zip(ambiguous, logprobs.tolist(), strict=True):
            results[index][sample] = replace(results[index][sample], logprob=logprob)
        return results if temperature else [completions * samples for completions in results]

    def next_tokens(self, prompts: Sequence[str], count: int) -> list[list[tuple[str, float]]]:
        encoded = self.codec.encode_prompts(prompts)
        for index, prompt_ids in enumerate(encoded):
            self._require_context(index, prompts[index], prompt_ids, 1)
        top_tokens = self._run_with_retry(self._find_top_tokens, [(prompt_ids, []) for prompt_ids in encoded], count)
        return [[(self.codec.decode_tokens([token_id]), logprob) for token_id, logprob in top] for top in top_tokens]

    def margin(self, prompt: str, first: str, second: str) -> float:
        (prompt_ids, first_ids), (_, second_ids) = self.codec.encode_pairs([(prompt, first), (prompt, second)])
        common_ids = first_ids[: _count_common_tokens(first_ids, second_ids)]
        (((_, highest), (_, second_highest)),) = self._run_with_retry(
            self._find_top_tokens, [(prompt_ids, common_ids)], 2
        )
        return highest - second_highest

    def room(self, prompts: Sequence[str]) -> np.ndarray:
        chunks = map(self.codec.encode_prompts, batched(prompts, CHUNK_SIZE, strict=False))
        return np.array([self._get_max_new_tokens(prompt_ids) for chunk in chunks for prompt_ids in chunk])

    def _get_max_new_tokens(self, prompt_ids: TokenIds) -> float:
        """Return how many tokens can follow `prompt_ids` within `context_length`."""
        if self.codec.is_encoder_decoder and len(prompt_ids) <= self.context_length:
            return self.context_length
        # The last generated token is never a model input.
        return self.context_length + 1 - len(prompt_ids) - self.codec.is_encoder_decoder

    def _require_context(self, index: int, prompt: str, prompt_ids: TokenIds, new_token_count: int) -> None:
        if new_token_count > self._get_max_new_tokens(prompt_ids):
            raise InputError(
                f"Prompt {index} (...{prompt[-60:]!r}) has {len(prompt_ids)} tokens and needs {new_token_count} more, "
                f"but the context length of {self.label} is {self.context_length} tokens. Shorten the prompt."
            )

    def _assign_runners(self, lengths: list[int]) -> Iterator[tuple[ModelRunner, list[int]]]:
        """Yield each runner with the indices of its sequences. The prefix runner takes all that it can."""
        short_indices = [index for index, length in enumerate(lengths) if length <= self.max_cached_length]
        long_indices = [index for index, length in enumerate(lengths) if length > self.max_cached_length]
        if self.prefix_runner and short_indices:
            yield self.prefix_runner, short_indices
        if long_indices:
            yield self.padded_runner, long_indices

    def _compute_logprobs(
        self, requests: list[LogitsRequest]
    ) -> Iterator[tuple[torch.Tensor, list[tuple[int, int, int]]]]:
        """Yield batches of log-probabilities from all runners, with locations that index `requests`."""
        for runner, indices in self._assign_runners([sum(map(len, request)) for request in requests]):
            for logits, locations in runner.compute_logits([requests[index] for index in indices]):
                yield compute_logprobs(logits), [(indices[index], offset, row) for index, offset, row in locations]

    def _score_tokens(self, pairs: list[tuple[TokenIds, TokenIds]], stop_ids: list[TokenIds]) -> np.ndarray:
        """Sum log-probabilities. `stop_ids` has the tokens that may end each continuation, or is empty."""
        # The logits after the prompt and i input tokens give token i of the continuation.
        # So its last token is an input only if its end is scored too.
        requests = [(prompt_ids, token_ids if stop_ids else token_ids[:-1]) for prompt_ids, token_ids in pairs]
        totals = np.zeros(len(pairs))
        for logprobs, locations in self._compute_logprobs(requests):
            token_locations, end_locations = [], defaultdict(list)
            for index, offset, row in locations:
                if stop_ids and offset == len(pairs[index][1]):
                    end_locations[id(stop_ids[index])].append((index, row))
                else:
                    token_locations.append((index, row, pairs[index][1][offset]))
            indices, rows, token_ids = np.array(token_locations, int).reshape(-1, 3).T
            np.add.at(totals, indices, logprobs[rows, token_ids].cpu().numpy())
            for group in end_locations.values():
                indices, rows = np.array(group).T
                totals[indices] += logprobs[:, stop_ids[indices[0]]][rows].logsumexp(1).cpu().numpy()
        return totals

    def _find_top_tokens(self, requests: list[LogitsRequest], count: int) -> list[list[tuple[int, float]]]:
        top_tokens = {}
        for logprobs, locations in self._compute_logprobs(requests):
            values, token_ids = (tensor.tolist() for tensor in logprobs.topk(count))
            for index, _, row in locations:  # A request's last location overwrites its earlier ones.
                top_tokens[index] = list(zip(token_ids[row], values[row], strict=True))
        return [top_tokens[index] for index in range(len(requests))]

    def _generate_chunk(
        self, prompts: list[str], encoded: list[TokenIds], generation: Generation
    ) -> list[list[Completion]]:
        completions: dict[int, list[Completion]] = {}
        for runner, indices in self._assign_runners([len(ids) + generation.max_new_tokens - 1 for ids in encoded]):
            indices.sort(
                key=lambda index: len(encoded[index])
            )  # Adjacent rows of a static cache then need less padding.
            for batch, decoder in self._create_decoders(runner, [encoded[index] for index in indices], generation):
                batch = [indices[index] for index in batch]
                results = generation.complete_prompts(decoder, [prompts[i] for i in batch], [encoded[i] for i in batch])
                completions.update(zip(batch, results, strict=True))
        return [completions[index] for index in range(len(prompts))]

    def _create_decoders(
        self, runner: ModelRunner, prompts: list[TokenIds], generation: Generation
    ) -> Iterator[tuple[list[int], Decoder]]:
        """Yield batches of indices into `prompts`, each with its decoder."""
        sample_count, max_new_tokens = generation.sample_count, generation.max_new_tokens
        # On the CPU, reading a long common prefix once for each row would cost more than the static cache saves.
        has_long_prefix = len(prompts) > 1 and _count_common_tokens(min(prompts), max(prompts)) >= max_new_tokens
        is_static = max_new_tokens >= MIN_STATIC_CACHE_TOKENS and not (has_long_prefix and self.device.type == "cpu")
        if is_static and runner is self.prefix_runner:
            yield list(range(len(prompts))), StaticCacheDecoder(runner, prompts, sample_count, max_new_tokens)
            return
        for batch, run_step in runner.batch_prompts(prompts, sample_count, max_new_tokens):
            yield batch, MergingDecoder(run_step, len(batch) * sample_count, runner.supports_drafts)

    def _run_with_retry[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, halving the batch limits each time that memory runs out."""
        while True:
            try:
                with self._disable_gradients():
                    return function(*arguments)
            except BaseException as error:
                if self.prefix_runner:
                    self.prefix_runner.clear_cache()  # It may hold slots that were never computed.
                if isinstance(error, ModelError):
                    raise ModelError(f"{self.label}: {error}") from None
                # On the CPU, torch raises a bare RuntimeError.
                if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "CPUAllocator" not in str(error):
                    raise
                if self.limits.max_num_batched_tokens == 1:
                    raise ModelError(f"{self.label} ran out of memory on a single item.") from error
            self.limits.halve_limits()


def _count_common_tokens(first_ids: TokenIds, second_ids: TokenIds) -> int:
    return len(list(takewhile(bool, map(int.__eq__, first_ids, second_ids, strict=False))))


def _encode_in_chunks[I, T](
    items: list[I], encode_chunk: Callable[[Sequence[I]], T]
) -> Iterator[tuple[Sequence[I], T]]:
    """Yield chunks of `items` with their encodings. All chunks are validated before the first is yielded."""
    chunks = list(batched(items, CHUNK_SIZE, strict=False))
    for chunk in chunks[1:]:
        encode_chunk(chunk)
    return ((chunk, encode_chunk(chunk)) for chunk in chunks)
