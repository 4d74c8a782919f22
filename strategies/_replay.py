"""The server's side of data-free replay, which TPPR, LANDER and TARGET share."""

from pathlib import Path
from typing import ClassVar

import torch

from fedproj.data.names import get_label_texts
from fedproj.events import logger
from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.methods.anchors import embed_label_texts
from fedproj.methods.synthesis import SynthesisConfig, Synthesizer
from fedproj.model.heads import ANCHOR_WIDTH, expand_heads
from fedproj.model.layout import create_initial_weights
from fedproj.settings import Settings
from fedproj.settings.fields import MethodSettings
from fedproj.settings.methods import AnchorSettings, ReplaySettings
from fedproj.tensors import StateDict, move_to_device


class ReplayStrategy(Strategy):
    """Between tasks, trains a generator against the model and sends its images to the sites once."""

    client = "replay"
    setting_groups: ClassVar[tuple[type[MethodSettings], ...]] = (AnchorSettings, ReplaySettings)
    synthesis_config = SynthesisConfig()

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        mapper = ("mapper",) if AnchorSettings in cls.setting_groups and settings.bounding_weight else ()
        return Layout(shared=(*list_adapter_parts(settings), *mapper, "head"))

    def begin_task(self) -> None:
        """Create the task's parcel. The last task's classes are synthesised only if the run is continued."""
        old_count = self.task.old_class_count
        if AnchorSettings in self.setting_groups and (self.settings.bounding_weight or self.needs_images()):
            self.embed_labels()
        if "mapper.bias" in self.model:
            self.parcel["anchors"] = self.memory["anchors"][old_count : self.task.class_count]
            if not old_count:
                self.model["mapper.bias"] = self.parcel["anchors"].mean(dim=0)
        if old_count and self.needs_images():
            self.use_images(self.synthesize_images())
        super().begin_task()

    def needs_images(self) -> bool:
        """Say whether anything uses synthetic images."""
        return self.settings.distillation

    def embed_labels(self) -> None:
        """Eq. 1, once for each class."""
        settings, anchors = self.settings, self.memory.get("anchors", torch.zeros(0, ANCHOR_WIDTH))
        all_classes = self.federation.state.classes
        if classes := all_classes[len(anchors) :]:
            path = Path(settings.label_texts) if settings.label_texts else None
            texts = get_label_texts(all_classes, path)[len(anchors) :]
            self.memory["anchors"] = torch.cat([anchors, embed_label_texts(texts, settings.clip_dir)])
            self.details.setdefault("label_texts", {}).update(zip(classes, texts, strict=True))

    def synthesize_images(self) -> StateDict:
        """Eq. 7 to 12: return synthetic images of the old classes, with the teacher's outputs."""
        old_count = self.task.old_class_count
        logger.info(
            f"Synthesising {old_count * self.settings.synthetic_per_class} images of {old_count} classes"
        )
        device, anchors = self.backbone.device, self.memory.get("anchors")
        images, teacher = Synthesizer(
            self.backbone,
            self.settings,
            self.synthesis_config,
            teacher=move_to_device(self.model, device),
            student=move_to_device(self.create_student(), device) if self.settings.student_steps else None,
            anchors=None if anchors is None else anchors.to(device),
            random_generator=self.stream("synthesis"),
        ).synthesize_images()
        outputs = {"images": images, **teacher._asdict()}
        return {name: value.cpu() for name, value in outputs.items() if value is not None}

    def create_student(self) -> StateDict:
        """Return an untrained model with the teacher's layout."""
        weights = create_initial_weights(
            self.layout(self.settings).shared, self.backbone, self.settings.to_table()
        )
        return expand_heads(weights, self.task.old_class_count)

    def use_images(self, synthetic: StateDict) -> None:
        """Put the images in the parcel, which each site is sent once."""
        self.memory["synthetic"] = synthetic["images"]
        if self.settings.distillation:
            self.parcel |= synthetic
