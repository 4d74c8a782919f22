"""DP-SGD (Abadi et al. 2016) through Opacus: Poisson sampling, per-unit clipping and Gaussian noise."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedproj.data.images import ImageSet
from fedproj.privacy.noise import draw_gaussian


@dataclass(frozen=True)
class PrivateSteps:
    """The parameters of a round's steps. None of them depends on the exact data."""

    sample_rate: float
    step_count: int
    noise_multiplier: float
    clip_norm: float
    expected_batch_size: int

    def sample_images(self, units: Sequence[ImageSet]) -> list[ImageSet]:
        """Draw each unit with probability `sample_rate`, and one image of it. The draws must stay secret."""
        generator = secrets.SystemRandom()
        drawn = (unit for unit in units if generator.random() < self.sample_rate)
        return [unit[(row := generator.randrange(len(unit))) : row + 1] for unit in drawn]

    def set_gradients(self, parameters: list[Tensor], losses: Iterable[Tensor]) -> None:
        """Set the gradients of `parameters` to the noisy mean of the clipped gradients of `losses`."""
        from opacus.optimizers import DPOptimizer  # slow to import

        optimizer = DPOptimizer(
            torch.optim.SGD(parameters),
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=self.clip_norm,
            expected_batch_size=self.expected_batch_size,
        )
        tensors: list[Any] = parameters
        for loss in losses:
            for parameter, gradient in zip(
                tensors, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True
            ):
                parameter.grad_sample = gradient.nan_to_num(0, 0, 0)[None]
            optimizer.clip_and_accumulate()
        for parameter in tensors:  # Opacus draws its noise from a generator that is not cryptographic
            noise = (self.noise_multiplier * self.clip_norm * draw_gaussian(parameter.shape)).to(parameter)
            total = noise if parameter.summed_grad is None else parameter.summed_grad + noise
            parameter.grad, parameter.grad_sample = total / self.expected_batch_size, None
