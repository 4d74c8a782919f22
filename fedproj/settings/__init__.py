"""Every setting, defined once with its type, default, range and help. Importing this must stay fast."""

import dataclasses
from typing import Self

from pydantic import ConfigDict, model_validator

from fedproj.data.options import SplitOptions
from fedproj.errors import FedprojError
from fedproj.privacy.accounting import Budget
from fedproj.settings import methods
from fedproj.settings.data import DataSettings
from fedproj.settings.fields import AUTO, Trait, setting
from fedproj.settings.model import AdapterSettings, ModelSettings
from fedproj.settings.privacy import NoiseSettings, PrivacySettings
from fedproj.settings.run import RunSettings
from fedproj.settings.training import AggregationSettings, OptimizerSettings, TrainingSettings

__all__ = ["AUTO", "Settings", "Trait", "setting"]


class Settings(
    methods.PersonalEpochSettings,
    methods.MetaLearningSettings,
    methods.PromptGenerationSettings,
    methods.MomentsSettings,
    methods.SolvedHeadSettings,
    methods.TpprSettings,
    methods.ReplaySettings,
    methods.AnchorSettings,
    methods.ProjectionSettings,
    NoiseSettings,
    PrivacySettings,
    AggregationSettings,
    OptimizerSettings,
    TrainingSettings,
    AdapterSettings,
    ModelSettings,
    DataSettings,
    RunSettings,
):
    """All built-in settings. A strategy adds its own in a subclass."""

    model_config = ConfigDict(extra="allow")  # for the settings of plug-in adapters

    def get_split_options(self, fold_index: int = 0) -> SplitOptions:
        """Return the settings that say how images become training and test images."""
        names = {field.name for field in dataclasses.fields(SplitOptions)}
        return SplitOptions(**self.model_dump(include=names), fold_index=fold_index)

    @property
    def has_class_file(self) -> bool:
        """Whether `class-order` is a file."""
        return self.class_order not in ("shuffled", "sorted")

    def get_budget(self) -> Budget:
        """Return the differential-privacy budget. The classes in a `class-order` file are public."""
        return Budget(self.epsilon, self.delta, self.has_class_file)

    @model_validator(mode="after")
    def _check_folds(self) -> Self:
        if self.folds and self.continue_from:
            raise FedprojError("folds cannot be combined with continue-from, whose model has seen the images")
        return self
