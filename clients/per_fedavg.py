"""Per-FedAvg in its first-order form."""

import torch
from torch import Tensor

from fedproj.federation.client import Batch, Client
from fedproj.model.heads import is_head
from fedproj.tensors import StateDict
from fedproj.training.trainer import enable_gradients


class PerFedAvgClient(Client):
    """Trains w to lower f(w - alpha grad f(w)), with each f on its own half of a batch."""

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        half = (len(batch.labels) + 1) // 2  # an odd image serves on both sides
        support, query = (
            Batch(*(each[:half] for each in batch)),
            Batch(*(each[-half:] for each in batch)),
        )
        return super().loss(self.adapt_weights(weights, support), query)

    def adapt_weights(self, weights: StateDict, batch: Batch) -> StateDict:
        """Take one gradient step. The gradient is a constant, which drops the Hessian term."""
        trained = enable_gradients(weights)
        gradients = torch.autograd.grad(super().loss(weights, batch), list(trained.values()))
        head_lr = 1 if self.settings.head_lr else self.settings.adapt_lr
        return weights | {
            name: value - (head_lr if is_head(name) else self.settings.adapt_lr) * gradient
            for (name, value), gradient in zip(trained.items(), gradients, strict=True)
        }

    def personal_model(self, received: StateDict) -> StateDict:
        """Take that same step on one batch of this site's images."""
        if not self.images:
            return received
        return self.adapt_weights(received, next(self.trainer.iter_batches(self.images, 1, self.stream)))
