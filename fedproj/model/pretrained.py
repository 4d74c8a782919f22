"""The resolution of the `backbone` setting into a pretrained model, and the fingerprint of its weights."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

from timm.models import ResNet

from fedproj.errors import FedprojError, get_first_line
from fedproj.model import timm_models
from fedproj.model.vit import is_plain_vit
from fedproj.model.weight_files import (
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS,
    PICKLE_ADVICE,
    TIMM_CONFIG,
    TIMM_WEIGHTS,
    PretrainedModel,
    fetch_hub_file,
)

SCRATCH = "resnet18-scratch"


def load_pretrained(name: str, image_size: int | None) -> PretrainedModel:
    """Load the backbone `name`, frozen. Without `image_size` it keeps the size that it was trained at."""
    try:
        with warnings.catch_warnings(action="ignore"):  # timm's resampling code warns about its own style
            model = _load_model(name, image_size)
    except FedprojError:
        raise
    except Exception as error:  # the libraries raise many types for an invalid file or size
        size = f" at image-size={image_size}" if image_size else ""
        raise FedprojError(f"cannot load backbone {name!r}{size}: {get_first_line(error)}") from error
    model.module.eval().requires_grad_(False)
    return model


def compute_fingerprint(model: PretrainedModel) -> str:
    """Hash what two sites must agree on: the weights, the activation and the normalisation.

    Saved models hold this hash, so it must not depend on the CPU, as resampled position embeddings do, nor
    on how a release of timm arranges its layers. Plain ViTs and ResNets are hashed by their tensors, which
    are the same in timm's and open_clip's files, and other models by their file.
    """
    if model.weights_file is None:
        return SCRATCH
    module: Any = model.module
    has_quick_gelu = any("Quick" in type(layer).__name__ for layer in module.modules())
    digest = hashlib.sha256(repr((has_quick_gelu, [*model.mean, *model.std])).encode())
    if is_plain_vit(module) or type(module) is ResNet:
        for name, value in sorted(module.state_dict().items()):
            digest.update(repr([*value.shape]).encode() if name == "pos_embed" else value.numpy().tobytes())
        return digest.hexdigest()
    with model.weights_file.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def _load_model(name: str, image_size: int | None) -> PretrainedModel:
    if name == SCRATCH:
        return timm_models.create_untrained_resnet(image_size)
    if name.startswith("open-clip:"):
        from fedproj.model import open_clip_models  # open_clip is slow to import

        return open_clip_models.load_by_name(name.removeprefix("open-clip:"), image_size)
    if name.startswith("hf-hub:"):
        repository = name.removeprefix("hf-hub:")
        file = fetch_hub_file(repository, OPEN_CLIP_WEIGHTS, TIMM_WEIGHTS)
        is_open_clip = file.name == OPEN_CLIP_WEIGHTS
        fetch_hub_file(repository, OPEN_CLIP_CONFIG if is_open_clip else TIMM_CONFIG)
        return _load_directory(file.parent, image_size, is_open_clip)
    if (directory := Path(name).expanduser()).name == name:
        return timm_models.load_by_name(name, image_size)
    is_timm = all((directory / file).is_file() for file in (TIMM_CONFIG, TIMM_WEIGHTS))
    return _load_directory(directory, image_size, not is_timm and (directory / OPEN_CLIP_CONFIG).is_file())


def _load_directory(directory: Path, image_size: int | None, is_open_clip: bool) -> PretrainedModel:
    config, weights = (OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS) if is_open_clip else (TIMM_CONFIG, TIMM_WEIGHTS)
    for file, advice in ((config, ""), (weights, f". {PICKLE_ADVICE}")):
        if not (directory / file).is_file():
            raise FedprojError(f"the backbone directory {directory.resolve()} has no {file}{advice}")
    if not is_open_clip:
        return timm_models.load_from_directory(directory, image_size)
    from fedproj.model import open_clip_models

    return open_clip_models.load_from_directory(directory, image_size)
