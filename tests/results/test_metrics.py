"""The metrics in `results.json`."""

from fedproj.results.metrics import compute_forgetting
from fedproj.results.run_results import RunResults, SiteScore


def test_forgetting():
    assert compute_forgetting([[80], [90, 70], [60, 50, 90]]) == 25
    assert compute_forgetting([[80]]) is None


def test_pooled_balanced_and_site_mean_accuracy():
    sites = {name: SiteScore(train_images=1, test_images=n) for name, n in (("a", 90), ("b", 10), ("c", 0))}
    record = RunResults(settings={}, tasks=[["x", "y", "z"]], sites=sites)
    record.add_evaluation(0, [(0, 0, 80), (1, 1, 10), (1, 0, 10)], {"a": (90, 0), "b": (0, 10), "c": (0, 0)})
    assert (record.final_accuracy, record.site_mean_accuracy) == (90, 50)
    assert (record.class_recall, record.balanced_accuracy) == ({"x": 100, "y": 50, "z": None}, 75)
