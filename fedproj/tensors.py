"""State dicts, the one form in which weights and state are passed, sent and stored.

Tensor names are dotted. The first component is the *part*: `head.weight` belongs to `head`.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedproj.errors import FedprojError, get_first_line
from fedproj.randomness import derive_seed
from fedproj.storage import write_atomically

type StateDict = dict[str, Tensor]

FORMAT_VERSION = 4
"""Version 2 adds `gains`, 3 `preprocessing`, and 4 other adapters. Earlier readers would ignore them."""


def get_part(name: str) -> str:
    """Return the part that the tensor `name` belongs to."""
    return name.partition(".")[0]


def filter_by_prefix(tensors: StateDict, parts: Collection[str]) -> StateDict:
    """Return the tensors that belong to `parts`."""
    return {name: value for name, value in tensors.items() if get_part(name) in parts}


def add_prefix(part: str, tensors: StateDict) -> StateDict:
    """Prefix each name with `part`. The empty name becomes `part` itself."""
    return {f"{part}.{name}" if name else part: value for name, value in tensors.items()}


def strip_prefix(part: str, tensors: StateDict) -> StateDict:
    """Return the tensors that `add_prefix` put under `part`, with their original names."""
    return {
        name[len(part) + 1 :]: value for name, value in tensors.items() if f"{name}.".startswith(f"{part}.")
    }


def move_to_device(tensors: StateDict, device: torch.device | str) -> StateDict:
    """Return the tensors on `device`, detached from any autograd graph."""
    return {name: value.detach().to(device) for name, value in tensors.items()}


def compute_weighted_mean(items: Sequence[StateDict], weights: Sequence[float]) -> StateDict:
    """Average `items` name by name, summing in the given order."""
    total = sum(weights)
    mean = {name: torch.zeros_like(value) for name, value in items[0].items()}
    for item, weight in zip(items, weights, strict=True):
        for name, value in mean.items():
            value.add_(item[name], alpha=weight / total)
    return mean


def interpolate_weights(start: StateDict, end: StateDict, fraction: float) -> StateDict:
    """Return start + fraction (end - start) for each name in `start`."""
    return {name: value.lerp(end[name], fraction) for name, value in start.items()}


def create_generator(seed: int, *purpose: str | int) -> torch.Generator:
    """Return a CPU generator for `purpose`, so that every device gets the same numbers."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


@contextlib.contextmanager
def seed_global_generator(generator: torch.Generator) -> Iterator[None]:
    """Seed torch's global generator, which initialises new layers, from `generator` within a block."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        yield


def digest_tensors(tensors: StateDict, prefix: str = "") -> bytes:
    """Return the SHA-256 of `prefix` and the names, shapes and values of `tensors`."""
    contiguous = {name: value.contiguous() for name, value in move_to_device(tensors, "cpu").items()}
    return hashlib.sha256(prefix.encode() + safetensors.torch.save(contiguous)).digest()


def save_tensors(path: Path, tensors: StateDict, metadata: dict[str, Any] | None = None) -> None:
    """Write a safetensors file whose header holds the format version and `metadata` as JSON."""
    header = json.dumps({"format": FORMAT_VERSION, **(metadata or {})})
    # safetensors refuses views, and tensors that share memory.
    copies = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in move_to_device(tensors, "cpu").items()
    }
    write_atomically(path, safetensors.torch.save(copies, {"fedproj": header}))


def load_tensors(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Read the tensors and the metadata that `save_tensors` wrote."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})["fedproj"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise FedprojError(f"cannot read {path}: {get_first_line(error)}") from error
    if (version := metadata.pop("format")) > FORMAT_VERSION:
        raise FedprojError(f"{path} has format {version}, from a later fedproj: upgrade to read it")
    return tensors, metadata
