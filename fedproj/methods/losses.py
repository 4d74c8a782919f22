"""TPPR's losses, by the equation numbers of its supplementary material, and the balancing of heads."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedproj.tensors import StateDict
from fedproj.training.damping import apply_damped_layer


class Outputs(NamedTuple):
    """A model's logits (B, C), and its features mapped to the anchors' space (B, 512)."""

    logits: Tensor
    mapped: Tensor | None

    @classmethod
    def from_features(cls, weights: StateDict, features: Tensor, head_lr: float = 0) -> "Outputs":
        """Apply the head, and the mapper W of Eq. 2 if there is one."""
        mapped = (
            apply_damped_layer(weights, features, head_lr, "mapper") if "mapper.weight" in weights else None
        )
        return cls(apply_damped_layer(weights, features, head_lr), mapped)

    def select_rows(self, index: Tensor | slice) -> "Outputs":
        """Keep some of the images."""
        return Outputs(self.logits[index], None if self.mapped is None else self.mapped[index])


def compute_bounding_loss(mapped: Tensor, anchors: Tensor, radius: float) -> Tensor:
    """Eq. 2 and 11: max(0, |z_y - W(f)|^2 - r), with the square averaged over the dimensions."""
    return ((anchors - mapped).square().mean(dim=1) - radius).relu().mean()


def compute_divergence(student: Tensor, teacher: Tensor, temperature: float = 1) -> Tensor:
    """KL(teacher || student) for each row of logits, times T^2 so that its gradient keeps its size."""
    log_student, log_teacher = (F.log_softmax(each / temperature, dim=1) for each in (student, teacher))
    return (log_teacher.exp() * (log_teacher - log_student)).sum(dim=1) * temperature**2


def compute_distillation_loss(student: Outputs, teacher: Outputs, temperature: float) -> Tensor:
    """Eq. 4 and 9: KL on the logits of the teacher's classes, plus MSE on the mapped features."""
    known = student.logits[:, : teacher.logits.shape[1]]
    loss = compute_divergence(known, teacher.logits, temperature).mean()
    if student.mapped is not None and teacher.mapped is not None:
        loss = loss + F.mse_loss(student.mapped, teacher.mapped)
    return loss


def compute_adaptive_weights(
    old_class_count: int, class_count: int, current: float, previous: float
) -> tuple[float, float]:
    """Eq. 6: the weights in Eq. 5, where `class_count` is |Y^t| and `old_class_count` is |Y^(1:t-1)|."""
    kappa, delta = math.log2(class_count / 2 + 1), math.sqrt(old_class_count / class_count)
    return (1 + 1 / kappa) / delta * current, kappa * delta * previous


def compute_label_loss(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Eq. 8: the teacher's cross-entropy on the intended labels.

    At temperature 1 it is satisfied by images that barely resemble their class.
    """
    return F.cross_entropy(logits / temperature, labels) * temperature


def compute_adversarial_loss(student: Tensor, teacher: Tensor, *, where_agreed: bool = False) -> Tensor:
    """Eq. 10: minus the KL, on the images that teacher and student label differently."""
    counted = (student.argmax(dim=1) == teacher.argmax(dim=1)) == where_agreed
    return -(compute_divergence(student, teacher) * counted).mean()


def balance_logits(logits: Tensor, counts: Tensor) -> Tensor:
    """Add log class counts, so that a site's skew is not learnt into the head (Ren et al. 2020)."""
    return logits + torch.log(counts.clamp(min=1e-6))


def equalize_row_norms(head: Tensor, old_class_count: int) -> Tensor:
    """Give every row (C, W) the mean length of the first `old_class_count`, or of all if those are untrained.

    Distillation keeps a task's new rows short, so without this the first task's logits would dominate.
    """
    lengths = head.norm(dim=1)
    return (
        F.normalize(head, dim=1)
        * (lengths[:old_class_count] if lengths[:old_class_count].any() else lengths).mean()
    )
