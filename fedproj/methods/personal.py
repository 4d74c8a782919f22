"""A site's own head: the federation's discriminant, moved toward the site's images and class counts.

    mean_c  = federation's mean_c + n_c / (n_c + pooling) * (the site's mean residual of class c)
    logit_c = discriminant_c / temperature + log(n_c + pseudocount)

The three numbers are chosen by leave-one-out log loss on the site's training images.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedproj.methods.drift import compute_whitener
from fedproj.methods.moments import solve_discriminant
from fedproj.tensors import StateDict

SAMPLE_PER_CLASS = 64
_POOLINGS = (1e9, 100, 30, 10, 3, 1)
_TEMPERATURES = tuple(2 ** (step / 2) for step in range(15))
_PSEUDOCOUNTS = (1e4, 30, 3, 1, 0.3, 0.1, 0.03)
_MAX_SCORE_COUNT = 400_000


class Blend(NamedTuple):
    """How far a site's head departs from the federation's."""

    pooling: float = _POOLINGS[0]
    temperature: float = 1
    pseudocount: float = _PSEUDOCOUNTS[0]


@dataclass(frozen=True)
class PooledStatistics:
    """The federation's class means (C, W) and counts (C), and its shrunk covariance (W, W)."""

    means: Tensor
    counts: Tensor
    covariance: Tensor


@dataclass(frozen=True)
class Residuals:
    """A site's features minus their classes' pooled means: sums and counts, and a sample.

    Later prompts move a class as a whole far more than its images within it. So residuals stay
    valid from task to task, and the old images are never needed again.
    """

    sums: Tensor
    counts: Tensor
    sample: Tensor
    labels: Tensor

    @classmethod
    def from_batch(cls, residuals: Tensor, labels: Tensor, class_count: int) -> "Residuals":
        """Summarise a batch."""
        sums = residuals.new_zeros(class_count, residuals.shape[1]).index_add(0, labels, residuals)
        return cls(sums, torch.bincount(labels, minlength=class_count), residuals, labels)

    def __add__(self, other: "Residuals") -> "Residuals":
        """Join two sets, keeping each class's first images. The first may know fewer classes."""
        added_count = len(other.counts) - len(self.counts)
        counts = F.pad(self.counts, (0, added_count))
        rank = (other.labels[:, None] == other.labels).tril(-1).sum(dim=1) + counts[other.labels]
        kept = rank < SAMPLE_PER_CLASS
        return Residuals(
            F.pad(self.sums, (0, 0, 0, added_count)) + other.sums,
            counts + other.counts,
            torch.cat([self.sample, other.sample[kept]]),
            torch.cat([self.labels, other.labels[kept]]),
        )

    def subtract_means(self, means: Tensor) -> "Residuals":
        """Subtract each class's mean (C, W)."""
        sums, sample = self.sums - self.counts[:, None] * means, self.sample - means[self.labels]
        return Residuals(sums, self.counts, sample, self.labels)

    def compute_shifts(self, pooling: float) -> Tensor:
        """Return how far each class's mean moves toward the site's own."""
        return self.sums / (self.counts + pooling)[:, None]


def solve_personal_head(pooled: PooledStatistics, local: Residuals, blend: Blend) -> StateDict:
    """Return the linear head for a blend."""
    head = solve_discriminant(
        pooled.means + local.compute_shifts(blend.pooling), pooled.covariance, pooled.counts > 0
    )
    prior = (local.counts + blend.pseudocount).log()
    return {
        "head.weight": head["head.weight"] / blend.temperature,
        "head.bias": head["head.bias"] / blend.temperature + prior,
    }


def choose_blend(pooled: PooledStatistics, local: Residuals) -> Blend:
    """Return the blend with the lowest leave-one-out log loss."""
    usable = (pooled.counts[local.labels] > 1).nonzero()[:, 0]
    if not len(usable):
        return Blend()
    rows = usable[:: max(1, len(usable) * len(local.counts) // _MAX_SCORE_COUNT)]
    local = Residuals(local.sums, local.counts, local.sample[rows], local.labels[rows])
    weights = local.counts[local.labels] / torch.bincount(local.labels)[local.labels]
    other_counts = local.counts - F.one_hot(local.labels, len(local.counts))
    whitener, losses = compute_whitener(pooled.covariance), {}
    for pooling in _POOLINGS:
        scores = compute_held_out_scores(pooled, local, pooling, whitener).float()
        for temperature, pseudocount in itertools.product(_TEMPERATURES, _PSEUDOCOUNTS):
            logits = scores / temperature + (other_counts + pseudocount).log()
            loss = F.cross_entropy(logits, local.labels, reduction="none") @ weights
            losses[Blend(pooling, temperature, pseudocount)] = float(loss)
    return min(losses, key=losses.__getitem__)


def compute_held_out_scores(
    pooled: PooledStatistics, local: Residuals, pooling: float, whitener: Tensor
) -> Tensor:
    """Return -d^2 / 2 (S, C) from each sampled image to each mean, as if the image were in no sum.

    It is taken out of its class's pooled mean and the site's, and out of the covariance by
    Sherman and Morrison's formula. Without that, every image would look easy.
    """
    labels, residuals = local.labels, local.sample.double() @ whitener
    centres, shifts = pooled.means @ whitener, local.compute_shifts(pooling).double() @ whitener
    points, means = centres[labels] + residuals, centres + shifts
    pooled_counts, local_counts = pooled.counts[labels, None], local.counts[labels, None]
    mean_change = residuals / (pooled_counts - 1)  # the pooled mean moves away from the image by this
    other_residuals = shifts[labels] * (local_counts + pooling) - residuals + (local_counts - 1) * mean_change
    to_own_mean = residuals + mean_change - other_residuals / (local_counts - 1 + pooling)

    squares = torch.cdist(points, means).square()
    projections = (residuals * points).sum(dim=1, keepdim=True) - residuals @ means.T
    squares.scatter_(1, labels[:, None], to_own_mean.square().sum(dim=1, keepdim=True))
    projections.scatter_(1, labels[:, None], (residuals * to_own_mean).sum(dim=1, keepdim=True))
    share = pooled_counts / (pooled_counts - 1) / pooled.counts.sum()
    leverage = (share * residuals.square().sum(dim=1, keepdim=True)).clamp(max=0.99)
    distances = squares + share / (1 - leverage) * projections.square()
    return (-distances / 2).where(pooled.counts > 0, -torch.inf)
