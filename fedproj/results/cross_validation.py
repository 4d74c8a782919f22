"""The results of a cross-validation, from those of its folds."""

from collections.abc import Sequence
from statistics import stdev
from typing import Any

from fedproj.results.metrics import compute_mean
from fedproj.results.run_results import CrossValidation, RunResults

_AVERAGED = ("final_accuracy", "average_accuracy", "forgetting", "balanced_accuracy", "site_mean_accuracy")
_SUMMED = ("upload_bytes", "download_bytes", "seconds")


def merge_folds(folds: Sequence[RunResults], settings: dict[str, Any]) -> RunResults:
    """Return a record with the folds' mean accuracies and total costs."""
    accuracies = [fold.final_accuracy for fold in folds]
    scored = [each for each in accuracies if each is not None]
    summary = CrossValidation(
        accuracy=accuracies,
        mean=compute_mean(scored),
        standard_deviation=stdev(scored) if len(scored) > 1 else None,
    )
    metrics: dict[str, Any] = {key: compute_mean(getattr(fold, key) for fold in folds) for key in _AVERAGED}
    metrics |= {key: sum(getattr(fold, key) for fold in folds) for key in _SUMMED}
    classes = dict.fromkeys(name for fold in folds for name in fold.class_recall)
    return RunResults(
        status="completed",
        settings=settings,
        cross_validation=summary,
        privacy=folds[0].privacy,
        class_recall={name: compute_mean(fold.class_recall.get(name) for fold in folds) for name in classes},
        **metrics,
    )
