"""Comparing a site's manifest with its data as it is now, when a run resumes."""

from dataclasses import dataclass, field

from fedproj.data.dataset import Dataset
from fedproj.data.decoding.raster import UnreadableImageError
from fedproj.data.history import compute_version_1_digest
from fedproj.data.inspection import inspect_image
from fedproj.data.parallel import map_in_threads
from fedproj.data.site_manifest import FORMAT, FileState, Sample, SiteManifest, get_labelled_id, get_row_id
from fedproj.data.sources import Source
from fedproj.errors import FedprojError, format_names

MISSING, MODIFIED = "missing or unreadable", "modified or replaced"


class DataChangedError(FedprojError):
    """Images are not as they were when the run began. This stops the run, which can be resumed."""

    @classmethod
    def from_changes(cls, changes: dict[str, str]) -> "DataChangedError":
        """Describe the changed images, given as key -> kind of change."""
        return cls(
            f"{len(changes):,} of its images changed after the run began. Restore them and repeat the "
            "command, add accept-changes=true to resume without them, or start again with another out",
            "; ".join(
                f"{kind.capitalize()}: {format_names(keys, limit=10)}"
                for kind in (MISSING, MODIFIED)
                if (keys := [key for key, each in changes.items() if each == kind])
            ),
        )


@dataclass
class Comparison:
    """A manifest with the present paths and stamps and without the images in `changes`."""

    manifest: SiteManifest
    changes: dict[str, str] = field(default_factory=dict)


def compare_manifest(manifest: SiteManifest, dataset: Dataset, image_size: int) -> Comparison:
    """Find each recorded image again. One that was only moved within its class has not changed."""
    samples = [*manifest.train, *manifest.test]
    states = dict(
        zip(
            samples,
            map_in_threads(lambda each: _read_state(each.key, manifest, dataset), samples),
            strict=True,
        )
    )
    if manifest.format == 1:
        manifest = _migrate_version_1(manifest, states, dataset, image_size)
    changed = [
        sample
        for sample, state in states.items()
        if state is None
        or sample.key not in manifest.files
        or state.digest != manifest.files[sample.key].digest
    ]
    present: dict[Sample, tuple[str, FileState]] = {
        sample: (sample.key, state) for sample, state in states.items() if state
    }
    changes = {}
    rows = {get_row_id(row): row for row in dataset.manifest.rows} if changed else {}
    for sample in changed:
        recorded = manifest.files.get(sample.key)
        if recorded and (row := rows.get(get_labelled_id(sample.label, recorded.digest))):
            present[sample] = row.key, FileState(row.info.digest, row.stamp)
        else:
            changes[sample.key] = MODIFIED if present.pop(sample, None) else MISSING
    keys = {sample.key: key for sample, (key, _) in present.items()}
    updated = {
        "train": [Sample(keys[key], label) for key, label in manifest.train if key in keys],
        "test": [Sample(keys[key], label) for key, label in manifest.test if key in keys],
        "files": dict(present.values()),
        "repeated": [keys[key] for key in manifest.repeated if key in keys],
        "shared": [keys[key] for key in manifest.shared if key in keys],
        "summary": manifest.summary.model_copy(
            update={"changed_images": manifest.summary.changed_images + len(changes)}
        ),
        "changes": manifest.changes | changes,
        "dropped": manifest.dropped
        + [
            manifest.files[key].digest
            for key, _ in manifest.train
            if key in changes and key in manifest.files
        ],
    }
    return Comparison(manifest.model_copy(update=updated), changes)


def read_file_state(
    source: Source, key: str, known: FileState | None, channels: tuple[int, ...]
) -> FileState | None:
    """Return an image's present state, or None if it is unreadable. A current `known` saves decoding it."""
    stamp = source.read_stamp(key)
    if known and known.stamp == stamp:
        return known
    try:
        return FileState(inspect_image(source.open_image(key), channels)[0].digest, stamp)
    except (UnreadableImageError, LookupError):  # a hub data set raises the second for a row that is gone
        return None


def _read_state(key: str, manifest: SiteManifest, dataset: Dataset) -> FileState | None:
    row = dataset.rows_by_key.get(key)  # the scan has just inspected these
    known = FileState(row.info.digest, row.stamp) if row else manifest.files.get(key)
    return read_file_state(dataset.source, key, known, dataset.options.channels)


def _migrate_version_1(
    manifest: SiteManifest, states: dict[Sample, FileState | None], dataset: Dataset, image_size: int
) -> SiteManifest:
    """Record the present digests of the unchanged images. Version 1 has digests of training images only."""
    trained_on, test = set(manifest.trained_on), set(manifest.test)
    files = {
        sample.key: state
        for sample, state in states.items()
        if state
        and (sample in test or compute_version_1_digest(dataset.source, *sample, image_size) in trained_on)
    }
    return manifest.model_copy(
        update={"format": FORMAT, "channels": dataset.options.channels, "files": files}
    )
