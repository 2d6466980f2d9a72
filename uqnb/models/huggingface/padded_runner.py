"""The runner with padded batches and the model's own KV cache, for whatever the prefix runner cannot serve."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from .runner import BatchLimits, LogitsBatches, LogitsRequest, StepFunction, TokenIds


@dataclass
class PaddedBatchRunner:
    """The defaults are slow, and correct for any model."""

    model: Any
    limits: BatchLimits
    supports_padding: bool = False  # whether prompts of unequal length may share a batch
    pad_token_id: int = 0
    cache_mode: Literal["off", "with mask", "without mask"] = "off"  # the inputs of the steps after the first
    original_max_position_embeddings: int | None = None  # Past it, positions are rescaled and the cache is stale.
    supports_drafts: bool = False

    @cached_property
    def forward_parameters(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    def compute_logits(self, requests: list[LogitsRequest]) -> LogitsBatches:
        indices_by_request: dict[tuple[tuple[int, ...], tuple[int, ...]], list[int]] = {}
        for index, (prompt_ids, input_ids) in enumerate(requests):
            indices_by_request.setdefault((tuple(prompt_ids), tuple(input_ids)), []).append(index)
        duplicates = list(indices_by_request.values())
        distinct_requests = [requests[indices[0]] for indices in duplicates]
        for batch in self._batch_requests(distinct_requests, self.limits.max_num_batched_tokens * 2):
            logit_count = len(distinct_requests[batch[0]][1]) + 1
            inputs = self.build_inputs([distinct_requests[index] for index in batch])
            output = self.call_model(inputs, logit_count, use_cache=False)
            locations = [
                (request_index, offset, row * logit_count + offset)
                for row, index in enumerate(batch)
                for request_index in duplicates[index]
                for offset in range(logit_count)
            ]
            yield output.logits[:, -logit_count:].flatten(0, 1), locations

    def batch_prompts(
        self, prompts: list[TokenIds], sample_count: int, max_new_tokens: int
    ) -> Iterator[tuple[list[int], StepFunction]]:
        requests: list[LogitsRequest] = [(prompt_ids, []) for prompt_ids in prompts]
        max_tokens = self.limits.max_num_batched_tokens * 16 // sample_count
        for batch in self._batch_requests(requests, max_tokens, max_new_tokens):
            yield batch, _DecodingState(self).run_step

    def _batch_requests(
        self, requests: list[LogitsRequest], max_tokens: int, max_new_tokens: int = 0
    ) -> Iterator[list[int]]:
        """Yield batches of indices, longest first. The `input_ids` in one batch have equal lengths."""
        shapes = [(len(input_ids), len(prompt_ids)) for prompt_ids, input_ids in requests]
        batch: list[int] = []
        for index in sorted(range(len(requests)), key=shapes.__getitem__, reverse=True):
            if batch:
                first, shape = shapes[batch[0]], shapes[index]
                is_similar = first[0] == shape[0] and 4 * shape[1] >= 3 * first[1]
                is_compatible = is_similar if self.supports_padding else first == shape
                if not is_compatible or (len(batch) + 1) * (sum(first) + max_new_tokens) > max_tokens:
                    yield batch
                    batch = []
            batch.append(index)
        if batch:
            yield batch

    def build_inputs(self, requests: list[LogitsRequest]) -> dict[str, Any]:
        """Pad an encoder's input on the right, and a decoder's on the left."""
        inputs = {}
        if self.model.config.is_encoder_decoder:
            start_id = self.model.generation_config.decoder_start_token_id
            inputs["decoder_input_ids"] = torch.tensor([[start_id, *input_ids] for _, input_ids in requests])
            rows, side = [torch.tensor(prompt_ids) for prompt_ids, _ in requests], "right"
        else:
            rows, side = [torch.tensor(prompt_ids + input_ids) for prompt_ids, input_ids in requests], "left"
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        inputs |= {"input_ids": padded.where(padded >= 0, self.pad_token_id), "attention_mask": (padded >= 0).long()}
        return {name: value.to(self.model.device) for name, value in inputs.items()}

    def call_model(self, inputs: dict[str, Any], logit_count: int, use_cache: bool) -> Any:
        options: dict[str, Any] = {"use_cache": use_cache}
        if "attention_mask" in inputs and not self.model.config.is_encoder_decoder:
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            options |= {"logits_to_keep": logit_count, "position_ids": positions[:, -inputs["input_ids"].shape[1] :]}
        return self.model(**inputs, **{name: options[name] for name in options.keys() & self.forward_parameters})


class _DecodingState:
    """One batch's inputs and KV cache. If the cache is off or cannot be reordered, each step reruns whole rows."""

    def __init__(self, runner: PaddedBatchRunner) -> None:
        self.runner = runner
        self.inputs: dict[str, Any] = {}
        self.caches: dict[str, Any] = {}

    def run_step(self, requests: list[LogitsRequest], parent_indices: list[int]) -> LogitsBatches:
        if self.inputs:
            inputs = self._append_tokens(parent_indices, [token_ids[-1] for token_ids, _ in requests])
        else:
            inputs = self.inputs = self.runner.build_inputs(requests)
        output = self.runner.call_model(inputs, 1, use_cache=self.runner.cache_mode != "off")
        # The cache is passed back under its output name, which varies by model and version.
        self.caches = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
        if "encoder_last_hidden_state" in output:
            self.inputs["encoder_outputs"] = output["encoder_last_hidden_state"]
        yield output.logits[:, -1], [(row, 0, row) for row in range(len(requests))]

    def _append_tokens(self, parent_indices: list[int], token_ids: TokenIds) -> dict[str, Any]:
        rows, new_ids = torch.tensor([parent_indices, token_ids], device=self.runner.model.device)
        if parent_indices != list(range(len(self.inputs["input_ids"]))):
            self.inputs = {name: value[rows] for name, value in self.inputs.items()}
            for cache in self.caches.values():
                cache.reorder_cache(rows)
        if "encoder_outputs" in self.inputs:
            ids_name, overrides = "decoder_input_ids", {"encoder_outputs": (self.inputs["encoder_outputs"],)}
        else:
            ids_name, overrides = "input_ids", {}
            self.inputs["attention_mask"] = torch.nn.functional.pad(self.inputs["attention_mask"], (0, 1), value=1)
        self.inputs[ids_name] = torch.column_stack([self.inputs[ids_name], new_ids])
        inputs: dict[str, Any] = self.inputs | overrides
        if self.caches and inputs[ids_name].shape[1] - 1 != self.runner.original_max_position_embeddings:
            inputs |= {ids_name: new_ids[:, None], **self.caches}
            if self.runner.cache_mode == "without mask":
                del inputs["attention_mask"]
        return inputs
