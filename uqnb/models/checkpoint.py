"""A reference to a Hugging Face model, which is enough to find its records without loading it."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError, ModelError, create_unknown_name_error
from ..workspace import resolve_path

ADAPTER_CONFIG_NAME, ADAPTER_BASE_FIELD = "adapter_config.json", "base_model_name_or_path"
DTYPES = ("float32", "bfloat16", "float16", "float64")
# The files that transformers and its Trainer write. A user's own JSON files, such as a saved policy, are excluded.
MODEL_FILE_PATTERNS = """
    *.safetensors *.bin *.model *.txt *.jinja *.tiktoken *.py *.index.json *config.json tokenizer*.json vocab*.json
    special_tokens_map.json added_tokens.json chat_template.json tekken.json trainer_state.json *_results.json
""".split()


@dataclass(frozen=True)
class Checkpoint:
    """A Hub name or a model directory. A Hub name may be written as NAME@REVISION."""

    name: str
    revision: str = "main"
    dtype: str = "float32"
    trust_remote_code: bool = False
    device: str = "auto"

    def __post_init__(self) -> None:
        name, separator, revision = self.name.rpartition("@")
        if separator and self.revision == "main" and not resolve_path(self.name).exists():
            object.__setattr__(self, "name", name)
            object.__setattr__(self, "revision", revision)
        if self.dtype not in DTYPES:
            raise create_unknown_name_error("dtype", str(self.dtype), DTYPES)
        if self.directory and self.revision != "main":
            raise InputError(f"{self.name} is a directory, which has no revision {self.revision!r}. Omit revision.")

    def __str__(self) -> str:
        return self.name if self.revision == "main" else f"{self.name}@{self.revision}"

    @property
    def label(self) -> str:
        """A name that is safe to publish: of a directory, only the last path component."""
        return self.directory.name if self.directory else str(self)

    @property
    def directory(self) -> Path | None:
        path = resolve_path(self.name)
        return path.resolve() if any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG_NAME)) else None

    def get_record_key(self) -> dict[str, Any]:
        """Return the model's part of a record key. A directory is identified by its content, never by its path."""
        # Up to 0.4.0, half-precision logits were rounded to 16 bits, which ties choices. Those rows have another key.
        precision = {"dtype": self.dtype} | ({"logits": "float32"} if self.dtype.endswith("16") else {})
        if not (directory := self.directory):
            return {"model": self.name, "revision": self.revision, **precision}
        key = {"model": directory.name, "content": hash_files(list_model_files(directory)), **precision}
        if (directory / ADAPTER_CONFIG_NAME).is_file():  # An adapter's results also depend on its base model.
            base_directory = self.get_adapter_base(directory / ADAPTER_CONFIG_NAME).directory
            key["base"] = hash_files(list_model_files(base_directory)) if base_directory else ""
        return key

    def get_adapter_base(self, config_path: Path) -> Checkpoint:
        """Return the base model that the adapter configuration at `config_path` names."""
        try:
            base_name = json.loads(config_path.read_bytes())[ADAPTER_BASE_FIELD].strip()
            return Checkpoint(base_name, trust_remote_code=self.trust_remote_code)
        except ValueError, KeyError, TypeError, AttributeError:
            raise ModelError(
                f"The {ADAPTER_CONFIG_NAME} of {self} does not name a base model. Set `{ADAPTER_BASE_FIELD}` in it."
            ) from None


def list_model_files(directory: Path) -> set[Path]:
    return {path for pattern in MODEL_FILE_PATTERNS for path in directory.glob(pattern) if path.is_file()}


def hash_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' names and contents."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        status = path.stat()
        digest.update(path.name.encode() + _hash_file(path, status.st_size, status.st_ctime_ns, status.st_mtime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=1024)
def _hash_file(path: Path, *cache_key: int) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
