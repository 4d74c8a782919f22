"""The order of the classes, and their division into tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedproj.data.class_files import read_class_list
from fedproj.data.names import get_class_key, get_natural_sort_key
from fedproj.errors import FedprojError, format_names


@dataclass(frozen=True)
class Task:
    """One step of the schedule. A class's label is its position in `classes`."""

    index: int
    classes: tuple[str, ...]
    """Every class seen so far, this task's last."""
    old_class_count: int
    """How many of them belong to earlier tasks."""
    is_revisit: bool = False
    """Whether a continued run takes this task up again, with new images but no new class."""

    @classmethod
    def from_schedule(cls, schedule: Sequence[Sequence[str]], index: int, is_revisit: bool = False) -> "Task":
        """Return one task of a schedule."""
        classes = tuple(name for names in schedule[: index + 1] for name in names)
        return cls(index, classes, len(classes) - len(schedule[index]), is_revisit)

    @property
    def class_count(self) -> int:
        """The number of classes so far."""
        return len(self.classes)

    @property
    def new_class_count(self) -> int:
        """The number of classes in this task."""
        return self.class_count - self.old_class_count


def order_classes(names: Sequence[str], order: str, seed: int) -> list[str]:
    """Order classes: `sorted`, `shuffled` as in LANDER, or as in a file that may list more."""
    names = sorted(names)
    if order == "sorted":
        return sorted(names, key=get_natural_sort_key)
    if order == "shuffled":
        return [names[i] for i in np.random.RandomState(seed).permutation(len(names))]
    listed = read_class_list(Path(order), names)
    position = {get_class_key(name): i for i, name in enumerate(listed)}
    if absent := [name for name in names if get_class_key(name) not in position]:
        raise FedprojError(
            f"{order} does not list {format_names(absent)}; it needs one class a line and starts with "
            f"{format_names(listed, limit=2) or 'nothing'}"
        )
    return sorted(names, key=lambda name: position[get_class_key(name)])


def split_into_tasks(classes: Sequence[str], tasks: int) -> list[list[str]]:
    """Cut ordered classes into tasks. Where they do not divide, the first tasks get one more."""
    if tasks > len(classes):
        raise FedprojError(f"tasks={tasks}, but there are only {len(classes)} classes to learn")
    return [[classes[i] for i in part] for part in np.array_split(range(len(classes)), tasks)]
