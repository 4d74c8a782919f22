"""CSV in which a user's text stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable

# Spreadsheets evaluate a cell that starts with one of these signs. A bare number is harmless.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def is_formula(text: str) -> bool:
    """Say whether a spreadsheet would evaluate a cell."""
    return bool(_FORMULA.match(text))


def format_csv_line(cells: Iterable[object]) -> str:
    """Return one row, with an apostrophe before any text that would be a formula."""
    line = io.StringIO()
    safe = (f"'{cell}" if isinstance(cell, str) and is_formula(cell) else cell for cell in cells)
    csv.writer(line).writerow(safe)
    return line.getvalue().removesuffix("\r\n") + "\n"
