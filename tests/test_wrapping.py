"""`wrap_model` follows the weights of a model in memory, and leaves that model as it was."""

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from reference import ReferenceModel, assert_same_results
from transformers import AutoModelForCausalLM

import uqnb
from uqnb.errors import InputError

PAIRS = [("The capital of", " France"), ("Answer:", " Yes")]
QUESTIONS = [{"question": "Is the sky blue?", "answer": "yes"}, {"question": "Is Paris blue?", "answer": "no"}]


@pytest.fixture
def reference(tiny):
    return ReferenceModel(tiny())


@pytest.mark.parametrize("architecture", ["learned", "alibi", "encoder-decoder"])
def test_wrap_model_matches_reference_and_preserves_training_state(tiny, architecture):
    """GPT-2 and T5 have dropout, which must be off in the call and on after it."""
    reference, wrapped = ReferenceModel(tiny(architecture)), ReferenceModel(tiny(architecture))
    model = wrapped.model.train()
    model.get_input_embeddings().eval()
    modes, rng_state = [(module, module.training) for module in model.modules()], torch.get_rng_state()
    lm = uqnb.wrap_model(model, wrapped.tokenizer)
    assert_same_results(lm, reference, ["The capital of"], [" France"], max_new_tokens=5)
    lm.generate(["The"], 70, temperature=1, samples=2)
    assert [(module, module.training) for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), rng_state)
    token_ids = torch.tensor([[5, 6, 7]])
    model(token_ids, labels=token_ids).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_weight_update_invalidates_kv_cache_and_stored_rows(reference):
    lm = uqnb.wrap_model(reference.model, reference.tokenizer)
    before = uqnb.evaluate(lm, QUESTIONS).rows.gold_logprob.tolist()
    lm.score(PAIRS)
    weight = reference.model.model.layers[0].self_attn.k_proj.weight
    weight.data.neg_()  # An update through `.data` leaves the tensor's version counter unchanged.
    assert lm.score(PAIRS) == pytest.approx([reference.score(*pair)[0] for pair in PAIRS], abs=1e-4)
    assert uqnb.evaluate(lm, QUESTIONS).rows.gold_logprob.tolist() != pytest.approx(before, abs=1e-3)
    weight.data.neg_()
    assert uqnb.evaluate(lm, QUESTIONS).rows.gold_logprob.tolist() == before


def test_identity_changes_with_one_bit_or_a_permutation(reference):
    lm = uqnb.wrap_model(reference.model, reference.tokenizer)
    digests = [lm.identity.weights]
    reference.model.model.norm.weight.data.view(torch.int32)[3] ^= 1
    digests.append(lm.identity.weights)
    weight = reference.model.lm_head.weight.data
    for axis in (0, 1):
        weight.copy_(weight.roll(1, axis))
        digests.append(lm.identity.weights)
    assert len(set(digests)) == 4 and lm.identity.weights == digests[-1]


def test_wrap_model_follows_enabled_and_disabled_adapter(reference):
    base_scores = [reference.score(*pair)[0] for pair in PAIRS]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    reference.model = peft.get_peft_model(reference.model, config).eval()
    lm = uqnb.wrap_model(reference.model, reference.tokenizer)
    assert lm.score(PAIRS) == pytest.approx([reference.score(*pair)[0] for pair in PAIRS], abs=1e-4)
    assert lm.score(PAIRS) != pytest.approx(base_scores, abs=1e-2)
    with reference.model.disable_adapter():
        assert lm.score(PAIRS) == pytest.approx(base_scores, abs=1e-4)


def test_half_precision_model_keeps_its_own_output_layer(tiny, reference):
    model = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.bfloat16)
    scores = uqnb.wrap_model(model, reference.tokenizer).score(PAIRS)
    assert scores == pytest.approx(uqnb.load_model(tiny(), dtype="bfloat16", device="cpu").score(PAIRS), abs=1e-4)
    assert model(torch.tensor([[5]])).logits.dtype == torch.bfloat16


def test_wrap_model_bypasses_mixed_precision_of_training(reference, request):
    expected = [reference.score(*pair)[0] for pair in PAIRS]
    AcceleratorState._reset_state(reset_partial_state=True)  # It is a singleton, which other tests share.
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(reference.model)
    assert uqnb.wrap_model(model, reference.tokenizer).score(PAIRS) == pytest.approx(expected, abs=1e-4)
    assert [reference.score(*pair)[0] for pair in PAIRS] != pytest.approx(expected, abs=1e-4)


def test_bare_model_and_swapped_arguments_raise(reference):
    with pytest.raises(InputError, match=r"uqnb\.wrap_model\(model, tokenizer\)"):
        uqnb.ask(reference.model, ["Why?"])
    with pytest.raises(InputError, match="model must be a transformers model"):
        uqnb.wrap_model(reference.tokenizer, reference.model)
