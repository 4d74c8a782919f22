"""A site in a run's second task, made of random weights and images. It needs no Flower and no download."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch

from fedproj.data.images import ImageSet
from fedproj.data.schedule import Task
from fedproj.federation.protocol import Request, RunIdentity
from fedproj.model.backbone import Backbone
from fedproj.model.heads import ANCHOR_WIDTH
from fedproj.model.layout import Layout
from fedproj.settings import Settings
from fedproj.storage import write_json
from fedproj.tensors import StateDict, move_to_device

OLD_CLASS_COUNT, CLASS_COUNT = 20, 40


def write_random_backbone(architecture: str, directory: Path) -> str:
    """Write an untrained timm model as a weights directory."""
    model = timm.create_model(architecture)
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
    write_json(directory / "config.json", config)
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    return str(directory)


def create_random_weights(backbone: Backbone, settings: Settings) -> StateDict:
    """Return TPPR's learnt parts."""
    shapes = {
        "prompts": (backbone.depth, settings.prompts, backbone.width),
        "head.weight": (CLASS_COUNT, backbone.width),
        "mapper.weight": (ANCHOR_WIDTH, backbone.width),
        "mapper.bias": (ANCHOR_WIDTH,),
    }
    weights = {
        name: torch.randn(shape) * (1 if name == "prompts" else 0.01) for name, shape in shapes.items()
    }
    return move_to_device(weights, backbone.device)


def create_random_parcel(backbone: Backbone, settings: Settings) -> StateDict:
    """Return what TPPR's server sends for a task."""
    count, side = settings.replay_batch, settings.synthetic_size
    parcel = {
        "images": torch.randint(256, (count, 3, side, side), dtype=torch.uint8),
        "logits": torch.randn(count, OLD_CLASS_COUNT),
        "mapped": torch.randn(count, ANCHOR_WIDTH),
        "anchors": torch.randn(CLASS_COUNT - OLD_CLASS_COUNT, ANCHOR_WIDTH),
        "basis": torch.linalg.qr(torch.randn(backbone.depth, backbone.width, backbone.width // 4)).Q,
    }
    return move_to_device(parcel, backbone.device)


def create_random_site(backbone: Backbone, settings: Settings, parcel: StateDict, images: int) -> Any:
    """Return as much of a `Site` as a client uses to train."""
    request = Request(
        action="train",
        site="site",
        client="",
        settings=settings.to_table(),
        layout=Layout(),
        run=RunIdentity(id="", out=""),
        session_id="",
        step=1,
        checkpoint_step=0,
        task=Task(1, tuple(map(str, range(CLASS_COUNT))), OLD_CLASS_COUNT),
        round=1,
        has_parcel=bool(parcel),
    )
    held = ImageSet(
        _NoiseStore(backbone.image_size),
        [""] * images,
        torch.randint(OLD_CLASS_COUNT, CLASS_COUNT, (images,)),
    )
    return SimpleNamespace(
        name=request.site,
        request=request,
        backbone=backbone,
        state={"parcel": parcel},
        data=SimpleNamespace(manifest=SimpleNamespace(list_new_samples=list)),
        select_images=lambda samples: held,
    )


class _NoiseStore:
    def __init__(self, side: int) -> None:
        self._pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)

    def prefetch_images(self, keys: list[str]) -> None:
        pass

    def read_images(self, keys: list[str]) -> Any:
        return np.stack([self._pixels] * len(keys))
