"""What `score` and `generate` promise, beyond matching the reference model."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import tiny_models
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import ReferenceModel
from scipy import stats

import uqnb
from uqnb.errors import InputError, ModelError
from uqnb.models.huggingface import attention, model, sampling
from uqnb.models.huggingface.prefix_cache import PrefixCache


@pytest.fixture(scope="module")
def reference(tiny):
    return ReferenceModel(tiny())


@pytest.fixture
def pass_sizes(monkeypatch):
    """Collect the number of tokens in each forward pass."""
    sizes, run_packed_forward = [], attention.run_packed_forward

    def record_size(model, input_ids, *arguments):
        sizes.append(len(input_ids))
        return run_packed_forward(model, input_ids, *arguments)

    monkeypatch.setattr(attention, "run_packed_forward", record_size)
    return sizes


def test_score_keeps_prompt_tokens_when_token_spans_boundary(lm, reference):
    assert len(reference.tokenizer.encode("The capital")) <= len(reference.tokenizer.encode("The capi"))
    assert lm.score([("The capi", "tal")])[0] == pytest.approx(reference.score("The capi", "tal")[0], abs=1e-4)


def test_score_accepts_space_on_either_side_of_boundary(lm):
    before, after = lm.score([("Answer: ", "yes"), ("Answer:", " yes")])
    assert before == after < 0


@pytest.mark.parametrize("prompt", ["", "The", "<s>The", "chat"])
def test_prompt_has_exactly_one_start_token(lm, prompt):
    prompt = lm.chat("Hello") if prompt == "chat" else prompt
    (generating,), ((scoring, _),) = lm.codec.encode_prompts([prompt]), lm.codec.encode_pairs([(prompt, " Yes")])
    assert generating == scoring
    assert generating[0] == 0 and generating.count(0) == 1


def test_empty_prompt_gets_start_token(tiny):
    actual = uqnb.load_model(tiny("learned")).score([("", "The")])[0]
    assert actual == pytest.approx(ReferenceModel(tiny("learned")).score("<s>", "The")[0], abs=1e-4)


def test_long_batch_member_does_not_shift_learned_positions(tiny):
    pair = ("The capital of", " France")
    alone = uqnb.load_model(tiny("learned")).score([pair])[0]
    assert uqnb.load_model(tiny("learned")).score([(" blue" * 40, " sky"), pair])[1] == pytest.approx(alone, abs=1e-4)


def test_score_sums_eos_and_tokens_starting_with_stop(lm, reference):
    tokenizer = reference.tokenizer
    stop_ids = [token for token in range(len(tokenizer)) if token == 1 or tokenizer.decode([token]).startswith(" ")]
    after = reference.compute_logprobs("Answer:", tokenizer.encode(" Yes", add_special_tokens=False))[-1]
    expected = reference.score("Answer:", " Yes")[0] + float(after[stop_ids].logsumexp(0))
    assert len(stop_ids) > 5
    assert lm.score([("Answer:", " Yes")], stop=" ")[0] == pytest.approx(expected, abs=1e-4)


def test_generate_and_score_agree_on_stop_probability(lm):
    (samples,) = lm.generate(["Answer:"], 1, stop=" ", temperature=2, samples=200)
    ended = {sample for sample in samples if not sample.cut_off}
    assert [(sample.text, sample.logprob) for sample in ended] == [
        ("", pytest.approx(lm.score([("Answer:", "")], " ")[0]))
    ]


def test_generate_ignores_checkpoint_sampling_defaults(lm, tiny, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "with_defaults")
    defaults = {"do_sample": True, "top_k": 2, "top_p": 0.3, "repetition_penalty": 5.0, "temperature": 0.1}
    (directory / "generation_config.json").write_text(json.dumps(defaults))
    for temperature in (0, 1):
        actual, expected = (
            language_model.generate(["The"], 10, None, temperature, 5)[0]
            for language_model in (uqnb.load_model(directory), lm)
        )
        assert [sample.text for sample in actual] == [sample.text for sample in expected]


def test_samples_follow_untruncated_tempered_distribution(lm, reference):
    sample_count, temperature = 20_000, 1.5
    expected = Counter()
    for token, p in enumerate((reference.compute_logprobs("The", [])[0].double() / temperature).softmax(0).tolist()):
        expected["" if token == 1 else reference.tokenizer.decode([token])] += p * sample_count
    observed = Counter(sample.text for sample in lm.generate(["The"], 1, None, temperature, sample_count)[0])
    assert len(observed) > 100  # far past top_k = 50
    assert stats.chisquare([observed[text] for text in expected], list(expected.values())).pvalue > 0.01


def test_successive_tokens_are_sampled_independently(lm):
    """Only then is the mean log-probability of two-token samples equal to minus their entropy."""
    logprobs = np.array([sample.logprob for sample in lm.generate(["The"], 2, None, 1.0, 3000)[0]])
    with torch.inference_mode():
        size = len(lm.codec.tokenizer)
        inputs = torch.tensor([[*lm.codec.encode_prompts(["The"])[0], token] for token in range(size)])
        table = lm.model(inputs.to(lm.device)).logits.log_softmax(-1).cpu()
    first, second = table[0, -2], (table[:, -1].exp() * table[:, -1]).sum(1)
    second[1] = 0  # nothing follows the end token
    assert stats.ttest_1samp(logprobs, float(first.exp() @ (first + second))).pvalue > 0.01


def test_seed_changes_samples(lm):
    assert lm.generate(["The"], temperature=1, samples=5) != lm.generate(["The"], temperature=1, samples=5, seed=1)


def test_sequences_stop_independently(lm):
    prompts = ["The", "Answer:", "Paris", "blue", "sky is", "No"]
    full_texts = [completion.text for (completion,) in lm.generate(prompts, 30, None)]
    stop = max("aeiostn", key=lambda letter: len({text.find(letter) for text in full_texts}))
    together = lm.generate(prompts, 30, stop)
    assert len({len(completion.text) for (completion,) in together}) > 2
    for prompt, text, (completion,) in zip(prompts, full_texts, together, strict=True):
        assert completion.text == text.partition(stop)[0]
        assert completion.logprob == pytest.approx(lm.generate([prompt], 30, stop)[0][0].logprob, abs=1e-4)


def test_stop_string_may_span_tokens(lm):
    text = next(
        completion.text for (completion,) in lm.generate(list("abcdefgh"), 40, None) if len(completion.text) > 30
    )
    prompt = next(p for p in "abcdefgh" if lm.generate([p], 40, None)[0][0].text == text)
    (completion,) = lm.generate([prompt], 40, stop=text[15:24])[0]
    assert (completion.text, completion.cut_off) == (text[: text.index(text[15:24])], False)


def test_overlong_prompt_is_refused_before_any_forward_pass(tiny, pass_sizes, monkeypatch):
    lm = uqnb.load_model(tiny("learned"))
    monkeypatch.setattr(model, "CHUNK_SIZE", 1)
    pass_sizes.clear()
    with pytest.raises(InputError, match=r"Prompt 1 .* 129 tokens .* 128 tokens"):
        lm.score([("The", " sky"), (" blue" * 129, " sky")])
    with pytest.raises(InputError, match=r"Prompt 1 .* 120 tokens and needs 10 more"):
        lm.generate(["The", " blue" * 120], 10)
    assert not pass_sizes
    assert lm.score([(" blue" * 128, " sky")])[0] < 0


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"samples": 0}, {"max_new_tokens": 0}, {"stop": ""}, {"seed": -1}],
)
def test_generate_names_invalid_option(lm, options):
    with pytest.raises(InputError, match=next(iter(options))):
        lm.generate(["The"], **options)


def test_malformed_requests_raise_and_empty_requests_succeed(lm):
    for call in (lambda: lm.generate("The"), lambda: lm.score(("ab", "cd")), lambda: lm.score([("The", "")])):
        with pytest.raises(InputError):
            call()
    assert lm.generate([]) == [] and lm.score([]).shape == (0,)


def test_nan_logits_raise(tiny):
    lm = uqnb.load_model(tiny())
    lm.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        lm.score([("The", " sky")])


def test_prefix_is_computed_once_within_and_across_calls(tiny, pass_sizes):
    lm = uqnb.load_model(tiny())
    pass_sizes.clear()
    prompts = [" blue" * 200 + ending for ending in (" sky", " Paris")]
    lm.score([(prompt, word) for prompt in prompts for word in (" Yes", " No")])
    assert sum(pass_sizes) == 1 + 200 + 2
    lm.generate(prompts, 1)
    assert sum(pass_sizes) == 1 + 200 + 2 + 2


def test_equal_samples_are_decoded_once(lm, pass_sizes):
    lm.generate(["The"], 5, None, temperature=1e-4, samples=50)
    assert max(pass_sizes) == 1


def test_draft_tokens_save_passes_without_changing_results(tiny, pass_sizes):
    lm = uqnb.load_model(tiny("learned"))
    prompts = list("abcdef")
    pass_sizes.clear()
    drafted = [lm.generate([prompt], 60, None)[0][0] for prompt in prompts]
    drafted_pass_count = len(pass_sizes)
    lm.prefix_runner.supports_drafts = False
    undrafted = [lm.generate([prompt], 60, None)[0][0] for prompt in prompts]
    assert drafted_pass_count < len(pass_sizes) - drafted_pass_count
    assert [(completion.text, pytest.approx(completion.logprob, abs=1e-3)) for completion in drafted] == [
        (completion.text, completion.logprob) for completion in undrafted
    ]


@pytest.mark.parametrize("architecture", ["grouped", "alibi"])
def test_out_of_memory_halves_batch_limits(tiny, architecture):
    lm = uqnb.load_model(tiny(architecture))
    pairs = [(f"{i} is the sky blue?", " Yes") for i in range(20)]
    expected, max_tokens = uqnb.load_model(tiny(architecture)).score(pairs), 30

    def limit_memory(module, inputs):
        if inputs[0].numel() > max_tokens:
            raise torch.OutOfMemoryError

    lm.model.get_input_embeddings().register_forward_pre_hook(limit_memory)
    assert lm.score(pairs) == pytest.approx(expected, abs=1e-4)
    max_tokens = 0
    with pytest.raises(ModelError, match="memory"):
        lm.score(pairs)


def test_interrupt_leaves_no_uncomputed_slots(tiny, reference):
    lm = uqnb.load_model(tiny())

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    hook = lm.model.model.layers[1].register_forward_pre_hook(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        lm.score([("The capital of", " France")])
    hook.remove()
    assert lm.score([("The capital of", " France")])[0] == pytest.approx(
        reference.score("The capital of", " France")[0], abs=1e-4
    )


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=40), st.integers(8, 20))
def test_prefix_cache_never_reuses_slot_for_another_prefix(sequences, capacity):
    cache, owners = PrefixCache(capacity), {}
    for sequence in sequences:
        cache.release_slots()
        slots = cache.match_prefix(sequence)
        assert [owners[slot] for slot in slots] == [sequence[: end + 1] for end in range(len(slots))]
        assert cache.allocate_slots(slots, sequence)
        assert len(set(slots)) == len(sequence)
        owners.update({slot: sequence[: end + 1] for end, slot in enumerate(slots)})


def test_score_reuses_logprob_of_generated_text(tmp_path, monkeypatch):
    directory = tiny_models.train_model(
        tmp_path, tiny_models.build_tokenizer("$A"), ["The capital of France is Paris\nThe"]
    )
    pairs = [("The capital of", " France is Paris"), ("The capital of France", " is Paris")]
    lm, expected = uqnb.load_model(directory), uqnb.load_model(directory).score(pairs, "\n")
    lm.generate(["The capital of"])
    scored_pairs, score_tokens = [], lm._score_tokens
    monkeypatch.setattr(lm, "_score_tokens", lambda pairs, ids: scored_pairs.extend(pairs) or score_tokens(pairs, ids))
    assert lm.score(pairs, "\n") == pytest.approx(expected, abs=1e-4) and len(scored_pairs) == 1
    lm.score(pairs[:1])
    lm.score(pairs[:1], "?")
    assert len(scored_pairs) == 3


def test_generate_exponentials_is_standard_exponential_and_uncorrelated():
    keys = torch.arange(100).repeat_interleave(50)  # Adjacent keys and offsets are the hardest case for a hash.
    values = sampling.generate_exponentials(keys, torch.arange(50).repeat(100), 40).view(100, 50, 40).numpy()
    assert stats.kstest(values.ravel(), "expon").pvalue > 0.01
    for axis in range(3):
        shifted = np.roll(values, 1, axis)
        assert stats.spearmanr(values.ravel(), shifted.ravel()).pvalue > 0.003


def test_sample_tokens_reaches_tail_of_large_vocabulary(lm):
    """Half of the probability is spread evenly over 49,999 tokens, and the last block is incomplete."""
    logprobs = torch.full((1, 50_000), np.log(0.5 / 49_999), device=lm.device)
    logprobs[0, 7] = np.log(0.5)
    keys = torch.from_numpy(sampling.derive_sample_keys(0, "prompt", 10_000)).to(lm.device)
    token_ids = (
        sampling.sample_tokens(logprobs, torch.zeros_like(keys), keys, torch.zeros_like(keys), 1.0).cpu().numpy()
    )
    assert stats.binomtest(int((token_ids == 7).sum()), len(keys)).pvalue > 0.01
    assert stats.kstest(token_ids[token_ids != 7], "uniform", (0, 50_000)).pvalue > 0.01
    assert token_ids.max() < 50_000


def test_sample_does_not_depend_on_sample_count_or_decoder(lm):
    (short,), (long,) = lm.generate(["The"], 20, None, 1.0, 3), lm.generate(["The"], 70, None, 1.0, 5)
    assert len({sample.text for sample in long}) == 5
    assert all(
        second.text.startswith(first.text.rstrip("\ufffd")) for first, second in zip(short, long[:3], strict=True)
    )


def test_waiting_sequences_replace_finished_ones(tiny, pass_sizes):
    lm = uqnb.load_model(tiny())
    lm.limits.max_cache_bytes = 8 * 110 * lm.prefix_runner.slot_bytes
    pass_sizes.clear()
    (samples,) = lm.generate(["The"], 100, list("0123456789"), 1.5, 200)
    assert max(pass_sizes) == 8 and len({len(sample.text) for sample in samples}) > 10
    assert pass_sizes.count(8) > 0.8 * len(pass_sizes)
