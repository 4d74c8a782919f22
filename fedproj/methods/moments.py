"""A classifier solved in closed form from sums.

All arithmetic is float64. Features of width W consist of K blocks of the backbone's width D.
"""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from fedproj.tensors import StateDict

_MIN_SHRINKAGE, _NOISE_FLOOR = 0.005, 0.35
_ABSENT_LOGIT = -1e30
"""The logit of a class without images."""


@dataclass(frozen=True)
class Moments:
    """The Gram matrix F'F (W, W), and each class's sum of features (C, W) and count (C)."""

    gram: Tensor
    sums: Tensor
    counts: Tensor
    noise_variance: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.float64))
    """The variance of the privacy noise in each entry of `gram`."""

    @classmethod
    def create_empty(cls, class_count: int, width: int, device: torch.device | str = "cpu") -> Self:
        """Return the moments of no images."""
        shapes = (width, width), (class_count, width), (class_count,)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    def add_batch(self, features: Tensor, labels: Tensor) -> None:
        """Add a batch in place."""
        features = features.double()
        self.gram.addmm_(features.T, features)
        self.sums.index_add_(0, labels, features)
        self.counts.index_add_(0, labels, torch.ones_like(features[:, 0]))

    def __add__(self, other: "Moments") -> "Moments":
        """Join two sets of images. The first may know fewer classes."""
        sums, counts = other.sums.clone(), other.counts.clone()
        sums[: len(self.sums)] += self.sums
        counts[: len(self.counts)] += self.counts
        return Moments(self.gram + other.gram, sums, counts, self.noise_variance + other.noise_variance)

    @property
    def means(self) -> Tensor:
        """Each class's mean (C, W), or zeros where it has no images."""
        return self.sums / self.counts.clamp(min=1)[:, None]

    @property
    def covariance(self) -> Tensor:
        """The pooled within-class covariance (W, W), without what the noise can explain."""
        count = self.counts.sum().clamp(min=1)
        deviation = float(self.noise_variance.sqrt() / count)
        return denoise_covariance((self.gram - self.means.T @ self.sums) / count, deviation)

    def shrink_covariance(self, shrinkage: float) -> Tensor:
        """Shrink by `shrinkage` W / N, since an estimate's noise grows with that ratio, and a little more."""
        count = max(float(self.counts.sum()), 1)
        variance = (
            float((self.gram.trace() - (self.means * self.sums).sum()).clamp(min=0)) / count / len(self.gram)
        )
        ridge = (_MIN_SHRINKAGE + shrinkage * len(self.gram) / count) * max(variance, 1e-6)
        return self.covariance + ridge * torch.eye(len(self.gram), device=self.gram.device)


def denoise_covariance(matrix: Tensor, deviation: float) -> Tensor:
    """Estimate a covariance whose entries have noise of `deviation`.

    That noise has eigenvalues of up to 2 deviation sqrt(W). Half of that is subtracted from each eigenvalue,
    and those that do not exceed it get one common, small value.
    """
    if not deviation:
        return matrix
    level = deviation * len(matrix) ** 0.5
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    return eigenvectors * ((eigenvalues - level).clamp(min=0) + _NOISE_FLOOR * level) @ eigenvectors.T


def shrink_matrices(matrix: Tensor, shrinkage: float) -> Tensor:
    """Add a share of the mean diagonal to the diagonal, for each matrix of a stack."""
    level = matrix.diagonal(dim1=-2, dim2=-1).mean(dim=-1).clamp(min=1e-6)[..., None, None]
    return matrix + shrinkage * level * torch.eye(matrix.shape[-1], device=matrix.device)


def solve_discriminant(means: Tensor, covariance: Tensor, present: Tensor) -> StateDict:
    """Linear discriminant analysis with equal priors: w = covariance^-1 mean, b = -w . mean / 2."""
    centre = means[present].mean(dim=0) if present.any() else means[0]
    centred = (means - centre) * present[:, None]  # the same softmax, with far smaller logits
    weight = torch.cholesky_solve(centred.T, torch.linalg.cholesky(covariance)).T
    bias = -(weight * (centred / 2 + centre)).sum(dim=1)
    return {"head.weight": weight.float(), "head.bias": bias.where(present, _ABSENT_LOGIT).float()}


def solve_head(moments: Moments, shrinkage: float) -> StateDict:
    """Return the head for some moments."""
    return solve_discriminant(moments.means, moments.shrink_covariance(shrinkage), moments.counts > 0)


def pack_triangle(matrices: Tensor) -> Tensor:
    """Flatten symmetric matrices to half their size, for sending."""
    rows, columns = torch.triu_indices(*matrices.shape[-2:], device=matrices.device)
    return matrices[..., rows, columns]


def unpack_triangle(triangles: Tensor) -> Tensor:
    """Undo `pack_triangle`."""
    side = int((2 * triangles.shape[-1]) ** 0.5)
    rows, columns = torch.triu_indices(side, side, device=triangles.device)
    matrices = triangles.new_empty(*triangles.shape[:-1], side, side)
    matrices[..., rows, columns] = matrices[..., columns, rows] = triangles
    return matrices
