"""The noisy sums of a closed-form head under `epsilon`. Each is a client action."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fedproj.federation.client import Client, privately_summed
from fedproj.methods.moments import pack_triangle
from fedproj.methods.private_moments import sum_bounded_moments, sum_directions
from fedproj.tensors import StateDict, filter_by_prefix


@privately_summed
def sum_private_directions(
    client: Client, received: StateDict, deviation: float
) -> tuple[StateDict, dict[str, float]]:
    """Sum the directions of the task's features, from which the server finds their centre."""
    return _sum_batches(client, received, lambda features, _, weights: sum_directions(features, weights)), {
        "directions": deviation
    }


@privately_summed
def sum_private_moments(
    client: Client, received: StateDict, deviations: dict[str, float], first_class: int
) -> tuple[StateDict, dict[str, float]]:
    """Sum the bounded moments of the task's images, for the classes from `first_class` on."""
    centre, class_count = received["centre"].cpu(), client.task.class_count
    total = _sum_batches(
        client, received, functools.partial(sum_bounded_moments, centre=centre, class_count=class_count)
    )
    sums = {"sums": total["sums"][first_class:], "counts": total["counts"][first_class:]}
    return sums | ({"gram": pack_triangle(total["gram"])} if deviations["gram"] else {}), deviations


def _sum_batches(
    client: Client, received: StateDict, sum_batch: Callable[[Tensor, Tensor, Tensor], StateDict]
) -> StateDict:
    readout, images = filter_by_prefix(received, ["readout"]), client.task_images
    weights, start = client.site.private_releases.get_unit_weights(images), 0
    total = sum_batch(
        torch.zeros(0, client.backbone.get_feature_width(readout)), images.labels[:0], weights[:0]
    )
    for features, labels in client.trainer.iter_features(readout, images):
        for name, value in sum_batch(
            features.cpu(), labels.cpu(), weights[start : (start := start + len(labels))]
        ).items():
            total[name] += value
    return total
