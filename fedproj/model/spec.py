"""The header of a saved model, and the writing of its file."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from fedproj.data.options import VERSION_1_PREPROCESSING, Preprocessing
from fedproj.model.adapters import find_adapters
from fedproj.model.backbone import Backbone
from fedproj.tensors import StateDict, save_tensors


class ModelSpec(BaseModel, frozen=True):
    """All that it takes, with the tensors, to rebuild a classifier."""

    strategy: str
    classes: list[str]
    backbone: str
    fingerprint: str
    image_size: int
    mean: list[float]
    std: list[float]
    precision: str
    preprocessing: Preprocessing = VERSION_1_PREPROCESSING
    adapters: list[str] = []
    """Empty before format 4. The tensors' names determine it."""


def save_model(
    path: Path,
    weights: StateDict,
    backbone: Backbone,
    *,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    strategy: str,
    precision: str,
) -> None:
    """Write the learnt `weights` with their `ModelSpec`."""
    spec = ModelSpec(
        strategy=strategy,
        classes=list(classes),
        backbone=backbone.name,
        fingerprint=backbone.fingerprint,
        image_size=backbone.image_size,
        mean=backbone.mean,
        std=backbone.std,
        precision=precision,
        preprocessing=preprocessing,
        adapters=[adapter.name for adapter in find_adapters(backbone, tuple(weights))],
    )
    save_tensors(path, weights, spec.model_dump(mode="json"))
