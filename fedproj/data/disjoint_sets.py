"""Union-find, for joining copies and groups. scipy's takes longer to import than most scans take."""

from collections.abc import Hashable


class DisjointSets[Item: Hashable]:
    """Each item starts in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find_root(self, item: Item) -> Item:
        """Return the item that represents the set of `item`."""
        root = item
        while root in self._parents:
            root = self._parents[root]
        while item != root:
            self._parents[item], item = root, self._parents[item]
        return root

    def merge_sets(self, first: Item, second: Item) -> None:
        """Join the sets of two items."""
        if (first_root := self.find_root(first)) != (second_root := self.find_root(second)):
            self._parents[second_root] = first_root
