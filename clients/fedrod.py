"""FedRoD's two losses and two predictors."""

import functools

from torch import Tensor

from fedproj.federation.client import Batch, Client
from fedproj.methods.losses import balance_logits
from fedproj.tensors import StateDict


class FedRoDClient(Client):
    """The generic model learns a balanced softmax. The personal head learns this site's skew."""

    @functools.cached_property
    def counts(self) -> Tensor:
        """This site's images of each class."""
        return self.images.count_per_class(self.task.class_count).to(self.backbone.device)

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        features = self.backbone.extract_features(weights, batch.images, training=True)
        generic = self.compute_logits(weights, features)
        personal = generic.detach() + self.compute_logits(weights, features.detach(), "own_head")
        balanced = balance_logits(generic, self.counts)
        return self.compute_cross_entropy(balanced, batch.labels) + self.compute_cross_entropy(
            personal, batch.labels
        )

    def personal_model(self, received: StateDict) -> StateDict:
        """Add the two heads, since their logits are added."""
        return received | {
            "head.weight": received["head.weight"] + self.assemble_weights(received)["own_head.weight"]
        }
