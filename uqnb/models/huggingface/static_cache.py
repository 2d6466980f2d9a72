"""The decoder for long generations, with one row of a static KV cache for each sequence.

The prefix runner gathers a sequence's scattered slots at every step, which pays while sequences share them. Over
hundreds of steps they share little. So each prompt is prefilled once in the prefix cache and copied into the rows of
its sequences, where attention reads many rows in place in one call:

    row 0    The cat sat on . .      A step inputs each row's newest token, and any draft tokens.
    row 1    Why is . . . .          A mask hides the dots.
    row 2    Once upon a time , .
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import attention
from .decoding import DecodingStep
from .prefix_runner import PrefixRunner
from .runner import TokenIds

CPU_CALL_COST, GPU_CALL_COST = 2e5, 1e9  # of one attention call, in products of a query element and a key element
READ_COST = 4  # of reading a key, in queries
MAX_BATCH_SIZE = 1024


class RowGroup(NamedTuple):
    """Adjacent cache rows that share one attention call, padded to the most queries and the longest row."""

    start: int
    stop: int
    query_count: int
    length: int

    @property
    def cost(self) -> int:
        return (self.stop - self.start) * (self.query_count + READ_COST) * self.length


class StaticCacheDecoder:
    supports_drafts = True

    def __init__(self, runner: PrefixRunner, prompts: list[TokenIds], sample_count: int, max_new_tokens: int) -> None:
        self.runner, self.prompts, self.sample_count = runner, prompts, sample_count
        max_length = max(map(len, prompts)) + max_new_tokens
        memory_limit = runner.limits.max_cache_bytes // (max_length * runner.slot_bytes)
        self.max_batch_size = max(1, min(len(prompts) * sample_count, memory_limit, MAX_BATCH_SIZE))
        self.keys: list[Tensor] = []  # for each layer: [rows, heads, positions, size]
        self.values: list[Tensor] = []
        for layer_cache, key_size in zip(runner.layer_caches, runner.key_sizes, strict=True):
            shape = (self.max_batch_size, layer_cache.shape[1], max_length)
            self.keys.append(attention.allocate_cache((*shape, key_size), layer_cache))
            self.values.append(attention.allocate_cache((*shape, layer_cache.shape[2] - key_size), layer_cache))
        self.cache_rows = np.full(len(prompts) * sample_count, -1)  # of each sequence that has been admitted

    def compute_logits(self, step: DecodingStep) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
        if len(admitted := step.active[self.cache_rows[step.active] < 0]):
            free_rows = np.setdiff1d(np.arange(self.max_batch_size), self.cache_rows[step.active])
            self.cache_rows[admitted] = free_rows[: len(admitted)]
            self._copy_prompts(admitted)

        rows = self.cache_rows[step.sequences]
        inputs = np.stack([step.token_ids[step.sequences, step.positions], step.positions, rows])
        batch_count = math.ceil(len(rows) / max(1, self.runner.limits.max_num_batched_tokens // 2))  # Logits are wide.
        for queries in np.array_split(rows.argsort(stable=True), batch_count):
            yield self._run_queries(inputs[:, queries]), queries, np.arange(len(queries))

    def _copy_prompts(self, sequences: np.ndarray) -> None:
        """Prefill the prompts of `sequences`, and copy their keys and values into those sequences' rows."""
        prompt_indices = sequences // self.sample_count
        distinct_indices = np.unique(prompt_indices)
        prompts = [self.prompts[index] for index in distinct_indices]
        for slots_by_index in self.runner.prefill_sequences(prompts, list(map(len, prompts))):
            copies = [
                np.broadcast_arrays(slots, row, np.arange(len(slots)))
                for index, slots in slots_by_index.items()
                for row in self.cache_rows[sequences[prompt_indices == distinct_indices[index]]]
            ]
            indices = torch.as_tensor(np.concatenate(copies, axis=1), device=self.runner.device)
            for layer_cache, keys, values in zip(self.runner.layer_caches, self.keys, self.values, strict=True):
                slots, rows, positions = indices.to(keys.device)
                copied = layer_cache[slots].split_with_sizes([keys.shape[3], values.shape[3]], 2)
                keys[rows, :, positions], values[rows, :, positions] = copied

    def _run_queries(self, inputs: np.ndarray) -> Tensor:
        """Return the logits of queries that are sorted by row. `inputs` has their token ids, positions and rows."""
        _, positions, query_rows = inputs
        rows, first_queries, query_counts = np.unique(query_rows, return_index=True, return_counts=True)
        groups = self._group_rows(rows, query_counts, positions[first_queries] + query_counts)
        # Each group's queries fill a grid of rows × query_count. `cells` is each query's index in those grids.
        starts, stops, widths, _ = np.array(groups).T
        sizes, group_indices = (stops - starts) * widths, stops.searchsorted(rows, side="right")
        first_cells = (sizes.cumsum() - sizes)[group_indices] + (rows - starts[group_indices]) * widths[group_indices]
        cells = (first_cells - first_queries).repeat(query_counts) + np.arange(len(positions))
        return self._run_forward(groups, torch.as_tensor(np.vstack([inputs, cells]), device=self.runner.device))

    def _run_forward(self, groups: list[RowGroup], inputs: Tensor) -> Tensor:
        """Run one forward pass. `inputs` has each query's token id, position, row and cell."""
        sizes = [(group.stop - group.start) * group.query_count for group in groups]
        is_padded = sum(sizes) > inputs.shape[1]

        @cache
        def get_plan(device: torch.device, dtype: torch.dtype, group_size: int) -> list[Tensor]:
            _, positions, rows, cells = inputs.to(device)
            # A padding cell repeats query 0 at position 0.
            cell_queries = cells.new_zeros(sum(sizes)).scatter_(0, cells, torch.arange(len(cells), device=device))
            cell_positions = cells.new_zeros(sum(sizes)).scatter_(0, cells, positions).split(sizes)
            masks = [_build_mask(*pair, group_size, dtype) for pair in zip(groups, cell_positions, strict=True)]
            return [rows, positions, cells, cell_queries, *masks]

        def compute_attention(
            layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
        ) -> Tensor:
            keys, values = self.keys[layer_index], self.values[layer_index]
            head_count, group_size = key.shape[1], query.shape[1] // key.shape[1]
            rows, positions, cells, cell_queries, *masks = get_plan(keys.device, keys.dtype, group_size)
            keys[rows, :, positions], values[rows, :, positions] = key, value
            outputs = []
            grids = (query[cell_queries] if is_padded else query).split(sizes)
            for group, grid, mask in zip(groups, grids, masks, strict=True):
                # Stack the query heads of a key head like tokens: [rows, key heads, queries × group_size, size].
                stacked = grid.reshape(-1, group.query_count, head_count, group_size, query.shape[2])
                stacked = stacked.transpose(1, 2).flatten(2, 3)
                index = slice(group.start, group.stop), slice(None), slice(group.length)
                output = scaled_dot_product_attention(stacked, keys[index], values[index], mask, scale=scale)
                outputs.append(output.unflatten(2, (-1, group_size)).transpose(1, 2).flatten(0, 1).flatten(1, 2))
            output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
            return output[cells] if is_padded else output

        return attention.run_packed_forward(self.runner.model, inputs[0], inputs[1], compute_attention)

    def _group_rows(self, rows: np.ndarray, query_counts: np.ndarray, lengths: np.ndarray) -> list[RowGroup]:
        """Merge adjacent rows wherever the padding costs less than another attention call."""
        keys = self.keys[0]
        call_cost = (CPU_CALL_COST if keys.is_cpu else GPU_CALL_COST) / (keys.shape[1] * keys.shape[3])
        all_rows = RowGroup(int(rows[0]), int(rows[-1]) + 1, int(query_counts.max()), int(lengths.max()))
        if all_rows.cost <= 1.25 * ((query_counts + READ_COST) @ lengths) + 2 * call_cost:
            return [all_rows]
        groups: list[RowGroup] = []
        for row, query_count, length in np.column_stack([rows, query_counts, lengths]).tolist():
            single = RowGroup(row, row + 1, query_count, length)
            last = groups[-1] if groups else single
            merged = RowGroup(last.start, row + 1, max(last.query_count, query_count), max(last.length, length))
            if groups and merged.cost <= last.cost + single.cost + call_cost:
                groups[-1] = merged
            else:
                groups.append(single)
        return groups


def _build_mask(group: RowGroup, positions: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """Return [rows, 1, queries × group_size, length], in which each query attends up to its own position."""
    positions = positions.view(-1, 1, group.query_count, 1).expand(-1, -1, -1, group_size).flatten(2)[..., None]
    return torch.where(torch.arange(group.length, device=positions.device) <= positions, 0, -torch.inf).to(dtype)
