"""Loading of open_clip's image towers. The text tower, which may need other libraries, is never built."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import open_clip
import safetensors
from open_clip.model import _build_vision_tower, resize_pos_embed

from fedproj.errors import FedprojError, suggest_choice
from fedproj.model.timm_models import set_input_size
from fedproj.model.weight_files import (
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS,
    PICKLE_ADVICE,
    PretrainedModel,
    fetch_hub_file,
)
from fedproj.storage import read_json


def load_by_name(name: str, image_size: int | None) -> PretrainedModel:
    """Load the image tower `name`, which is MODEL/TAG in open_clip's registry."""
    if name not in (known_names := ["/".join(pair) for pair in open_clip.list_pretrained()]):
        raise FedprojError(f"open_clip has no pretrained model {name!r}; {suggest_choice(name, known_names)}")
    model, tag = name.split("/")
    pretrained = open_clip.get_pretrained_cfg(model, tag)
    if not pretrained["hf_hub"]:
        raise FedprojError(f"open_clip's {name!r} has no weights on the Hugging Face hub. {PICKLE_ADVICE}")
    config = open_clip.get_model_config(model)
    config["quick_gelu"] = pretrained.get("quick_gelu") or config.get("quick_gelu", False)
    file = fetch_hub_file(pretrained["hf_hub"].rpartition("/")[0], OPEN_CLIP_WEIGHTS)
    return _load_tower(config, pretrained, file, image_size)


def load_from_directory(directory: Path, image_size: int | None) -> PretrainedModel:
    """Load the image tower of a directory in the layout of open_clip's hub repositories."""
    config = read_json(directory / OPEN_CLIP_CONFIG)
    file = directory / OPEN_CLIP_WEIGHTS
    return _load_tower(config["model_cfg"], config.get("preprocess_cfg", {}), file, image_size)


def _load_tower(
    config: dict[str, Any], preprocessing: dict[str, Any], file: Path, image_size: int | None
) -> PretrainedModel:
    vision = config["vision_cfg"] | {"timm_model_pretrained": False}
    own_size = vision.get("image_size", 224)
    size = image_size or own_size
    if not vision.get("timm_model_name") and isinstance(vision.get("layers", 12), int):  # open_clip's ViT
        if size % (patch := vision.get("patch_size", 16)):
            raise FedprojError(f"image-size={size} is not a multiple of the backbone's patch size, {patch}")
        vision["image_size"] = size
    tower = _build_vision_tower(config["embed_dim"], vision, config.get("quick_gelu", False))
    with safetensors.safe_open(file, "pt") as reader:
        names = [name for name in reader.keys() if name.startswith("visual.")]  # noqa: SIM118
        state = {name: reader.get_tensor(name) for name in names}
    resize_pos_embed(state, SimpleNamespace(visual=tower))
    tower.load_state_dict({name.removeprefix("visual."): value for name, value in state.items()})
    if size != own_size and hasattr(getattr(tower, "trunk", None), "set_input_size"):
        set_input_size(tower.trunk, size)
    mean = preprocessing.get("mean") or open_clip.OPENAI_DATASET_MEAN
    std = preprocessing.get("std") or open_clip.OPENAI_DATASET_STD
    return PretrainedModel(tower, [*mean], [*std], size, file)
