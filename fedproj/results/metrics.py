"""Accuracies, in per cent, from counts of (true class, predicted class) pairs."""

from collections.abc import Container, Iterable, Sequence
from statistics import fmean

type Confusion = list[tuple[int, int, int]]
"""(true class, predicted class, images), for the pairs that occur."""
ANY_OTHER_CLASS = -1
"""The predicted class of errors whose true prediction was not counted."""


def compute_accuracy(confusion: Confusion, classes: Container[int] | None = None) -> float | None:
    """Top-1 accuracy on the images of some classes, or of all. None if there are no such images."""
    rows = [row for row in confusion if classes is None or row[0] in classes]
    correct = sum(count for true, predicted, count in rows if true == predicted)
    return compute_percentage(correct, sum(count for *_, count in rows) - correct)


def compute_percentage(correct: float, incorrect: float) -> float | None:
    """Return the accuracy for two counts, which noise may have made negative. None if there are no images."""
    correct, incorrect = max(0, correct), max(0, incorrect)
    return 100 * correct / (correct + incorrect) if correct + incorrect else None


def compute_mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that exist."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def compute_task_forgetting(matrix: Sequence[Sequence[float | None]]) -> list[float | None]:
    """For all tasks but the last, the best earlier accuracy minus the final one."""
    drops = []
    for task, final in enumerate(matrix[-1][:-1] if matrix else []):
        earlier = [score for row in matrix[task:-1] if (score := row[task]) is not None]
        drops.append(max(earlier) - final if earlier and final is not None else None)
    return drops


def compute_forgetting(matrix: Sequence[Sequence[float | None]]) -> float | None:
    """The mean of `compute_task_forgetting`."""
    return compute_mean(compute_task_forgetting(matrix))
