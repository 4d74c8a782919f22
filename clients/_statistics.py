"""The sums over a site's images that a closed-form head and the projection need. Each is a client action."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fedproj.data.images import ImageSet
from fedproj.federation.client import Client, summed
from fedproj.methods.drift import compute_drift_sums
from fedproj.methods.moments import Moments, pack_triangle
from fedproj.methods.noise_levels import get_token_deviation
from fedproj.methods.projection import compute_token_moments
from fedproj.tensors import StateDict, add_prefix, interpolate_weights, strip_prefix

SAMPLE_SIZE = 32


@summed
def survey_task(client: Client, received: StateDict, fractions: list[float], with_spread: bool) -> StateDict:
    """Count the task's images of each class, and measure the drifts and the spread if they are asked for."""
    counts = client.task_images.count_per_class(client.task.class_count)
    is_large = counts >= client.settings.min_class_images
    survey = {"counts": counts, "large_holders": is_large, "small_counts": counts * ~is_large}
    if with_spread:
        survey["spread"] = _measure_spread(client, strip_prefix("after", received))
    return survey | _measure_drifts(client, received, fractions) if fractions else survey


@summed
def sum_moments(
    client: Client,
    received: StateDict,
    with_tokens: bool,
    deviations: dict[str, float],
    observe_batch: Callable[[Tensor, Tensor], None] = lambda features, labels: None,
) -> StateDict:
    """Sum over the admitted images: the moments, and what it takes to fit the drift and to project."""
    before, after = strip_prefix("before", received), strip_prefix("after", received)
    images = client.task_images[received["admitted"].cpu()[client.task_images.labels]]
    backbone, device = client.backbone, client.backbone.hardware.float64_device
    moments = Moments.create_empty(client.task.class_count, backbone.get_feature_width(after), device)
    drift = compute_drift_sums(moments.sums[:0], moments.sums[:0], backbone.width) if before else {}
    tokens, trace = (_create_token_total(client), list[Tensor]()) if with_tokens else (torch.zeros(0), None)
    earlier_batches = client.trainer.iter_features(before, images)
    for batch in client.trainer.iter_features(after, images, trace):
        features, labels = (each.to(device) for each in batch)
        moments.add_batch(features, labels)
        observe_batch(features, labels)
        if trace:
            tokens += compute_token_moments(trace, after["prompts"]).to(device)
        if before:
            for name, value in compute_drift_sums(
                next(earlier_batches)[0].to(device), features, backbone.width
            ).items():
                drift[name] += value
    rows = received["admitted"].to(device)
    sums = {"gram": pack_triangle(moments.gram), "sums": moments.sums[rows], "counts": moments.counts[rows]}
    if deviation := deviations.get("exposed_sums"):
        counts = sums["counts"].cpu()
        is_exposed = (
            received["exposed"].cpu()[rows.cpu()] & (counts > 0) & (counts < client.settings.min_class_images)
        )
        noise = client.create_noise(received).draw_noise("exposed_sums", sums["sums"].shape)
        sums["sums"] = sums["sums"].cpu() + deviation * noise * (is_exposed / counts.clamp(min=1))[:, None]
    if before:
        sums |= add_prefix("drift", drift | {"change": pack_triangle(drift["change"])})
    return _add_noise(
        client, received, sums | ({"tokens": pack_triangle(tokens)} if with_tokens else {}), deviations
    )


@summed
def sum_token_moments(client: Client, received: StateDict) -> StateDict:
    """Sum the second moments of the task's tokens, from which the server finds the protected space."""
    total, trace = _create_token_total(client), list[Tensor]()
    for _ in client.trainer.iter_features(received, client.images, trace):
        total += compute_token_moments(trace, received["prompts"]).to(total.device)
    return _add_noise(client, received, {"tokens": pack_triangle(total)}, {})


def _add_noise(
    client: Client, received: StateDict, sums: StateDict, deviations: dict[str, float]
) -> StateDict:
    deviations = deviations | {
        "tokens": get_token_deviation(client.settings.statistics_noise, client.backbone.width)
    }
    noise = client.create_noise(received)
    return {name: noise.add_noise(name, value, deviations.get(name, 0)) for name, value in sums.items()}


def _draw_sample(client: Client) -> ImageSet:
    images = client.task_images
    return images[torch.randperm(len(images), generator=client.create_generator("survey"))[:SAMPLE_SIZE]]


def _measure_spread(client: Client, adapters: StateDict) -> Tensor:
    """Return a sample's sum of squared distances from its mean, and the degrees of freedom."""
    if len(sample := _draw_sample(client)) < 2:
        return torch.zeros(2)
    weights = adapters | client.backbone.select_readout(client.settings.readout_layers)
    features = torch.cat([each for each, _ in client.trainer.iter_features(weights, sample)]).cpu()
    return torch.tensor([float((features - features.mean(dim=0)).square().sum()), len(sample) - 1])


def _create_token_total(client: Client) -> Tensor:
    backbone = client.backbone
    shape = backbone.depth, backbone.width, backbone.width
    return torch.zeros(shape, dtype=torch.float64, device=backbone.hardware.float64_device)


def _measure_drifts(client: Client, received: StateDict, fractions: list[float]) -> StateDict:
    """Measure on a sample how far each fraction of the task's tuning moves the features.

    Only scalars are summed, so repeating this without a site reveals nothing of its features.
    """
    if not (images := client.task_images):
        return {"variance": torch.zeros(1), "drifts": torch.zeros(len(fractions))}
    sample = _draw_sample(client)
    old, new = strip_prefix("before", received), strip_prefix("after", received)

    def compute_whitened_features(fraction: float) -> Tensor:
        weights = client.backbone.select_readout(0) | interpolate_weights(old, new, fraction)
        return (
            torch.cat([each for each, _ in client.trainer.iter_features(weights, sample)])
            @ received["whitener"]
        )

    before, scale = compute_whitened_features(0), len(images) / len(sample)
    variance, drifts = (before - before.mean(dim=0)).square().sum(), list[Tensor]()
    for previous, fraction in itertools.pairwise([1.0, *fractions]):
        if drifts and drifts[-1] < client.settings.trust_region * variance:
            # Once a fraction is safe here, a smaller one matters only if it is not safe elsewhere.
            drifts.append(drifts[-1] * (fraction / previous) ** 2)
        else:
            drifts.append((compute_whitened_features(fraction) - before).square().sum())
    return {"variance": scale * variance[None], "drifts": scale * torch.stack(drifts)}
