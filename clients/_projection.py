"""Prompt gradient projection at a site. The protected space (L, D, K) is `basis` in the task's parcel."""

from fedproj.federation.client import Client
from fedproj.methods.projection import attach_gradient_projection, project_change
from fedproj.tensors import StateDict


def project_gradient(client: Client, weights: StateDict) -> StateDict:
    """Return the same weights, with the prompts' gradient projected."""
    if (basis := client.parcel.get("basis")) is None:
        return weights
    return weights | {"prompts": attach_gradient_projection(weights["prompts"], basis)}


def project_step(client: Client, weights: StateDict) -> None:
    """In variant II, project the step too, since Adam's scaling and weight decay undo the projection."""
    if (basis := client.parcel.get("basis")) is not None and client.settings.projection == "II":
        start = client.start["prompts"]
        weights["prompts"].copy_(start + project_change(weights["prompts"] - start, basis))
