"""Reading CSV, TSV, JSONL and spreadsheet files as rows of text."""

import csv
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fedproj.data.names import normalize_name
from fedproj.errors import FedprojError, get_first_line

MAX_TABLE_BYTES = 500_000_000
_SEPARATORS, _SNIFFED_ROW_COUNT = "\t;,|", 200


class Row(NamedTuple):
    """A row that is not empty, and its line or row number in the file."""

    line: int
    cells: list[str]


def read_sheets(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> dict[str, list[Row]]:
    """Return each sheet's rows by its name. A text file has one sheet, whose name is empty."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        _check_size(path, max_bytes // 10)  # these are compressed
        return _read_workbook(path)
    text = read_text(path, max_bytes)
    if path.suffix.lower() == ".jsonl":
        return {"": _parse_json_lines(path, text)}
    try:
        separator = max(_SEPARATORS, key=lambda each: _score_separator(text, each))
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=False)
        return {"": _build_rows((reader.line_num, cells) for cells in reader)}
    except csv.Error as error:
        raise FedprojError(f"cannot read {path} as a table: {error}") from error


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    _check_size(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FedprojError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FedprojError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from error


def _check_size(path: Path, max_bytes: int) -> None:
    if path.is_file() and path.stat().st_size > max_bytes:
        raise FedprojError(f"{path} is larger than the limit of {max_bytes:,} bytes")


def _score_separator(text: str, separator: str) -> int:
    """Count the first rows that have the commonest number of cells, if that is more than one."""
    rows = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
    widths = Counter(len(cells) for cells in itertools.islice(rows, _SNIFFED_ROW_COUNT) if len(cells) > 1)
    return max(widths.values(), default=0)


def _read_workbook(path: Path) -> dict[str, list[Row]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            return {
                name: _build_rows(
                    enumerate(workbook.get_sheet_by_name(name).to_python(skip_empty_area=False), 1)
                )
                for name in workbook.sheet_names
            }
    except (OSError, CalamineError) as error:
        raise FedprojError(f"cannot read {path} as a spreadsheet: {get_first_line(error)}") from error


def _parse_json_lines(path: Path, text: str) -> list[Row]:
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records[number] = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError) as error:
                raise FedprojError(f"{path}, line {number}: expected a JSON object ({error})") from error
    columns = [*dict.fromkeys(itertools.chain(*records.values()))]
    values = ((number, [record.get(column) for column in columns]) for number, record in records.items())
    return _build_rows([(0, columns), *values])


def _build_rows(rows: Iterable[tuple[int, Iterable[Any]]]) -> list[Row]:
    converted = (Row(line, [*map(_format_cell, values)]) for line, values in rows)
    return [row for row in converted if any(row.cells)]


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float) and value.is_integer():  # spreadsheets store every number as a float
        value = int(value)
    return "" if value is None else normalize_name(str(value))
