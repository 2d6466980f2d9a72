import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM

import uqnb
from uqnb.errors import InputError, ModelError
from uqnb.models.huggingface import memory


@pytest.fixture
def directory(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "내 model")


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_load_model_upcasts_half_precision_checkpoint(directory):
    AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float16).save_pretrained(directory)
    assert uqnb.load_model(directory).model.dtype == torch.float32


def test_bfloat16_scores_are_close_to_float32(directory, lm):
    pairs = [("The capital of", " France")]
    assert uqnb.load_model(directory, dtype="bfloat16").score(pairs) == pytest.approx(lm.score(pairs), abs=0.3)


def test_load_model_refuses_oversized_model_before_reading_weights(directory):
    edit_config(directory, hidden_size=2**16, intermediate_size=2**22)
    (directory / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"needs \d+ GB at 32 bits.* up to [\d.]+B parameters would fit"):
        uqnb.load_model(directory)


def test_select_device_map_prefers_one_device():
    free_bytes = {"cuda:0": 10e9, "cuda:1": 20e9}
    assert memory.select_device_map("owner/model", 3e9, 4, free_bytes) == "cuda:1"
    assert memory.select_device_map("owner/model", 6e9, 4, free_bytes) == "auto"
    with pytest.raises(ModelError, match="bfloat16"):
        memory.select_device_map("owner/model", 9e9, 4, free_bytes)


def test_load_model_refuses_missing_weights(directory):
    edit_config(directory, num_hidden_layers=3)
    with pytest.raises(ModelError, match="lacks"):
        uqnb.load_model(directory)


def test_load_model_refuses_missing_tokenizer(directory):
    for file in directory.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        uqnb.load_model(directory)


def test_load_model_requires_trust_remote_code(directory):
    edit_config(directory, model_type="custom", auto_map={"AutoConfig": "code.Config"})
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        uqnb.load_model(directory)


@pytest.mark.parametrize("options", [{"dtype": "flaot32"}, {"device": "abacus"}, {"revision": "step1"}])
def test_load_model_names_invalid_option(directory, options):
    with pytest.raises(InputError, match=next(iter(options.values()))):
        uqnb.load_model(directory, **options)


def test_load_model_refuses_bidirectional_model(directory):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertForMaskedLM(BertConfig(vocab_size=400, initializer_range=0.3, **sizes)).save_pretrained(directory)
    with pytest.raises(ModelError, match="attends to later tokens"):
        uqnb.load_model(directory)


def test_checkpoint_parses_revision_from_name():
    assert uqnb.Checkpoint("owner/model@step1") == uqnb.Checkpoint("owner/model", "step1")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_returns_float32_logits(tiny, tmp_path, dtype):
    """An offset of several hundred in every logit, as Pythia has, makes most 16-bit logits tie."""
    directory = shutil.copytree(tiny("rotary"), tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(directory)
    model.gpt_neox.final_layer_norm.bias.data += 30
    model.get_output_embeddings().weight.data += 1
    model.save_pretrained(directory)
    (top_tokens,) = uqnb.load_model(directory, dtype=dtype).next_tokens(["The capital of"], 100)
    assert len({logprob for _, logprob in top_tokens}) >= 99
