"""The interface of an adapter: a small set of tensors that changes what a frozen backbone computes."""

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from fedproj.tensors import StateDict

if TYPE_CHECKING:
    from fedproj.model.backbone import Backbone

type ForwardHook = Callable[[nn.Module, tuple[Any, ...], Tensor], Tensor]


@dataclass
class ForwardPass:
    """The changes that adapters make to one call of `backbone.module`."""

    module: nn.Module
    weights: StateDict = field(default_factory=dict)
    """Replacements of the module's parameters, by name."""
    hooks: list[tuple[str, ForwardHook]] = field(default_factory=list)
    """Forward hooks, each with the name of its submodule."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of a plain ViT."""

    def get_weight(self, name: str) -> Tensor:
        """Return the parameter `name`, as the adapters so far have left it."""
        return self.weights[name] if name in self.weights else self.module.get_parameter(name)


class Adapter(abc.ABC):
    """Implement `create_tensors`, `list_tensor_names`, and either `merge_weights` or `modify_pass`.

    Tensor names are relative to the adapter's part. An adapter with one tensor may give it the empty name.
    """

    default_lr: ClassVar[float] = 1e-3
    setting_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that it uses."""

    def __init__(self, name: str, part: str) -> None:
        self.name, self.part = name, part

    def supports_backbone(self, backbone: "Backbone") -> bool:
        """Say whether it can adapt `backbone`."""
        return bool(self.list_tensor_names(backbone))

    @abc.abstractmethod
    def list_tensor_names(self, backbone: "Backbone") -> Collection[str]:
        """List the names that its tensors can have. Any other name in its part is an error."""

    @abc.abstractmethod
    def create_tensors(
        self, backbone: "Backbone", settings: Mapping[str, Any], generator: torch.Generator
    ) -> StateDict:
        """Return its initial fp32 tensors, on the CPU. `settings` holds the run's settings by key."""

    def merge_weights(self, forward: ForwardPass, tensors: StateDict) -> StateDict:
        """Return the parameters that give the plain module the effect of `tensors`, if possible."""
        raise NotImplementedError(f"adapter {self.name!r} cannot be merged into the backbone's weights")

    def modify_pass(self, backbone: "Backbone", forward: ForwardPass, tensors: StateDict) -> None:
        """Apply `tensors` to one forward pass, differentiably."""
        forward.weights |= self.merge_weights(forward, tensors)
