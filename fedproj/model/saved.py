"""A saved model for inference. It loads without Flower and without its strategy's code."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from fedproj.data.decoding import ImageInput, decode_image
from fedproj.data.decoding.raster import UnreadableImageError
from fedproj.data.parallel import map_in_threads
from fedproj.errors import FedprojError
from fedproj.model.adapters import find_adapters
from fedproj.model.backbone import INFERENCE_BATCH_SIZE, load_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.heads import compute_logits
from fedproj.model.spec import ModelSpec
from fedproj.tensors import load_tensors, move_to_device


class Prediction(NamedTuple):
    """A class's name, and the probability that the model gives it."""

    label: str
    confidence: float


class Classifier(nn.Module):
    """A saved model. It maps images from `preprocess` to one logit for each of `classes`."""

    def __init__(self, path: Path, device: str = "auto", backbone: str | None = None) -> None:
        super().__init__()
        weights, metadata = load_tensors(path)
        if "classes" not in metadata:
            raise FedprojError(f"{path} is not a model")
        self.spec = spec = ModelSpec.model_validate(metadata)
        hardware = choose_hardware(device, spec.precision)
        self.backbone = load_backbone(backbone or spec.backbone, spec.image_size, hardware)
        if self.backbone.fingerprint != spec.fingerprint:
            raise FedprojError(f"{path} was trained on other weights than {self.backbone.name!r} has")
        find_adapters(self.backbone, tuple(weights))
        self.classes, self.preprocessing = spec.classes, spec.preprocessing
        self.weights = move_to_device(weights, hardware.device)

    def preprocess(self, image: ImageInput) -> Tensor:
        """Decode a file or a Pillow image as training did, to bytes (3, S, S)."""
        pixels = decode_image(image, self.backbone.image_size, self.preprocessing)
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits (B, C) for images (B, 3, S, S), bytes or floats in [0, 1]."""
        features = self.backbone.extract_features(self.weights, self.backbone.normalize_images(images))
        return compute_logits(self.weights, features)

    def predict(self, images: Sequence[ImageInput]) -> Iterator[Prediction | UnreadableImageError]:
        """Label files or Pillow images, in order. One that cannot be read yields the error instead."""
        for start in range(0, len(images), INFERENCE_BATCH_SIZE):
            decoded = map_in_threads(self._try_preprocess, images[start : start + INFERENCE_BATCH_SIZE])
            predictions = self._predict_batch([each for each in decoded if isinstance(each, Tensor)])
            yield from (next(predictions) if isinstance(each, Tensor) else each for each in decoded)

    def _try_preprocess(self, image: ImageInput) -> Tensor | UnreadableImageError:
        try:
            return self.preprocess(image)
        except UnreadableImageError as error:
            return error

    @torch.no_grad()
    def _predict_batch(self, images: list[Tensor]) -> Iterator[Prediction]:
        logits = self(torch.stack(images))
        indices, confidences = logits.argmax(dim=1).tolist(), logits.softmax(dim=1).amax(dim=1).tolist()
        yield from map(Prediction, (self.classes[index] for index in indices), confidences)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to`, `cuda` and `cpu`. The backbone is shared with other models, so it is not moved."""
        device = fn(torch.empty(0, device=self.backbone.device)).device
        hardware = choose_hardware(str(device), self.spec.precision)
        if hardware != self.backbone.hardware:
            self.backbone = load_backbone(self.backbone.name, self.backbone.image_size, hardware)
            self.weights = move_to_device(self.weights, device)
        return self
