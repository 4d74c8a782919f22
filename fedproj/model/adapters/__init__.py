"""The registry of adapters, and their application to a forward pass."""

import functools
from typing import TYPE_CHECKING

from fedproj.errors import FedprojError, format_names, suggest_choice
from fedproj.model.adapters.base import Adapter, ForwardPass
from fedproj.model.adapters.full import FullTuning
from fedproj.model.adapters.lora import LoRA
from fedproj.model.adapters.prompts import DeepPrompts, Gains, InputPrompts
from fedproj.model.heads import is_output_layer
from fedproj.plugins import get_search_path, list_plugins, load_plugin
from fedproj.tensors import StateDict, get_part, strip_prefix

if TYPE_CHECKING:
    from fedproj.model.backbone import Backbone

__all__ = ["Adapter", "ForwardPass"]

_BUILT_IN = {
    adapter.name: adapter
    for adapter in (
        DeepPrompts("prompts", "prompts"),
        InputPrompts("input-prompts", "input_prompts"),
        Gains("gains", "gains"),
        LoRA("lora", "lora"),
        FullTuning("full", "backbone"),
    )
}


def list_adapter_names() -> list[str]:
    """List the built-in adapters and the plug-ins in the app's `adapters/`."""
    plugins = list_plugins(get_search_path("adapters"))
    for name in plugins:
        if name in (*_BUILT_IN, "backbone", "readout", "none") or is_output_layer(name):
            raise FedprojError(
                f"adapters/ has {name!r}, a name that saved models use already: rename the file"
            )
    return [*_BUILT_IN, *plugins]


@functools.cache
def get_adapter(name: str) -> Adapter:
    """Return the adapter `name`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in (known_names := list_adapter_names()):
        raise FedprojError(f"adapter={name} is not valid: {suggest_choice(name, known_names)}")
    return load_plugin("adapters", name, Adapter)(name, name.replace("-", "_"))  # type: ignore[type-abstract]


def get_adapter_of_part(part: str) -> Adapter:
    """Return the adapter whose tensors are in `part`."""
    name = "full" if part == "backbone" else part.replace("_", "-")
    if (name not in _BUILT_IN and name not in list_adapter_names()) or get_adapter(name).part != part:
        raise FedprojError(
            f"the model has tensors named {part!r}, which belong to no head and no adapter. If they are a "
            f"plug-in's, run this in the app that has adapters/{part}.py"
        )
    return get_adapter(name)


def check_adapter_support(adapter: Adapter, backbone: "Backbone") -> None:
    """Refuse an `adapter` that does not fit `backbone`, and name those that do."""
    if not adapter.supports_backbone(backbone):
        fitting = [name for name in list_adapter_names() if get_adapter(name).supports_backbone(backbone)]
        raise FedprojError(
            f"adapter={adapter.name} does not fit backbone {backbone.name!r}, which takes "
            f"{format_names(fitting, limit=20)}. Frozen features, as in strategy=moments rounds=0, need none"
        )


@functools.lru_cache(maxsize=32)
def find_adapters(backbone: "Backbone", tensor_names: tuple[str, ...]) -> list[Adapter]:
    """Return the adapters of a model, in the order of their application. An unknown tensor is an error."""
    parts = sorted({*map(get_part, tensor_names)}, key=lambda part: (part != "backbone", part))
    adapters = [
        get_adapter_of_part(part) for part in parts if part != "readout" and not is_output_layer(part)
    ]
    known_names = {"readout.layers"}
    known_names |= {
        f"{part}.{name}" for part in filter(is_output_layer, parts) for name in ("weight", "bias")
    }
    for adapter in adapters:
        check_adapter_support(adapter, backbone)
        known_names |= {f"{adapter.part}.{name}".rstrip(".") for name in adapter.list_tensor_names(backbone)}
    if unknown_names := [name for name in tensor_names if name not in known_names]:
        raise FedprojError(
            f"backbone {backbone.name!r} has no use for the tensors {format_names(unknown_names)}"
        )
    return adapters


def prepare_forward_pass(backbone: "Backbone", weights: StateDict) -> ForwardPass:
    """Collect the changes that the adapters in `weights` make."""
    forward = ForwardPass(backbone.module)
    for adapter in find_adapters(backbone, tuple(weights)):
        adapter.modify_pass(backbone, forward, strip_prefix(adapter.part, weights))
    return forward
