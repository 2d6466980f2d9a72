"""The local back end gives plain transformers' results on every architecture."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import ReferenceModel, assert_same_results
from tiny_models import ARCHITECTURES

import uqnb
from uqnb.models.huggingface import onednn, static_cache
from uqnb.models.huggingface.prefix_runner import PrefixRunner
from uqnb.models.huggingface.runner import BatchLimits

PROMPTS = [
    "The",
    "The capital of",
    "The capital of France is",
    "The capital of France is Paris. Question: is the sky blue?\nAnswer:",
    "Is the sea blue, or is it green, or is it both? Question: is the sky blue?\nAnswer:",
    "Is the sea blue, or is it green, or is it? Question: is the sky blue?\nAnswer:",
    "one two one two one two one two one two",
]
CONTINUATIONS = [" Yes", " No", " France is Paris"]
TOKENS = st.lists(st.integers(5, 6), max_size=5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tiny_models_match_reference(tiny, architecture, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_PACKED_WEIGHTS", 0)
    lm = uqnb.load_model(tiny(architecture))
    assert (lm.prefix_runner is not None) == ARCHITECTURES[architecture][2]
    assert lm.max_cached_length >= lm.context_length or lm.padded_runner.cache_mode != "off"
    assert_same_results(lm, ReferenceModel(tiny(architecture)), PROMPTS, CONTINUATIONS, max_new_tokens=12)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_samples_do_not_depend_on_batch(tiny, architecture):
    lm = uqnb.load_model(tiny(architecture))
    options = {"max_new_tokens": 6, "stop": ["e", "\n"], "temperature": 0.7, "samples": 4, "seed": 3}
    for prompt, together in zip(PROMPTS, lm.generate(PROMPTS, **options), strict=True):
        (alone,) = lm.generate([prompt], **options)
        assert [sample.text for sample in alone] == [sample.text for sample in together]
        assert [sample.logprob for sample in alone] == pytest.approx([sample.logprob for sample in together], abs=1e-3)


@pytest.mark.parametrize(("architecture", "call_cost"), [("grouped", 1e9), ("grouped", 0), ("learned", 1e5)])
def test_long_greedy_generation_matches_reference(tiny, monkeypatch, architecture, call_cost):
    monkeypatch.setattr(static_cache, "CPU_CALL_COST", call_cost)
    lm = uqnb.load_model(tiny(architecture))
    assert_same_results(lm, ReferenceModel(tiny(architecture)), PROMPTS[:5], CONTINUATIONS[:1], max_new_tokens=70)
    full_texts = [completion.text for (completion,) in lm.generate(PROMPTS, 70, None)]
    lm.limits.max_num_batched_tokens, lm.limits.max_cache_bytes = 6, 300 * lm.prefix_runner.slot_bytes
    assert [completion.text for (completion,) in lm.generate(PROMPTS, 70, "ue")] == [
        text.partition("ue")[0] for text in full_texts
    ]


def test_results_match_reference_without_onednn(tiny, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_PACKED_WEIGHTS", 0)
    monkeypatch.setattr(onednn, "is_onednn_available", lambda: False)
    lm = uqnb.load_model(tiny("learned"))
    assert not any(isinstance(module, onednn.PackedLinear) for module in lm.model.modules())
    assert_same_results(lm, ReferenceModel(tiny("learned")), PROMPTS, CONTINUATIONS, max_new_tokens=4)


@pytest.mark.parametrize(("max_tokens", "slot_count"), [(1, 1), (7, 60), (16, 150)])
def test_results_match_reference_under_any_batch_limits(tiny, max_tokens, slot_count):
    lm = uqnb.load_model(tiny())
    lm.limits.max_num_batched_tokens, lm.limits.max_cache_bytes = max_tokens, slot_count * lm.prefix_runner.slot_bytes
    lm.prefix_runner.clear_cache()
    assert_same_results(lm, ReferenceModel(tiny()), PROMPTS[::-1], CONTINUATIONS, max_new_tokens=6)


@pytest.mark.parametrize(
    "name", ["gpt2", "EleutherAI/pythia-410m", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_real_models_match_reference(name):
    lm = uqnb.load_model(name)
    assert (lm.prefix_runner is None) == ("t5" in name)
    assert_same_results(
        lm, ReferenceModel(name), [PROMPTS[2], PROMPTS[4], PROMPTS[6]], CONTINUATIONS[::2], max_new_tokens=8
    )


@given(st.lists(st.tuples(TOKENS.filter(len), TOKENS), min_size=1, max_size=8), st.integers(1, 24))
def test_overlapping_requests_get_their_own_logits_in_order(lm, requests, max_tokens):
    actual = {index: [] for index in range(len(requests))}
    with torch.inference_mode():
        runner = PrefixRunner(lm.model, BatchLimits(max_tokens, 12 * lm.prefix_runner.slot_bytes))
        for logits, locations in runner.compute_logits(requests):
            for index, offset, row in locations:
                assert offset == len(actual[index])
                actual[index].append(logits[row])
        for index, (prompt, input_ids) in enumerate(requests):
            expected = lm.model(torch.tensor([prompt + input_ids], device=lm.device)).logits[0, len(prompt) - 1 :]
            assert torch.allclose(torch.stack(actual[index]), expected, atol=1e-3)


@pytest.mark.parametrize("architecture", ["learned", "rotary", "grouped"])
@pytest.mark.parametrize("row_count", [3, 40, 1000])
def test_static_cache_samples_equal_padded_batch_samples(tiny, architecture, row_count):
    """With few rows, waiting sequences replace finished ones. The padded runner uses the model's own attention."""
    lm = uqnb.load_model(tiny(architecture))
    lm.limits.max_cache_bytes = row_count * 128 * lm.prefix_runner.slot_bytes
    options = {"max_new_tokens": 70, "stop": ["e", "s t"], "temperature": 1.2, "samples": 9, "seed": 1}
    actual = sum(lm.generate(PROMPTS, **options), [])
    lm.max_cached_length = 0
    expected = sum(lm.generate(PROMPTS, **options), [])
    assert {sample.cut_off for sample in expected} == {True, False}
    assert [(sample.text, sample.cut_off) for sample in actual] == [
        (sample.text, sample.cut_off) for sample in expected
    ]
    assert [sample.logprob for sample in actual] == pytest.approx([sample.logprob for sample in expected], abs=1e-2)
