"""Sampling on the model's device, with counter-based random numbers.

A random number is a hash of its sample's key and its position. So a sample depends on its seed, prompt and index, and
never on the batch, the device's generator or the order of the work.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers because torch lacks uint64 arithmetic.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def derive_sample_keys(seed: int, prompt: str, sample_count: int) -> np.ndarray:
    prompt_digest = int.from_bytes(hashlib.sha256(prompt.encode()).digest())
    return np.random.PCG64([seed, prompt_digest]).random_raw(sample_count).view(np.int64)


def generate_exponentials(keys: Tensor, offsets: Tensor, count: int) -> Tensor:
    """Return [len(keys), count] standard exponential values: block number `offsets` of each key's stream."""
    states = keys[:, None] + (offsets[:, None] * count + torch.arange(count, device=keys.device)) * INCREMENT
    for shift, multiplier in MIXING_ROUNDS:
        states = (states ^ (states >> shift & (1 << 64 - shift) - 1)) * multiplier
    # Values near zero keep all 63 bits, so tokens far below float32's epsilon can still be sampled.
    uniforms = ((states >> 1 & 2**63 - 1) * 2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return uniforms.neg_().log1p_().neg_()


def sample_tokens(logprobs: Tensor, rows: Tensor, keys: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    """Sample one token from each of `rows` of `logprobs`, over the whole vocabulary.

    It samples a block of the vocabulary and then a token in it, so it needs about 2√V random numbers in place of V.
    Each stage is the Gumbel-max trick. Unlike an inverted cumulative sum, rounding changes its result only in a tie.
    """
    vocabulary_size = logprobs.shape[1]
    block_size = 2 ** (vocabulary_size.bit_length() // 2)
    weights = torch.nn.functional.pad(logprobs, (0, -vocabulary_size % block_size), value=-torch.inf)
    weights = weights.sub_(weights.amax(1, keepdim=True)).div_(temperature).exp_().view(len(logprobs), -1, block_size)
    noise = generate_exponentials(keys, offsets, block_size + weights.shape[1])
    blocks = (weights.sum(2)[rows] / noise[:, block_size:]).argmax(1)
    return blocks * block_size + (weights[rows, blocks] / noise[:, :block_size]).argmax(1)
