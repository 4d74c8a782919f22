"""From runs to the page: what is shown, and how much of it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from fedproj.errors import FedprojError
from fedproj.results.caveats import describe_scores
from fedproj.results.metrics import compute_task_forgetting
from fedproj.results.report import charts, table
from fedproj.results.report.groups import Group, group_runs
from fedproj.results.report.runs import Run
from fedproj.results.report.template import PAGE, PAGE_START
from fedproj.storage import write_atomically

MAX_TASKS, MAX_CELLS, MAX_CONFUSIONS, MAX_IMAGES = 25, 6000, 10, 64


def write_report(paths: Sequence[Path], page: Path) -> Path:
    """Write the page and, beside it, the table as CSV. Return the table's path."""
    runs = (run for path in paths for run in Run.from_path(path.resolve()).expand_folds())
    groups = group_runs([*{run.directory: run for run in runs}.values()])
    csv_path = page.with_suffix(".csv")
    if page.suffix.lower() not in (".html", ".htm"):
        raise FedprojError(f"the page's name must end in .html, and {page.name} does not")
    for file, start in ((page, PAGE_START), (csv_path, table.CSV_START)):
        if file.exists() and not (file.is_file() and file.read_bytes().startswith(start.encode())):
            raise FedprojError(f"{file} exists and is not a report: move it, or choose another name with -o")
    write_atomically(page, _encode_text(render_page(groups)))
    write_atomically(csv_path, _encode_text(table.format_csv(groups)))
    return csv_path


def render_page(groups: Sequence[Group]) -> str:
    """Return the page. Every value is escaped."""
    accuracy = [group.summarize_series(lambda results: results.accuracy) for group in groups]
    forgetting = [
        group.summarize_series(lambda results: compute_task_forgetting(results.accuracy_matrix))
        for group in groups
    ]
    loss = [group.summarize_series(lambda results: itertools.chain(*results.loss)) for group in groups]
    template = jinja2.Template(PAGE, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return template.render(
        columns=table.select_page_columns(groups),
        describe_scores=describe_scores,
        csv=charts.create_data_uri("text/csv", _encode_text(table.format_csv(groups))),
        charts={
            "Accuracy over tasks": charts.plot_lines(accuracy, "After task", "Accuracy on seen classes, %"),
            "Forgetting by task": charts.plot_lines(forgetting, "Task", "Best minus final, points"),
            "Loss by round": charts.plot_lines(loss, "Round, over all tasks", "Mean training loss"),
        },
        sections=[
            _build_section(*each) for each in zip(groups, charts.list_line_styles(len(groups)), strict=True)
        ],
    )


def _build_section(group: Group, line_style: tuple[str, str]) -> dict[str, Any]:
    matrix, images = group.summarize_matrix(), group.first.load_synthetic_images(MAX_IMAGES)
    stride = 1 + (len(matrix) - 1) // MAX_TASKS if matrix else 1
    return {
        "group": group,
        "line_style": line_style,
        "matrix": matrix,
        "shown_tasks": range(len(matrix))[::-stride][::-1],
        "confusions": group.list_confusions(MAX_CONFUSIONS),
        "split": _build_split_table(group.first),
        "images": [] if images is None else [charts.encode_thumbnail(image) for image in images],
    }


def _build_split_table(run: Run) -> dict[str, Any] | None:
    """Lay out the class-by-site counts, for the first classes alone if there are very many cells."""
    if not (counts := run.count_site_images()):
        return None
    classes = run.classes[: max(1, MAX_CELLS // len(counts))]
    rows = {site: row[: len(classes)] for site, row in counts.items()}
    starts = set(itertools.accumulate(len(task) for task in run.results.tasks))
    return {
        "classes": classes,
        "rows": rows,
        "max_count": max(1, *itertools.chain(*rows.values())),
        "starts": starts,
    }


def _encode_text(text: str) -> bytes:
    return text.encode(errors="replace")  # a directory's name may not be valid Unicode
