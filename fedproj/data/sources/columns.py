"""Choosing the columns of a label table by their names and their values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedproj.data.names import get_class_key
from fedproj.data.tables import Row
from fedproj.errors import FedprojError, format_names

_ID = "(?:id|ids|name|no|nr|number|code|uid|idx|index)?"
FILE_COLUMN = re.compile(
    f"(?:image|img|file|photo|picture|scan|sample){_ID}|id|name|(?:image|img|file|rel)?path|imagefile"
)
LABEL_COLUMN = re.compile(
    f"(?:(?:class|fine|true|image)?labels?|class|category|diagnosis|dx|target|finding|species|y|cls){_ID}"
)
SPLIT_COLUMN = re.compile("split|subset|set|partition|usage|phase|traintest|datasplit|datasetsplit")
SITE_COLUMN = re.compile(f"(?:site|hospital|cent(?:er|re)|lab|laboratory|institution|clinic|domain){_ID}")
_GROUP_COLUMN = re.compile(
    f"(?:group|patient|subject|participant|person|donor|case|slide|video|lesion|study){_ID}|pid|mrn"
)
_KNOWN_COLUMNS = (FILE_COLUMN, LABEL_COLUMN, SPLIT_COLUMN, SITE_COLUMN, _GROUP_COLUMN)
_MAX_TITLE_ROWS = 50
_MISSING_VALUES = ("nan", "na", "n/a", "#n/a", "null", "<na>", "-", "?")


@dataclass(frozen=True)
class Table:
    """The values of each column, for the rows below the header. `name` is for messages."""

    name: str
    columns: dict[str, list[str]]
    lines: list[int]

    def read_values(self, column: str) -> list[str]:
        """Return a column with missing values as empty strings, and 1.0 as 1."""
        cleaned = {
            value: "" if value.lower() in _MISSING_VALUES else re.sub(r"^(-?\d+)[.,]0+$", r"\1", value)
            for value in set(self.columns[column])
        }
        return [cleaned[value] for value in self.columns[column]]


def simplify_column_name(name: str) -> str:
    """Reduce `Image ID` and `image_id` to one form."""
    return re.sub(r"[\W_]", "", name.casefold())


def find_column(names: Iterable[str], requested: str) -> str | None:
    """Return the name that equals `requested`, or else one that differs only in case and punctuation."""
    matches = [name for name in names if simplify_column_name(name) == simplify_column_name(requested)]
    return requested if requested in matches else next(iter(matches), None)


def find_columns(names: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    """Return the names that are usual for a kind of column."""
    return [name for name in names if pattern.fullmatch(simplify_column_name(name))]


def find_group_columns(names: Iterable[str]) -> list[str]:
    """Return the columns that name a patient, a slide, a video or the like."""
    return find_columns(names, _GROUP_COLUMN)


def find_header(rows: Sequence[Row], requested_columns: Iterable[str]) -> tuple[int, bool]:
    """Return the header's index below any title rows, and whether a known column name identifies it."""
    requested = {simplify_column_name(name) for name in requested_columns if name}
    first_rows = [
        [simplify_column_name(cell) for cell in row.cells if cell] for row in rows[:_MAX_TITLE_ROWS]
    ]
    scores = [
        sum(cell in requested or any(each.fullmatch(cell) for each in _KNOWN_COLUMNS) for cell in cells)
        if len(cells) > 1
        else 0
        for cells in first_rows
    ]
    if max(scores):
        return scores.index(max(scores)), True
    widths = sorted(map(len, first_rows))
    return next(
        index for index, cells in enumerate(first_rows) if len(cells) >= widths[len(widths) // 2]
    ), False


def build_table(name: str, header: Sequence[str], rows: Sequence[Row]) -> Table:
    """Return the columns that have values. A column without a name of its own is named by its number."""
    columns = {}
    for index in range(max((len(row.cells) for row in rows), default=0)):
        if any(values := [row.cells[index] if index < len(row.cells) else "" for row in rows]):
            title = header[index] if index < len(header) else ""
            columns[title if title and title not in columns else str(index + 1)] = values
    return Table(name, columns, [row.line for row in rows])


def read_labels(
    table: Table, candidates: Sequence[str], directory_names: set[str]
) -> tuple[str, list[str], bool] | None:
    """Return the label column's name, its values and whether it is certain; None if there is none."""
    named = find_columns(candidates, LABEL_COLUMN)
    if not named and (one_hot := _read_one_hot_labels(table, candidates)):
        return one_hot
    values = {column: table.read_values(column) for column in named or candidates}
    if not named:
        values = {column: each for column, each in values.items() if 2 <= len(set(each)) <= len(each) / 2}
    if not values:
        return None
    mirrored = {
        name: each for name, each in values.items() if {*map(get_class_key, set(each))} <= directory_names
    }
    if len(mirrored) == 1:  # it repeats the class directories
        values = mirrored
    # `label` and `label_id` are the same reading, and the names are the more useful form.
    column = min(values, key=lambda name: all(value.isdigit() for value in values[name] if value))
    if not all(is_one_to_one(values[column], each) for each in values.values()):
        raise AmbiguousLabelsError(
            f"{table.name} has several columns that may hold the classes: set label-column to one of "
            f"{format_names(values, limit=20)}",
            is_named=bool(named),
        )
    return column, values[column], bool(named)


class AmbiguousLabelsError(FedprojError):
    """Several columns may hold the labels. `is_named` says whether their names suggest that."""

    def __init__(self, message: str, *, is_named: bool = True) -> None:
        super().__init__(message)
        self.is_named = is_named


def is_one_to_one(first: Sequence[str], second: Sequence[str]) -> bool:
    """Say whether two columns divide the rows in the same way."""
    pairs = {(get_class_key(a), get_class_key(b)) for a, b in set(zip(first, second, strict=True))}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _read_one_hot_labels(table: Table, candidates: Sequence[str]) -> tuple[str, list[str], bool] | None:
    binary = {name: values for name in candidates if set(values := table.read_values(name)) <= {"0", "1"}}
    rows = list(zip(*binary.values(), strict=True))
    if len(binary) < 2 or any(row.count("1") != 1 for row in rows):
        return None
    names = list(binary)
    return ", ".join(names), [names[row.index("1")] for row in rows], True
