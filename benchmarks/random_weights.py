"""Time uqnb beside batched transformers, on a Llama with random weights. It downloads nothing.

`python benchmarks/random_weights.py` needs a GPU: the model has the shape of Llama 3 8B, in bfloat16. With `--tiny`,
the model is so small that only overhead counts, and any processor will do.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import batched

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from worker import time_call

from uqnb.models.huggingface.loading import upcast_output_layer
from uqnb.models.huggingface.model import HuggingFaceModel

SHAPE_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
LARGE_SHAPE, TINY_SHAPE = (4096, 14336, 32, 32, 8, 128_000), (32, 64, 4, 4, 4, 512)
SAMPLING = {"do_sample": True, "temperature": 0.9, "top_k": 0, "num_return_sequences": 10}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true")
arguments = parser.parse_args()
random = np.random.default_rng(0)


def build_text(min_length: int, max_length: int) -> str:
    return " ".join(
        f"w{index}" for index in random.integers(2, config.vocab_size, random.integers(min_length, max_length))
    )


def encode_batch(texts: list[str]) -> dict:
    return tokenizer(texts, return_tensors="pt", padding=True, padding_side="left").to(model.device)


def score_last_tokens(texts: list[str], token_count: int) -> torch.Tensor:
    batch = encode_batch(texts)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return (
        model(**batch, position_ids=positions, logits_to_keep=token_count, use_cache=False)
        .logits.float()
        .log_softmax(-1)
    )


def score_single_tokens(prompts: list[str]) -> list:
    """Score two one-token choices, with one row for each prompt."""
    return score_last_tokens(prompts, 1)[:, 0, 2:4].flatten().tolist()


def score_long_choices(prompts: list[str]) -> list:
    """Score every choice of `CHOICE_IDS`, with one row for each prompt and choice."""
    logprobs = score_last_tokens([prompt + choice for prompt in prompts for choice in choices], CHOICE_IDS.shape[1] + 1)
    token_ids = torch.tensor(CHOICE_IDS, device=model.device).repeat(len(prompts), 1)
    return logprobs[:, :-1].gather(2, token_ids[..., None]).sum((1, 2)).tolist()


def generate_texts(prompts: list[str], **options: object) -> list[str]:
    batch = encode_batch(prompts)
    return tokenizer.batch_decode(model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :])


def time_peer(function: Callable, prompts: list[str], batch_sizes: list[int]) -> tuple[float, list]:
    """Return the time and results at the best batch size, after one warm-up batch. `prompts` is sorted by length."""

    @torch.inference_mode()
    def run_batches(batch_size: int) -> list:
        return [result for batch in batched(prompts, batch_size, strict=False) for result in function(list(batch))]

    function(prompts[:1])
    return min((time_call(run_batches, batch_size) for batch_size in batch_sizes), key=lambda run: run[0])


def run_case(name: str, prompts: list[str], peer: Callable, batch_sizes: list[int], ours: Callable) -> tuple:
    peer_seconds, expected = time_peer(peer, prompts, batch_sizes)
    ours([build_text(5, 6)])
    seconds, actual = time_call(ours, prompts)
    print(f"{name}: transformers {peer_seconds:.2f} s, uqnb {seconds:.2f} s, {peer_seconds / seconds:.1f}×", flush=True)
    return expected, actual


def build_prompts(count: int, min_length: int, max_length: int, prefix: str = "") -> list[str]:
    return sorted((prefix + build_text(min_length, max_length) for _ in range(count)), key=lambda text: text.count(" "))


shape = dict(zip(SHAPE_FIELDS.split(), TINY_SHAPE if arguments.tiny else LARGE_SHAPE, strict=True))
config = LlamaConfig(**shape, pad_token_id=0, bos_token_id=None, eos_token_id=None)
backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, unk_token="w1"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=None, pad_token=None)
tokenizer.pad_token_id = 0
torch.manual_seed(0)
torch.set_grad_enabled(False)
with torch.device("cpu" if arguments.tiny else "cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if arguments.tiny else torch.bfloat16).eval()
upcast_output_layer(model)  # for both sides, which share the weights
lm = HuggingFaceModel(model, tokenizer, "random")
print(f"torch {torch.__version__}, {model.num_parameters():,} parameters, {model.dtype}")

CHOICE_IDS = random.integers(2, config.vocab_size, (4, 6))
choices = ["".join(f" w{index}" for index in token_ids) for token_ids in CHOICE_IDS]
for name, prompt_count, peer, continuations in [
    ("Two one-token choices after 400 prompts", 400, score_single_tokens, [" w2", " w3"]),
    ("Four six-token choices after 100 prompts", 100, score_long_choices, choices),
]:
    expected, actual = run_case(
        name,
        build_prompts(prompt_count, 60, 300),
        peer,
        [8, 32],
        lambda prompts, texts=continuations: lm.score([(prompt, text) for prompt in prompts for text in texts]),
    )
    print(f"  mean difference {abs(actual - expected).mean():.0e}")

expected, actual = run_case(
    "256 greedy tokens after 128 prompts",
    build_prompts(128, 50, 120),
    partial(generate_texts, max_new_tokens=256, do_sample=False),
    [32, 128],
    lambda prompts: lm.generate(prompts, 256, stop=None),
)
equal_count = sum(text.split() == completion.text.split() for text, (completion,) in zip(expected, actual, strict=True))
print(f"  same text on {equal_count} of {len(actual)}")

run_case(
    "Ten samples of 160 tokens after 24 prompts",
    build_prompts(24, 50, 120),
    partial(generate_texts, max_new_tokens=160, **SAMPLING),
    [6, 24],
    lambda prompts: lm.generate(prompts, 160, stop=None, temperature=0.9, samples=10),
)

run_case(
    "Ten samples of 8 tokens after 100 prompts that share few-shot examples",
    build_prompts(100, 30, 60, prefix=build_text(250, 251) + " "),
    partial(generate_texts, max_new_tokens=8, **SAMPLING),
    [4, 12],
    lambda prompts: lm.generate(prompts, 8, stop=None, temperature=0.9, samples=10),
)
