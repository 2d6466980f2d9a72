"""Forward passes over tokens of many sequences, packed into one row with no padding.

Only attention mixes tokens. So the model's own code does everything else, and delegates each layer's attention through
transformers' `AttentionInterface`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .runner import TokenIds

# (layer_index, query, key, value, scale) -> output. The tensors are [tokens, heads, head size].
type AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]

# The costs of copying a key and of one attention call, in query-key products.
COPY_COST, CPU_CALL_COST, GPU_CALL_COST = 8, 2000, 200_000

_current_attention: ContextVar[tuple[AttentionFunction, count]] = ContextVar("attention")


class StopForward(Exception):
    """Raised by an `AttentionFunction` to end a forward pass whose logits are not needed."""


def _delegate_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("attention is more than a scaled dot product")
    compute_attention, layer_indices = _current_attention.get()
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return compute_attention(next(layer_indices), query, key, value, options.get("scaling"))[None], None


AttentionInterface.register("uqnb", _delegate_attention)


def run_packed_forward(model: Any, input_ids: Tensor, positions: Tensor, attention: AttentionFunction) -> Tensor:
    """Return the logits, [tokens, vocabulary], or an empty tensor if `attention` raised `StopForward`."""
    config = model.config.get_text_config()
    original_implementation, config._attn_implementation = config._attn_implementation, "uqnb"
    try:
        with _current_attention.set((attention, count())), suppress(StopForward):
            return model(input_ids=input_ids[None], position_ids=positions[None], use_cache=False).logits[0]
        return torch.empty(0)
    finally:
        config._attn_implementation = original_implementation


def allocate_cache(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return zeros. On the CPU they come from numpy, which requests huge pages and so causes far fewer page faults."""
    if not like.is_cpu:
        return like.new_zeros(tuple(shape))
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * like.element_size()), np.uint8)).view(like.dtype)


@dataclass
class Segment:
    """The positions `start:stop` of one sequence, whose tokens have the prefix cache slots `slots`."""

    token_ids: TokenIds
    slots: list[int]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass
class AttentionBlock:
    """Segments that share one attention call, over all the slots that any of them attends to."""

    segments: list[Segment] = field(default_factory=list)
    slots: set[int] = field(default_factory=set)
    query_count: int = 0
    _plans: dict[tuple, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def get_plan(self, cache: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        """Return the rows to gather from the flattened `cache`, head by head, and the mask. Layers share them."""
        head_count = cache.shape[1]
        layer_type = (head_count, group_size, cache.device)
        if layer_type not in self._plans:
            slots = np.sort(np.fromiter(self.slots, int))
            is_visible = np.zeros((self.query_count, len(slots)), bool)
            row = 0
            for segment in self.segments:
                columns = np.searchsorted(slots, segment.slots[: segment.stop])
                is_visible[row : row + len(segment), columns] = np.tri(len(segment), segment.stop, segment.start, bool)
                row += len(segment)
            rows = torch.as_tensor((slots * head_count + np.arange(head_count)[:, None]).ravel(), device=cache.device)
            mask = torch.where(torch.as_tensor(is_visible, device=cache.device), 0, -torch.inf).to(cache.dtype)
            self._plans[layer_type] = rows, mask[:, None].expand(-1, group_size, -1).flatten(0, 1)
        return self._plans[layer_type]


def group_segments(segments: list[Segment], device: torch.device) -> list[AttentionBlock]:
    """Merge adjacent segments where one attention call over all their keys costs less than two calls."""
    call_cost = CPU_CALL_COST if device.type == "cpu" else GPU_CALL_COST
    blocks = [AttentionBlock()]
    for segment in segments:
        block, slots = blocks[-1], set(segment.slots[: segment.stop])
        merged_cost = (block.query_count + len(segment) + COPY_COST) * (len(block.slots) + len(slots - block.slots))
        separate_cost = (block.query_count + COPY_COST) * len(block.slots) + (len(segment) + COPY_COST) * len(slots)
        if merged_cost > separate_cost + call_cost:
            block = AttentionBlock()
            blocks.append(block)
        block.segments.append(segment)
        block.slots |= slots
        block.query_count += len(segment)
    return blocks


def compute_block_attention(blocks: list[AttentionBlock], query: Tensor, cache: Tensor, scale: float | None) -> Tensor:
    """Return [tokens, heads, size], the shape of `query`. `cache` is [slots, key heads, key size + value size]."""
    (token_count, _, key_size), (_, head_count, width) = query.shape, cache.shape
    group_size = query.shape[1] // head_count
    # Query heads that share a key head are stacked like tokens: [1, key heads, tokens × group_size, size].
    stacked = query.unflatten(1, (head_count, group_size)).transpose(0, 1).reshape(1, head_count, -1, key_size)
    flat_cache, outputs = cache.flatten(0, 1), []
    block_queries = stacked.split([block.query_count * group_size for block in blocks], 2)
    for block, queries in zip(blocks, block_queries, strict=True):
        rows, mask = block.get_plan(cache, group_size)
        # Gathered head by head, each head is still in the cache of the CPU core that then reads it.
        gathered = flat_cache.index_select(0, rows).view(1, head_count, -1, width)
        keys, values = gathered.split_with_sizes([key_size, width - key_size], 3)
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=scale))
    return torch.cat(outputs, 2).view(head_count, token_count, group_size, -1).transpose(0, 1).flatten(1, 2)
