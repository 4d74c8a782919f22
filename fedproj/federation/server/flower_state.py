"""The state that Flower's strategies keep between rounds, as tensors that a checkpoint can hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from flwr.serverapp import strategy as flower

from fedproj.federation.protocol.messages import encode_tensors
from fedproj.tensors import StateDict, add_prefix, strip_prefix

_MOMENTS = ("m_t", "v_t", "momentum_vector")


def restore_state(strategy: flower.Strategy, server_round: int, model: StateDict, memory: StateDict) -> None:
    """Give `strategy` the current `model`, and after a task's first round the state in `memory`."""
    for each in _unwrap_strategy(strategy):
        if isinstance(each, flower.FedAvgM):
            each.current_arrays = encode_tensors(model)
        elif isinstance(each, flower.FedAdam | flower.FedAdagrad | flower.FedYogi):
            each.current_arrays = {name: model[name].numpy() for name in sorted(model)}
        if server_round == 1:
            continue
        for moment in _MOMENTS:
            stored = strip_prefix(moment, memory)
            if (
                hasattr(each, moment)
                and stored
                and all(stored[name].shape == model[name].shape for name in model)
            ):
                arrays = {name: stored[name].numpy() for name in sorted(model)}
                setattr(each, moment, list(arrays.values()) if moment == "momentum_vector" else arrays)
        if hasattr(each, "clipping_norm") and "clipping_norm" in memory:
            each.clipping_norm = memory["clipping_norm"].item()


def store_state(strategy: flower.Strategy, model: StateDict, memory: StateDict) -> None:
    """Copy the moments and the adaptive clipping norm of `strategy` into `memory`."""
    for each in _unwrap_strategy(strategy):
        for moment in _MOMENTS:
            if values := getattr(each, moment, None):
                arrays = values if isinstance(values, dict) else dict(zip(sorted(model), values, strict=True))
                memory |= add_prefix(
                    moment, {name: torch.from_numpy(np.asarray(value)) for name, value in arrays.items()}
                )
        if hasattr(each, "clipping_norm"):
            memory["clipping_norm"] = torch.tensor(each.clipping_norm, dtype=torch.float64)


def _unwrap_strategy(strategy: Any) -> Iterator[Any]:
    """Flower's wrappers hold the wrapped strategy in the attribute `strategy`."""
    while isinstance(strategy, flower.Strategy):
        yield strategy
        strategy = getattr(strategy, "strategy", None)
