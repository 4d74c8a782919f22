"""The settings of the built-in methods. A strategy names the groups that it uses in `setting_groups`."""

from typing import Literal

from fedproj.settings.fields import MethodSettings, Trait, auto_setting, setting


class ProjectionSettings(MethodSettings):
    """Projection"""

    projection: Literal["none", "I", "II"] = auto_setting(
        "II",
        "Project the new task's gradient (I), or the whole gradient and the step (II), as in TPPR's Table 3.",
    )
    projection_threshold: float = auto_setting(
        0.9, "The share of the old tokens' energy that is protected.", gt=0, lt=1
    )


class AnchorSettings(MethodSettings):
    """Label-text anchors"""

    label_texts: str = setting(
        "", "A CSV file of `name,text` rows for classes whose names mean nothing to CLIP.", traits=Trait.PATH
    )
    clip_dir: str = setting(
        "",
        "A directory with CLIP's `open_clip_model.safetensors`, for a server without the hub.",
        traits=Trait.PATH,
    )
    bounding_weight: float = auto_setting(
        5.0, "The weight of the bounding loss in Eq. 3 and 12; 0 turns it off.", ge=0
    )
    bounding_radius: float = setting(0.015, "r in Eq. 2.", ge=0)


class ReplaySettings(MethodSettings):
    """Synthesis and distillation"""

    distillation: bool = setting(True, "Whether sites distil on synthetic images (Eq. 4).")
    distil_new_logits: bool = auto_setting(
        True, "Whether distillation also pushes the new classes' logits down on synthetic images."
    )
    current_weight: float = auto_setting(0.2, "The base weight of the new task's loss in Eq. 6.", gt=0)
    previous_weight: float = auto_setting(0.005, "The base weight of distillation in Eq. 6.", gt=0)
    adaptive_weights: bool = auto_setting(True, "Whether Eq. 6 scales the two base weights.")
    replay_batch: int = auto_setting(8, "Synthetic images in each of a site's steps.", ge=1)
    synthetic_per_class: int = auto_setting(2, "Synthetic images of each old class.", ge=1, le=10_000)
    synthetic_size: int = auto_setting(32, "Their side in pixels.", ge=8, le=512, multiple_of=4)
    synthesis_batch: int = auto_setting(16, "Images that the generator is trained on at once.", ge=2)
    synthesis_steps: int = auto_setting(15, "Generator steps for each batch.", ge=1)
    synthesis_warmup: int = auto_setting(0, "Batches that are discarded first.", ge=0)
    synthesis_temperature: float = auto_setting(
        10.0, "The teacher's logits are divided by this in Eq. 8.", gt=0
    )
    generator_channels: int = auto_setting(16, "The width of the generator's last stage.", ge=1, le=1024)
    generator_lr: float = auto_setting(0.004, "Adam's rate for the generator and the noisy layer.", gt=0)
    student_steps: int = auto_setting(
        4, "The student's steps after each batch (Eq. 9); 0 turns it and Eq. 10 off.", ge=0
    )


class TpprSettings(MethodSettings):
    """Prompt replay and TPPR's head"""

    round_replay: float = auto_setting(
        0.05,
        "The share of the last round's prompts kept in each aggregate; 0 turns it off.",
        ge=0,
        lt=1,
    )
    task_replay: float = auto_setting(
        0.05,
        "The share of the last task's prompts kept at a task's end; 0 turns it off.",
        ge=0,
        lt=1,
    )
    balance: bool = setting(True, "Whether `tppr` gives all rows of the head one length after each task.")
    solved_head: bool = setting(
        False,
        "Whether `tppr` predicts with the closed-form head, which its paper does not.",
        traits=Trait.FIXED,
    )


class SolvedHeadSettings(MethodSettings):
    """The closed-form head"""

    readout_layers: int = auto_setting(
        3,
        "How many inner layers add their pooled patch tokens to the features.",
        ge=0,
        le=4,
        traits=Trait.FIXED,
    )
    shrinkage: float = auto_setting(
        0.5,
        "The share of its mean diagonal that is added to the covariance, for each feature per "
        "training image.",
        gt=0,
    )
    drift_ridge: float = setting(
        2.0,
        "The share of its mean diagonal that is added to the covariance in the fit of the drift.",
        gt=0,
    )


class MomentsSettings(MethodSettings):
    """Tuning under a closed-form head"""

    tune: Literal["all", "first"] = setting("all", "The tasks on which `moments` tunes its adapters.")
    trust_region: float = setting(
        0.3,
        "The largest mean squared drift, as a share of the features' variance; 0 sets no limit.",
        ge=0,
    )


class PromptGenerationSettings(MethodSettings):
    """Prompt generation"""

    prompt_generator: Literal["attention", "basis", "mlp", "adain"] = setting(
        "attention", "pFedPG's generator, or one of its ablations.", traits=Trait.FIXED
    )
    server_lr: float = setting(0.001, "The rate at which pFedPG's server learns.", gt=0)


class MetaLearningSettings(MethodSettings):
    """Meta-learning"""

    adapt_lr: float = setting(0.001, "The size of Per-FedAvg's inner step.", gt=0)


class PersonalEpochSettings(MethodSettings):
    """Personal training"""

    personal_epochs: int = setting(
        1, "FedRep's epochs on the head in each round, and FedBABU's of fine-tuning.", ge=1
    )
