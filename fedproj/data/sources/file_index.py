"""Matching the ids in a label table to image files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fedproj.data.names import get_class_key
from fedproj.data.sources.files import IMAGE_SUFFIXES

_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_WHOLE_NUMBER = re.compile(r"^(\d+)[.,]0+$")


class FileIndex:
    """Finds files by ids that may lack the directory, the extension or leading zeros, in any letter case."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_directory_and_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path in paths:
            directories, stem, _ = _split_path(path)
            self._by_stem[key := _LEADING_ZEROS.sub("", stem)].append(path)
            self._by_directory_and_stem[directories[-1] if directories else "", key].append(path)
        self._directories = {directory for directory, _ in self._by_directory_and_stem}

    def has_stem(self, identifier: str) -> bool:
        """Say whether any file has the id's name, in whichever directory."""
        return _LEADING_ZEROS.sub("", _split_path(identifier)[1]) in self._by_stem

    def find_files(self, identifier: str, scope: Sequence[str] = (), hints: Iterable[str] = ()) -> list[str]:
        """Return the files that fit an id best.

        An id without a directory must be under one of the directories in `scope`, if there are any.
        Each of the `hints`, such as the row's split or site, prefers files in a directory of that name.
        """
        directories, stem, suffix = _split_path(identifier)
        key = _LEADING_ZEROS.sub("", stem)
        if directories:
            paths = self._by_directory_and_stem.get((directories[-1], key), [])
            if len(paths) > 1:
                depths = {path: _count_common_directories(directories, path) for path in paths}
                paths = [path for path in paths if depths[path] == max(depths.values())]
            # The directory may be one on the machine where the table was written.
            if (
                not paths
                and len(self._by_stem.get(key, ())) == 1
                and directories[-1] not in self._directories
            ):
                paths = self._by_stem[key]
        else:
            paths = self._by_stem.get(key, [])
            if scope:
                paths = [path for path in paths if path.startswith(tuple(scope))]
        preferences: list[Callable[[str], bool]] = [
            *(lambda path, hint=hint: get_class_key(hint) in _split_path(path)[0] for hint in hints),
            lambda path: _split_path(path)[1] == stem,
            lambda path: _split_path(path)[2] == suffix,
            lambda path: path.rpartition("/")[2].startswith(identifier.rpartition("/")[2]),
        ]
        for is_preferred in preferences:
            if len(paths) > 1:
                paths = [*filter(is_preferred, paths)] or paths
        return paths


def _split_path(path: str) -> tuple[list[str], str, str]:
    """Return a path's directories, stem and image extension, in one letter case."""
    *directories, name = get_class_key(path).replace("\\", "/").split("/")
    stem, dot, suffix = name.rpartition(".")
    if not (dot and suffix in IMAGE_SUFFIXES):
        stem, suffix = _WHOLE_NUMBER.sub(r"\1", name), ""
    return [each for each in directories if each not in ("", ".", "..")], stem, suffix


def _count_common_directories(directories: list[str], path: str) -> int:
    pairs = zip(reversed(directories), reversed(_split_path(path)[0]), strict=False)
    return next(
        (count for count, (a, b) in enumerate(pairs) if a != b), min(len(directories), path.count("/"))
    )
