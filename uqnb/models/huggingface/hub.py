"""Downloads from the Hugging Face Hub, the state of its local cache, and one-line messages for loading errors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, scan_cache_dir, try_to_load_from_cache

from ...errors import ModelError
from ...workspace import resolve_path
from ..checkpoint import Checkpoint

WEIGHT_SUFFIXES = (".safetensors", ".bin")  # in the order that transformers prefers
ADVICE_BY_ERROR = {  # The first entry that matches the error, or one of its causes, is used.
    errors.GatedRepoError: "It is gated. Accept its terms on its Hub page, then run `hf auth login`.",
    errors.DisabledRepoError: "Its repository is disabled on the Hub. Use another model, or a local copy.",
    errors.RevisionNotFoundError: "It has no such revision. Its Hub page lists them under Files.",
    errors.RepositoryNotFoundError: "No directory or Hub model has that name. A private one needs `hf auth login`.",
    errors.HFValidationError: "There is no such directory, and it is not a Hub name. Check the path.",
    TimeoutError: "The download timed out. Try again, or raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT.",
}
ADVICE_BY_STATUS = {
    401: "The Hub rejected your token (HTTP 401). Run `hf auth login`.",
    402: "The Hub requires payment for this download (HTTP 402). Check the quota and billing of your account.",
    403: "Access is forbidden (HTTP 403). Check the permissions of your token, and any proxy.",
}


def get_snapshot_directory(checkpoint: Checkpoint) -> Path | None:
    """Return the directory of `checkpoint` in the cache, whose name is its commit hash."""
    if checkpoint.directory:
        return None
    try:
        config_path = try_to_load_from_cache(checkpoint.name, "config.json", revision=checkpoint.revision)
    except ValueError:  # not a Hub name
        return None
    return Path(config_path).parent if isinstance(config_path, str) else None


def list_cached_commits() -> set[str]:
    return {directory.name for directory in Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*")}


def fetch_file(checkpoint: Checkpoint, name: str) -> Path | None:
    """Return a file from the model's directory, the cache, or else the Hub. Return None if the model has none."""
    if (directory := resolve_path(checkpoint.name)).is_dir():
        return directory / name if (directory / name).is_file() else None
    cached_path = try_to_load_from_cache(checkpoint.name, name, revision=checkpoint.revision)
    if cached_path is not None:  # The cache also records which files do not exist.
        return Path(cached_path) if isinstance(cached_path, str) else None
    try:
        return Path(hf_hub_download(checkpoint.name, name, revision=checkpoint.revision))
    except errors.RemoteEntryNotFoundError:
        return None


def fetch_optional_file(checkpoint: Checkpoint, name: str) -> Path | None:
    """Call `fetch_file`, but count an uncached file as absent when offline, so that a cached model still loads."""
    try:
        return fetch_file(checkpoint, name)
    except errors.LocalEntryNotFoundError as error:
        status = _get_http_status(error)
        is_slow = any(type(cause).__name__ == "ReadTimeout" for cause in _iterate_causes(error))
        is_denied = status not in (0, 404)  # A mirror reports an absent file as a 404 without the Hub's error code.
        if is_slow or _is_transient(status) or (is_denied and not is_downloaded(checkpoint)):
            raise
        return None


def prefetch_optional_files(checkpoint: Checkpoint) -> None:
    """Download the files that transformers treats as absent, without an error, if their download fails."""
    for name in ("generation_config.json", "chat_template.jinja", "tokenizer_config.json", "model.safetensors"):
        fetch_optional_file(checkpoint, name)


def is_downloaded(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is a local directory, or the cache has its weights, with every shard."""
    if not (directory := get_snapshot_directory(checkpoint)):
        return checkpoint.directory is not None
    for name in ("model.safetensors", "pytorch_model.bin"):
        index_path = directory / f"{name}.index.json"
        shards = json.loads(index_path.read_bytes())["weight_map"].values() if index_path.exists() else [name]
        if all((directory / shard).exists() for shard in shards):
            return True
    return False


def describe_download(checkpoint: Checkpoint) -> str:
    """Return "on disk", or the size of the weight files that are not cached yet."""
    if is_downloaded(checkpoint):
        return "on disk"
    try:
        info = HfApi().model_info(checkpoint.name, revision=checkpoint.revision, files_metadata=True, timeout=10)
    except Exception:  # Loading the model reports the cause.
        return "to download, size unknown"
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}
    names_by_format = ([name for name in sizes if name.endswith(suffix)] for suffix in WEIGHT_SUFFIXES)
    weight_names: list[str] = next(filter(None, names_by_format), [])
    directory = get_snapshot_directory(checkpoint)
    remaining_bytes = sum(sizes[name] for name in weight_names if not (directory and (directory / name).exists()))
    return f"to download, {remaining_bytes / 1e9:.1f} GB"


def delete_download(checkpoint: Checkpoint, keep: set[str]) -> None:
    """Remove `checkpoint` from the cache, unless its commit is in `keep`. Files that other revisions use stay."""
    if (directory := get_snapshot_directory(checkpoint)) and directory.name not in keep:
        scan_cache_dir().delete_revisions(directory.name).execute()


@contextmanager
def translate_load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Convert any error in the block to a ModelError that gives the cause and the next step."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # Each file format and model class has its own exceptions.
        advice = _explain_download_error(error) or _explain_model_error(error)
        raise ModelError(f"Cannot load {checkpoint}. {advice}") from error


def _explain_download_error(error: Exception) -> str | None:
    causes, status = list(_iterate_causes(error)), _get_http_status(error)
    if _is_transient(status):
        return f"The Hub is busy, or is limiting your requests (HTTP {status}). Try again in a few minutes."
    for error_type, advice in ADVICE_BY_ERROR.items():
        if any(isinstance(cause, error_type) for cause in causes):
            return advice
    if status in ADVICE_BY_STATUS:
        return ADVICE_BY_STATUS[status]
    is_interrupted = not status and any(isinstance(cause, errors.HTTPError) for cause in causes)
    if is_interrupted or any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        return "It is not on disk, and the Hub is unreachable or the download was interrupted. Check the network."
    return None


def _explain_model_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, ImportError):
        return f"It needs a package that is not installed. ({first_line})"
    if "Unrecognized configuration class" in first_line:
        return f"It is not a text generation model. ({first_line})"
    if "trust_remote_code" in str(error):
        return "It needs to run its own code. If you trust it, pass --trust-remote-code or trust_remote_code=True."
    return f"It must be a complete model, as save_pretrained() writes it. ({first_line})"


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _get_http_status(error: BaseException) -> int:
    """Return the HTTP status of the response that caused `error`, or 0 if there was no response."""
    http_errors = (cause for cause in _iterate_causes(error) if isinstance(cause, errors.HfHubHTTPError))
    return next((cause.response.status_code for cause in http_errors), 0)


def _is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500
