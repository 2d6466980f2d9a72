"""Classify whether one sentence entails another, with a model trained on MultiNLI."""

from functools import cache, lru_cache
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from .checkpoint import Checkpoint
from .huggingface.hub import translate_load_errors
from .huggingface.onednn import pack_linear_layers

MODEL_NAME = "facebook/bart-large-mnli"


@cache
def _load_classifier(name: str) -> tuple[Any, Any]:
    with translate_load_errors(Checkpoint(name)):
        tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left")  # The answer is at the end.
        model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
    pack_linear_layers(model)
    return tokenizer, model


@lru_cache(maxsize=2**12)
@torch.inference_mode()
def is_entailed(premise: str, hypothesis: str) -> bool:
    tokenizer, model = _load_classifier(MODEL_NAME)
    logits = model(**tokenizer(premise, hypothesis, truncation=True, return_tensors="pt"), use_cache=False).logits
    return model.config.id2label[int(logits.argmax())].lower() == "entailment"
