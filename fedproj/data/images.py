"""A site's images as batches. They stream from their store, so a site may exceed memory."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedproj.data.names import get_class_key
from fedproj.data.site_manifest import Sample
from fedproj.data.store import ImageStore


class Batch(NamedTuple):
    """Images as bytes (B, 3, S, S), and their labels (B)."""

    images: Tensor
    labels: Tensor


class ImageSet:
    """The images of some classes, labelled by their index in the list of all classes."""

    def __init__(self, store: ImageStore, keys: Sequence[str], labels: Tensor) -> None:
        self.store, self.keys, self.labels = store, keys, labels

    @classmethod
    def from_samples(cls, store: ImageStore, samples: Sequence[Sample], classes: Sequence[str]) -> "ImageSet":
        """Keep the samples of the given classes."""
        class_indices = {get_class_key(name): index for index, name in enumerate(classes)}
        indices = {
            name: class_indices.get(get_class_key(name)) for name in {sample.label for sample in samples}
        }
        kept = [sample for sample in samples if indices[sample.label] is not None]
        labels = torch.tensor([indices[sample.label] for sample in kept], dtype=torch.long)
        return cls(store, [sample.key for sample in kept], labels)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Tensor | slice) -> "ImageSet":
        rows = torch.arange(len(self))[index]
        return ImageSet(self.store, [self.keys[row] for row in rows.tolist()], self.labels[rows])

    def count_per_class(self, class_count: int) -> Tensor:
        """Count the images of each class."""
        return torch.bincount(self.labels, minlength=class_count)

    def iter_batches(self, batch_size: int, generator: torch.Generator | None = None) -> Iterator[Batch]:
        """Yield every image once, in batches of nearly equal size and no more than `batch_size`."""
        count = len(self)
        if not count:
            return
        self.store.prefetch_images(self.keys)
        order = torch.arange(count) if generator is None else torch.randperm(count, generator=generator)
        for rows in order.tensor_split(math.ceil(count / batch_size)):
            pixels = self.store.read_images([self.keys[row] for row in rows.tolist()])
            yield Batch(torch.from_numpy(pixels).permute(0, 3, 1, 2), self.labels[rows])
