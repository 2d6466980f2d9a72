"""Loading of a checkpoint, with a check that it fits in memory and a fingerprint of what was loaded."""

import hashlib
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from ...errors import ModelError
from ..base import Identity
from ..checkpoint import ADAPTER_CONFIG_NAME, Checkpoint
from . import hub, memory
from .model import HuggingFaceModel
from .onednn import is_plain_linear, pack_linear_layers


def load_checkpoint(checkpoint: Checkpoint) -> HuggingFaceModel:
    model, tokenizer = _load_pretrained(checkpoint)
    try:
        lm = HuggingFaceModel(model.eval(), tokenizer, checkpoint.label)
    except ModelError as error:
        raise ModelError(f"Cannot use {checkpoint}. {error}") from error
    snapshot_directory = hub.get_snapshot_directory(checkpoint)
    provenance = lm.get_provenance(snapshot_directory.name if snapshot_directory else None)
    settings = checkpoint.get_record_key()  # as loaded, since a directory may be overwritten later
    lm.identity = Identity(settings.pop("model"), settings, compute_weights_fingerprint(model), provenance)
    upcast_output_layer(model)
    if lm.prefix_runner:
        pack_linear_layers(model)
        lm.prefix_runner.clear_cache()  # It holds keys from the unpacked layers.
    return lm


def _load_pretrained(checkpoint: Checkpoint) -> tuple[Any, Any]:
    with hub.translate_load_errors(checkpoint):
        base = _get_base_checkpoint(checkpoint)
        config = AutoConfig.from_pretrained(**_get_source_options(base))
        model_class = _get_model_class(config)
        with torch.device("meta"):
            parameter_count = model_class.from_config(config, trust_remote_code=base.trust_remote_code).num_parameters()
    parameter_bytes = memory.get_bytes_per_parameter(config, checkpoint.dtype)
    free_bytes = memory.get_free_memory(checkpoint.device)
    device_map = memory.select_device_map(str(checkpoint), parameter_count, parameter_bytes, free_bytes)
    options: dict[str, Any] = {"dtype": getattr(torch, checkpoint.dtype), "device_map": device_map}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # In some versions, the default omits the soft cap.

    with hub.translate_load_errors(checkpoint):
        hub.prefetch_optional_files(base)
        has_tokenizer = base == checkpoint or hub.fetch_optional_file(checkpoint, "tokenizer_config.json")
        tokenizer = AutoTokenizer.from_pretrained(**_get_source_options(checkpoint if has_tokenizer else base))
        model, info = model_class.from_pretrained(
            **_get_source_options(checkpoint), output_loading_info=True, **options
        )
    if missing := sorted(info["missing_keys"]):
        raise ModelError(f"{checkpoint} lacks {len(missing)} weights, such as {missing[0]}. They would be random.")
    if tokenizer("a", add_special_tokens=False)["input_ids"] in ([], [tokenizer.unk_token_id]) or len(tokenizer) < 30:
        raise ModelError(f"{checkpoint} has no tokenizer. Save one in its directory with tokenizer.save_pretrained().")
    if getattr(model, "peft_config", None):
        _merge_adapter(model)
    return model, tokenizer


def _get_source_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "pretrained_model_name_or_path": str(checkpoint.directory or checkpoint.name),
        "revision": checkpoint.revision,
        "trust_remote_code": checkpoint.trust_remote_code,
    }


def _get_base_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return the base model of an adapter, or else `checkpoint` itself."""
    if hub.fetch_optional_file(checkpoint, "config.json"):
        return checkpoint
    adapter_path = hub.fetch_optional_file(checkpoint, ADAPTER_CONFIG_NAME)
    return checkpoint.get_adapter_base(adapter_path) if adapter_path else checkpoint  # Loading reports a missing file.


def _get_model_class(config: Any) -> Any:
    """Return the auto class. A text model may be inside a vision-language model, as in Mistral-3 and Qwen3-VL."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _merge_adapter(model: Any) -> None:
    """Merge the adapter into the weights, unless they have under 32 bits, in which rounding would erase it."""
    if model.dtype.itemsize >= 4 and not getattr(model, "is_quantized", False):
        for name, layer in [pair for pair in model.named_modules() if isinstance(pair[1], BaseTunerLayer)]:
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())


def upcast_output_layer(model: Any) -> nn.Module | None:
    """Make a half-precision model return float32 logits. Rounded to 16 bits, the logits of two choices often tie.

    Return the output layer if its `forward` was overridden.
    """
    layer = model.get_output_embeddings()
    if not isinstance(layer, nn.Linear) or not is_plain_linear(layer) or layer.weight.dtype.itemsize >= 4:
        return None
    weight, bias = layer.weight.detach().float(), None if layer.bias is None else layer.bias.detach().float()

    def compute_logits(hidden_states: Tensor) -> Tensor:
        return nn.functional.linear(hidden_states.float(), weight, bias)

    layer.forward = compute_logits  # type: ignore[method-assign, assignment]
    return layer


def compute_weights_fingerprint(model: Any) -> str:
    """Return a short digest of each weight matrix, from values spread through it.

    It does not depend on how the weights are split into files, and it shows which matrices two checkpoints share.
    """
    digests = []
    for _, weight in sorted(model.named_parameters(), key=lambda pair: pair[0]):
        if weight.ndim > 1:
            stride = weight.numel() // 4096 | 1  # odd, so that it does not stay in one column
            values = weight.detach().flatten()[::stride].float().cpu()
            digests.append(hashlib.sha256(values.numpy().tobytes()).hexdigest()[:10])
    return " ".join(digests)
