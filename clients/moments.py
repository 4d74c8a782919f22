"""A site's part in `moments`: projected tuning, and the sums that follow a task's rounds."""

from torch import Tensor

from clients import _private_statistics, _projection, _statistics
from fedproj.federation.client import Batch, Client
from fedproj.tensors import StateDict


class MomentsClient(Client):
    """Its sums leave the site only under masks."""

    constrain = _projection.project_step
    survey_task = _statistics.survey_task
    sum_moments = _statistics.sum_moments
    sum_private_directions = _private_statistics.sum_private_directions
    sum_private_moments = _private_statistics.sum_private_moments

    def update(self, weights: StateDict) -> tuple[StateDict, float]:
        """No projection protects old classes from the gains, so only the first task tunes them."""
        return self.fit(
            weights, [part for part in self.layout.parts if part != "gains" or not self.task.old_class_count]
        )

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        return super().loss(_projection.project_gradient(self, weights), batch)
