"""The deviation of `statistics-noise` for each kind of statistic."""

from torch import Tensor

_REFERENCE_CLASS_SIZE = 40
_DRIFT_LENGTH, _TOKEN_SPREAD, _CLASS_SUM_NOISE_LENGTH = 0.2, 0.2, 2


def compute_noise_deviations(
    level: float, spread: float, class_counts: Tensor, site_count: int = 1
) -> dict[str, float]:
    """Return the deviations for a task's sums. `spread` is one image's mean squared distance from the mean.

    The fewer images of a class remain when an average site subtracts its own, the more noise they need. The
    drift's products need less, because the change of a feature is shorter than the feature.
    """
    remaining_share = (site_count - 1) / site_count or 1
    class_size = remaining_share * float(class_counts.mean()) if len(class_counts) else _REFERENCE_CLASS_SIZE
    gram = level * spread * max(1, _REFERENCE_CLASS_SIZE / class_size)
    return {"gram": gram, "drift.cross": _DRIFT_LENGTH * gram, "drift.change": _DRIFT_LENGTH**2 * gram}


def get_token_deviation(level: float, width: int) -> float:
    """Return the deviation for the second moments of tokens, which are means over each image's tokens."""
    return level * _TOKEN_SPREAD * width


def get_class_sum_deviation(spread: float, width: int) -> float:
    """Return the deviation at which a class sum's noise has twice an image's distance from the mean."""
    return _CLASS_SUM_NOISE_LENGTH * (spread / width) ** 0.5
