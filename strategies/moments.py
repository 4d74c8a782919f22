"""Moments, our own method: tuning within a trust region, and a closed-form head.

docs/moments.md derives it.
"""

from collections.abc import Mapping
from typing import Any

from fedproj.errors import FedprojError
from fedproj.events import logger
from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.methods.projection import compute_protected_basis
from fedproj.settings import Settings
from fedproj.settings.fields import MethodSettings
from fedproj.settings.methods import MomentsSettings, ProjectionSettings, SolvedHeadSettings
from fedproj.settings.privacy import NoiseSettings
from fedproj.tensors import StateDict
from strategies._private_head import add_private_task
from strategies._solved_head import SolvedHead


class MomentsStrategy(Strategy):
    """The head that is trained with the adapters only guides them. The solved head predicts."""

    client = "moments"
    supports_epsilon = True
    setting_groups = (SolvedHeadSettings, MomentsSettings, NoiseSettings)
    defaults = {"lr": 0.15, "head-lr": 30, "lr-schedule": "constant", "label-smoothing": 0.1}

    @classmethod
    def get_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        settings = Settings.from_table(given)
        return (
            cls.defaults
            | ({"adapter": "prompts,gains"} if settings.gain_lr else {})
            | ({"rounds": 0} if settings.epsilon else {})
        )

    @classmethod
    def get_setting_groups(cls, settings: Settings) -> tuple[type[MethodSettings], ...]:
        return cls.setting_groups + (ProjectionSettings,) * ("prompts" in settings.list_adapters())

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        if settings.epsilon and settings.rounds:
            raise FedprojError(
                f"under epsilon, {settings.strategy} keeps the features frozen: leave out "
                f"rounds={settings.rounds}"
            )
        parts = list_adapter_parts(settings) if settings.rounds else ()
        return Layout(
            shared=(*parts, "head") if parts else (),
            tuned_once=settings.tune == "first" or parts == ("gains",),
        )

    @classmethod
    def uses_backlog(cls, settings: Settings) -> bool:
        return True

    def migrate_memory(self) -> None:
        SolvedHead(self).add_missing_noise()

    def begin_task(self) -> None:
        super().begin_task()
        is_first = self.task.index == self.federation.state.run.first_task
        if is_first and self.settings.gain_lr and "gains" not in self.model:
            logger.warning(
                "gain-lr has no effect: only the rounds of a new run's first task can give a model gains"
            )
        if self.rounds() and "tokens" in self.memory:
            self.parcel["basis"] = compute_protected_basis(
                self.memory["tokens"], self.settings.projection_threshold
            )

    def rounds(self) -> int:
        is_tuned = self.model and not (self.task.index and self.layout(self.settings).tuned_once)
        return self.settings.rounds if is_tuned else 0

    def end_task(self) -> None:
        settings = self.settings
        if settings.epsilon:
            add_private_task(self)
            return
        will_project = "prompts" in self.model and settings.tune == "all" and settings.projection != "none"
        tokens = SolvedHead(self).add_task(
            has_trust_region=bool(settings.trust_region), with_tokens=will_project
        )
        if tokens is not None:
            self.memory["tokens"] = self.memory.get("tokens", 0) + tokens

    def final_weights(self, site: str | None) -> StateDict:
        return SolvedHead(self).get_model()
