"""The loss of a site that learns a new task while it distils the old ones from synthetic images (TPPR, B.1).

The teacher's outputs are in the parcel with the images, so a site never runs the teacher.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from clients._projection import project_gradient
from fedproj.federation.client import Batch, Client
from fedproj.methods import losses
from fedproj.methods.losses import Outputs
from fedproj.tensors import StateDict

TEMPERATURE = 2
_MASKED_LOGIT = -1e4


def compute_replay_loss(
    client: Client, weights: StateDict, batch: Batch, get_loss_weights: Callable[[], tuple[float, float]]
) -> Tensor:
    """Eq. 5."""
    backbone, settings = client.backbone, client.settings
    if not (client.task.old_class_count and settings.distillation):
        features = backbone.extract_features(project_gradient(client, weights), batch.images, training=True)
        return _compute_current_loss(
            client, Outputs.from_features(weights, features, settings.head_lr), batch.labels
        )
    rows = torch.randperm(len(client.parcel["images"]), generator=client.stream)
    rows = rows[: settings.replay_batch].to(backbone.device, non_blocking=True)
    real, synthetic = _compute_outputs(
        client, weights, batch.images, backbone.normalize_images(client.parcel["images"][rows])
    )
    current_weight, previous_weight = get_loss_weights()
    distillation = losses.compute_distillation_loss(
        synthetic, _get_teacher_outputs(client, rows), TEMPERATURE
    )
    return current_weight * _compute_current_loss(client, real, batch.labels) + previous_weight * distillation


def compute_loss_weights(client: Client, class_count: int) -> tuple[float, float]:
    """Eq. 6 for a task of `class_count` classes, or the base weights without `adaptive-weights`."""
    settings = client.settings
    base = settings.current_weight, settings.previous_weight
    return (
        losses.compute_adaptive_weights(client.task.old_class_count, class_count, *base)
        if settings.adaptive_weights
        else base
    )


def _compute_current_loss(client: Client, outputs: Outputs, labels: Tensor) -> Tensor:
    """Eq. 3."""
    loss = client.compute_cross_entropy(outputs.logits, labels)
    if outputs.mapped is None:
        return loss
    anchors, settings = client.parcel["anchors"][labels - client.task.old_class_count], client.settings
    return loss + settings.bounding_weight * losses.compute_bounding_loss(
        outputs.mapped, anchors, settings.bounding_radius
    )


def _compute_outputs(client: Client, weights: StateDict, real: Tensor, synthetic: Tensor) -> list[Outputs]:
    """Run both batches: in one pass, unless their gradients or batch statistics must stay separate."""
    backbone, projected = client.backbone, project_gradient(client, weights)
    if ("basis" in client.parcel and client.settings.projection == "I") or backbone.batch_norms:
        first = backbone.extract_features(projected, real, training=True)
        second = backbone.extract_features(weights, synthetic, training=True)
    else:
        both = backbone.extract_features(projected, torch.cat([real, synthetic]), training=True)
        first, second = both[: len(real)], both[len(real) :]
    return [Outputs.from_features(weights, each, client.settings.head_lr) for each in (first, second)]


def _get_teacher_outputs(client: Client, rows: Tensor) -> Outputs:
    """Return the targets of Eq. 4. The teacher gives the new classes no probability."""
    outputs = Outputs(client.parcel["logits"], client.parcel.get("mapped")).select_rows(rows)
    padding = client.task.new_class_count if client.settings.distil_new_logits else 0
    return outputs._replace(logits=F.pad(outputs.logits, (0, padding), value=_MASKED_LOGIT))
