"""A data set from its source to its sites: the one path of `fedproj check`, a simulation and a real site."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedproj.data.history import History
from fedproj.data.manifest import ManifestRow, build_manifest, find_copy_sets, has_conflicting_labels
from fedproj.data.names import get_class_key
from fedproj.data.options import DRAWN_PARTITIONS, SourceOptions, SplitOptions
from fedproj.data.partitions import Partition, draw_partitions, partition_by_site
from fedproj.data.site_manifest import FORMAT, FileState, Sample, SiteManifest, get_row_id
from fedproj.data.sources import Source
from fedproj.data.splits import Role, Split, collect_units, split_rows
from fedproj.data.summary import DataSummary
from fedproj.errors import FedprojError, format_names

_IMAGE_QUANTILE = 0.01
"""This share of the images may exceed the intensity range at each end."""


class Dataset:
    """A source with its manifest. Building it lists and scans the images."""

    def __init__(
        self,
        source: Source,
        options: SourceOptions,
        split_options: SplitOptions,
        *,
        needs_two_classes: bool = False,
    ) -> None:
        self.source, self.options, self.split_options = source, options, split_options
        listed = source.list_entries(options)
        if needs_two_classes:  # before the scan too, which may take minutes
            check_class_count({entry.label for entry in listed.entries}, listed.skipped)
        self.manifest = build_manifest(source, listed, options, split_options)
        if needs_two_classes:
            classes = {row.label for row in self.manifest.rows if row.split != "test"}
            check_class_count(classes, self.manifest.unreadable or self.manifest.skipped)

    @functools.cached_property
    def site_names(self) -> list[str]:
        """The sites that directories or a column name. A drawn partition has none."""
        if self.options.partition in DRAWN_PARTITIONS:
            return []
        names = (
            self.source.list_sites()
            if self.options.has_site_directories
            else sorted({row.site for row in self.manifest.rows})
        )
        if not names:
            raise FedprojError(f"partition={self.options.partition} finds no site in {self.source.identity}")
        return names

    @functools.cached_property
    def copy_sets(self) -> list[list[ManifestRow]]:
        """Each set of two or more rows that show the same image."""
        return find_copy_sets(self.manifest.rows)

    def split(self, history: History | None = None) -> Split:
        """Return the training and the test images."""
        options = replace(self.split_options, has_exact_shares=not self.source.can_grow)
        return split_rows(self.manifest.rows, options, history.roles if history else {})

    def check_site_count(self, site_count: int) -> None:
        """Refuse a number of simulated sites that the partition does not give."""
        if (found := len(self.site_names)) not in (0, site_count):
            raise FedprojError(
                f"partition={self.options.partition} gives {found} sites, but {site_count} clients were "
                f"started: use fedproj run --clients {found}, or --federation-config num-supernodes={found}"
            )

    def get_owner_index(self, site: str) -> int:
        """Return the site that accounts for a file whose directory or column names `site`, if any does."""
        return self._site_indices.get(site, 0)

    def list_owned_rows(self, index: int) -> list[ManifestRow]:
        """Return the rows that a site accounts for. In a drawn partition, the first site has them all."""
        return self._rows_by_owner.get(index, [])

    @functools.cached_property
    def rows_by_key(self) -> dict[str, ManifestRow]:
        """The manifest's rows."""
        return {row.key: row for row in self.manifest.rows}

    @functools.cached_property
    def _rows_by_owner(self) -> dict[int, list[ManifestRow]]:
        rows = defaultdict(list)
        for row in self.manifest.rows:
            rows[self.get_owner_index(row.site)].append(row)
        return rows

    @functools.cached_property
    def _site_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.site_names)}


@dataclass(frozen=True)
class PartitionedDataset:
    """A data set divided among its sites. A real site's has one partition."""

    dataset: Dataset
    history: History
    split: Split
    partitions: list[Partition]

    @classmethod
    def build(cls, dataset: Dataset, history: History, site_count: int, beta: float) -> "PartitionedDataset":
        """Split the data set under `history`, and partition it."""
        split, kind, seed = dataset.split(history), dataset.options.partition, dataset.split_options.seed
        if dataset.site_names:
            return cls(dataset, history, split, partition_by_site(split, dataset.site_names))
        return cls(dataset, history, split, draw_partitions(split, kind, site_count, beta, seed))

    def build_site_manifest(self, index: int) -> SiteManifest:
        """Return the manifest of one site."""
        partition, skipped = self.partitions[index], self.list_skipped_files(index)
        sides: dict[Role, list[ManifestRow]] = {"test": partition.test, "train": partition.train}
        shared = [row.key for row in partition.test if row.key in self.split.shared]
        unreadable = {key: cause for key, cause in self.dataset.manifest.unreadable.items() if key in skipped}
        units = collect_units([*partition.train, *partition.test], self.split.unit_ids)
        counts = {name: counter[index] for name, counter in self._counts.items()}
        return SiteManifest(
            format=FORMAT,
            channels=self.dataset.options.channels,
            train=[Sample(row.key, row.label) for row in partition.train],
            test=[Sample(row.key, row.label) for row in partition.test],
            files={row.key: FileState(row.info.digest, row.stamp) for rows in sides.values() for row in rows},
            repeated=[row.key for row in partition.train if get_row_id(row) in self.history.learnt],
            shared=shared,
            units={row.key: unit for unit, rows in units.items() if len(rows) > 1 for row in rows},
            group_roles={
                group: role for role, rows in sides.items() for row in rows for group in row.group_ids
            },
            listed=[*map(get_row_id, self.dataset.list_owned_rows(index))],
            summary=DataSummary(
                unreadable_images=len(unreadable),
                skipped_files=len(skipped),
                shared_group_images=len(shared),
                **counts,
            ),
            unreadable=unreadable,
        )

    def list_skipped_files(self, index: int) -> dict[str, str]:
        """Return the reason for each skipped file that one site accounts for."""
        by_directory = self.dataset.options.has_site_directories
        if index and not by_directory:
            return {}
        return {
            key: reason
            for key, reason in self.dataset.manifest.skipped.items()
            if not by_directory or self.dataset.get_owner_index(key.partition("/")[0]) == index
        }

    @functools.cached_property
    def _counts(self) -> dict[str, Counter[int]]:
        holders = {
            row.key: index for index, each in enumerate(self.partitions) for row in (*each.train, *each.test)
        }

        def count_by_site(rows: Iterable[ManifestRow]) -> Counter[int]:
            return Counter(holders.get(row.key, self.dataset.get_owner_index(row.site)) for row in rows)

        copy_sets = self.dataset.copy_sets
        return {
            "duplicate_images": count_by_site(row for copies in copy_sets for row in copies[1:]),
            "conflicting_images": count_by_site(
                row for copies in filter(has_conflicting_labels, copy_sets) for row in copies
            ),
            "unscored_images": count_by_site(self.split.unscored),
        }


def check_class_count(classes: Collection[str], skipped: Mapping[str, str] | None = None) -> None:
    """Refuse training images of fewer than two classes. `skipped` has the reason for each unused file."""
    reasons = Counter((skipped or {}).values()).most_common(1)
    if len({get_class_key(name) for name in classes}) < 2:
        raise FedprojError(
            "a run needs training images of at least two classes over all its sites, and finds "
            + (f"only {format_names(sorted(classes))}" if classes else "none")
            + ". Classes are the top-level directories, those in train/, or a column of a label table"
            + "".join(f". {count:,} files are skipped: {reason}" for reason, count in reasons)
        )


def estimate_intensity_range(rows: Iterable[ManifestRow]) -> tuple[float, float] | None:
    """Return the range of the high-bit-depth images, rounded outward so that it shows no image's values."""
    bounds = np.array([(row.info.low, row.info.high) for row in rows if row.info.low is not None])
    if not bounds.size:
        return None
    low = float(np.quantile(bounds[:, 0], _IMAGE_QUANTILE, method="nearest"))
    high = float(np.quantile(bounds[:, 1], 1 - _IMAGE_QUANTILE, method="nearest"))
    if high <= low:  # constant images
        return low, low + 1
    step = 2.0 ** (math.floor(math.log2(high - low)) - 6)
    return step * math.floor(low / step), step * math.ceil(high / step)
