"""The interface of a model runner, which computes next-token logits and nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ...errors import ModelError

type TokenIds = list[int]
# `prompt_ids`, and the `input_ids` that follow. Logits are returned after the prompt and after each of `input_ids`.
type LogitsRequest = tuple[TokenIds, TokenIds]
# The request's index, how many of its `input_ids` precede the logits, and the row of the logits.
type LogitsLocation = tuple[int, int, int]
# Batches of logits, [rows, vocabulary], with the locations that they serve. One request's locations are in order.
type LogitsBatches = Iterator[tuple[Tensor, list[LogitsLocation]]]
# One decoding step. After the first, request i continues request `parent_indices[i]` of the previous step.
type StepFunction = Callable[[list[LogitsRequest], list[int]], LogitsBatches]


@dataclass
class BatchLimits:
    """Limits on the work that is held in memory at once."""

    max_num_batched_tokens: int  # in one forward pass
    max_cache_bytes: int  # of each KV cache

    def halve_limits(self) -> None:
        self.max_num_batched_tokens //= 2
        self.max_cache_bytes //= 2


class ModelRunner(Protocol):
    supports_drafts: bool  # whether a decoding step may have `input_ids`

    def compute_logits(self, requests: list[LogitsRequest]) -> LogitsBatches: ...

    def batch_prompts(
        self, prompts: list[TokenIds], sample_count: int, max_new_tokens: int
    ) -> Iterator[tuple[list[int], StepFunction]]:
        """Yield batches of prompt indices, each with the function that decodes that batch."""


def compute_logprobs(logits: Tensor) -> Tensor:
    """Return the float32 log-softmax of `logits`, which it may overwrite.

    On the CPU, allocating so wide a result costs five times the arithmetic.
    """
    logits = logits.float()
    logprobs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu and logits.is_contiguous() else None)
    if logprobs[:, 0].isnan().any():  # One NaN or infinity spreads over its row.
        raise ModelError("The model returned NaN logits. Check its weights, and use dtype='float32'.")
    return logprobs
