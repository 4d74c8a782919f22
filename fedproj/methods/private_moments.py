"""The closed-form head under differential privacy: bounded sums, their noise, and a head that allows for it.

Features are centred and scaled to unit length, so one unit changes the class sums, and the upper triangle of
the Gram matrix with its diagonal divided by sqrt(2), by a bounded amount. docs/moments.md derives the rest.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedproj.methods.moments import denoise_covariance
from fedproj.tensors import StateDict

CENTRE_SHARE = 0.05
_COUNT_SHARE = 0.03
_SHRINKAGE, _MAX_GRAM_SHARE = 1.0, 0.4
_DIRECTION_SCALE = 0.95
_COUNT_SCALE = math.sqrt(1 - _DIRECTION_SCALE**2)


@dataclass(frozen=True)
class Deviations:
    """The deviation of the noise on each entry of a task's statistics. With `gram` 0, none is sent."""

    sums: float
    counts: float
    gram: float

    @classmethod
    def divide_budget(cls, deviation: float, image_count: int, width: int) -> "Deviations":
        """Divide a mechanism of `deviation`. The Gram matrix gets a share only if it can exceed its noise."""
        gram_share = min(_MAX_GRAM_SHARE, (image_count / deviation / math.sqrt(width) - 100) / 700)
        gram_share = gram_share if gram_share > 0.05 else 0
        gram = deviation / math.sqrt(2 * gram_share) if gram_share else 0
        return cls(
            deviation / math.sqrt(1 - _COUNT_SHARE - gram_share), deviation / math.sqrt(_COUNT_SHARE), gram
        )


def sum_directions(features: Tensor, weights: Tensor) -> StateDict:
    """Sum the unit-length features and the weights, as one vector whose sensitivity to a unit is 1."""
    vectors = F.pad(
        _DIRECTION_SCALE * F.normalize(features.double().nan_to_num(0, 0, 0), dim=1),
        (0, 1),
        value=_COUNT_SCALE,
    )
    return {"directions": weights @ vectors}


def estimate_centre(directions: Tensor, deviation: float) -> StateDict:
    """Return the mean of standardised features, and their typical distance from it, from a noisy sum."""
    width, count = len(directions) - 1, max(float(directions[-1]) / _COUNT_SCALE, 1)
    centre = directions[:-1] / _DIRECTION_SCALE / count
    error = width * (deviation / _DIRECTION_SCALE / count) ** 2
    centre = centre * max(0, 1 - error / float(centre.square().sum()))  # James and Stein's shrinkage
    centre = centre / max(1, float(centre.norm()))
    radius = (1 - centre.square().sum()).clamp(min=0.02).sqrt()
    return {"centre": centre * math.sqrt(width), "radius": radius[None] * math.sqrt(width)}


def sum_bounded_moments(
    features: Tensor, labels: Tensor, weights: Tensor, centre: Tensor, class_count: int
) -> StateDict:
    """Return a batch's class sums, counts and Gram matrix. The weights of one unit sum to at most 1."""
    directions = F.normalize(features.double().nan_to_num(0, 0, 0) - centre, dim=1)
    membership = F.one_hot(labels, class_count).T * weights
    gram = directions.T @ (directions * weights[:, None])
    gram.diagonal().div_(math.sqrt(2))
    return {"sums": membership @ directions, "counts": membership.sum(dim=1), "gram": gram}


def solve_private_head(statistics: StateDict) -> StateDict:
    """Return the linear head on the raw features.

    `statistics` has `centre`, `radius`, `sums`, `counts`, each class's `count_variance`, and, if any Gram
    matrix was released, `gram` with each class's `gram_counts` and its `gram_variance`.
    """
    counts, variance = statistics["counts"], statistics["count_variance"]
    spread = (counts.var(correction=0) - variance.mean()).clamp(min=0)  # of the true counts
    counts = counts.mean() + (counts - counts.mean()) * spread / (spread + variance)
    means = statistics["sums"] / counts.clamp(min=1)[:, None]
    means = means / means.norm(dim=1, keepdim=True).clamp(min=1)  # no mean of unit vectors is longer
    weight = centred = means - (mean := means.mean(dim=0))
    if "gram" in statistics:
        gram, count = statistics["gram"].clone(), float(statistics["gram_counts"].sum().clamp(min=1))
        gram.diagonal().mul_(math.sqrt(2))
        deviation = float(statistics["gram_variance"].sqrt()) / count
        class_means = means[: len(gram_counts := statistics["gram_counts"].clamp(min=0))]
        covariance = denoise_covariance((gram - class_means.T * gram_counts @ class_means) / count, deviation)
        covariance += _SHRINKAGE / len(gram) * torch.eye(len(gram))
        weight = torch.cholesky_solve(centred.T, torch.linalg.cholesky(covariance)).T
    bias = -(weight * (centred / 2 + mean)).sum(dim=1)
    weight = weight / statistics["radius"]
    return {"head.weight": weight.float(), "head.bias": (bias - weight @ statistics["centre"]).float()}
