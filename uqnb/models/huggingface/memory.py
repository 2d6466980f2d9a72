"""Free memory, a model's memory requirement, and the device map and batch limits that follow from them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ...errors import InputError, ModelError
from .runner import BatchLimits

GB = 10**9
MEMORY_FACTOR = 1.2  # the memory that a model needs, as a multiple of its weights
CGROUP_DIRECTORY, PROCESS_CGROUPS_PATH = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MIN_BATCHED_TOKENS, MAX_BATCHED_TOKENS = 512, 16384  # in one forward pass


def get_free_memory(device: str) -> dict[str, int]:
    """Return the free bytes on each device that `device` allows."""
    if device == "auto" and torch.cuda.is_available():
        return {f"cuda:{index}": torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())}
    if device == "auto":
        device = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device_type = torch.empty(0, device=device).device.type
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={device!r} is not available on this machine. Use device='auto'.") from error
    if device_type == "cuda":
        return {device: torch.cuda.mem_get_info(device)[0]}
    return {device: min([psutil.virtual_memory().available, *_read_cgroup_free_memory()])}


def _read_cgroup_free_memory() -> Iterator[int]:
    """Yield the free bytes under the limit of each control group of this process, as a container or Slurm sets."""
    for line in PROCESS_CGROUPS_PATH.read_text().splitlines() if PROCESS_CGROUPS_PATH.exists() else []:
        _, controller, path = line.split(":", 2)
        limit_name, usage_name = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
        for group in [Path(path), *Path(path).parents]:
            directory = CGROUP_DIRECTORY / controller / group.relative_to("/")
            with suppress(OSError, ValueError, KeyError):  # The group has no limit.
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                yield int((directory / limit_name).read_text()) - int(statistics[usage_name])


def get_bytes_per_parameter(config: Any, dtype: str) -> float:
    """Return the size of one parameter. Each quantization method declares its number of bits differently."""
    settings = dict(getattr(config, "quantization_config", None) or {})
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    bit_counts = [settings.get("bits"), *(group.get("num_bits") for group in groups)]
    bit_counts += [4 * bool(settings.get("load_in_4bit")), 8 * bool(settings.get("load_in_8bit"))]
    bit_counts.append({"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4}.get(settings.get("quant_method", "")))
    return next(filter(None, bit_counts), 8 * getattr(torch, dtype).itemsize) / 8


def select_device_map(name: str, parameter_count: int, parameter_bytes: float, free_bytes: dict[str, int]) -> str:
    """Return one device if the model fits on it, or else "auto", which spreads the model over all devices."""
    required_bytes, total_bytes = parameter_count * parameter_bytes * MEMORY_FACTOR, sum(free_bytes.values())
    largest_device = max(free_bytes, key=free_bytes.__getitem__)
    if required_bytes <= total_bytes:
        return largest_device if required_bytes <= free_bytes[largest_device] else "auto"
    alternative = ", or this one with dtype='bfloat16'" if parameter_count * 2 * MEMORY_FACTOR <= total_bytes else ""
    raise ModelError(
        f"{name} has {parameter_count / 1e9:.1f}B parameters and needs {required_bytes / GB:.0f} GB at "
        f"{8 * parameter_bytes:g} bits each, but {total_bytes / GB:.0f} GB is free on {', '.join(free_bytes)}. A model "
        f"of up to {total_bytes / parameter_bytes / MEMORY_FACTOR / 1e9:.1f}B parameters would fit{alternative}."
    )


def get_batch_limits(model: Any) -> BatchLimits:
    """Allow a third of the free memory each to the prefix cache, the static cache and a forward pass."""
    (free_bytes,) = get_free_memory(str(model.device)).values()
    cache_bytes = pass_bytes = free_bytes // 3
    if model.device.type == "cpu":
        # glibc returns a large freed block to the system, to be faulted in again, unless a larger block (up to 32 MB)
        # was freed before. Free one now, and keep the tensors of each forward pass smaller.
        torch.empty(32 * 10**6, dtype=torch.uint8)
        cache_bytes, pass_bytes = min(cache_bytes, 4 * GB), 32 * 10**6
    vocabulary_size, hidden_size = model.get_input_embeddings().weight.shape
    token_bytes = 4 * vocabulary_size + 32 * hidden_size * model.dtype.itemsize  # logits, and activations
    return BatchLimits(min(max(pass_bytes // token_bytes, MIN_BATCHED_TOKENS), MAX_BATCHED_TOKENS), cache_bytes)
