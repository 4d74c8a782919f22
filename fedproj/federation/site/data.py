"""A site's data during a run: recording it at the start, checking it on a resume, and reading it."""

import functools
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fedproj.data.changes import DataChangedError, compare_manifest
from fedproj.data.dataset import Dataset, PartitionedDataset, estimate_intensity_range
from fedproj.data.history import History
from fedproj.data.names import get_class_key
from fedproj.data.options import Preprocessing, SourceOptions, SplitOptions
from fedproj.data.site_manifest import SiteManifest, get_labelled_id, get_row_id
from fedproj.data.sources import Source, open_source
from fedproj.data.store import ImageStore
from fedproj.errors import FedprojError
from fedproj.federation.protocol import Ancestor, DataInfo, Request, RunIdentity
from fedproj.results.files import (
    CHANGED_FILE,
    HISTORY_FILE,
    LEDGER_FILE,
    MANIFEST_FILE,
    SKIPPED_FILE,
    STATE_DIRECTORY,
    UNREADABLE_FILE,
    get_site_directory,
    list_simulated_sites,
)
from fedproj.storage import read_json, write_json


@dataclass(frozen=True)
class DataLocation:
    """All that decides which images the sites get. A process caches them until `session_id` changes."""

    path: str
    options: SourceOptions
    split_options: SplitOptions
    site_count: int
    beta: float
    session_id: str
    state_directory: Path | None
    """A real site's `state-dir`; None in a simulation."""

    def get_run_directory(self, run_id: str, out: str, site: str) -> Path:
        """Return the directory in which a site keeps its state of a run."""
        return self.state_directory / run_id if self.state_directory else get_site_directory(Path(out), site)

    def get_key_prefix(self, site: str) -> str:
        """Return the path from the data set's root to a site's own directory."""
        return f"{site}/" if self.options.has_site_directories else ""

    def load_manifest(self, directory: Path, site: str) -> SiteManifest:
        """Read a site's manifest."""
        return SiteManifest.load(directory / MANIFEST_FILE, key_prefix=self.get_key_prefix(site))


class SiteData:
    """The images of site `name`, which is partition `index` of the data set at `location`."""

    def __init__(self, location: DataLocation, index: int, name: str, request: Request) -> None:
        self._location, self._index, self._name, self._request = location, index, name, request
        self.directory = location.get_run_directory(request.run.id, request.run.out, name)

    @property
    def manifest(self) -> SiteManifest:
        """The images that the site had when the run began."""
        if not (path := self.directory / MANIFEST_FILE).exists():
            raise FedprojError("its state directory has lost the list of its images")
        manifest = _load_manifest(self._location, self.directory, self._name, path.stat().st_mtime_ns)
        if manifest.channels != self._location.options.channels:
            raise FedprojError(f"it began the run with channels={','.join(map(str, manifest.channels))}")
        return manifest

    def open_store(self, image_size: int, preprocessing: Preprocessing) -> ImageStore:
        """Return this process's store of decoded images."""
        store = _open_store(self._location.path, image_size, preprocessing, self._location.session_id)
        store.expected |= self.manifest.files
        return store

    def prepare_run(self, *, ancestors: list[Ancestor], is_resumed: bool, accept_changes: bool) -> DataInfo:
        """Record the images or, if that has been done, check them. Return their part of the handshake."""
        dataset, has_history = load_dataset(self._location), True
        if (self.directory / MANIFEST_FILE).exists():
            self._check_images(dataset, accept_changes)
        elif is_resumed:
            raise FedprojError(
                f"the run cannot resume without {self.directory}: restore it, or start again with another out"
            )
        elif source := self._request.run.rebuilds:
            self._copy_manifest(source)
            self._check_images(dataset, accept_changes)
        else:
            has_history = self._record_images(ancestors)
        manifest, owned = self.manifest, dataset.list_owned_rows(self._index)
        old_classes = {get_class_key(name) for name in self._request.task.classes}
        classes, new_samples = {sample.label for sample in manifest.train}, manifest.list_new_samples()
        added_ids = (
            set() if manifest.listed is None else {*map(get_row_id, owned)}.difference(manifest.listed)
        )
        counts = Counter(sample.label for sample in manifest.train)  # the federation's are not known yet
        keys = (
            key
            for key, label in manifest.train
            if counts[label] >= self._request.settings["min-class-images"]
        )
        train_rows = (row for key in keys if (row := dataset.rows_by_key.get(key)))
        return DataInfo(
            classes=sorted(classes),
            test_only_classes=sorted({sample.label for sample in manifest.test} - classes),
            present_classes=sorted({row.label for row in owned if row.split != "test"}),
            train_images=len(manifest.train),
            test_images=len(manifest.test),
            new_images=len(new_samples),
            backlog_images=sum(get_class_key(sample.label) in old_classes for sample in new_samples),
            added_images=len(added_ids),
            old_train_images=sum(get_class_key(sample.label) in old_classes for sample in manifest.train),
            old_test_images=sum(get_class_key(sample.label) in old_classes for sample in manifest.test),
            added_test_images=manifest.added_test_images,
            has_history=has_history,
            intensity_range=estimate_intensity_range(train_rows),
            summary=manifest.summary,
        )

    def _check_images(self, dataset: Dataset, accept_changes: bool) -> None:
        stored = self._location.load_manifest(self.directory, self._name)
        comparison = compare_manifest(stored, dataset, self._request.settings["image-size"])
        if changes := comparison.manifest.changes:
            write_json(self.directory / CHANGED_FILE, changes)
        else:
            (self.directory / CHANGED_FILE).unlink(missing_ok=True)
        if comparison.changes and not accept_changes:
            raise DataChangedError.from_changes(comparison.changes)
        if comparison.manifest != stored:
            comparison.manifest.save(self.directory / MANIFEST_FILE)

    def _copy_manifest(self, source: RunIdentity) -> None:
        """Take over the images of the run `source`, all of which are to be learnt again."""
        directory = self._location.get_run_directory(source.id, source.out, self._name)
        if not (directory / MANIFEST_FILE).exists():
            raise FedprojError(f"a withdrawal needs its list of images in {directory}, which is missing")
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._copy_ledger(directory)
        content = read_json(directory / MANIFEST_FILE) | {"repeated": [], "added_test_images": 0}
        write_json(self.directory / MANIFEST_FILE, content, indent=None)

    def _copy_ledger(self, source: Path) -> None:
        """A simulated site keeps its ledger in the directory of each run."""
        if (source / LEDGER_FILE).exists():
            shutil.copy(source / LEDGER_FILE, self.directory)

    def _record_images(self, ancestors: list[Ancestor]) -> bool:
        """Take over the state of the run that this one continues. Return False if that state is lost."""
        location = self._location
        # A real site may have missed the latest runs. The sites of a simulation share their history.
        own = [each for each in ancestors if self._name in each.sites or not location.state_directory]
        ancestor = own[-1] if own else None
        image_size = self._request.settings["image-size"]
        data, has_history = _partition_dataset(
            location, ancestor, self._name if location.state_directory else "", image_size
        )
        manifest = data.build_site_manifest(self._index)
        old_classes = {get_class_key(name) for name in self._request.task.classes}
        if ancestor and has_history:
            manifest.added_test_images = sum(
                get_class_key(label) in old_classes
                and get_labelled_id(label, manifest.files[key].digest) not in data.history.tested
                for key, label in manifest.test
            )
        elif ancestor:  # any image of an old class may have been trained on
            manifest.repeated = [key for key, label in manifest.train if get_class_key(label) in old_classes]
            if not ancestor.has_same_split:
                rows = data.partitions[self._index].test
                drawn = {
                    row.key for row in rows if row.split != "test" and get_class_key(row.label) in old_classes
                }
                manifest.test = [sample for sample in manifest.test if sample.key not in drawn]
                manifest.summary.unscored_images += len(drawn)
                manifest.dropped = [manifest.files[key].digest for key in drawn]
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if ancestor:
            state = location.get_run_directory(ancestor.id, ancestor.out, self._name) / STATE_DIRECTORY
            self._copy_ledger(state.parent)
            if state.exists():
                shutil.copytree(state, self.directory / STATE_DIRECTORY, dirs_exist_ok=True)
            if not self._index:  # the first site of a simulation keeps the history of all
                data.history.save(self.directory / HISTORY_FILE)
        prefix = location.get_key_prefix(self._name)
        for name, content in (
            (UNREADABLE_FILE, manifest.unreadable),
            (SKIPPED_FILE, data.list_skipped_files(self._index)),
        ):
            if content:
                write_json(
                    self.directory / name, {key.removeprefix(prefix): each for key, each in content.items()}
                )
        manifest.save(self.directory / MANIFEST_FILE)
        return has_history


@functools.lru_cache(maxsize=16)
def load_dataset(location: DataLocation) -> Dataset:
    """List and scan a data set, once in each process."""
    dataset = Dataset(
        _open_source(location.path, location.session_id), location.options, location.split_options
    )
    dataset.check_site_count(location.site_count)
    return dataset


@functools.lru_cache(maxsize=2)
def _partition_dataset(
    location: DataLocation, ancestor: Ancestor | None, real_site: str, image_size: int
) -> tuple[PartitionedDataset, bool]:
    """Return the partitions, and whether the state of `ancestor` was found."""
    dataset, history, has_history = load_dataset(location), History(), True
    if ancestor:
        sites = [real_site] if real_site else {*ancestor.sites, *list_simulated_sites(Path(ancestor.out))}
        directories = {site: location.get_run_directory(ancestor.id, ancestor.out, site) for site in sites}
        found = {site: path for site, path in directories.items() if (path / MANIFEST_FILE).exists()}
        stored = (History.load(file) for path in found.values() if (file := path / HISTORY_FILE).exists())
        history, has_history = next(stored, history), len(found) == len(directories)
        history.add_run(
            (location.load_manifest(path, site) for site, path in found.items()), ancestor.deferred_classes
        )
        history.migrate_version_1(
            dataset.source, dataset.manifest.rows, image_size, ancestor.deferred_classes
        )
    return PartitionedDataset.build(dataset, history, location.site_count, location.beta), has_history


@functools.lru_cache(maxsize=16)
def _open_source(path: str, session_id: str) -> Source:
    return open_source(path)


@functools.lru_cache(maxsize=16)
def _open_store(path: str, image_size: int, preprocessing: Preprocessing, session_id: str) -> ImageStore:
    return ImageStore(_open_source(path, session_id), image_size, preprocessing)


@functools.lru_cache(maxsize=256)
def _load_manifest(
    location: DataLocation, directory: Path, site: str, modification_time: int
) -> SiteManifest:
    """Read a manifest once, and not for each message."""
    return location.load_manifest(directory, site)
