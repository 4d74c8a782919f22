"""The settings of the backbone, the adapters and the head."""

from typing import Literal

from fedproj.settings.fields import MethodSettings, SettingGroup, Trait, auto_setting

BACKBONE_SCHEMES = ("hf-hub:", "open-clip:")


class ModelSettings(SettingGroup):
    """Model"""

    backbone: str = auto_setting(
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "A timm name, `open-clip:MODEL/TAG`, `hf-hub:OWNER/NAME`, a directory in timm's or open_clip's "
        "format, or `resnet18-scratch`.",
        min_length=1,
        traits=Trait.PATH | Trait.WORKLOAD,
    )
    image_size: int = auto_setting(
        0,
        "The side of the input in pixels; by default 112 for the default backbone, else the backbone's own.",
        ge=0,
        le=1024,
        traits=Trait.FIXED | Trait.WORKLOAD,
    )
    adapter: str = auto_setting(
        "prompts",
        "What is tuned: `prompts`, `input-prompts`, `gains`, `lora`, `full` or a plug-in's name, several of "
        "them separated by commas, or `none`.",
        min_length=1,
        traits=Trait.FIXED,
    )
    head: Literal["shared", "personal"] = auto_setting(
        "shared",
        "Whether the classifier is averaged or stays at each site, for the baselines that have both forms.",
        traits=Trait.FIXED,
    )

    def list_adapters(self) -> list[str]:
        """Parse `adapter`."""
        names = dict.fromkeys(name.strip() for name in self.adapter.split(","))
        return [name for name in names if name != "none"]


class AdapterSettings(MethodSettings):
    """Adapters"""

    prompts: int = auto_setting(8, "Prompts in each prompted layer.", ge=1, le=1000, traits=Trait.FIXED)
    lora_rank: int = auto_setting(8, "The rank of each LoRA update.", ge=1, le=1024, traits=Trait.FIXED)
    gain_lr: float = auto_setting(
        0.0,
        "Adam's rate for the gains, such as 0.01; with 0 it follows `lr`. Above 0 it also adds `gains` to "
        "the default adapters of `moments`.",
        ge=0,
    )
