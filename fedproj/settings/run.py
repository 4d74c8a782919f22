"""The settings of a run as a whole."""

from typing import Literal, Self

from pydantic import model_validator

from fedproj.errors import FedprojError
from fedproj.settings.fields import AUTO, SettingGroup, Trait, auto_setting, setting


class RunSettings(SettingGroup):
    """The run"""

    strategy: str = setting("tppr", "The method: the name of a file under `strategies/`.", traits=Trait.FIXED)
    seed: int = setting(0, "The source of all randomness in learning.", ge=0, lt=2**32)
    out: str = auto_setting(
        "",
        "The output directory; by default the first free `runs/<strategy>[-n]`.",
        traits=Trait.PATH | Trait.INCIDENTAL | Trait.PER_RUN,
    )
    continue_from: str = setting(
        "",
        "A finished run whose model goes on to learn the classes that are new.",
        traits=Trait.PATH | Trait.PER_RUN,
    )
    accept_changes: bool = setting(
        False,
        "Resume without the images that have changed since the run began, or continue a run whose sites "
        "have lost their state.",
        traits=Trait.INCIDENTAL | Trait.PER_RUN,
    )
    clients: int = auto_setting(
        0,
        "How many sites there are; by default those present. `fedproj run` starts 2, or one for "
        "each site directory.",
        ge=0,
        le=10_000,
        traits=Trait.PER_RUN | Trait.WORKLOAD,
    )
    client_share: float = setting(1.0, "The share of the sites that train in each round.", gt=0, le=1)
    min_clients: int = auto_setting(
        0,
        "The fewest valid replies that an exchange needs; by default more than half of those asked.",
        ge=0,
        traits=Trait.INCIDENTAL,
    )
    timeout: float = setting(
        14_400.0, "Seconds that a site may take to reply.", gt=0, traits=Trait.INCIDENTAL
    )
    connect_timeout: float = setting(
        300.0, "Seconds to wait for the sites to connect.", gt=0, traits=Trait.INCIDENTAL
    )
    device: str = auto_setting(
        AUTO,
        "A torch device; by default CUDA where there is one, else the CPU.",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        traits=Trait.INCIDENTAL | Trait.PER_RUN,
    )
    precision: Literal["auto", "fp32", "bf16", "int8"] = auto_setting(
        AUTO,
        "By default bf16 where the chip has instructions for it. `int8` is bf16 with 8-bit products in "
        "training steps, on CPUs with VNNI; there it is the default for ViT-S and wider.",
    )

    def count_sampled_sites(self, site_count: int) -> int:
        """Count the sites that train in a round."""
        return max(1, round(self.client_share * site_count))

    @model_validator(mode="after")
    def _check_min_clients(self) -> Self:
        if 0 < self.clients < self.min_clients:
            raise FedprojError(f"min-clients={self.min_clients} is more than clients={self.clients}")
        return self
