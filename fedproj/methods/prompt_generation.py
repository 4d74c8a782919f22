"""pFedPG's generator: a site's prompts (P, D) from a shared basis and that site's descriptor."""

import torch
from torch import Tensor

from fedproj.tensors import StateDict

INNER_WIDTH = 512


def create_generator_weights(kind: str, basis: Tensor, generator: torch.Generator) -> StateDict:
    """Return the basis and a generator's weights. At first every site gets nearly the basis."""
    width = basis.shape[1]
    inputs = {
        "attention": ("query", "key", "value"),
        "mlp": ("hidden",),
        "adain": ("hidden",),
        "basis": (),
    }
    outputs = {
        "attention": ("output",),
        "mlp": ("output",),
        "adain": ("scale", "shift"),
        "basis": (),
    }
    weights = {"basis": basis}
    for name in inputs[kind]:
        weights[name] = torch.randn(width, INNER_WIDTH, generator=generator) / width**0.5
    for name in outputs[kind]:
        weights[name] = 0.01 * torch.randn(INNER_WIDTH, width, generator=generator) / INNER_WIDTH**0.5
    return weights


def generate_prompts(kind: str, weights: StateDict, descriptor: Tensor) -> Tensor:
    """Return P_n. For `attention`: P_base + softmax((d W_Q)(P_base W_K)' / sqrt(l)) (P_base W_V) W_O."""
    basis = weights["basis"]
    if kind == "basis":
        return basis
    if kind == "attention":
        scores = (descriptor @ weights["query"]) @ (basis @ weights["key"]).T / INNER_WIDTH**0.5
        return basis + scores.softmax(dim=1) @ (basis @ weights["value"]) @ weights["output"]
    hidden = (descriptor @ weights["hidden"]).relu()
    if kind == "mlp":
        return basis + hidden @ weights["output"]
    # AdaIN: the descriptor sets each channel's mean and deviation over the prompts.
    style, mean = hidden.mean(dim=0), basis.mean(dim=0)
    return (basis - mean) * (1 + style @ weights["scale"]) + mean + style @ weights["shift"]


def compute_surrogate_loss(generated: Tensor, trained: Tensor) -> Tensor:
    """Return a loss whose gradient at P_n is *sent minus trained*, so descent nears the optimum."""
    return (generated - trained).square().sum() / 2
