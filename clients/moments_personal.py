"""A site that adapts the federation's closed-form head to itself. Nothing of that leaves it."""

import functools

import torch
from torch import Tensor

from clients import _statistics
from clients.moments import MomentsClient
from fedproj.methods.moments import unpack_triangle
from fedproj.methods.personal import PooledStatistics, Residuals, choose_blend, solve_personal_head
from fedproj.tensors import StateDict, add_prefix, get_part, move_to_device, strip_prefix


class PersonalMomentsClient(MomentsClient):
    """Keeps its images' residuals from task to task, and solves its own head after each."""

    @functools.cached_property
    def task_features(self) -> Residuals:
        """This task's features, before the pooled means are known."""
        width = self.backbone.get_feature_width(self.backbone.select_readout(self.settings.readout_layers))
        empty = torch.zeros(0, width, device=self.backbone.hardware.float64_device)
        return Residuals.from_batch(empty, empty[:, 0].long(), self.task.class_count)

    def sum_moments(self, received: StateDict, with_tokens: bool, deviations: dict[str, float]) -> StateDict:  # type: ignore[override]
        """Store the features too, which avoids a second pass over the images."""
        sums = _statistics.sum_moments(self, received, with_tokens, deviations, self._add_batch)
        self.state["fresh"] = add_prefix(str(self.site.request.checkpoint_step), vars(self.task_features))
        return sums

    def personal_model(self, received: StateDict) -> StateDict:
        encoder = {name: value for name, value in received.items() if get_part(name) != "pooled"}
        device, statistics = self.backbone.hardware.float64_device, strip_prefix("pooled", received)
        pooled = PooledStatistics(
            statistics["means"], statistics["counts"], unpack_triangle(statistics["covariance"])
        )
        if stored := strip_prefix(str(self.site.request.checkpoint_step), self.state.get("fresh")):
            self.task_features = Residuals(**move_to_device(stored, device))
        else:  # this site missed the sums
            for features, labels in self.trainer.iter_features(encoder, self.task_images):
                self._add_batch(features.to(device), labels.to(device))
        residuals = self.task_features.subtract_means(pooled.means.float())
        if stored := self.state.get("residuals"):
            residuals = Residuals(**move_to_device(stored, device)) + residuals
        self.state["residuals"] = vars(residuals)
        head = solve_personal_head(pooled, residuals, choose_blend(pooled, residuals))
        return encoder | move_to_device(head, self.backbone.device)

    def _add_batch(self, features: Tensor, labels: Tensor) -> None:
        self.task_features += Residuals.from_batch(features, labels, self.task.class_count)
