"""A `LanguageModel` over a transformers model that is already in memory, and that may be trained between calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from ...errors import InputError
from ..base import Capability, ChatTemplateModel, Identity, LanguageModel
from .loading import upcast_output_layer
from .model import HuggingFaceModel


def wrap_model(model: Any, tokenizer: Any, name: str = "") -> LanguageModel:
    """Return a `LanguageModel` that uses the weights of a transformers or peft `model` in place.

    Each call sees the current weights, and leaves the model trainable and in its mode. `name` labels its results.
    """
    if not hasattr(model, "generation_config"):
        raise InputError(f"model must be a transformers model that generates text, got {type(model).__name__}.")
    if not hasattr(tokenizer, "get_vocab"):
        raise InputError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}.")
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise InputError(f"model has a {model.peft_type} adapter. Only adapters inside layers, such as LoRA, work.")
        model = model.get_base_model()  # Its layers hold the adapter.
    return WrappedModel(model, tokenizer, name or Path(model.name_or_path).name or type(model).__name__)


def compute_state_digest(model: Any, tokenizer: Any) -> str:
    """Return a digest of the weights, active adapters and chat template.

    It reads every byte, because an update through `.data` leaves no other trace.
    """
    layers = (module for module in model.modules() if hasattr(module, "adapter_layer_names"))
    adapters = [(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in layers]
    settings = (adapters, tokenizer.chat_template, len(tokenizer), model.generation_config.eos_token_id)
    digest = xxhash.xxh3_128(repr(settings).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.flatten().contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


class WrappedModel(ChatTemplateModel):
    """Delegates to a `HuggingFaceModel`, which is replaced, with all its caches, whenever the model's state changes."""

    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        self.model, self.tokenizer, self.name = model, tokenizer, name
        self._state: tuple[str, torch.device] | None = None
        self._update_backend()

    def _update_backend(self) -> HuggingFaceModel:
        if (state := (compute_state_digest(self.model, self.tokenizer), self.model.device)) != self._state:
            with self._switch_to_inference():
                backend = HuggingFaceModel(self.model, self.tokenizer, self.name, is_trainable=True)
            settings = {"content": state[0], "dtype": str(self.model.dtype).removeprefix("torch.")}
            backend.identity = Identity(self.name, settings, state[0], backend.get_provenance())
            self._backend, self._state, self.chat_template = backend, state, backend.chat_template
        return self._backend

    @contextmanager
    def _switch_to_inference(self) -> Iterator[None]:
        training_modules = [module for module in self.model.modules() if module.training]
        self.model.eval()
        upcast_layer = upcast_output_layer(self.model)
        # For mixed-precision training, accelerate wraps `forward` in autocast, which would round the results.
        if autocast_forward := hasattr(self.model, "_original_forward") and self.model.forward:
            self.model.forward = self.model._original_forward
        try:
            yield
        finally:
            if autocast_forward:
                self.model.forward = autocast_forward
            if upcast_layer:
                del upcast_layer.forward
            for module in training_modules:
                module.training = True

    def _run_method(self, name: str, *arguments: Any, **options: Any) -> Any:
        backend = self._update_backend()
        try:
            with self._switch_to_inference():
                return getattr(backend, name)(*arguments, **options)
        finally:
            if backend.prefix_runner and backend.device.type != "cpu":
                backend.prefix_runner.clear_cache()  # Training needs that memory.

    generate = partialmethod(_run_method, "generate")
    score = partialmethod(_run_method, "score")
    next_tokens = partialmethod(_run_method, "next_tokens")
    margin = partialmethod(_run_method, "margin")

    @property
    def identity(self) -> Identity | None:  # type: ignore[override]
        return self._update_backend().identity

    @property
    def label(self) -> str:
        return self.name

    def supports(self, capability: Capability) -> bool:
        return self._backend.supports(capability)

    def room(self, prompts: Sequence[str]) -> np.ndarray:
        return self._backend.room(prompts)

    def batch_size(self, tokens: float) -> int:
        return self._backend.batch_size(tokens)
