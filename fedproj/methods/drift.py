"""Carrying old sums through the change that new prompts make to the features.

Each block of the features drifts by its own affine map, fitted on the new task's images under the
old prompts (F0) and the new ones (F1). One map for all blocks would have K times the unknowns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedproj.methods.moments import Moments
from fedproj.tensors import StateDict


def compute_drift_sums(before: Tensor, after: Tensor, width: int) -> StateDict:
    """Return a batch's sum of F0 (K, D), and F0'C and C'C (K, D, D) for the change C = F1 - F0."""
    old, change = (
        each.double().unflatten(1, (-1, width)).transpose(0, 1) for each in (before, after - before)
    )
    return {"sum": old.sum(dim=1), "cross": old.mT @ change, "change": change.mT @ change}


@dataclass(frozen=True)
class Drift:
    """F1 = F0 M + offset + noise, with M and the noise's covariance as blocks (K, D, D)."""

    matrix: Tensor
    offset: Tensor
    noise: Tensor

    @classmethod
    def fit_to_sums(cls, sums: StateDict, after: Moments, ridge: float) -> "Drift":
        """Regress F1 - F0 on F0. The ridge pulls M to the identity, and the offset is free.

        With noisy sums, only the directions in which F0 varies more than the noise does are regressed on.
        """
        blocks, width = sums["sum"].shape
        count, cross, change = after.counts.sum(), sums["cross"], sums["change"]
        mean = sums["sum"][:, None] / count
        shift = after.sums.sum(dim=0).view(blocks, 1, width) / count - mean
        gram_after = after.gram.view(blocks, width, blocks, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        # Second moments about the means, of F0 with itself, F0 with the change, and the change with itself.
        xx = (gram_after - cross - cross.mT - change) / count - mean.mT @ mean
        xy = cross / count - mean.mT @ shift
        yy = change / count - shift.mT @ shift
        eigenvalues, eigenvectors = torch.linalg.eigh(xx)
        is_signal = eigenvalues > 2 * (after.noise_variance * width).sqrt() / count
        level = ridge * eigenvalues.mean(dim=1, keepdim=True).clamp(min=1e-6)
        slope = eigenvectors * (is_signal / (eigenvalues.abs() + level))[:, None] @ eigenvectors.mT @ xy
        noise = yy - slope.mT @ xy - xy.mT @ slope + slope.mT @ xx @ slope
        return cls(slope + torch.eye(width), (shift - mean @ slope).flatten(), noise)

    def transform_moments(self, old: Moments) -> Moments:
        """Return the moments that the old images would have under the new prompts.

        What the map fails to explain joins the covariance, so the head leans less on those directions.
        """
        matrix, count = torch.block_diag(*self.matrix), old.counts.sum()
        sums = old.sums @ matrix
        mixed = torch.outer(sums.sum(dim=0), self.offset)
        spread = torch.outer(self.offset, self.offset) + torch.block_diag(*self.noise)
        gram = matrix.T @ old.gram @ matrix + mixed + mixed.T + count * spread
        return Moments(gram, sums + torch.outer(old.counts, self.offset), old.counts, old.noise_variance)


def compute_whitener(covariance: Tensor) -> Tensor:
    """Return A with A A' = covariance^-1, so that |x A| is the Mahalanobis length of x."""
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    root: Tensor = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False)
    return root.T
