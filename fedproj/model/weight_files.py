"""Files of pretrained weights, from the Hugging Face hub or its cache. Only safetensors are read."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError
from torch import nn

from fedproj.errors import FedprojError, format_names
from fedproj.hub_client import describe_hub_error

TIMM_WEIGHTS, TIMM_CONFIG = "model.safetensors", "config.json"
OPEN_CLIP_WEIGHTS, OPEN_CLIP_CONFIG = "open_clip_model.safetensors", "open_clip_config.json"
PICKLE_ADVICE = "Pickled weights are never read; docs/backbones.md shows how to convert them"


@dataclass(frozen=True)
class PretrainedModel:
    """An image encoder without a classifier, and the preprocessing that it was trained with."""

    module: nn.Module
    mean: list[float]
    std: list[float]
    image_size: int
    """The side of the images that it is given: the requested one, else its own."""
    weights_file: Path | None = None
    fixed_shape: tuple[int, int] | None = None
    """The height and width of its input, if it accepts only one size and that is not square."""


def fetch_hub_file(repository: str, *names: str) -> Path:
    """Return the first of `names` that `repository` has. The hub is contacted only if the cache has none."""
    try:
        for name in names:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
                return Path(cached)
        for name in names:
            with contextlib.suppress(RemoteEntryNotFoundError):
                return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        raise FedprojError(
            f"the weights {repository}/{name} are not in the cache and cannot be downloaded: "
            f"{describe_hub_error(error, repository)}"
        ) from error
    raise FedprojError(
        f"the hub repository {repository} has none of the files {format_names(names)}. {PICKLE_ADVICE}"
    )
