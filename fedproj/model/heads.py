"""Linear heads: `<name>head.weight` (C, W), with `<name>head.bias` (C) where there is one."""

import torch.nn.functional as F
from torch import Tensor

from fedproj.tensors import StateDict, get_part

ANCHOR_WIDTH = 512
"""The output width of the `mapper`, a linear map from features to label-text anchors."""


def is_head(name: str) -> bool:
    """Say whether the tensor or part `name` has one row for each class."""
    return get_part(name).endswith("head")


def is_output_layer(name: str) -> bool:
    """Say whether the tensor or part `name` is applied to the features, and so does not affect them."""
    return is_head(name) or get_part(name) == "mapper"


def compute_logits(weights: StateDict, features: Tensor, head: str = "head") -> Tensor:
    """Apply the part `head` to features (B, W)."""
    return F.linear(features, weights[f"{head}.weight"], weights.get(f"{head}.bias"))


def expand_heads(weights: StateDict, class_count: int) -> StateDict:
    """Append rows of zeros to every head, up to `class_count` rows."""
    return {
        name: F.pad(value, (0, 0, 0, class_count - len(value))) if is_head(name) else value
        for name, value in weights.items()
    }


def drop_output_layers(weights: StateDict) -> StateDict:
    """Return the tensors that the features depend on."""
    return {name: value for name, value in weights.items() if not is_output_layer(name)}
