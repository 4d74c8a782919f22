"""A data set's readable images, each with its label, groups and copies. It never leaves its site."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fedproj.data.inspection import ImageInfo, compute_digest
from fedproj.data.names import MAX_CLASSES, get_class_key
from fedproj.data.options import SourceOptions, SplitOptions
from fedproj.data.scanning import Scan, scan_images
from fedproj.data.sources import Entry, Listing, Source
from fedproj.errors import FedprojError
from fedproj.randomness import create_numpy_generator

UNREADABLE_REASON = "unreadable"


class ManifestRow(NamedTuple):
    """One readable image. `split` is `train`, `test`, or empty if `test-share` decides."""

    key: str
    label: str
    split: str
    site: str
    scope: str
    """The site directory, within which splits and caps apply and group names are unique, or empty."""
    groups: tuple[str, ...]
    info: ImageInfo
    stamp: str
    copy_id: str
    """The same for an image and all its copies."""

    @property
    def group_ids(self) -> list[str]:
        """Its groups, named uniquely in the data set."""
        return [compute_digest(f"{self.scope}/{name}") for name in self.groups]


@dataclass(frozen=True)
class Manifest:
    """The rows, and the files that did not become rows."""

    rows: list[ManifestRow]
    skipped: dict[str, str]
    unreadable: dict[str, str]
    """The cause for each file that is in `skipped` as unreadable."""
    rows_without_file: int
    notes: list[str]


class _Labelled(Protocol):
    @property
    def label(self) -> str: ...


def build_manifest(
    source: Source, listing: Listing, options: SourceOptions, split_options: SplitOptions
) -> Manifest:
    """Scan the listed images that a run with these options may use."""
    if (class_count := len({entry.label for entry in listing.entries})) > MAX_CLASSES:
        raise FedprojError(f"the data set has {class_count:,} classes; the limit is {MAX_CLASSES:,}")
    scopes: dict[str, list[Entry]] = defaultdict(list)
    for entry in listing.entries:
        if options.site_column and not entry.site:
            listing.skipped[entry.key] = "no value in the site column"
        else:
            scopes[entry.site if options.has_site_directories else ""].append(entry)
    scopes = {scope: _select_entries(entries, split_options, listing) for scope, entries in scopes.items()}
    keys = [entry.key for entries in scopes.values() for entry in entries]
    scan = scan_images(source, keys, options.channels, {entry.key for entry in listing.entries})
    rows = []
    for scope, entries in scopes.items():
        readable = [entry for entry in entries if entry.key in scan.infos]
        for entry, groups in zip(readable, _find_groups(readable, scan, options, listing), strict=True):
            info, stamp = scan.infos[entry.key], scan.stamps[entry.key]
            rows.append(
                ManifestRow(*entry[:4], scope, groups, info, stamp, scan.copies.find_root(info.digest))
            )
    skipped = listing.skipped | dict.fromkeys(scan.unreadable, UNREADABLE_REASON)
    return Manifest(rows, skipped, scan.unreadable, listing.rows_without_file, listing.notes)


def group_by_class[Item: _Labelled](items: Iterable[Item]) -> dict[str, list[Item]]:
    """Return the items of each class, by `class_key`."""
    by_label: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_label[item.label].append(item)
    by_class: dict[str, list[Item]] = defaultdict(list)
    for label, members in by_label.items():
        by_class[get_class_key(label)] += members
    return dict(by_class)


def cap_classes[Item: _Labelled](
    items: Iterable[Item],
    per_class: int,
    options: SplitOptions,
    is_preferred: Callable[[Item], bool] | None = None,
) -> list[Item]:
    """Keep each class's first `per_class` items, or with `random_caps` a seeded draw. 0 keeps all."""
    kept = []
    for name, members in group_by_class(items).items():
        order = np.arange(len(members))
        if options.random_caps:
            order = create_numpy_generator(options.seed, "cap", name).permutation(len(members))
        if is_preferred and per_class:
            order = np.array(sorted(order, key=lambda index: not is_preferred(members[index])))
        kept += [members[index] for index in sorted(order[:per_class].tolist())] if per_class else members
    return kept


def find_copy_sets(rows: Iterable[ManifestRow]) -> list[list[ManifestRow]]:
    """Return each set of two or more rows that show the same image."""
    copy_sets: dict[str, list[ManifestRow]] = defaultdict(list)
    for row in rows:
        copy_sets[row.copy_id].append(row)
    return [members for members in copy_sets.values() if len(members) > 1]


def has_conflicting_labels(copies: Iterable[ManifestRow]) -> bool:
    """Say whether the copies of an image are in different classes."""
    return len({get_class_key(row.label) for row in copies}) > 1


def _select_entries(entries: list[Entry], options: SplitOptions, listing: Listing) -> list[Entry]:
    """Choose between a test and a validation split, and apply the caps if the split is given."""
    splits = {entry.split for entry in entries}
    if not splits & {"test", "validation"}:
        return [entry._replace(split="") if entry.split else entry for entry in entries]
    test_split = "test" if "test" in splits else "validation"
    train, test = [], []
    for entry in entries:
        if entry.split in ("", "train"):
            train.append(entry if entry.split else entry._replace(split="train"))
        elif entry.split == test_split:
            test.append(entry if entry.split == "test" else entry._replace(split="test"))
        else:
            listing.skipped[entry.key] = "in a validation split beside the test split"
    train = cap_classes(train, options.train_per_class, options)
    if options.validation or options.folds:  # these never open a test image
        return train
    return train + cap_classes(test, options.test_per_class, options)


def _find_groups(
    entries: Sequence[Entry], scan: Scan, options: SourceOptions, listing: Listing
) -> list[tuple[str, ...]]:
    """Return each entry's group names. An image may have several, such as a patient and a slide."""
    if options.group_by == "none":
        return [()] * len(entries)
    if options.group_by == "auto":
        kinds = {
            "directory": [entry.directory_group for entry in entries],
            "PatientID": [scan.infos[entry.key].patient for entry in entries],
        }
        for kind, names in kinds.items():
            if len(distinct := set(names)) == 1 and any(distinct):  # as after anonymisation
                listing.notes.append(f"All images have the same {kind}, so it is not taken as a group")
                kinds[kind] = []
            elif any(distinct):
                listing.notes.append(f"Images with the same {kind} are one group")
    else:
        pattern = re.compile(options.group_by)
        matches = (
            pattern.search(entry.key.removeprefix(f"{entry.site}/" * options.has_site_directories))
            for entry in entries
        )
        kinds = {
            "match": [
                "/".join(filter(None, match.groups())) or match[0] if match else "" for match in matches
            ]
        }
        if entries and not any(kinds["match"]):
            raise FedprojError(
                f"group-by={options.group_by} matches no image's path", f"One is {entries[0].key!r}"
            )
        if unmatched_count := kinds["match"].count(""):
            listing.notes.append(
                f"group-by does not match {unmatched_count:,} paths; each is a group of its own"
            )
    groups = [entry.column_groups for entry in entries]
    for kind, names in kinds.items():
        if any(names):
            groups = [
                (*own, f"{kind}={name}") if name else own for own, name in zip(groups, names, strict=True)
            ]
    return groups
