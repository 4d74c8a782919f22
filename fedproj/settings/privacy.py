"""The settings of the privacy mechanisms. docs/privacy.md describes what each protects against."""

from fedproj.settings.fields import MethodSettings, SettingGroup, auto_setting, setting


class PrivacySettings(SettingGroup):
    """Privacy"""

    secure_aggregation: bool = auto_setting(
        True, "Whether updates, losses and confusion counts reach the server only as secure sums."
    )
    min_class_images: int = auto_setting(
        5, "No image of a class with fewer new training images in the whole federation is trained on.", ge=1
    )
    epsilon: float = setting(
        0.0, "The differential-privacy budget of this run; 0 gives no guarantee.", ge=0, le=100
    )
    delta: float = setting(1e-5, "The delta that goes with `epsilon`.", ge=1e-12, le=0.01)
    clip_norm: float = setting(
        0.05, "With `epsilon`, the largest norm of one image's gradient in DP-SGD.", gt=0
    )
    withdraw: str = setting(
        "",
        "Sites that take no part, separated by commas. With `continue-from`, the model is rebuilt "
        "without them.",
    )

    def list_withdrawn_sites(self) -> list[str]:
        """Parse `withdraw`."""
        return sorted({name.strip() for name in self.withdraw.split(",")} - {""})


class NoiseSettings(MethodSettings):
    """Noise on statistics"""

    statistics_noise: float = auto_setting(
        0.1,
        "The standard deviation of the noise on each second moment, relative to one image's squared distance "
        "from the mean; 0 turns it off.",
        ge=0,
        le=100,
    )
