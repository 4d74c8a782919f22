"""A site's record of the images that a run uses, stored as `images.json`. It never leaves the site."""

from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from fedproj.data.inspection import compute_digest
from fedproj.data.manifest import ManifestRow
from fedproj.data.names import get_class_key
from fedproj.data.splits import Role
from fedproj.data.summary import DataSummary
from fedproj.errors import FedprojError
from fedproj.storage import read_json, write_json

FORMAT = 2


class Sample(NamedTuple):
    """One image: where its source finds it, and its class."""

    key: str
    label: str


class FileState(NamedTuple):
    """The digest of an image's pixels, and the stamp that its file had with those pixels."""

    digest: str
    stamp: str


def get_labelled_id(label: str, digest: str) -> str:
    """Identify an image with its class, so that a corrected label is learnt again."""
    return compute_digest(f"{get_class_key(label)} {digest}")


def get_row_id(row: ManifestRow) -> str:
    """Return the labelled id of a row."""
    return get_labelled_id(row.label, row.info.digest)


class SiteManifest(BaseModel):
    """The images that the site had when the run began. Version 1 has no `files`."""

    format: int = 1
    train: list[Sample]
    test: list[Sample]
    channels: tuple[int, ...] = ()
    files: dict[str, FileState] = {}
    repeated: list[str] = []
    """The keys of the training images that the runs before this one have learnt."""
    shared: list[str] = []
    """The keys of the test images whose group also has training images."""
    units: dict[str, str] = {}
    """For each image that has a group or a copy at this site, the id that it shares with them."""
    group_roles: dict[str, Role] = {}
    listed: list[str] | None = None
    """The labelled ids of all images that this site accounts for, for noticing additions on a resume."""
    dropped: list[str] = []
    """The digests of the training images that are left out, but may have been trained on."""
    changes: dict[str, str] = {}
    """The kind of change for each key that a resume has left out."""
    added_test_images: int = 0
    """The test images of old classes that the run before this one did not have."""
    summary: DataSummary = DataSummary()
    unreadable: dict[str, str] = {}
    trained_on: list[str] = []
    """Version 1's digests of the training images of this run and of the runs that it continues."""

    @classmethod
    def load(cls, path: Path, *, key_prefix: str) -> Self:
        """Read a manifest. `key_prefix` is the site directory, which version 1 leaves out of its keys."""
        content = read_json(path)
        if content.get("format", 1) > FORMAT:
            raise FedprojError(
                f"{path} has format {content['format']}, from a later fedproj: upgrade to read it"
            )
        manifest = cls.model_validate(content)
        if manifest.format == 1:
            for samples in (manifest.train, manifest.test):
                samples[:] = [Sample(key_prefix + key, label) for key, label in samples]
            manifest.repeated = [key_prefix + key for key in manifest.repeated]
            manifest.summary = DataSummary(
                unreadable_images=len(manifest.unreadable), skipped_files=len(manifest.unreadable)
            )
        return manifest

    def save(self, path: Path) -> None:
        """Write the manifest."""
        write_json(path, self.model_dump(), indent=None)

    def list_new_samples(self) -> list[Sample]:
        """Return the training images that no earlier run has learnt."""
        repeated = set(self.repeated)
        return [sample for sample in self.train if sample.key not in repeated]
