"""What the runs before this one did with each image, stored as `history.json` in a site's directory."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from fedproj.data.decoding import decode_image
from fedproj.data.manifest import ManifestRow
from fedproj.data.names import get_class_key
from fedproj.data.options import VERSION_1_PREPROCESSING
from fedproj.data.parallel import map_in_threads
from fedproj.data.site_manifest import SiteManifest, get_labelled_id, get_row_id
from fedproj.data.sources import Source
from fedproj.data.splits import Role, get_path_id
from fedproj.storage import read_json, write_json


class History(BaseModel):
    """Its size is linear in the number of images, since all sites of a simulation share one."""

    learnt: set[str] = set()
    """The labelled ids of the images that are in the model."""
    roles: dict[str, Role] = {}
    """By image digest, group id and path id."""
    version_1_digests: set[str] = set()
    """Training images of version-1 manifests that have not been found again."""
    tested: set[str] = Field(default=set(), exclude=True)
    """The labelled ids of the previous run's test images, or their keys if its manifests are of version 1."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a run's history."""
        return cls.model_validate(read_json(path))

    def save(self, path: Path) -> None:
        """Write the history."""
        write_json(path, self.model_dump(mode="json"), indent=None)

    def add_run(self, manifests: Iterable[SiteManifest], deferred_classes: Collection[str]) -> None:
        """Add a finished run, whose new images of `deferred_classes` did not reach the model."""
        deferred = {get_class_key(name) for name in deferred_classes}
        for manifest in manifests:
            self.version_1_digests.update(manifest.trained_on)
            if manifest.format == 1:
                self.tested.update(key for key, _ in manifest.test)
                continue
            for key, label in manifest.test:
                self.tested.add(get_labelled_id(label, manifest.files[key].digest))
                self._record_image(key, manifest.files[key].digest, "test")
            for key, label in manifest.train:
                self._record_image(key, manifest.files[key].digest, "train")
                if get_class_key(label) not in deferred:
                    self.learnt.add(get_labelled_id(label, manifest.files[key].digest))
            self.roles |= dict.fromkeys(manifest.dropped, "train")
            for group, role in manifest.group_roles.items():
                self._record_role(group, role)

    def migrate_version_1(
        self, source: Source, rows: Sequence[ManifestRow], image_size: int, deferred_classes: Collection[str]
    ) -> None:
        """Give the images that version-1 manifests knew their present ids."""
        if not self.version_1_digests:
            return
        deferred = {get_class_key(name) for name in deferred_classes}
        digests = map_in_threads(
            lambda row: compute_version_1_digest(source, row.key, row.label, image_size), rows
        )
        for row, digest in zip(rows, digests, strict=True):
            is_trained = digest in self.version_1_digests
            if is_trained and get_class_key(row.label) not in deferred:
                self.learnt.add(get_row_id(row))
            if row.key in self.tested:
                self.tested.add(get_row_id(row))
            if is_trained or row.key in self.tested:
                for identifier in (row.info.digest, get_path_id(row.key), *row.group_ids):
                    self._record_role(identifier, "train" if is_trained else "test")
        self.version_1_digests.difference_update(digests)

    def _record_image(self, key: str, digest: str, role: Role) -> None:
        self._record_role(digest, role)
        self.roles[get_path_id(key)] = role

    def _record_role(self, identifier: str, role: Role) -> None:
        if self.roles.get(identifier) != "train":  # what has been trained on is never a test image again
            self.roles[identifier] = role


def compute_version_1_digest(source: Source, key: str, label: str, image_size: int) -> str:
    """Hash an image as version-1 manifests do: its class, and its pixels as the model was given them."""
    pixels = decode_image(source.open_image(key), image_size, VERSION_1_PREPROCESSING)
    return hashlib.sha256(get_class_key(label).encode() + pixels.tobytes()).hexdigest()[:20]
