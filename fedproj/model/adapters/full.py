"""Full fine-tuning: tensors that replace all of the backbone's own."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from fedproj.model.adapters.base import Adapter, ForwardPass
from fedproj.tensors import StateDict

if TYPE_CHECKING:
    from fedproj.model.backbone import Backbone


class FullTuning(Adapter):
    """Its tensors have the names of the module's state dict."""

    default_lr = 1e-4

    def list_tensor_names(self, backbone: "Backbone") -> list[str]:
        return list(backbone.module.state_dict())

    def create_tensors(
        self, backbone: "Backbone", settings: Mapping[str, Any], generator: torch.Generator
    ) -> StateDict:
        return backbone.load_trainable_weights(generator)

    def merge_weights(self, forward: ForwardPass, tensors: StateDict) -> StateDict:
        return tensors
