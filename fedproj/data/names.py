"""Class names: when two spellings are one class, and how names are ordered."""

import re
import unicodedata
from pathlib import Path

MAX_CLASSES = 10_000


def normalize_name(name: str) -> str:
    """Return a name as it is shown: in one Unicode form, without outer spaces."""
    return unicodedata.normalize("NFC", name).strip()


def get_class_key(name: str) -> str:
    """Return what every spelling of one class has in common."""
    return normalize_name(name.casefold())


def get_natural_sort_key(name: str) -> list[str | int]:
    """Order numbers within names by value, so that `grade2` precedes `grade10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,100})", name))]


def get_label_texts(classes: list[str], path: Path | None) -> list[str]:
    """Return what CLIP is told about each class: its row of a `name,text` file, else its name."""
    from fedproj.data.class_files import read_label_texts  # it imports this module

    texts = read_label_texts(path, classes) if path else {}
    return [texts.get(get_class_key(name), name.replace("_", " ")) for name in classes]
