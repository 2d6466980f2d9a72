"""Real vocabularies and chat templates, adapters, wrappers and limits, on small models that are built here."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import transformers
from mocks import FixedResponseModel
from reference import ReferenceModel, assert_same_results
from transformers.convert_slow_tokenizer import TikTokenConverter

import uqnb
from uqnb.errors import InputError, ModelError, RecordError
from uqnb.models.huggingface import memory, onednn

PROMPTS, CONTINUATIONS = ["The capital of", "Question: is the sky blue?\nAnswer:"], [" Yes", " France is Paris"]


def get_package_file(package, file):
    return Path(find_spec(package).origin).parent / file


def test_score_sums_stop_merged_into_llama_3_token(tmp_path):
    converter = TikTokenConverter(
        str(get_package_file("llama_models", "llama3/tokenizer.model")), extra_special_tokens=["<end>"]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=converter.converted(), eos_token="<end>")
    lm = uqnb.load_model(tiny_models.train_model(tmp_path, tokenizer, ["Capital: Washington, D.C.\n\nNext"]))
    ((actual,),) = lm.generate(["Capital:"])
    assert tokenizer.tokenize("D.C.\n\n")[-1] == ".ĊĊ" and actual.text == " Washington, D.C."
    assert actual.logprob == pytest.approx(lm.score([("Capital:", actual.text)], "\n")[0]) and actual.logprob > -0.5

    reference, token_texts = ReferenceModel(tmp_path), lm.codec.token_texts
    tokens = tokenizer.encode(actual.text, add_special_tokens=False)
    before, after = reference.compute_logprobs("Capital:", tokens)[-2:].exp()
    merged_stop_probability = sum(before[token] for token, text in enumerate(token_texts) if text.startswith(".\n"))
    separate_stop_probability = sum(
        after[token] for token, text in enumerate(token_texts) if text.startswith(("\n", "<end>"))
    )
    expected = (
        reference.score("Capital:", actual.text[:-1])[0]
        + (merged_stop_probability + before[tokens[-1]] * separate_stop_probability).log()
    )
    assert actual.logprob == pytest.approx(float(expected), abs=1e-3)


@pytest.fixture
def load_with_template(tiny, tmp_path):
    def load(name):
        directory = shutil.copytree(tiny(), tmp_path / name)
        shutil.copy(get_package_file("trl", f"chat_templates/{name}.jinja"), directory / "chat_template.jinja")
        return uqnb.load_model(directory)

    return load


def test_chat_template_determines_response_prefix(tmp_path):
    tokenizer = tiny_models.build_tokenizer("$A")
    tokenizer.chat_template = get_package_file("trl", "chat_templates/mistral.jinja").read_text()
    messages = [{"role": "user", "content": "Capital?"}, {"role": "assistant", "content": "Paris"}]
    lm = uqnb.load_model(
        tiny_models.train_model(tmp_path, tokenizer, [tokenizer.apply_chat_template(messages, tokenize=False)])
    )
    ((actual,),) = lm.generate([lm.chat("Capital?")])
    assert actual.text == " Paris"
    assert lm.score([(lm.chat("Capital?"), "Paris")], "\n")[0] == pytest.approx(actual.logprob, abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "smollm3", "gptoss"])
def test_chat_prompt_ends_where_answer_begins(load_with_template, name):
    ending = "<|channel|>final<|message|>" if name == "gptoss" else "</think>"
    assert load_with_template(name).chat("Why?").rstrip().endswith(ending)


def test_evaluate_refuses_model_that_ignores_disabled_thinking():
    with pytest.raises(ModelError, match="generates a <think> block"):
        uqnb.evaluate(FixedResponseModel("<think>\nIs it 4"), [{"question": "2 + 2?", "answer": "4"}])


@pytest.mark.parametrize("name", ["llama3_2", "smollm3", "gptoss"])
def test_chat_template_uses_fixed_date(load_with_template, name):
    assert "2024" in load_with_template(name).chat("Why?").rpartition("Date" if name != "gptoss" else "date")[2]


def test_ask_refuses_to_extend_record_of_another_template(lm, monkeypatch):
    uqnb.ask(lm, ["Why?"], k=2)
    monkeypatch.setitem(lm.identity.provenance, "tokenizer", "changed")
    with pytest.raises(RecordError, match="another tokenizer or chat template"):
        uqnb.ask(lm, ["Why?", "Who?"], k=2)


def test_large_logits_keep_prefix_runner(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory := shutil.copytree(tiny("rotary"), tmp_path / "m")
    )
    model.gpt_neox.final_layer_norm.bias.data += 30
    model.get_output_embeddings().weight.data += 4
    model.save_pretrained(directory)
    assert uqnb.load_model(directory).prefix_runner


def test_pack_linear_layers_skips_layer_with_custom_forward(tiny, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_PACKED_WEIGHTS", 0)
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tiny()), torch.tensor([[5, 6, 7]])
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = lambda states, forward=layer.forward: forward(states.round())
    with torch.inference_mode():
        before = model(tokens).logits
        onednn.pack_linear_layers(model)
        assert torch.allclose(model(tokens).logits, before, atol=1e-4)


@pytest.mark.parametrize("is_in_base_directory", [False, True])
def test_load_model_applies_adapter(tiny, tmp_path, is_in_base_directory):
    reference, directory = ReferenceModel(tiny()), tmp_path / "tuned"
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    reference.model = peft.get_peft_model(reference.model, config).eval()
    if is_in_base_directory:
        shutil.copytree(tiny(), directory)
    reference.model.save_pretrained(directory)
    assert reference.score("The", " sky") != ReferenceModel(tiny()).score("The", " sky")
    assert_same_results(uqnb.load_model(directory), reference, PROMPTS, CONTINUATIONS, max_new_tokens=4)


@pytest.mark.parametrize("settings", ["{", "[]", "{}", '{"base_model_name_or_path": null}'])
def test_load_model_refuses_adapter_without_base(tmp_path, settings):
    (tmp_path / "adapter_config.json").write_text(settings)
    for load_or_ask in (uqnb.load_model, lambda directory: uqnb.ask(directory, ["Why?"])):
        with pytest.raises(ModelError, match="does not name a base model"):
            load_or_ask(tmp_path)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl"])
def test_load_model_finds_text_model_in_multimodal_model(tmp_path, model_type):
    tokenizer = tiny_models.build_tokenizer("$A")
    text = tiny_models.LLAMA | {"vocab_size": len(tokenizer), "head_dim": 8, "eos_token_id": 1}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if model_type == "mistral3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    reference = ReferenceModel(tmp_path, transformers.AutoModelForImageTextToText)
    assert_same_results(uqnb.load_model(tmp_path), reference, PROMPTS, CONTINUATIONS, max_new_tokens=4)


def test_load_model_refuses_gemma_without_tokenizer(tiny, tmp_path):
    directory = shutil.copytree(tiny("softcap"), tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ModelError, match="tokenizer"):
        uqnb.load_model(directory)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 4),
        ({"load_in_4bit": True}, 0.5),
        ({"bits": 4, "quant_method": "gptq"}, 0.5),
        ({"config_groups": {"all": {"weights": {"num_bits": 8}}}}, 1),
    ],
)
def test_get_bytes_per_parameter_reads_quantization_config(settings, size):
    config = transformers.LlamaConfig.from_dict({"quantization_config": settings})
    assert memory.get_bytes_per_parameter(config, "float32") == size


def test_get_free_memory_respects_cgroup_limit(tmp_path, monkeypatch):
    for group, limit in [("job", "5000"), ("job/step", "max")]:
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.stat").write_text("anon 1000\nfile 3000\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS_PATH", tmp_path / "cgroup")
    assert memory.get_free_memory("cpu") == {"cpu": 4000}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "smollm3"])
def test_build_chat_prompt_enables_thinking_and_system_prompt(load_with_template, name):
    lm = load_with_template(name)
    prompt = lm.build_chat_prompt("Why?", system_prompt="Be brief.", thinking=True)
    assert "Be brief." in prompt and "</think>" not in prompt.rpartition("Why?")[2]
    assert lm.build_chat_prompt("Why?", system_prompt="Be brief.").rstrip().endswith("</think>")
    assert lm.build_chat_prompt("Why?") == lm.chat("Why?")


def test_build_chat_prompt_refuses_thinking_without_think_block(lm):
    with pytest.raises(InputError, match="reasoning='cot'"):
        lm.build_chat_prompt("Why?", thinking=True)
