"""The files that list classes: `class-order` and `label-texts`."""

import csv
import difflib
from collections.abc import Collection, Sequence
from pathlib import Path

from fedproj.data.names import get_class_key, normalize_name
from fedproj.data.tables import read_sheets, read_text
from fedproj.errors import FedprojError, format_names

MAX_LIST_BYTES = 10_000_000
_MIN_TYPO_SIMILARITY = 0.75


def read_class_list(path: Path, known_classes: Collection[str] = ()) -> list[str]:
    """Read one class a line. A line not in `known_classes` loses a spreadsheet's quotes and padding."""
    known, names = {get_class_key(name) for name in known_classes}, dict[str, str]()
    for number, line in enumerate(read_text(path, MAX_LIST_BYTES).split("\n"), 1):
        name = normalize_name(line)
        if get_class_key(name) not in known:
            name = name.strip(",;\t ")
            if name.startswith('"'):
                name = normalize_name(next(csv.reader([name]))[0])
        if name and get_class_key(name) in names:
            raise FedprojError(f"{path}, line {number}: class {name!r} is listed twice")
        if name:
            names[get_class_key(name)] = name
    return list(names.values())


def read_label_texts(path: Path, classes: Sequence[str]) -> dict[str, str]:
    """Read `name,text` rows, by `class_key`. Further columns, and rows of other classes, are ignored."""
    keys, texts, lines = {get_class_key(name): name for name in classes}, dict[str, str](), dict[str, int]()
    swapped: dict[str, int] = {}
    for line, row in next(iter(read_sheets(path, MAX_LIST_BYTES).values())):
        name, *rest = filter(None, row)
        if rest and get_class_key(name) not in keys and get_class_key(rest[0]) in keys:
            swapped[get_class_key(rest[0])] = line
        if not rest and get_class_key(name) in keys:
            raise FedprojError(f"{path}, line {line}: expected name,text but found only {name!r}")
        if rest and texts.setdefault(get_class_key(name), text := " ".join(rest[0].split())) != text:
            raise FedprojError(f"{path}, line {line}: class {name!r} is given a second text")
        lines[get_class_key(name)] = line
    if keys.keys().isdisjoint(texts):
        raise FedprojError(f"{path} has none of the classes, such as {classes[0]!r}, in its first column")
    if lines_swapped := [line for key, line in swapped.items() if key not in texts]:
        raise FedprojError(f"{path}, line {lines_swapped[0]}: expected name,text but the class is second")
    unknown = [key for key in texts if key not in keys]
    for key in (key for key in keys if key not in texts):
        if typos := difflib.get_close_matches(key, unknown, 1, _MIN_TYPO_SIMILARITY):
            raise FedprojError(
                f"{path}, line {lines[typos[0]]}: {format_names(typos)} is not a class, and the class "
                f"{keys[key]!r} "
                "has no text: correct the name, or add a row for that class"
            )
    return texts
