"""Giving the images of a split to the sites of a simulation.

Each class draws from its own random generator, so its division does not change when other classes come or go.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedproj.data.manifest import ManifestRow, group_by_class
from fedproj.data.splits import Split, collect_units, get_majority_class
from fedproj.randomness import create_numpy_generator


@dataclass
class Partition:
    """One site's images."""

    train: list[ManifestRow] = field(default_factory=list)
    test: list[ManifestRow] = field(default_factory=list)


def partition_by_site(split: Split, sites: Sequence[str]) -> list[Partition]:
    """Give each image to the site that its directory or its column names."""
    partitions = {site: Partition() for site in sites}
    for row in split.train:
        partitions[row.site].train.append(row)
    for row in split.test:
        partitions[row.site].test.append(row)
    return list(partitions.values())


def draw_partitions(split: Split, kind: str, site_count: int, beta: float, seed: int) -> list[Partition]:
    """Give each group to exactly one site. A class's test images follow its training images' proportions."""
    shares = _draw_shares(sorted(group_by_class([*split.train, *split.test])), kind, site_count, beta, seed)
    owners: dict[str, int] = {}
    for rows in (split.train, split.test):
        sizes: dict[str, dict[str, int]] = defaultdict(dict)
        for unit, members in collect_units(rows, split.unit_ids).items():
            if unit not in owners:
                sizes[get_majority_class(members)][unit] = len(members)
        for name, unit_sizes in sizes.items():
            owners |= zip(
                unit_sizes, _draw_owners([*unit_sizes.values()], shares[name], seed, name), strict=True
            )
    partitions = [Partition() for _ in range(site_count)]
    for row in split.train:
        partitions[owners[split.unit_ids[row.key]]].train.append(row)
    for row in split.test:
        partitions[owners[split.unit_ids[row.key]]].test.append(row)
    return partitions


def _draw_owners(unit_sizes: list[int], shares: NDArray[np.float64], seed: int, name: str) -> list[int]:
    """Lay a class's units along [0, 1) in a random order, and cut that interval by the sites' shares."""
    sizes, ranks = (
        np.array(unit_sizes),
        create_numpy_generator(seed, "deal", name).permutation(len(unit_sizes)),
    )
    starts = np.cumsum(sizes[np.argsort(ranks)])[ranks] - sizes
    # A random offset spreads the remainders, which rounding would give to the same sites.
    offset = create_numpy_generator(seed, "remainder", name).random()
    positions = (starts + offset * sizes) / sizes.sum()
    return np.searchsorted(np.cumsum(shares)[:-1], positions, side="right").tolist()


def _draw_shares(
    classes: list[str], kind: str, site_count: int, beta: float, seed: int
) -> dict[str, NDArray[np.float64]]:
    if kind == "iid":
        return {name: np.full(site_count, 1 / site_count) for name in classes}
    if kind == "dirichlet":
        return {
            name: create_numpy_generator(seed, "shares", name).dirichlet([beta] * site_count)
            for name in classes
        }
    # Disjoint: assign classes round-robin. With more sites than classes, sites share a class.
    order = create_numpy_generator(seed, "disjoint").permutation(len(classes))
    owned = np.zeros((len(classes), site_count))
    for step in range(max(len(classes), site_count) if classes else 0):
        owned[order[step % len(classes)], step % site_count] = 1
    return dict(zip(classes, owned / owned.sum(axis=1, keepdims=True), strict=True))
