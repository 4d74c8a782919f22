"""The settings of local training and of aggregation."""

from typing import Literal

from fedproj.settings.fields import SettingGroup, Trait, auto_setting, setting


class TrainingSettings(SettingGroup):
    """Training"""

    rounds: int = auto_setting(4, "Rounds in each task.", ge=0, le=100_000, traits=Trait.WORKLOAD)
    local_epochs: int = auto_setting(
        1, "Passes over a site's images in each round.", ge=1, le=10_000, traits=Trait.WORKLOAD
    )
    local_steps: int = setting(
        0,
        "The most steps that a site takes in one call of `fit`, on images drawn anew each time; 0 sets "
        "no limit.",
        ge=0,
        traits=Trait.WORKLOAD,
    )
    batch_size: int = auto_setting(16, "The most images in a step.", ge=1, le=65_536)
    head_lr: float = auto_setting(
        120.0,
        "The rate of the head's damped steps, relative to a feature's squared length. With 0 the "
        "head is trained like the other weights.",
        ge=0,
    )
    lr_schedule: Literal["constant", "cosine"] = auto_setting(
        "cosine", "How the rates change over a task's rounds."
    )
    label_smoothing: float = auto_setting(
        0.0, "The share of each label spread over the task's classes.", ge=0, lt=1
    )
    augment: Literal["none", "flip", "crop", "crop-flip"] = auto_setting(
        "none", "Random mirroring and shifts of training images."
    )


class OptimizerSettings(SettingGroup):
    """The optimiser of the adapters, and of the head if `head-lr=0`"""

    optimizer: Literal["adam", "sgd"] = auto_setting("adam", "It is created anew in each round.")
    lr: float = auto_setting(
        0.3,
        "The learning rate of the first adapter; by default that adapter's own. The rates of further "
        "adapters keep their default ratio to it.",
        gt=0,
    )
    momentum: float = auto_setting(0.0, "SGD's momentum.", ge=0, lt=1)
    weight_decay: float = auto_setting(0.0, "The optimiser's weight decay.", ge=0)


class AggregationSettings(SettingGroup):
    """Aggregation, for strategies that average"""

    aggregation: Literal[
        "mean",
        "fedadagrad",
        "fedadam",
        "fedavgm",
        "fedmedian",
        "fedtrimmedavg",
        "fedyogi",
        "krum",
        "multikrum",
    ] = setting("mean", "The mean weighted by images, or one of Flower's rules.")
    aggregation_options: str = setting("", "Arguments of Flower's rule, such as `eta=0.1,tau=0.001`.")
