"""PGP (Qiao et al., ICLR 2024), federated: prompt gradients projected away from real images' tokens."""

from fedproj.federation.strategy import Layout, Strategy
from fedproj.methods.moments import unpack_triangle
from fedproj.methods.projection import compute_protected_basis
from fedproj.settings import Settings
from fedproj.settings.methods import ProjectionSettings
from fedproj.settings.privacy import NoiseSettings
from fedproj.tensors import filter_by_prefix


class PGP(Strategy):
    """After each task, the protected space grows by what that task's tokens need. There is no replay."""

    client = "projected"
    setting_groups = (ProjectionSettings, NoiseSettings)
    defaults = {"projection": "I", "projection-threshold": 0.5}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout.with_head(settings, "prompts")

    def begin_task(self) -> None:
        super().begin_task()
        if self.settings.projection != "none":
            self.parcel = filter_by_prefix(self.memory, ["basis"])

    def end_task(self) -> None:
        total = self.sum_over_sites("sum_token_moments", filter_by_prefix(self.model, ["prompts"]))
        self.memory["basis"] = compute_protected_basis(
            unpack_triangle(total["tokens"]), self.settings.projection_threshold, self.memory.get("basis")
        )
