"""The contents of `results.json`."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from fedproj.data.options import Preprocessing
from fedproj.data.summary import DataSummary
from fedproj.results import metrics
from fedproj.results.metrics import Confusion


class SiteScore(DataSummary):
    """A site's size, and its accuracy after the latest task."""

    accuracy: float | None = None
    train_images: int
    test_images: int


class LineageEntry(BaseModel):
    """One of the runs whose data is in the model. `first_task` counts from 1."""

    id: str
    out: str
    first_task: int = 1
    sites: dict[str, int] = {}
    """For each site, its training images that no earlier run had learnt."""
    train_images: int = 0
    deferred_classes: list[str] = []
    """The classes whose new images were too few for the sums, and are offered to the next run again."""
    test_images_added: int = 0
    test_images_removed: int = 0
    """How the test images of the old classes differ from those of the run before."""
    final_accuracy: float | None = None
    seconds: float = 0


class CrossValidation(BaseModel):
    """Each fold's final accuracy, with their mean and sample standard deviation."""

    accuracy: list[float | None]
    mean: float | None
    standard_deviation: float | None


class ClientFailure(BaseModel):
    """A site that was left out of an exchange. Tasks and rounds count from 1."""

    site: str
    task: int
    round: int
    action: str
    cause: str


class Privacy(BaseModel):
    """The protections of a run. The defaults describe the runs that stored none."""

    secure_aggregation: bool = False
    """Whether the server saw updates, losses and confusion counts only as totals."""
    clear_update_reason: str | None = None
    statistics_noise: float = 0
    noise_source: Literal["secret", "seed"] | None = None
    epsilon: float | None = None
    delta: float | None = None
    """The totals over this run and the runs that it continues."""


class RunResults(BaseModel):
    """What a run has measured so far."""

    format: Literal[1] = 1
    status: Literal["running", "completed", "failed"] = "running"
    error: str | None = None
    settings: dict[str, Any]
    tasks: list[list[str]] = []
    accuracy: list[float | None] = []
    accuracy_matrix: list[list[float | None]] = []
    final_accuracy: float | None = None
    average_accuracy: float | None = None
    forgetting: float | None = None
    class_recall: dict[str, float | None] = {}
    balanced_accuracy: float | None = None
    confusion: Confusion = []
    sites: dict[str, SiteScore] = {}
    site_mean_accuracy: float | None = None
    loss: list[list[float | None]] = []
    missing: list[ClientFailure] = []
    upload_bytes: int = 0
    download_bytes: int = 0
    seconds: float = 0
    parent_seconds: float = 0
    lineage: list[LineageEntry] = []
    test_set_changed: bool = False
    shared_group_images: int = 0
    accuracy_without_shared_groups: float | None = None
    cross_validation: CrossValidation | None = None
    preprocessing: Preprocessing | None = None
    privacy: Privacy = Privacy()
    details: dict[str, Any] = {}

    def begin_continuation(self, entry: LineageEntry) -> None:
        """Turn a finished run's results into the first results of the run `entry`, which continues it."""
        self.status, self.sites, self.test_set_changed = "running", {}, False
        self.parent_seconds, self.seconds = self.parent_seconds + self.seconds, 0
        self.lineage.append(entry)

    def record_test_set_change(self, added_count: int, removed_count: int) -> None:
        """Record how the old classes' test images differ from those of the parent run."""
        self.lineage[-1].test_images_added, self.lineage[-1].test_images_removed = added_count, removed_count
        self.test_set_changed = bool(added_count or removed_count)

    def add_evaluation(
        self,
        task: int,
        confusion: Confusion,
        site_counts: Mapping[str, tuple[int, int]],
        shared_counts: tuple[int, int] = (0, 0),
    ) -> None:
        """Enter the scores after `task`.

        `site_counts` has each site's numbers of correct and incorrect test images, and `shared_counts` those
        of the images whose group also has training images.
        """
        pooled: Counter[tuple[int, int]] = Counter()
        for true, predicted, count in confusion:
            pooled[true, predicted] += count
        self.confusion = sorted((true, predicted, count) for (true, predicted), count in pooled.items())
        ends = [0, *itertools.accumulate(len(names) for names in self.tasks[: task + 1])]
        row = [metrics.compute_accuracy(self.confusion, range(*span)) for span in itertools.pairwise(ends)]
        self._set_scores(task, metrics.compute_accuracy(self.confusion), row, site_counts)
        self.shared_group_images = sum(shared_counts)
        unshared = [
            *self.confusion,
            (0, 0, -shared_counts[0]),
            (0, metrics.ANY_OTHER_CLASS, -shared_counts[1]),
        ]
        self.accuracy_without_shared_groups = metrics.compute_accuracy(unshared)

        by_class = defaultdict(list)
        for entry in self.confusion:
            by_class[entry[0]].append(entry)
        classes = itertools.chain(*self.tasks[: task + 1])
        self.class_recall = {name: metrics.compute_accuracy(by_class[i]) for i, name in enumerate(classes)}
        self.balanced_accuracy = metrics.compute_mean(self.class_recall.values())

    def add_noisy_evaluation(self, task: int, by_site: Mapping[str, list[list[float]]]) -> None:
        """Enter each site's noisy numbers of correct and incorrect test units of each task up to `task`."""

        def add_counts(rows: Iterable[Sequence[float]]) -> list[float]:
            return [*map(sum, zip(*rows, strict=True))]

        site_counts = {site: add_counts(rows) for site, rows in by_site.items()}
        row = [metrics.compute_percentage(*add_counts(rows)) for rows in zip(*by_site.values(), strict=True)]
        self._set_scores(
            task, metrics.compute_percentage(*add_counts(site_counts.values())), row, site_counts
        )
        for site, counts in site_counts.items():
            self.sites[site].test_images = max(0, round(sum(counts)))

    def _set_scores(
        self,
        task: int,
        accuracy: float | None,
        row: list[float | None],
        site_counts: Mapping[str, Sequence[float]],
    ) -> None:
        self.final_accuracy, self.accuracy[task:], self.accuracy_matrix[task:] = accuracy, [accuracy], [row]
        self.average_accuracy = metrics.compute_mean(self.accuracy)
        self.forgetting = metrics.compute_forgetting(self.accuracy_matrix)
        for name, site in self.sites.items():
            site.accuracy = metrics.compute_percentage(*site_counts.get(name, (0, 0)))
        self.site_mean_accuracy = metrics.compute_mean(site.accuracy for site in self.sites.values())
