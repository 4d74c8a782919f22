"""The table of headline figures, with one row for each setting."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedproj.results.report.groups import Group
from fedproj.results.run_results import RunResults
from fedproj.results.spreadsheet import format_csv_line


class Column(NamedTuple):
    """A figure's name in the CSV, its heading on the page, and where it comes from."""

    name: str
    heading: str
    get_metric: Callable[[RunResults], float | None]


COLUMNS = (
    Column("final_accuracy", "Final accuracy, %", lambda results: results.final_accuracy),
    Column("average_accuracy", "Average over tasks, %", lambda results: results.average_accuracy),
    Column("forgetting", "Forgetting, points", lambda results: results.forgetting),
    Column("balanced_accuracy", "Balanced accuracy, %", lambda results: results.balanced_accuracy),
    Column("site_mean_accuracy", "Site mean, %", lambda results: results.site_mean_accuracy),
    Column("upload_mb", "Up, MB", lambda results: results.upload_bytes / 1e6),
    Column("download_mb", "Down, MB", lambda results: results.download_bytes / 1e6),
    Column("seconds", "Seconds", lambda results: results.seconds),
    Column("parent_seconds", "Earlier runs, seconds", lambda results: results.parent_seconds or None),
    Column(
        "accuracy_without_shared_groups",
        "Without shared groups, %",
        lambda results: results.accuracy_without_shared_groups if results.shared_group_images else None,
    ),
)
_OPTIONAL_COLUMNS = COLUMNS[-2:]
CSV_START = "setting,status,runs,seeds,"


def select_page_columns(groups: Sequence[Group]) -> list[Column]:
    """Return the columns for the page, which leaves out the optional ones that no run has."""
    return [
        each
        for each in COLUMNS
        if each not in _OPTIONAL_COLUMNS or any(g.summarize_metric(each.get_metric) for g in groups)
    ]


def format_csv(groups: Sequence[Group]) -> str:
    """Return the table, with each figure's standard deviation in a column of its own."""
    lines = [CSV_START + format_csv_line(name for each in COLUMNS for name in (each.name, f"{each.name}_sd"))]
    for group in groups:
        numbers = (n for each in COLUMNS for n in group.summarize_metric(each.get_metric) or (None, None))
        metadata = group.label, group.first.results.status, len(group.runs), " ".join(map(str, group.seeds))
        lines.append(format_csv_line([*metadata, *(None if n is None else round(n, 4) for n in numbers)]))
    return "".join(lines)
