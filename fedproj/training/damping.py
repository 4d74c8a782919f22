"""How heads and the mapper are trained: by gradient steps that stay bounded.

With plain steps each row of a head stays a sum of its class's features, and so can be compared
with the rows of other tasks and sites. Adam's rescaling destroys that. But similar images, such as
scans or digits, share one strong direction in which a plain step of any useful size diverges.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedproj.model.heads import compute_logits
from fedproj.tensors import StateDict

DAMPING = 0.1
"""c: about the curvature of a softmax cross-entropy that is partly learnt."""


def damp_features(features: Tensor, lr: float) -> Tensor:
    """Return (c F F' / B + e / lr)^-1 F for features F (B, W) of mean squared length e.

    That is F times rate / e in weak directions, and about a Newton step in strong ones.
    """
    gram = features @ features.T / len(features)
    ridge = gram.trace() / lr * torch.eye(len(features), device=features.device)
    return torch.linalg.solve_ex(DAMPING * gram + ridge, features).result


def apply_damped_layer(weights: StateDict, features: Tensor, lr: float, part: str = "head") -> Tensor:
    """Apply a head or the mapper. Unless `lr` is 0, its gradient is that for damped features."""
    weight = weights[f"{part}.weight"]
    if not (lr and weight.requires_grad):
        return compute_logits(weights, features, part)
    carrier = F.linear(damp_features(features.detach(), lr), weight)
    detached = weights | {f"{part}.weight": weight.detach()}
    return compute_logits(detached, features, part) + (carrier - carrier.detach())
