"""The parts of a method's model, the side that keeps each, and their initial values."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from pydantic import BaseModel

from fedproj.model.adapters import check_adapter_support, get_adapter, get_adapter_of_part
from fedproj.model.backbone import Backbone
from fedproj.model.heads import ANCHOR_WIDTH, is_head, is_output_layer
from fedproj.tensors import StateDict, add_prefix, create_generator


class ModelOptions(Protocol):
    """What a layout reads of the settings."""

    @property
    def head(self) -> str: ...

    def list_adapters(self) -> list[str]: ...


class Layout(BaseModel, frozen=True):
    """Shared parts are exchanged. Personal parts stay on each site's disk. Everything else is frozen.

    A part is that of an adapter, `mapper`, or a name that ends in `head`.
    """

    shared: tuple[str, ...] = ()
    personal: tuple[str, ...] = ()
    tuned_once: bool = False
    """Whether only the first task has rounds, so that the features are constant after it."""

    @property
    def parts(self) -> tuple[str, ...]:
        """All parts that are trained."""
        return self.shared + self.personal

    @property
    def adapter_parts(self) -> list[str]:
        """The parts that the features depend on."""
        return [part for part in self.parts if not is_output_layer(part)]

    @property
    def has_constant_features(self) -> bool:
        """Whether an image has the same features after every task."""
        return self.tuned_once or not self.adapter_parts

    @classmethod
    def with_head(cls, settings: ModelOptions, *shared: str) -> "Layout":
        """Share the parts `shared`, and the head too unless the `head` setting makes it personal."""
        if settings.head == "personal":
            return cls(shared=shared, personal=("head",))
        return cls(shared=(*shared, "head"))


def list_adapter_parts(settings: ModelOptions) -> tuple[str, ...]:
    """List the parts that the `adapter` setting selects."""
    return tuple(get_adapter(name).part for name in settings.list_adapters())


def create_initial_weights(parts: Iterable[str], backbone: Backbone, table: Mapping[str, Any]) -> StateDict:
    """Create `parts` from the settings in `table` alone, so that all processes agree. Heads have no rows."""
    weights: StateDict = {}
    for part in parts:
        if part == "mapper":
            weights["mapper.weight"] = torch.zeros(ANCHOR_WIDTH, backbone.width)
            weights["mapper.bias"] = torch.zeros(ANCHOR_WIDTH)
        elif is_head(part):
            weights[f"{part}.weight"] = torch.zeros(0, backbone.width)
        else:
            check_adapter_support(adapter := get_adapter_of_part(part), backbone)
            generator = create_generator(table["seed"], "initial", part)
            weights |= add_prefix(part, adapter.create_tensors(backbone, table, generator))
    return weights
