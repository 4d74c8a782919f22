"""The client half of a method: how a site trains and is evaluated."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from fedproj.data.images import Batch, ImageSet
from fedproj.data.names import get_class_key
from fedproj.errors import FedprojError
from fedproj.federation.protocol import Reply
from fedproj.federation.protocol.confusion import count_pairs
from fedproj.federation.site.feature_cache import load_test_features
from fedproj.model.heads import compute_logits, expand_heads
from fedproj.model.layout import create_initial_weights
from fedproj.privacy.noise import NoiseShare, derive_key
from fedproj.settings import Settings
from fedproj.tensors import StateDict, create_generator, digest_tensors, filter_by_prefix, move_to_device
from fedproj.training.damping import apply_damped_layer
from fedproj.training.losses import compute_task_cross_entropy
from fedproj.training.trainer import get_trainer

if TYPE_CHECKING:  # a client can be imported, and its step timed, where Flower is not installed
    from flwr.clientapp.typing import Mod

    from fedproj.federation.site.site import Site

__all__ = ["Batch", "Client", "Reply", "action", "privately_summed", "summed"]


def action[Method: Callable[..., Reply]](method: Method) -> Method:
    """Let the server call `method` by name, and see its reply."""
    method.exposure = "action"  # type: ignore[attr-defined]
    return method


def summed[Method: Callable[..., StateDict]](method: Method) -> Method:
    """Let the server call `method` by name within a secure sum, and see only the total."""
    method.exposure = "summed"  # type: ignore[attr-defined]
    return method


def privately_summed[Method: Callable[..., tuple[StateDict, dict[str, float]]]](method: Method) -> Method:
    """Like `summed`, under `epsilon`. `method` returns bounded sums, and each one's noise deviation."""
    method.exposure = "privately_summed"  # type: ignore[attr-defined]
    return method


class Client:
    """Trains the layout's parts with cross-entropy. Override any step.

    A client lasts for one message. What must last longer goes into `state`, on the site's disk.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    mods: ClassVar[Sequence["Mod"]] = ()
    """Flower client mods, which wrap each training message."""

    def __init__(self, site: "Site", config: Mapping[str, Any] | None = None) -> None:
        request = site.request
        self.site, self.backbone, self.state = site, site.backbone, site.state
        self.settings: Any = self.settings_type.from_table(request.settings)
        self.task, self.round, self.layout = request.task, request.round, request.layout
        self.config = config or {}
        """The entries that the strategy put in the message's ConfigRecord."""
        self.trainer = get_trainer(self.backbone, self.settings)
        self.stream = self.create_generator(request.action)
        self.start: StateDict = {}
        """The weights that the current call of `fit` began with."""

    @functools.cached_property
    def task_images(self) -> ImageSet:
        """The training images that are new in this task.

        They are those of the task's classes. The first task of a continued run has all that the earlier
        runs lacked, of old classes too. Classes under `min-class-images` have none.
        """
        excluded = {*map(get_class_key, self.site.request.excluded_classes)}
        samples = self.site.data.manifest.list_new_samples()
        images = self.site.select_images(
            [each for each in samples if get_class_key(each.label) not in excluded]
        )
        is_first = self.task.index == self.site.request.run.first_task
        return images if is_first else images[images.labels >= self.task.old_class_count]

    @functools.cached_property
    def images(self) -> ImageSet:
        """The images to train on. Only personal parts can learn old classes without harm."""
        images = self.task_images
        return images if self.layout.personal else images[images.labels >= self.task.old_class_count]

    @functools.cached_property
    def first_class(self) -> int:
        """The first class whose logit takes part in training."""
        return 0 if (self.images.labels < self.task.old_class_count).any() else self.task.old_class_count

    @functools.cached_property
    def parcel(self) -> StateDict:
        """The tensors that the server sent once for this task's rounds."""
        return self.backbone.hardware.move_tensors(
            self.state["parcel"] if self.site.request.has_parcel else {}
        )

    @action
    def train(self, received: StateDict) -> Reply:
        """Take part in a round. A site without images returns what it received, with a weight of 0."""
        if not self.images:
            return Reply(received)
        weights, loss = self.update(self.assemble_weights(received))
        if not all(value.isfinite().all() for value in weights.values()):
            raise FedprojError("training ended in NaN or infinity; a lower lr may help")
        if self.layout.personal:
            self.state["personal"] = filter_by_prefix(weights, self.layout.personal)
        return Reply({name: weights[name] for name in received}, len(self.images), loss)

    @action
    def evaluate(self, received: StateDict) -> Reply:
        """Count the (true, predicted) pairs on the test images of all classes so far."""
        test, predictions = self.predict_test_images(received)
        is_wrong, shared = (predictions != test.labels).long(), set(self.site.data.manifest.shared)
        shared_counts = is_wrong[[key in shared for key in test.keys]].bincount(minlength=2)
        counts = {"confusion": count_pairs(test.labels, predictions), "shared_counts": shared_counts}
        return Reply(counts, len(test), metadata={"correct": len(test) - int(is_wrong.sum())})

    @summed
    def count_new_images(self, received: StateDict, classes: list[str]) -> StateDict:
        """Count the training images of each of `classes` that no earlier run has learnt."""
        counts = Counter(get_class_key(sample.label) for sample in self.site.data.manifest.list_new_samples())
        return {"counts": torch.tensor([counts[get_class_key(name)] for name in classes])}

    # The steps that methods differ in.

    def assemble_weights(self, received: StateDict) -> StateDict:
        """Join the shared weights with this site's personal ones."""
        personal = self.state.get("personal") or create_initial_weights(
            self.layout.personal, self.backbone, self.site.request.settings
        )
        return received | move_to_device(expand_heads(personal, self.task.class_count), self.backbone.device)

    def update(self, weights: StateDict) -> tuple[StateDict, float]:
        """Do a round's training, and return the new weights with the mean loss."""
        return self.fit(weights, self.layout.parts)

    def loss(self, weights: StateDict, batch: Batch) -> Tensor:
        """Return the loss of `batch`, whose images are normalised, augmented and on the device."""
        features = self.backbone.extract_features(weights, batch.images, training=True)
        return self.compute_cross_entropy(self.compute_logits(weights, features), batch.labels)

    def constrain(self, weights: StateDict) -> None:
        """Edit `weights` in place after a step."""

    def personal_model(self, received: StateDict) -> StateDict | None:
        """Return the site's own model at a task's end, or None if it uses the one received."""
        return self.assemble_weights(received) if self.layout.personal else None

    # Helpers for those steps.

    def fit(
        self, weights: StateDict, parts: Collection[str], epochs: int | None = None
    ) -> tuple[StateDict, float]:
        """Train `parts` on the task's images, by default for `local-epochs`, within `local-steps`."""
        settings, self.start = self.settings, weights
        batches = self.trainer.iter_batches(
            self.images, settings.local_epochs if epochs is None else epochs, self.stream
        )
        return self.trainer.fit_parts(
            weights,
            parts,
            itertools.islice(batches, settings.local_steps or None),
            self.loss,
            self.constrain,
            self.round if self.site.request.action == "train" else 0,
        )

    def compute_logits(self, weights: StateDict, features: Tensor, head: str = "head") -> Tensor:
        """Apply a head that is being trained."""
        return apply_damped_layer(weights, features, self.settings.head_lr, head)

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the classes being learnt."""
        return compute_task_cross_entropy(logits, labels, self.first_class, self.settings.label_smoothing)

    def create_generator(self, purpose: str) -> torch.Generator:
        """Return a generator that depends only on the seed, `purpose`, the task, the round and the site."""
        return create_generator(self.settings.seed, purpose, self.task.index, self.round, self.site.name)

    def create_noise(self, received: StateDict) -> NoiseShare:
        """Return this site's noise for the sum over `task_images` under the weights `received`."""
        request, files = self.site.request, self.site.data.manifest.files
        assert request.sum_terms, "noise is only added within a secure sum"
        digests = sorted(files[key].digest for key in self.task_images.keys)
        classes = self.task.classes[self.task.old_class_count :]
        images_key = derive_key(self.site.noise_secret, request.action, classes, digests)
        request_key = derive_key(images_key, request.sum_terms.cohort_digest, digest_tensors(received).hex())
        return NoiseShare(images_key, request_key, request.sum_terms.site_count)

    def predict_test_images(self, received: StateDict) -> tuple[ImageSet, Tensor]:
        """Save the personal model, if there is one, and return the test images with their predictions."""
        if (weights := self.personal_model(received)) is not None:
            self.site.save_personal_model(weights)
        weights, test = weights or received, self.site.select_images(self.site.data.manifest.test)
        predictions = [
            compute_logits(weights, each).argmax(dim=1) for each in self._iter_test_features(weights, test)
        ]
        return test, torch.cat(predictions).cpu() if predictions else test.labels

    def _iter_test_features(self, weights: StateDict, test: ImageSet) -> Iterable[Tensor]:
        def compute_features(images: ImageSet) -> Iterable[Tensor]:
            return (features for features, _ in self.trainer.iter_features(weights, images))

        if self.layout.has_constant_features:
            return load_test_features(self.site, weights, test, compute_features)
        return compute_features(test)
