"""Small random models of each architecture, with a tokenizer that is trained here."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXT = "The capital of France is Paris.\n\nQuestion: is the sky blue?\nAnswer: Yes\nAnswer: No\n yes no True False"
TEMPLATE = "{{ bos_token }}{% for m in messages %}user\n{{ m.content }}\n{% endfor %}assistant\n"
COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA = COMMON | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 2048,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}

# Model type, configuration, and whether it can use the prefix cache.
ARCHITECTURES = {
    "learned": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.3}, True),
    "rotary": ("gpt_neox", COMMON | {"num_attention_heads": 4, "intermediate_size": 48}, True),
    "grouped": ("llama", LLAMA, True),
    "window": ("mistral", LLAMA | {"sliding_window": 24}, True),
    "longrope": ("phi3", LLAMA | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40}, True),
    "softcap": ("gemma2", LLAMA | {"head_dim": 8, "sliding_window": 24}, False),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3}, False),
    "recurrent": ("mamba", COMMON | {"state_size": 4}, False),
    "hybrid": ("lfm2", LLAMA | {"layer_types": ["conv", "full_attention"]}, False),
    "encoder-decoder": (
        "t5",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 2},
        False,
    ),
}


def build_tokenizer(template):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 0), ("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )


def save_model(architecture, directory, seed=0):
    model_type, options, _ = ARCHITECTURES[architecture]
    tokenizer = build_tokenizer({"t5": "$A </s>", "llama": "<s> $A"}.get(model_type, "$A"))
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **options, **ids)
    torch.manual_seed(seed)
    model_class = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    model_class.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def train_model(directory, tokenizer, texts):
    """Save a model that has memorized `texts`."""
    torch.manual_seed(0)
    options = LLAMA | {"initializer_range": 0.02, "num_hidden_layers": 1, "hidden_size": 16}
    config = transformers.LlamaConfig(**options, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(70):
        for input_ids in (torch.tensor([tokenizer.encode(text, add_special_tokens=False)]) for text in texts):
            model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
