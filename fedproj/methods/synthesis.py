"""Data-free synthesis (TPPR, Eq. 7 to 12): images that a teacher takes for its classes."""

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedproj.methods import losses
from fedproj.methods.generator import ImageGenerator, NoisyLayer, TrainedNoise
from fedproj.methods.losses import Outputs
from fedproj.model.backbone import INFERENCE_BATCH_SIZE, Backbone
from fedproj.settings import Settings
from fedproj.tensors import StateDict, get_part, seed_global_generator
from fedproj.training.augmentation import shift_randomly
from fedproj.training.trainer import get_trainer

LABEL_WEIGHT = 0.5
_BETAS = (0.5, 0.999)
_STUDENT_TEMPERATURE, _INPUT_LR, _JITTER = 20, 0.01, 1 / 16


@dataclass(frozen=True)
class SynthesisConfig:
    """Where the published synthesisers differ."""

    statistics_weight: float = 0
    """Of the match with the teacher's BatchNorm statistics, if it has any."""
    adversary_where_agreed: bool = False
    """LANDER's and TARGET's code reverse the mask of Eq. 10."""
    meta_learning: bool = False
    """TARGET's: each batch tunes a copy of the generator, whose gradients give it one step."""


class Synthesizer:
    """Trains a generator against a fixed teacher, and a student against the generator.

    Without `anchors` it is TARGET's: codes are trained noise, and mu and sigma stay as they are.
    """

    def __init__(
        self,
        backbone: Backbone,
        settings: Settings,
        config: SynthesisConfig,
        teacher: StateDict,
        student: StateDict | None,
        anchors: Tensor | None,
        random_generator: torch.Generator,
    ) -> None:
        self._backbone, self._settings, self._config = backbone, settings, config
        self._teacher, self.student, self._anchors, self._random_generator = (
            teacher,
            student,
            anchors,
            random_generator,
        )
        self._student_is_trained = False
        with seed_global_generator(random_generator):
            self.generator = ImageGenerator(
                settings.synthetic_size, settings.generator_channels, backbone.mean, backbone.std
            ).to(backbone.device)
        meta_lr = settings.generator_lr * settings.synthesis_steps
        self._meta_optimizer = torch.optim.Adam(self.generator.list_layer_parameters(), meta_lr, _BETAS)

    def synthesize_images(self) -> tuple[Tensor, Outputs]:
        """Return images as bytes (B, 3, size, size), equally many a class, and the teacher's outputs."""
        settings, classes = self._settings, len(self._teacher["head.weight"])
        count = max(2, classes * settings.synthetic_per_class)
        labels = torch.randperm(count, generator=self._random_generator).to(self._backbone.device) % classes
        batches = labels.tensor_split(min(count // 2, math.ceil(count / settings.synthesis_batch)))
        for _ in range(settings.synthesis_warmup):
            self._generate_batch(batches[0])
        images_by_batch: list[Tensor] = []
        features: list[Tensor] = []
        for number, batch in enumerate(batches, start=1):
            images_by_batch.append(self._generate_batch(batch))
            features += self._backbone.infer_features(
                self._teacher, images_by_batch[-1].split(INFERENCE_BATCH_SIZE)
            )
            if number < len(batches):
                self._train_student(
                    torch.cat(images_by_batch), Outputs.from_features(self._teacher, torch.cat(features))
                )
        return torch.cat(images_by_batch), Outputs.from_features(self._teacher, torch.cat(features))

    def compute_objective(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Eq. 12, for a batch of the generator's pixels."""
        settings, backbone = self._settings, self._backbone
        with _measure_statistics_errors(backbone.module) as errors:
            teacher = Outputs.from_features(self._teacher, backbone.extract_features(self._teacher, pixels))
        loss = LABEL_WEIGHT * losses.compute_label_loss(
            teacher.logits, labels, settings.synthesis_temperature
        )
        loss = loss + self._config.statistics_weight * sum(errors)
        if self._anchors is not None and teacher.mapped is not None:
            bound = losses.compute_bounding_loss(
                teacher.mapped, self._anchors[labels], settings.bounding_radius
            )
            loss = loss + settings.bounding_weight * bound
        if self.student is not None and self._student_is_trained:
            student = Outputs.from_features(self.student, backbone.extract_features(self.student, pixels))
            agreed = self._config.adversary_where_agreed
            loss = loss + losses.compute_adversarial_loss(student.logits, teacher.logits, where_agreed=agreed)
        return loss

    def _generate_batch(self, labels: Tensor) -> Tensor:
        """Train the generator on new codes for one batch of labels, and return its images."""
        with seed_global_generator(self._random_generator):
            codes: nn.Module = (
                TrainedNoise(len(labels)) if self._anchors is None else NoisyLayer(self._anchors[labels])
            ).to(self._backbone.device)
        settings, is_meta = self._settings, self._config.meta_learning
        generator = copy.deepcopy(self.generator) if is_meta else self.generator
        if self._anchors is None:
            slow, fast = generator.list_layer_parameters(), [*codes.parameters()]
        else:
            slow, fast = (
                [*generator.list_layer_parameters(), *codes.parameters()],
                [generator.mu, generator.sigma],
            )
        groups: list[dict[str, Any]] = [{"params": slow}, {"params": fast, "lr": _INPUT_LR}]
        optimizer = torch.optim.Adam(groups, settings.generator_lr, _BETAS, fused=True)

        def render_images() -> Tensor:
            with self._backbone.hardware.autocast():
                pixels = generator(codes())
            return self._backbone.denormalize_pixels(pixels)

        for _ in range(settings.synthesis_steps):
            # Jitter keeps the generator from patterns that fool the teacher at one position only.
            pixels = shift_randomly(
                self._backbone.normalize_images(render_images()), _JITTER, self._random_generator
            )
            self.compute_objective(pixels, labels).backward()
            if is_meta:
                for own, tuned in zip(self.generator.list_layer_parameters(), slow, strict=False):
                    own.grad = sum(each for each in (own.grad, tuned.grad) if each is not None)  # type: ignore[assignment]
            optimizer.step()
            optimizer.zero_grad()
        self._meta_optimizer.step()  # does nothing without gradients
        self._meta_optimizer.zero_grad()
        with torch.no_grad():
            return (render_images() * 255).round().byte()

    def _train_student(self, images: Tensor, teacher: Outputs) -> None:
        """Eq. 9: bring the student closer to the teacher on the images so far."""
        if self.student is None:
            return
        settings, backbone = self._settings, self._backbone

        def compute_loss(weights: StateDict, rows: Tensor) -> Tensor:
            features = backbone.extract_features(
                weights, backbone.normalize_images(images[rows]), training=True
            )
            return losses.compute_distillation_loss(
                Outputs.from_features(weights, features, settings.head_lr),
                teacher.select_rows(rows),
                _STUDENT_TEMPERATURE,
            )

        orders = (
            torch.randperm(len(images), generator=self._random_generator)
            for _ in range(settings.student_steps)
        )
        batches = (order[: settings.batch_size].to(backbone.device, non_blocking=True) for order in orders)
        parts = {*map(get_part, self.student)}
        self.student, _ = get_trainer(backbone, settings).fit_parts(
            self.student, parts, batches, compute_loss
        )
        self._student_is_trained = True


@contextlib.contextmanager
def _measure_statistics_errors(module: nn.Module) -> Iterator[list[Tensor]]:
    """Collect how far each BatchNorm layer's input is from the statistics that it has stored."""
    errors: list[Tensor] = []

    def measure_error(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0].float(), dim=(0, 2, 3), correction=0)
        errors.append((layer.running_var - variance).norm() + (layer.running_mean - mean).norm())  # type: ignore[operator]

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_pre_hook(measure_error))
        yield errors
