"""Loading of timm models."""

import logging
from pathlib import Path
from typing import Any

import timm
from timm.models import VisionTransformer
from torch import nn

from fedproj.errors import FedprojError, suggest_choice
from fedproj.model.weight_files import (
    OPEN_CLIP_WEIGHTS,
    PICKLE_ADVICE,
    TIMM_CONFIG,
    TIMM_WEIGHTS,
    PretrainedModel,
    fetch_hub_file,
)
from fedproj.storage import read_json


def load_by_name(name: str, image_size: int | None) -> PretrainedModel:
    """Load a pretrained model of timm's registry."""
    known_names = timm.list_pretrained()
    if name not in known_names and not timm.is_model_pretrained(name):
        raise FedprojError(
            f"backbone {name!r} is neither a directory nor a pretrained timm model; "
            + suggest_choice(name, known_names)
        )
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise FedprojError(f"backbone {name!r} has no weights on the Hugging Face hub. {PICKLE_ADVICE}")
    file = fetch_hub_file(config.hf_hub_id, TIMM_WEIGHTS, OPEN_CLIP_WEIGHTS)
    overlay = {"file": str(file), "custom_load": False}
    return _load_model(name, file, image_size, pretrained_cfg_overlay=overlay, **_get_activation_option(name))


def load_from_directory(directory: Path, image_size: int | None) -> PretrainedModel:
    """Load a model as `timm.models.save_for_hf` writes it."""
    config = read_json(directory / TIMM_CONFIG)
    if "architecture" not in config:
        raise FedprojError(f"{directory.resolve()} is not in timm's format: it names no architecture")
    name = f"{config['architecture']}.{config.get('pretrained_cfg', {}).get('tag')}"
    file = directory / TIMM_WEIGHTS
    return _load_model(f"local-dir:{directory}", file, image_size, **_get_activation_option(name))


def create_untrained_resnet(image_size: int | None) -> PretrainedModel:
    """Create LANDER's and TARGET's ResNet-18. Up to 64 px it has the usual stem for small images."""
    module: Any = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
    if image_size and image_size <= 64:
        module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return _describe_module(module, None, image_size)


def set_input_size(module: Any, image_size: int) -> None:
    """Resample the position embeddings or attention windows of `module` for `image_size`."""
    if isinstance(module, VisionTransformer) and image_size % (patch := module.patch_embed.patch_size[0]):
        raise FedprojError(
            f"image-size={image_size} is not a multiple of the backbone's patch size, {patch}; "
            f"the nearest is {max(1, round(image_size / patch)) * patch}"
        )
    module.set_input_size((image_size, image_size))


def _load_model(source: str, file: Path, image_size: int | None, **options: Any) -> PretrainedModel:
    logging.getLogger("timm").setLevel(logging.ERROR)
    module: Any = timm.create_model(source, pretrained=True, num_classes=0, **options)
    config = module.pretrained_cfg
    built_size = getattr(getattr(module, "patch_embed", None), "img_size", None) or config["input_size"][1:]
    size = image_size or config["input_size"][-1]
    if size != config["input_size"][-1] or (
        type(module) is VisionTransformer and tuple(built_size) != (size, size)
    ):
        if hasattr(module, "set_input_size"):
            set_input_size(module, size)
        elif config.get("fixed_input_size"):
            module = timm.create_model(source, pretrained=True, num_classes=0, img_size=size, **options)
    return _describe_module(module, file, image_size)


def _describe_module(module: Any, file: Path | None, image_size: int | None) -> PretrainedModel:
    config = module.pretrained_cfg
    _, height, width = config["input_size"]
    is_fixed = config.get("fixed_input_size") and height != width and image_size in (None, width)
    fixed_shape = (height, width) if is_fixed and type(module) is not VisionTransformer else None
    return PretrainedModel(
        module, [*config["mean"]], [*config["std"]], image_size or width, file, fixed_shape
    )


def _get_activation_option(name: str) -> dict[str, str]:
    """timm builds OpenAI's CLIP towers with GELU, and only notes that they need QuickGELU."""
    config = timm.get_pretrained_cfg(name) if name in timm.list_pretrained() else None
    notes = " ".join(config.notes or ()) if config else ""
    return {"act_layer": "quick_gelu"} if "QuickGELU" in notes else {}
