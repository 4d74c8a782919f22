"""Runs that differ only in their seed, merged into means and spreads."""

import itertools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedproj.results.metrics import ANY_OTHER_CLASS
from fedproj.results.report.runs import Run
from fedproj.results.run_results import RunResults
from fedproj.settings import Settings, Trait

_MERGED_SETTINGS = (*Settings.list_keys(Trait.INCIDENTAL), "seed")
# Two strategies differ in many defaults. A label shows only these of them.
_WORK_SETTINGS = Settings.list_keys(Trait.WORKLOAD)


class Summary(NamedTuple):
    """A mean over runs, with the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> "Summary | None":
        """Summarise the values that exist."""
        if not (present := [value for value in values if value is not None]):
            return None
        return cls(statistics.fmean(present), statistics.stdev(present) if len(present) > 1 else None)


@dataclass(frozen=True)
class Group:
    """The runs of one setting, by seed."""

    label: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        """The run that stands for the others, where figures cannot be merged."""
        return self.runs[0]

    @property
    def seeds(self) -> list[int]:
        """Each run's seed."""
        return [run.results.settings.get("seed", 0) for run in self.runs]

    def summarize_metric(self, get_metric: Callable[[RunResults], float | None]) -> Summary | None:
        """Merge one figure of each run."""
        return Summary.from_values(get_metric(run.results) for run in self.runs)

    def summarize_series(
        self, get_metrics: Callable[[RunResults], Iterable[float | None]]
    ) -> list[Summary | None]:
        """Merge a list of figures, index by index."""
        columns = itertools.zip_longest(*(get_metrics(run.results) for run in self.runs))
        return [Summary.from_values(column) for column in columns]

    def summarize_matrix(self) -> list[list[Summary | None]]:
        """Merge the accuracy matrices."""
        rows = zip(*(run.results.accuracy_matrix for run in self.runs), strict=True)
        return [[Summary.from_values(cell) for cell in zip(*row, strict=True)] for row in rows]

    def summarize_sites(self) -> dict[str, list[Summary | None]]:
        """Merge each site's accuracy, training images and test images."""
        scores = defaultdict(list)
        for run in self.runs:
            for name, site in run.results.sites.items():
                scores[name].append((site.accuracy, site.train_images, site.test_images))
        return {
            name: [Summary.from_values(each) for each in zip(*rows, strict=True)]
            for name, rows in scores.items()
        }

    def list_confusions(self, limit: int) -> list[tuple[str, str, int, float]]:
        """Return the commonest mistakes: true and predicted class, images, and per cent of the class."""
        mistakes, sizes = Counter[tuple[str, str]](), Counter[str]()
        for run in self.runs:
            names = run.classes  # their order follows the seed
            for true, predicted, count in run.results.confusion:
                sizes[names[true]] += count
                if predicted not in (true, ANY_OTHER_CLASS):
                    mistakes[names[true], names[predicted]] += count
        return [
            (true, predicted, n, 100 * n / sizes[true])
            for (true, predicted), n in mistakes.most_common(limit)
        ]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Merge the seeds of each setting, and label each by what sets it apart."""
    merged: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        results = run.results
        # A run that has not finished has other figures, and real sites are not named by any setting.
        state = [results.status, len(results.accuracy), [*results.sites], sorted(run.classes)]
        if results.settings.get("folds"):  # a class of one group is missing from one fold
            state.pop()
        merged[json.dumps([_get_identity(results), state], sort_keys=True)].append(run)
    tables = [_get_identity(members[0].results) for members in merged.values()]
    labels = [_format_label(table, tables) for table in tables]
    groups = []
    for label, members in zip(labels, merged.values(), strict=True):
        members.sort(key=lambda run: run.results.settings.get("seed", 0))
        if labels.count(label) > 1:
            label += f" in {members[0].directory.name}"
        if (status := members[0].results.status) != "completed":
            label += f" ({status})"
        groups.append(Group(label, members))
    return groups


def _get_identity(results: RunResults) -> dict[str, Any]:
    table = {key: value for key, value in results.settings.items() if key not in _MERGED_SETTINGS}
    return table | {"continue-from": bool(table.get("continue-from"))}  # each seed has its own parent


def _format_label(table: dict[str, Any], tables: Sequence[dict[str, Any]]) -> str:
    strategy, words = table.get("strategy"), []
    siblings = [other for other in tables if other.get("strategy") == strategy]
    for key, value in table.items():
        candidates = tables if key in _WORK_SETTINGS else siblings
        if any(other.get(key, value) != value for other in candidates):
            shown = (
                str(value).rpartition("/")[2]
                if key in ("dataset", *Settings.list_keys(Trait.PATH))
                else value
            )
            words.append(f"{key}={str(shown).lower() if isinstance(shown, bool) else shown}")
    return " ".join([str(strategy), *words])
