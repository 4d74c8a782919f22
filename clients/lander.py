"""LANDER's and TARGET's site: distillation with every weight trained, the head's old rows too."""

from torch import Tensor

from clients import _distillation
from fedproj.federation.client import Batch, Client
from fedproj.tensors import StateDict


class LanderClient(Client):
    """Nothing is projected or frozen."""

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        return _distillation.compute_replay_loss(self, weights, batch, self.get_loss_weights)

    def get_loss_weights(self) -> tuple[float, float]:
        """Eq. 6 as in LANDER's code, which counts all classes so far."""
        return _distillation.compute_loss_weights(self, self.task.class_count)
