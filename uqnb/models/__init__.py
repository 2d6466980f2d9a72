"""Language models. torch, transformers and openai are imported only when a model is loaded."""

import gc
import json
from os import PathLike
from typing import Any

from ..errors import InputError
from .base import Capability, Completion, Identity, LanguageModel, ModelAdapter
from .checkpoint import ADAPTER_CONFIG_NAME, Checkpoint
lazy from .api import connect_model
lazy from .huggingface.hub import fetch_file
lazy from .huggingface.loading import load_checkpoint
lazy from .huggingface.wrapping import wrap_model

type ModelLike = str | PathLike[str] | Checkpoint | LanguageModel


def load_model(
    name_or_folder: str | PathLike[str],
    revision: str = "main",
    dtype: str = "float32",
    device: str = "auto",
    *,
    trust_remote_code: bool = False,
    base_url: str = "",
    samples_only: bool = False,
) -> LanguageModel:
    """Load a Hugging Face model from the Hub or a directory or, with `base_url`, connect to a model on a server.

    `device="auto"` uses the GPUs if there are any. A model with custom code needs `trust_remote_code`.
    With `samples_only`, no log-probabilities are requested from the server.
    """
    options = {"dtype": dtype, "device": device, "trust_remote_code": trust_remote_code}
    return ensure_loaded(create_model_reference(str(name_or_folder), revision, base_url, samples_only, **options))


def create_model_reference(
    name: str, revision: str = "main", base_url: str = "", samples_only: bool = False, **load_options: Any
) -> Checkpoint | LanguageModel:
    """Return a checkpoint, which is loaded only if rows are missing, or with `base_url` a connection to a server."""
    checkpoint = Checkpoint(name, revision, **load_options)
    if not base_url:
        if samples_only:
            raise InputError("samples_only=True applies only to a server. Set base_url too.")
        return checkpoint
    if revision != "main" or checkpoint != Checkpoint(name):
        raise InputError("With base_url, the server chooses the revision, dtype and device. Omit those parameters.")
    return connect_model(name, base_url, samples_only)


def resolve_model(model: ModelLike) -> Checkpoint | LanguageModel:
    """Convert a user's `model` argument to one of the two types that the package works with."""
    if isinstance(model, str | PathLike):
        return Checkpoint(str(model))
    if not isinstance(model, Checkpoint | LanguageModel):
        if hasattr(model, "generation_config"):
            raise InputError(f"model is a transformers {type(model).__name__}. Pass uqnb.wrap_model(model, tokenizer).")
        if not hasattr(model, "generate"):
            raise InputError(
                "model must be a Hub name, a directory, the result of uqnb.load_model, or a LanguageModel, "
                f"got {type(model).__name__}."
            )
        model = ModelAdapter(model)
    if isinstance(model, LanguageModel) and not isinstance(model.identity, Identity | None):
        raise InputError(f"A model's identity must be a uqnb.models.Identity, got {model.identity!r}.")
    return model


def ensure_loaded(model: Checkpoint | LanguageModel) -> LanguageModel:
    """Load `model` if it is a checkpoint, and otherwise return it unchanged."""
    if isinstance(model, LanguageModel):
        return model
    gc.collect()  # Free the previous model first.
    lm = load_checkpoint(model)
    lm.source_checkpoint, lm.source_directory = model, model.directory
    return lm


def has_chat_template(checkpoint: Checkpoint) -> bool | None:
    """Check the tokenizer's files, without the weights. Return None if they are neither cached nor downloadable."""
    try:
        tokenizer_config = fetch_file(checkpoint, "tokenizer_config.json")
        if tokenizer_config and json.loads(tokenizer_config.read_bytes()).get("chat_template"):
            return True
        if fetch_file(checkpoint, "chat_template.jinja"):
            return True
        adapter_config = None if tokenizer_config else fetch_file(checkpoint, ADAPTER_CONFIG_NAME)
        return has_chat_template(checkpoint.get_adapter_base(adapter_config)) if adapter_config else False
    except OSError, ValueError:
        return None
