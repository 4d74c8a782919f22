"""LoRA (Hu et al. 2022): the weight W (O, I) of each linear layer acts as W + B A, with alpha = rank."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedproj.model.adapters.base import Adapter, ForwardPass
from fedproj.tensors import StateDict

if TYPE_CHECKING:
    from fedproj.model.backbone import Backbone


class LoRA(Adapter):
    """Its tensors are `<name of W>.A` (rank, I) and `<name of W>.B` (O, rank)."""

    default_lr = 1e-3
    setting_keys = ("lora-rank",)

    def list_tensor_names(self, backbone: "Backbone") -> list[str]:
        return [f"{name}.{factor}" for name in _list_linear_weights(backbone) for factor in "AB"]

    def create_tensors(
        self, backbone: "Backbone", settings: Mapping[str, Any], generator: torch.Generator
    ) -> StateDict:
        tensors, rank = {}, settings["lora-rank"]
        for name in _list_linear_weights(backbone):
            output_width, input_width = backbone.module.get_parameter(name).shape
            tensors[f"{name}.A"] = (
                2 * torch.rand(rank, input_width, generator=generator) - 1
            ) / input_width**0.5
            tensors[f"{name}.B"] = torch.zeros(output_width, rank)
        return tensors

    def merge_weights(self, forward: ForwardPass, tensors: StateDict) -> StateDict:
        return {name: forward.get_weight(name) + b @ a for name, (a, b) in _pair_factors(tensors).items()}

    def modify_pass(self, backbone: "Backbone", forward: ForwardPass, tensors: StateDict) -> None:
        """Add x A' B' to a layer's output, which needs no gradient of W. Merge where no layer is called."""
        for name, (a, b) in _pair_factors(tensors).items():
            if (layer := name.removesuffix(".weight")) in backbone.called_layers:
                forward.hooks.append((layer, functools.partial(_add_update, a, b)))
            else:
                forward.weights |= self.merge_weights(forward, {f"{name}.A": a, f"{name}.B": b})


def _list_linear_weights(backbone: "Backbone") -> list[str]:
    """Multi-head attention modules hold their input projection as a bare parameter."""
    projections = [name for name, _ in backbone.module.named_parameters() if name.endswith(".in_proj_weight")]
    return [*(f"{layer}.weight" for layer in backbone.linear_layers), *projections]


def _pair_factors(tensors: StateDict) -> dict[str, tuple[Tensor, Tensor]]:
    return {name[:-2]: (a, tensors[f"{name[:-2]}.B"]) for name, a in tensors.items() if name.endswith(".A")}


def _add_update(a: Tensor, b: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    reduced = F.linear(inputs[0], a.to(inputs[0].dtype)).flatten(0, -2)
    return torch.addmm(output.flatten(0, -2), reduced, b.to(reduced.dtype).T).view(output.shape)
