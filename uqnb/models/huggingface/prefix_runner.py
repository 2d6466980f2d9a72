"""The runner that computes each distinct prefix once, and keeps it in the prefix cache between calls.

To score " Yes" and " No way" after "Is it ?", the model needs logits after "Is it ?" and after "Is it ? No":

    Is ──── it ──── ? ──── No
    └ prefill ┘     └ logit ┘

A prefill segment needs no logits, so it runs first and stops at the last layer's keys. The logit segments run next.
"?" serves both continuations, so four tokens run where a padded batch would run seven.

Decoding short answers is the same work: each step needs the logits after sequences whose prefixes are cached.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import attention
from .attention import Segment
from .prefix_cache import PrefixCache
from .runner import BatchLimits, LogitsBatches, LogitsRequest, StepFunction, TokenIds

MAX_CPU_SLOTS, MAX_GPU_SLOTS = 2**15, 2**20
MAX_SEGMENT_LENGTH = 96


class PrefixRunner:
    supports_drafts = True

    def __init__(self, model: Any, limits: BatchLimits) -> None:
        self.model, self.limits, self.device = model, limits, model.device
        self.layer_caches: list[Tensor] = []  # [slots, heads, key size + value size]
        self.key_sizes: list[int] = []

        def record_shapes(layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            self.layer_caches.append(torch.cat([key, value], -1))
            self.key_sizes.append(key.shape[-1])
            return value.repeat_interleave(query.shape[1] // key.shape[1], dim=1)

        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        attention.run_packed_forward(model, zero, zero, record_shapes)
        if len(self.layer_caches) != model.config.get_text_config().num_hidden_layers:
            raise NotImplementedError("some layers do not use the attention interface")
        self.slot_bytes = sum(cache.nbytes for cache in self.layer_caches)
        self.clear_cache()

    def clear_cache(self, capacity: int = 1) -> None:
        self.prefix_cache = PrefixCache(capacity)
        for index, cache in enumerate(self.layer_caches):
            self.layer_caches[index] = attention.allocate_cache((capacity, *cache.shape[1:]), cache)

    def _get_max_slots(self) -> int:
        max_slots = MAX_CPU_SLOTS if self.device.type == "cpu" else MAX_GPU_SLOTS
        return min(max_slots, self.limits.max_cache_bytes // self.slot_bytes)

    def compute_logits(self, requests: list[LogitsRequest]) -> LogitsBatches:
        sequences = [prompt_ids + input_ids for prompt_ids, input_ids in requests]
        for slots_by_index in self.prefill_sequences(sequences, [len(prompt_ids) - 1 for prompt_ids, _ in requests]):
            logit_rows, segments = _LogitRows(), []
            for index, slots in slots_by_index.items():
                start = logit_rows.add_request(index, slots, len(requests[index][0]) - 1)
                segments.append(Segment(sequences[index], slots, start, len(slots)))
            readers = iter(logit_rows.readers)
            for batch in _batch_segments(segments, max(1, self.limits.max_num_batched_tokens // 4)):  # Logits are wide.
                logits = self._run_segments(batch, needs_logits=True)
                yield logits, [(*reader, row) for row in range(len(logits)) for reader in next(readers)]

    def prefill_sequences(
        self, sequences: list[TokenIds], prefill_lengths: list[int]
    ) -> Iterator[dict[int, list[int]]]:
        """Yield the slots of as many `sequences` at a time as fit, with their first `prefill_lengths` computed."""
        for slots_by_index, new_slots in self._allocate_sequences(sequences):
            segments = []
            for index, slots in slots_by_index.items():
                start = prefill_lengths[index]
                while start and slots[start - 1] in new_slots:
                    start -= 1
                    new_slots.remove(slots[start])  # No other sequence computes it too.
                segments.append(Segment(sequences[index], slots, start, prefill_lengths[index]))
            for batch in _batch_segments(segments, self.limits.max_num_batched_tokens):
                self._run_segments(batch, needs_logits=False)
            yield slots_by_index

    def batch_prompts(
        self, prompts: list[TokenIds], sample_count: int, max_new_tokens: int
    ) -> Iterator[tuple[list[int], StepFunction]]:
        """Yield evenly sized batches that fit in the prefix cache."""
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        slot_counts = np.array([len(prompts[index]) + sample_count * max_new_tokens for index in order])
        for batch in _split_evenly(slot_counts / (0.9 * self._get_max_slots() + 1)):
            yield order[batch], lambda requests, parent_indices: self.compute_logits(requests)

    def _allocate_sequences(self, sequences: list[TokenIds]) -> Iterator[tuple[dict[int, list[int]], set[int]]]:
        """Yield the slots of as many `sequences` at a time as fit, and the slots among them that are new."""
        required_capacity = max(self._get_max_slots(), *map(len, sequences))
        if required_capacity > self.prefix_cache.capacity:
            self.clear_cache(required_capacity)
        cache = self.prefix_cache
        cache.release_slots()
        for token_ids in sequences:
            cache.match_prefix(token_ids)
        slots_by_index: dict[int, list[int]] = {}
        new_slots: set[int] = set()
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            token_ids = sequences[index]
            slots = cache.match_prefix(token_ids)
            cached_count = len(slots)
            if not cache.allocate_slots(slots, token_ids):
                yield slots_by_index, new_slots
                slots_by_index, new_slots = {}, set()
                cache.release_slots()
                slots = cache.match_prefix(token_ids)
                cache.allocate_slots(slots, token_ids)
            slots_by_index[index] = slots
            new_slots.update(slots[cached_count:])
        yield slots_by_index, new_slots

    def _run_segments(self, segments: list[Segment], needs_logits: bool) -> Tensor:
        """Run one forward pass. Without logits, the last layer only stores its keys and values."""
        inputs = [
            [token_id for segment in segments for token_id in segment.token_ids[segment.start : segment.stop]],
            [position for segment in segments for position in range(segment.start, segment.stop)],
            [slot for segment in segments for slot in segment.slots[segment.start : segment.stop]],
        ]
        input_ids, positions, slots = torch.as_tensor(np.array(inputs), device=self.device)
        blocks = attention.group_segments(segments, self.device)

        def compute_attention(
            layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
        ) -> Tensor:
            cache = self.layer_caches[layer_index]
            cache.index_copy_(0, slots.to(cache.device), torch.cat([key, value], -1))
            if not needs_logits and layer_index == len(self.layer_caches) - 1:
                raise attention.StopForward
            return attention.compute_block_attention(blocks, query, cache, scale)

        return attention.run_packed_forward(self.model, input_ids, positions, compute_attention)


def _split_evenly(fractions: np.ndarray) -> Iterator[slice]:
    """Yield consecutive slices of `fractions` that each sum to at most 1, unless one fraction alone is larger."""
    target = fractions.sum() / math.ceil(fractions.sum())
    start, total = 0, 0.0
    for index, fraction in enumerate(fractions):
        if total and (total + fraction > 1 or total >= target):
            yield slice(start, index)
            start, total = index, 0.0
        total += fraction
    yield slice(start, None)


class _LogitRows:
    """The requests that read each row of logits. Requests that share a slot share its row."""

    def __init__(self) -> None:
        self.readers: list[list[tuple[int, int]]] = []  # for each row, (request index, offset in its `input_ids`)
        self.row_by_slot: dict[int, int] = {}

    def add_request(self, index: int, slots: list[int], first_position: int) -> int:
        """Assign a row to each position from `first_position` on, and return the first position with a new row."""
        start, row = first_position, -1
        while start < len(slots) and self.row_by_slot.get(slots[start], -1) > row:  # Its rows must be in order.
            row = self.row_by_slot[slots[start]]
            self.readers[row].append((index, start - first_position))
            start += 1
        for position in range(start, len(slots)):
            self.row_by_slot[slots[position]] = len(self.readers)
            self.readers.append([(index, position - first_position)])
        return start


def _batch_segments(segments: list[Segment], max_tokens: int) -> Iterator[list[Segment]]:
    """Split `segments`, in order, into the fewest evenly sized batches of at most `max_tokens`."""
    token_count = sum(map(len, segments))
    if not token_count:
        return
    batch_tokens = math.ceil(token_count / math.ceil(token_count / max_tokens))
    batch, remaining_tokens = [], batch_tokens
    for segment in segments:
        start = segment.start
        while start < segment.stop:
            stop = min(segment.stop, start + remaining_tokens, start + MAX_SEGMENT_LENGTH)
            batch.append(Segment(segment.token_ids, segment.slots, start, stop))
            remaining_tokens, start = remaining_tokens - (stop - start), stop
            if not remaining_tokens:
                yield batch
                batch, remaining_tokens = [], batch_tokens
    if batch:
        yield batch
