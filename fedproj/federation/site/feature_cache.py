"""Test features that a site keeps from task to task, for as long as no tuning moves them."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedproj.data.images import ImageSet
from fedproj.model.backbone import INFERENCE_BATCH_SIZE
from fedproj.model.heads import drop_output_layers
from fedproj.tensors import StateDict, digest_tensors

if TYPE_CHECKING:
    from fedproj.federation.site.site import Site

_MAX_VALUE_COUNT = 2**26
"""256 MiB. More are computed each time, so that a site may still exceed memory."""


def load_test_features(
    site: "Site", weights: StateDict, test: ImageSet, compute_features: Callable[[ImageSet], Iterable[Tensor]]
) -> Iterable[Tensor]:
    """Return the test images' features in batches, computing only those of new classes."""
    request, width = site.request, site.backbone.get_feature_width(weights)
    if not 0 < len(test) * width <= _MAX_VALUE_COUNT:
        site.state.discard_item("test")
        return compute_features(test)
    prefix = f"{request.run.id} {len(site.data.manifest.test)}"
    digest = torch.tensor(list(digest_tensors(drop_output_layers(weights), prefix)))
    features, is_new = torch.empty(len(test), width), torch.ones(len(test), dtype=torch.bool)
    if (cached := site.state.get("test")) and cached["digest"].equal(digest):
        is_new = test.labels >= cached["classes"]
        features[~is_new] = cached["features"]
    if is_new.any():
        features[is_new] = torch.cat(list(compute_features(test[is_new]))).cpu()
    if request.is_last:
        site.state.discard_item("test")
    else:
        classes = torch.tensor(request.task.class_count)
        site.state["test"] = {"digest": digest, "classes": classes, "features": features}
    return (batch.to(site.backbone.device) for batch in features.split(INFERENCE_BATCH_SIZE))
