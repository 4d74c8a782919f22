"""Dividing a manifest into training and test images, so that no group or copy is on both sides.

A *unit* is a set of images that shared groups or copies connect. Its side follows from a hash of the seed
and of its group's name or its pixels, so it does not depend on the other images. In a continued run, the
roles that earlier runs recorded take precedence.
"""

import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from fedproj.data.disjoint_sets import DisjointSets
from fedproj.data.inspection import compute_digest
from fedproj.data.manifest import ManifestRow, cap_classes
from fedproj.data.names import get_class_key
from fedproj.data.options import SplitOptions
from fedproj.errors import FedprojError
from fedproj.randomness import create_numpy_generator, derive_seed

_MIN_EXPECTED_TEST_UNITS = 3

type Role = Literal["train", "test"]
type _Units = dict[str, list[ManifestRow]]


@dataclass
class Split:
    """The training and the test images."""

    train: list[ManifestRow]
    test: list[ManifestRow]
    unit_ids: dict[str, str]
    """The unit of each key."""
    unscored: list[ManifestRow] = field(default_factory=list)
    """Test images that are left out because they, a copy or their drawn group is trained on."""
    shared: set[str] = field(default_factory=set)
    """The keys of test images that the user's own split puts in the group of a training image."""


def get_path_id(key: str) -> str:
    """Identify an image by its path without the extension, which an edit or a conversion leaves alone."""
    return compute_digest(f"path {posixpath.splitext(key)[0]}")


def split_rows(rows: list[ManifestRow], options: SplitOptions, roles: Mapping[str, Role]) -> Split:
    """Split the rows. `roles` has the earlier runs' roles by image digest, group id and path id."""
    split = Split([], [], _assign_units(rows))
    train, test, drawn = ([row for row in rows if row.split == name] for name in ("train", "test", ""))
    drawn = _cap_each_scope(drawn, 0, options, roles)  # orders them by class
    if options.folds and not options.validation:
        train += _cap_each_scope(drawn, options.train_per_class, options, roles)
    else:
        # With `validate`, the recorded test images are validation images, which belong to the inner split.
        outer_roles: Mapping[str, Role] = dict.fromkeys(roles, "train") if options.validation else roles
        kept, held_out = _hold_out(drawn, split, options, "test", outer_roles)
        train += _cap_each_scope(kept, options.train_per_class, options, roles)
        test += _cap_each_scope(held_out, options.test_per_class, options, roles)
    if options.folds:
        train, test = _select_fold(train, split.unit_ids, options)
    elif options.validation:
        train, test = _hold_out(train, split, options, "validate", roles)

    trained_copies = {row.copy_id for row in train}
    trained_groups = {group for row in train for group in row.group_ids}
    if roles:
        trained_copies |= {row.copy_id for row in rows if roles.get(row.info.digest) == "train"}
        trained_groups |= {group for row in test for group in row.group_ids if roles.get(group) == "train"}
    split.train = train
    for row in test:
        (split.unscored if row.copy_id in trained_copies else split.test).append(row)
    split.shared = {row.key for row in split.test if not trained_groups.isdisjoint(row.group_ids)}
    return split


def _assign_units(rows: list[ManifestRow]) -> dict[str, str]:
    sets = DisjointSets[str]()
    for row in rows:
        for group in row.group_ids if row.groups else ():
            sets.merge_sets(group, row.copy_id)
    return {row.key: sets.find_root(row.copy_id) for row in rows}


def collect_units(rows: Iterable[ManifestRow], unit_ids: Mapping[str, str]) -> _Units:
    """Return the rows of each unit, in the order of their first rows."""
    units = defaultdict(list)
    for row in rows:
        units[unit_ids[row.key]].append(row)
    return units


def get_majority_class(rows: list[ManifestRow]) -> str:
    """Return the `class_key` of the commonest label in a unit."""
    return get_class_key(
        rows[0].label if len(rows) == 1 else Counter(row.label for row in rows).most_common(1)[0][0]
    )


def _compute_position(rows: list[ManifestRow], seed: int, purpose: str) -> float:
    """Return a number in [0, 1) that images added to a named group do not change."""
    name = min((group for row in rows for group in row.groups), default=None) or min(
        row.info.digest for row in rows
    )
    return derive_seed(seed, purpose, name) / 2**63


def _rank_units(units: _Units, seed: int, purpose: str) -> dict[str, float]:
    """Space each class's units evenly over [0, 1), in a seeded order."""
    classes = defaultdict(list)
    for unit, members in units.items():
        classes[get_majority_class(members)].append(unit)
    return {
        members[index]: (rank + 0.5) / len(members)
        for name, members in classes.items()
        for rank, index in enumerate(create_numpy_generator(seed, purpose, name).permutation(len(members)))
    }


def _find_recorded_role(rows: list[ManifestRow], roles: Mapping[str, Role]) -> Role | None:
    if not roles:
        return None
    by_content = (roles.get(each) for row in rows for each in (row.info.digest, *row.group_ids))
    by_path = (roles.get(get_path_id(row.key)) for row in rows)
    for found in map(set, (by_content, by_path)):
        if found - {None}:
            return "train" if "train" in found else "test"
    return None


def _hold_out(
    rows: list[ManifestRow], split: Split, options: SplitOptions, purpose: str, roles: Mapping[str, Role]
) -> tuple[list[ManifestRow], list[ManifestRow]]:
    """Return the kept and the held-out rows."""
    units = collect_units(rows, split.unit_ids)
    recorded = {
        unit: role for unit, members in units.items() if (role := _find_recorded_role(members, roles))
    }
    positions = (
        _rank_units(units, options.seed, purpose)
        if options.has_exact_shares
        else {unit: _compute_position(members, options.seed, purpose) for unit, members in units.items()}
    )
    positions = {unit: position for unit, position in positions.items() if unit not in recorded}
    held_out = {unit for unit, role in recorded.items() if role == "test"}
    held_out |= {unit for unit, position in positions.items() if position < options.test_share}
    _fill_empty_sides(units, held_out, positions, options.test_share)
    train, test = [], []
    for row in rows:
        if split.unit_ids[row.key] in held_out:
            test.append(row)
        elif roles.get(row.info.digest) == "test":  # a new image has joined its unit to a trained one
            split.unscored.append(row)
        else:
            train.append(row)
    return train, test


def _fill_empty_sides(units: _Units, held_out: set[str], positions: dict[str, float], share: float) -> None:
    """Move single units where the hash leaves a side empty. Only those in `positions` can move.

    Every class gets a training unit. A class gets a test unit if it has named groups or many images, or
    if its site would have no test image at all. A small class of single images is left as the hash has it.
    """
    strata: dict[tuple[str, str], set[str]] = defaultdict(set)
    for unit, members in units.items():
        for scope, label in {(row.scope, row.label) for row in members}:
            strata[scope, get_class_key(label)].add(unit)
    for stratum in strata.values():
        if stratum <= held_out and (movable := stratum & positions.keys()):
            held_out.remove(max(movable, key=positions.__getitem__))
    tested_scopes = {row.scope for unit in held_out for row in units[unit]}
    for (scope, _), stratum in sorted(strata.items()):
        has_groups = any(row.groups for unit in stratum for row in units[unit])
        is_large = len(stratum) * share >= _MIN_EXPECTED_TEST_UNITS
        if stratum.isdisjoint(held_out) and (has_groups or is_large or scope not in tested_scopes):
            for unit in sorted(stratum & positions.keys(), key=positions.__getitem__):
                if all(
                    strata[row.scope, get_class_key(row.label)] - held_out - {unit} for row in units[unit]
                ):
                    held_out.add(unit)
                    break


def _select_fold(
    rows: list[ManifestRow], unit_ids: Mapping[str, str], options: SplitOptions
) -> tuple[list[ManifestRow], list[ManifestRow]]:
    """Give each unit, largest first, to the fold with the fewest images of its class."""
    units = collect_units(rows, unit_ids)
    if rows and len(units) < options.folds:
        raise FedprojError(f"folds={options.folds}, but the images form only {len(units)} groups")
    class_counts, totals = Counter[tuple[str, str, int]](), Counter[int]()
    held_out = set()
    for unit in sorted(
        units, key=lambda unit: (-len(units[unit]), _compute_position(units[unit], options.seed, "folds"))
    ):
        stratum = units[unit][0].scope, get_majority_class(units[unit])
        fold = min((class_counts[*stratum, index], totals[index], index) for index in range(options.folds))[2]
        class_counts[*stratum, fold] += len(units[unit])
        totals[fold] += len(units[unit])
        if fold == options.fold_index:
            held_out.add(unit)
    return [row for row in rows if unit_ids[row.key] not in held_out], [
        row for row in rows if unit_ids[row.key] in held_out
    ]


def _cap_each_scope(
    rows: list[ManifestRow], per_class: int, options: SplitOptions, roles: Mapping[str, Role]
) -> list[ManifestRow]:
    """Apply a cap. The images of earlier runs come first, so that new ones do not displace them."""
    return [
        row
        for _, members in itertools.groupby(rows, lambda row: row.scope)
        for row in cap_classes(members, per_class, options, lambda row: row.info.digest in roles)
    ]
