"""Models behind an OpenAI-compatible server. A short probe finds out what the server supports."""

from contextlib import suppress

from ..base import LanguageModel
from .chat_completions import ChatCompletionsModel
from .client import Client, UnsupportedRequestError
from .llama_cpp import LlamaCppModel
from .openai import CompletionsModel


def connect_model(name: str, base_url: str, samples_only: bool = False) -> LanguageModel:
    """Return the first scoring back end whose probe passes, or else one that only samples chat completions."""
    client = Client(name, base_url)
    for model_class in () if samples_only else (LlamaCppModel, CompletionsModel):
        with suppress(UnsupportedRequestError):
            return model_class(client)
    return ChatCompletionsModel(client)
