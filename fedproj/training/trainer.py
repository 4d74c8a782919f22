"""The one training loop, for sites and for the server's student alike."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fedproj.data.images import Batch, ImageSet
from fedproj.model.adapters import get_adapter
from fedproj.model.backbone import INFERENCE_BATCH_SIZE, Backbone, is_batch_statistic
from fedproj.model.heads import ANCHOR_WIDTH, is_head
from fedproj.settings import Settings
from fedproj.tensors import StateDict, filter_by_prefix, get_part
from fedproj.training.augmentation import augment_pixels
from fedproj.training.damping import DAMPING
from fedproj.training.private_steps import PrivateSteps


class Trainer:
    """Trains weights around one backbone, with the optimisers and batches that the settings describe."""

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self._backbone, self._settings = backbone, settings
        adapters = [*map(get_adapter, settings.list_adapters())]
        self._lr_ratios = {each.part: each.default_lr / adapters[0].default_lr for each in adapters}

    def fit_parts[Item](
        self,
        weights: StateDict,
        parts: Collection[str],
        batches: Iterable[Item],
        compute_loss: Callable[[StateDict, Item], Tensor],
        constrain: Callable[[StateDict], None] = lambda weights: None,
        round_number: int = 0,
    ) -> tuple[StateDict, float]:
        """Train `parts` of a copy of `weights`, one step a batch. Return the copy and the mean loss.

        `constrain` may edit the weights in place after each step. `round_number` counts from 1 and selects
        the point of the learning-rate schedule; 0 gives the full rates.
        """
        weights = weights | {name: value.clone() for name, value in filter_by_prefix(weights, parts).items()}
        parameters = enable_gradients(filter_by_prefix(weights, parts))
        optimizers, losses = self._create_optimizers(parameters, self._get_lr_factor(round_number)), []
        for batch in batches:
            loss = compute_loss(weights, batch)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                constrain(weights)
            losses.append(loss.detach())  # read once at the end, so that no step waits for a GPU
        mean_loss = float(torch.stack(losses).mean()) if losses else 0.0
        return {name: value.detach() for name, value in weights.items()}, mean_loss

    def fit_privately(
        self,
        weights: StateDict,
        units: Sequence[ImageSet],
        compute_loss: Callable[[StateDict, Batch], Tensor],
        steps: PrivateSteps,
        round_number: int,
    ) -> StateDict:
        """Train a copy of all `weights` by DP-SGD on `units`, each an image or a group of images."""
        weights, generator = {name: value.clone() for name, value in weights.items()}, torch.Generator()
        generator.seed()
        parameters = enable_gradients(weights)
        optimizers = self._create_optimizers(parameters, self._get_lr_factor(round_number))
        for _ in range(steps.step_count):
            batches = (next(self.iter_batches(image, 1, generator)) for image in steps.sample_images(units))
            steps.set_gradients([*parameters.values()], (compute_loss(weights, batch) for batch in batches))
            for optimizer in optimizers:
                optimizer.step()
        return {name: value.detach() for name, value in weights.items()}

    def iter_batches(self, images: ImageSet, epoch_count: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield shuffled training batches: normalised, augmented and on the device."""
        for _ in range(epoch_count):
            for batch in images.iter_batches(self._settings.batch_size, generator):
                pixels = self._backbone.normalize_images(batch.images)
                labels = batch.labels.to(self._backbone.device, non_blocking=True)
                yield Batch(augment_pixels(pixels, self._settings.augment, generator), labels)

    @torch.no_grad()
    def iter_features(
        self, weights: StateDict, images: ImageSet, trace: list[Tensor] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield features and labels batch by batch. `trace` holds the tokens of the latest batch."""
        backbone = self._backbone
        for batch in images.iter_batches(INFERENCE_BATCH_SIZE):
            if trace is not None:
                trace.clear()
            features = backbone.extract_features(weights, backbone.normalize_images(batch.images), trace)
            yield features, batch.labels.to(backbone.device)

    def _get_lr_factor(self, round_number: int) -> float:
        if self._settings.lr_schedule == "constant" or round_number < 1:
            return 1
        return (1 + math.cos(math.pi * (round_number - 1) / self._settings.rounds)) / 2

    def _create_optimizers(self, parameters: StateDict, factor: float) -> list[torch.optim.Optimizer]:
        by_part = defaultdict(list)
        for name, value in parameters.items():
            by_part[get_part(name)].append(value)
        return [self._create_optimizer(part, values, factor) for part, values in by_part.items()]

    def _create_optimizer(self, part: str, parameters: list[Tensor], factor: float) -> torch.optim.Optimizer:
        settings = self._settings
        if settings.head_lr and is_head(part):  # `apply_damped_layer` puts the rate in the gradients
            return torch.optim.SGD(parameters, factor)
        if settings.head_lr and part == "mapper":
            curvature = 2 * max(settings.bounding_weight, 1) / ANCHOR_WIDTH  # of TPPR's Eq. 3 and 9
            return torch.optim.SGD(parameters, factor * DAMPING / curvature)
        if settings.gain_lr and part == "gains":
            return torch.optim.Adam(parameters, factor * settings.gain_lr, fused=True)
        lr = factor * settings.lr * self._lr_ratios.get(part, 1)
        if settings.optimizer == "adam":
            return torch.optim.Adam(parameters, lr, weight_decay=settings.weight_decay, fused=True)
        return torch.optim.SGD(parameters, lr, settings.momentum, weight_decay=settings.weight_decay)


get_trainer = functools.lru_cache(maxsize=2)(Trainer)
"""The worker's trainer for a backbone and settings."""


def enable_gradients(weights: StateDict) -> StateDict:
    """Make the learnable tensors of `weights` require gradients, and return them."""
    return {name: value.requires_grad_() for name, value in weights.items() if not is_batch_statistic(name)}
