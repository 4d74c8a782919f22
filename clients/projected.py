"""Prompt tuning that stays out of the space that earlier tasks use."""

from torch import Tensor

from clients import _projection, _statistics
from fedproj.federation.client import Batch, Client
from fedproj.tensors import StateDict


class ProjectedClient(Client):
    """Projects the gradient and, in variant II, the step."""

    constrain = _projection.project_step
    sum_token_moments = _statistics.sum_token_moments

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        return super().loss(_projection.project_gradient(self, weights), batch)
