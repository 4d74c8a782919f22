"""A run's curves for TensorBoard, where that is installed."""

import contextlib
import importlib.util
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from fedproj.results.files import CURVES_DIRECTORY
from fedproj.results.run_results import RunResults


@contextlib.contextmanager
def open_curve_writer(run: Path) -> Iterator[Callable[[RunResults], None]]:
    """Yield a function that writes a record's new points. A resumed run writes all of them afresh."""
    if not importlib.util.find_spec("tensorboard"):
        yield lambda results: None
        return
    from torch.utils.tensorboard import SummaryWriter

    shutil.rmtree(run / CURVES_DIRECTORY, ignore_errors=True)
    written: set[tuple[str, int, float]] = set()
    with SummaryWriter(run / CURVES_DIRECTORY) as writer:

        def write_points(results: RunResults) -> None:
            for name, step, value in _iter_points(results):
                if value is not None and (name, step, value) not in written:
                    writer.add_scalar(name, value, step)
                    written.add((name, step, value))
            writer.flush()

        yield write_points


def _iter_points(results: RunResults) -> Iterator[tuple[str, int, float | None]]:
    for step, loss in enumerate(itertools.chain(*results.loss), start=1):
        yield "loss", step, loss
    for step, (accuracy, row) in enumerate(
        zip(results.accuracy, results.accuracy_matrix, strict=True), start=1
    ):
        yield "accuracy/all", step, accuracy
        yield from ((f"accuracy/task-{task}", step, each) for task, each in enumerate(row, start=1))
