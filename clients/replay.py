"""TPPR's site: distillation from synthetic images, with projected prompt steps."""

from torch import Tensor

from clients import _distillation, _projection, _statistics
from fedproj.federation.client import Batch, Client
from fedproj.tensors import StateDict


class ReplayClient(Client):
    """With `solved-head` it also computes the sums of `moments`."""

    survey_task = _statistics.survey_task
    sum_moments = _statistics.sum_moments

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        return _distillation.compute_replay_loss(self, weights, batch, self.get_loss_weights)

    def get_loss_weights(self) -> tuple[float, float]:
        """Eq. 6, divided by its first weight so that a learning rate means the same in every task."""
        current, previous = _distillation.compute_loss_weights(self, self.task.new_class_count)
        return 1, previous / current

    def constrain(self, weights: StateDict) -> None:
        """Also freeze the old classes' rows of the head, which the frozen backbone keeps valid."""
        _projection.project_step(self, weights)
        if self.task.new_class_count > 1:
            old_rows = slice(self.task.old_class_count)
            weights["head.weight"][old_rows] = self.start["head.weight"][old_rows]
