"""The interface between the package and a model. docs/extending.md shows how to implement a back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from ..errors import InputError, require_between, require_count
from .chat import ChatTemplate
from .checkpoint import Checkpoint

type Stop = str | Sequence[str] | None
type Capability = Literal["score", "chat", "next_tokens"]
UNSUPPORTED_MESSAGES: dict[Capability, str] = {
    "score": "gives no log-probabilities. This needs a model with a `score` method.",
    "chat": "has no chat template. Use chat=False.",
    "next_tokens": "does not list its most likely tokens. This needs a model with a `next_tokens` method.",
}
ADAPTED_MEMBERS = ("identity", "conversation", "build_chat_prompt", "room", "margin", "batch_size", "largest_batch")
REFUSAL_TEXT = "[refusal]"  # the text of a completion that an API marks as a refusal


def normalize_stop_strings(stop: Stop) -> tuple[str, ...]:
    stop_strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(string, str) and string for string in stop_strings):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, got {stop!r}.")
    return stop_strings


def validate_generate_arguments(
    prompts: Iterable[str], max_new_tokens: int, temperature: float, samples: int, seed: int
) -> list[str]:
    """Validate the arguments of `generate`, and return `prompts` as a list."""
    prompt_list = list(prompts)
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompt_list):
        raise InputError(f"generate takes a list of prompts, each a string, got {prompts!r:.80}.")
    require_count("max_new_tokens", max_new_tokens)
    require_count("samples", samples)
    require_count("seed", seed, minimum=0)
    require_between("temperature", temperature, 0)
    return prompt_list


def validate_pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Validate the `pairs` argument of `score`, and return it as a list."""
    pair_list = list(pairs)
    for pair in pair_list:
        if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
            raise InputError(f"score takes a list of (prompt, continuation) pairs of strings, got {pair!r:.80} in it.")
    return pair_list


def truncate_at_stop(text: str, stop_strings: Iterable[str]) -> str:
    """Return `text` up to the first occurrence of any stop string."""
    return text[: min((text.index(stop) for stop in stop_strings if stop in text), default=None)]


@dataclass(frozen=True)
class Completion:
    text: str  # truncated before the stop string
    logprob: float = math.nan  # at temperature 1, of the text followed by a stop string or an EOS token
    cut_off: bool = False  # whether it reached `max_new_tokens`, in which case `logprob` is of the text alone


@dataclass(frozen=True)
class Identity:
    """What distinguishes a model's records and policies from any other's. Every value must be JSON-serializable."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # everything else that can change its responses
    weights: str = ""  # A fingerprint. Rows from other weights are never added to a record.
    provenance: Mapping[str, Any] = field(default_factory=dict)  # saved in a record's manifest, but not in its key


class LanguageModel(ABC):
    """A back end. Only `generate` is required. Without an `identity`, the model's rows are not stored."""

    identity: Identity | None = None
    largest_batch = 1000  # the maximum number of items that are measured together
    source_checkpoint: Checkpoint | None = None  # set by `load_model`
    source_directory: Path | None = None  # set if the model was loaded from a directory

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 16,
        stop: Stop = ("\n",),
        temperature: float = 0.0,
        samples: int = 1,
        seed: int = 0,
    ) -> list[list[Completion]]:
        """Return `samples` completions for each prompt. At temperature 0, decoding is greedy."""

    # Optional capabilities. An experiment lists those that it requires, and fails before measuring if one is missing.

    def score(self, pairs: Sequence[tuple[str, str]], stop: Stop = None) -> np.ndarray:
        """Return the summed natural-log probability of each continuation and, with `stop`, of its end."""
        self._raise_unsupported("score")

    def chat(self, message: str) -> str:
        """Apply the model's chat template to one user message, and return the prompt."""
        self._raise_unsupported("chat")

    def next_tokens(self, prompts: Sequence[str], count: int) -> list[list[tuple[str, float]]]:
        """Return the text and log-probability of the `count` most likely tokens after each prompt."""
        self._raise_unsupported("next_tokens")

    # The defaults of these methods suit any model.

    def conversation(self, exchanges: Sequence[tuple[str, str]], message: str) -> str:
        """Apply the chat template to `message`, after `exchanges` of (user message, response)."""
        return self.chat("\n\n".join([*map(" ".join, exchanges), message]))

    def build_chat_prompt(
        self, message: str, exchanges: Sequence[tuple[str, str]] = (), system_prompt: str = "", thinking: bool = False
    ) -> str:
        """Return `conversation(exchanges, message)`, optionally with a system prompt or in thinking mode."""
        self.require_capabilities(["chat"])
        if system_prompt or thinking:
            raise InputError(f"system_prompt and reasoning='thinking' need {self.label} to have `build_chat_prompt`.")
        return self.conversation(exchanges, message)

    def room(self, prompts: Sequence[str]) -> np.ndarray:
        """Return how many tokens can follow each prompt within the model's context length."""
        return np.full(len(prompts), math.inf)

    def margin(self, prompt: str, first: str, second: str) -> float:
        """Return the log-probability gap between the top two tokens where two continuations diverge. 0 is a tie."""
        return math.inf

    def batch_size(self, tokens: float) -> int:
        """Return the size of the first batch, for items of about `tokens` tokens. Later batches are sized by time."""
        return 50

    def get_run_notice(self, call_count: int) -> str:
        """Return the message to print before `call_count` texts are generated or scored, or "" for none."""
        return ""

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise ModelError if `identity` no longer describes the model. It is called before each batch is saved."""

    def supports(self, capability: Capability) -> bool:
        return getattr(getattr(self, capability), "__func__", None) is not getattr(LanguageModel, capability)

    def require_capabilities(self, capabilities: Iterable[Capability]) -> None:
        for capability in capabilities:
            if not self.supports(capability):
                self._raise_unsupported(capability)

    def get_record_key(self) -> dict[str, Any]:
        """Return the model's part of a record key."""
        return {"model": self.identity.name, **self.identity.settings} if self.identity else {"model": self.label}

    @property
    def label(self) -> str:
        return self.identity.name if self.identity else type(self).__name__

    def __str__(self) -> str:
        return self.label

    def _raise_unsupported(self, capability: Capability) -> NoReturn:
        raise InputError(f"{self.label} {UNSUPPORTED_MESSAGES[capability]}")


class ChatTemplateModel(LanguageModel):
    """The base of the built-in back ends, which build every chat prompt with `build_chat_prompt`."""

    chat_template: ChatTemplate

    def chat(self, message: str) -> str:
        return self.build_chat_prompt(message)

    def conversation(self, exchanges: Sequence[tuple[str, str]], message: str) -> str:
        return self.build_chat_prompt(message, exchanges)

    def build_chat_prompt(
        self, message: str, exchanges: Sequence[tuple[str, str]] = (), system_prompt: str = "", thinking: bool = False
    ) -> str:
        self.require_capabilities(["chat"])
        return self.chat_template.render_prompt(exchanges, message, system_prompt, thinking)


class ModelAdapter(LanguageModel):
    """Wraps an object that has `generate`, and optionally other members, but does not subclass `LanguageModel`."""

    def __init__(self, original: Any) -> None:
        self.original = original
        for name in (*UNSUPPORTED_MESSAGES, *ADAPTED_MEMBERS):
            if hasattr(original, name):
                setattr(self, name, getattr(original, name))

    def generate(self, *arguments: Any, **options: Any) -> list[list[Completion]]:
        return self.original.generate(*arguments, **options)

    @property
    def label(self) -> str:
        return self.identity.name if self.identity else type(self.original).__name__
