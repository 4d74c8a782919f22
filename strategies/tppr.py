"""TPPR (Ke et al., ICCV 2025): deep prompts, synthetic replay and projected gradients.

For each task, the server trains a generator against the last task's model, builds the projections
from its images, and broadcasts both. Rounds of local tuning and prompt aggregation follow.
"""

import torch
from torch import Tensor

from fedproj.errors import FedprojError
from fedproj.federation.strategy import Layout
from fedproj.methods.losses import equalize_row_norms
from fedproj.methods.projection import compute_protected_basis, compute_token_moments
from fedproj.model.backbone import INFERENCE_BATCH_SIZE
from fedproj.settings import Settings
from fedproj.settings.fields import MethodSettings
from fedproj.settings.methods import ProjectionSettings, SolvedHeadSettings, TpprSettings
from fedproj.settings.privacy import NoiseSettings
from fedproj.tensors import StateDict, move_to_device
from strategies._replay import ReplayStrategy
from strategies._solved_head import SolvedHead


class TPPR(ReplayStrategy):
    """Adds projection and dual-level prompt replay to data-free replay."""

    setting_groups = (*ReplayStrategy.setting_groups, ProjectionSettings, TpprSettings)

    @classmethod
    def get_setting_groups(cls, settings: Settings) -> tuple[type[MethodSettings], ...]:
        return cls.setting_groups + (SolvedHeadSettings, NoiseSettings) * settings.solved_head

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        if "prompts" not in settings.list_adapters():
            raise FedprojError(
                "TPPR projects and replays prompts, so it needs adapter=prompts or "
                f"adapter=prompts,{settings.adapter}"
            )
        return super().layout(settings)

    @classmethod
    def uses_backlog(cls, settings: Settings) -> bool:
        return settings.solved_head

    def migrate_memory(self) -> None:
        SolvedHead(self).add_missing_noise()

    def begin_task(self) -> None:
        self.memory["task_prompts"] = self.model["prompts"]
        if not self.task.is_revisit:
            super().begin_task()

    def rounds(self) -> int:
        """Without a new class, new images only join the sums of the solved head."""
        return 0 if self.task.is_revisit else super().rounds()

    def needs_images(self) -> bool:
        return self.settings.distillation or self.settings.projection != "none"

    def use_images(self, synthetic: StateDict) -> None:
        super().use_images(synthetic)
        if self.settings.projection != "none":
            self.parcel["basis"] = self.build_projections(synthetic["images"])

    @torch.no_grad()
    def build_projections(self, images: Tensor) -> Tensor:
        """Section C: the space of s = e + p for synthetic tokens e, accumulated over tasks."""
        weights = move_to_device(self.model, self.backbone.device)
        for batch in images.split(INFERENCE_BATCH_SIZE):
            trace: list[Tensor] = []
            self.backbone.extract_features(weights, self.backbone.normalize_images(batch), trace)
            moments = compute_token_moments(trace, weights["prompts"]).cpu()
            self.memory["tokens"] = self.memory.get("tokens", 0) + moments
        return compute_protected_basis(self.memory["tokens"], self.settings.projection_threshold)

    def refine(self, aggregated: StateDict) -> StateDict:
        """Prompt replay within a task: a moving average over rounds."""
        prompts = aggregated["prompts"].lerp(self.model["prompts"], self.settings.round_replay)
        return aggregated | {"prompts": prompts}

    def end_task(self) -> None:
        if self.task.old_class_count:
            # Prompt replay between tasks: a moving average over tasks.
            previous_prompts = self.memory["task_prompts"]
            self.model["prompts"] = self.model["prompts"].lerp(previous_prompts, self.settings.task_replay)
        if self.settings.balance:
            self.model["head.weight"] = equalize_row_norms(
                self.model["head.weight"], self.task.old_class_count
            )
        if self.settings.solved_head:
            SolvedHead(self).add_task()

    def final_weights(self, site: str | None) -> StateDict:
        return SolvedHead(self).get_model() if self.settings.solved_head else self.model
