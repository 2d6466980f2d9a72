"""Probes that select the optimizations that are exact for a model, by comparison with single unpadded rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import ModelError
from .padded_runner import PaddedBatchRunner
from .prefix_runner import PrefixRunner
from .runner import BatchLimits, LogitsRequest, ModelRunner, compute_logprobs

# Sequences that share a prefix, diverge, and differ in length.
PROBES: list[LogitsRequest] = [([11, 12, 13, 14, 15], [16]), ([11, 12, 17, 18], [19]), ([20, 21, 22, 23], [12])]


def get_context_length(config: Any) -> float:
    """Return the maximum number of input tokens, or infinity if `config` declares no limit."""
    config = config.get_text_config()
    if hasattr(config, "relative_attention_num_buckets"):  # T5's relative positions have no limit.
        return math.inf
    names = ("max_position_embeddings", "max_seq_len", "n_positions")
    return next((length for name in names if (length := getattr(config, name, None) or 0) > 0), math.inf)


def _get_rescaling_length(config: Any) -> int | None:
    """Return the length past which LongRoPE rescales the positions of every row in a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _get_max_cached_length(config: Any) -> float:
    """Return the length up to which attention is fully causal, and positions do not depend on other rows."""
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "index_topk")]
    return min(filter(None, [*windows, _get_rescaling_length(config)]), default=math.inf)


def _score_probes(runner: ModelRunner) -> Tensor:
    """Return the log-probabilities after each whole sequence of `PROBES`."""
    logprobs_by_index = {}
    for logits, locations in runner.compute_logits(PROBES):
        logprobs = compute_logprobs(logits)
        logprobs_by_index.update({index: logprobs[row] for index, offset, row in locations if offset})
    return torch.stack([logprobs_by_index[index] for index in range(len(PROBES))])


def _decode_probes(runner: ModelRunner) -> Tensor:
    """Return the same as `_score_probes`, from a decoding step that reverses the rows."""
    logprobs_by_index = {}
    for batch, run_step in runner.batch_prompts([prompt_ids for prompt_ids, _ in PROBES], 1, 2):
        list(run_step([(PROBES[index][0], []) for index in batch], []))
        parents = list(range(len(batch)))[::-1]
        for logits, locations in run_step([(sum(PROBES[batch[parent]], []), []) for parent in parents], parents):
            logprobs = compute_logprobs(logits)
            logprobs_by_index.update({batch[parents[index]]: logprobs[row] for index, _, row in locations})
    return torch.stack([logprobs_by_index[index] for index in range(len(PROBES))])


def select_runners(model: Any, limits: BatchLimits) -> tuple[PrefixRunner | None, float, PaddedBatchRunner]:
    """Return the prefix runner if it is exact, the longest sequence that it may run, and the runner for the rest."""
    config = model.config.get_text_config()
    padded_runner = PaddedBatchRunner(model, limits, original_max_position_embeddings=_get_rescaling_length(config))
    expected = _score_probes(padded_runner)

    # Two rows that differ only in their last token, with the logits before and after it.
    ((logits, _),) = PaddedBatchRunner(model, BatchLimits(64, 0)).compute_logits([([11, 12], [13]), ([11, 12], [14])])
    # Rounding errors grow with the logits, and Pythia's are near 1,000.
    tolerance = max(1e-3, 1e-5 * float(logits.abs().mean())) if model.dtype.itemsize >= 4 else 0.25
    logprobs = compute_logprobs(logits)
    if (logprobs[0] - logprobs[2]).nan_to_num().abs().mean() > tolerance:
        raise ModelError(
            f"This {config.model_type} model attends to later tokens, so it cannot score or generate text."
        )

    def create_if_exact[R: ModelRunner](run_probes: Callable[[R], Tensor], create_runner: Callable[[], R]) -> R | None:
        try:
            runner = create_runner()
            return runner if (run_probes(runner) - expected).nan_to_num().abs().mean() < tolerance else None
        except Exception:  # A model may reject an optimization with any error. It ran without one above.
            return None

    is_recurrent = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    is_packable = "position_ids" in padded_runner.forward_parameters and not is_recurrent
    is_packable = is_packable and not model.config.is_encoder_decoder
    prefix_runner = create_if_exact(_score_probes, partial(PrefixRunner, model, limits)) if is_packable else None
    max_cached_length = _get_max_cached_length(config) if prefix_runner else 0
    if max_cached_length < get_context_length(config):
        with_padding = create_if_exact(_score_probes, partial(replace, padded_runner, supports_padding=True))
        if with_padding and not padded_runner.original_max_position_embeddings:
            # In half precision, a leak from the padding can be within the tolerance. Another pad token reveals it.
            other_logprobs = _score_probes(replace(with_padding, pad_token_id=10))
            padded_runner.supports_padding = _score_probes(with_padding).allclose(other_logprobs, atol=1e-4)
        factories = (partial(replace, padded_runner, cache_mode=mode) for mode in ("with mask", "without mask"))
        cached_runners = (create_if_exact(_decode_probes, factory) for factory in factories)
        padded_runner = next(filter(None, cached_runners), padded_runner)
    return prefix_runner, max_cached_length, padded_runner
