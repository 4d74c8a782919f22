"""Finding a data set's label tables, and reading what their rows say about its images."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fedproj.data.names import get_class_key
from fedproj.data.options import DRAWN_PARTITIONS, SourceOptions
from fedproj.data.sources import SplitName, columns
from fedproj.data.sources.columns import Table
from fedproj.data.sources.file_index import FileIndex
from fedproj.data.sources.files import FileListing
from fedproj.data.sources.layout import parse_split_name
from fedproj.data.tables import Row, read_sheets
from fedproj.errors import FedprojError, format_names, suggest_choice

_MAX_TABLES_IN_DIRECTORY, _MAX_TABLE_DEPTH, _PROBED_ROW_COUNT = 50, 3, 2000
_NUMBER = re.compile(r"\d+(?:[.,]0+)?")
_GENERIC_WORDS = frozenset(["image", "images", "img", "imgs", "data", "set", "label", "labels", "photos"])


@dataclass
class Annotation:
    """What the tables say about one image."""

    label: str = ""
    split: SplitName = ""
    site: str = ""
    groups: tuple[str, ...] = ()


@dataclass
class Annotations:
    """The merged rows of all tables, by the image's path."""

    images: dict[str, Annotation] = field(default_factory=lambda: defaultdict(Annotation))
    used_tables: list[str] = field(default_factory=list)
    label_source: str = ""
    """The label column and its table, for messages."""
    has_certain_labels: bool = False
    """Whether a setting or the column's name identifies the labels, and not only their values."""
    label_error: FedprojError | None = None
    """Set if several columns with unusual names may hold the labels."""
    rows_without_file: int = 0
    notes: list[str] = field(default_factory=list)


def read_annotations(root: Path, files: FileListing, options: SourceOptions) -> Annotations:
    """Read the tables that `labels` names or, by default, those near the root whose rows name images."""
    annotations = Annotations()
    paths = _find_tables(root, files, options.labels)
    reader = _TableReader(files.images, options, annotations) if paths else None
    for path in paths:
        try:
            sheets = read_sheets(root / path)
        except FedprojError as error:
            hint = " (labels=none ignores all tables)" if options.labels == "auto" else ""
            raise FedprojError(f"{error}{hint}") from error
        is_used = [reader.read_sheet(path, sheet, rows) for sheet, rows in sheets.items() if reader and rows]
        if any(is_used):
            annotations.used_tables.append(path)
        elif options.labels != "auto":
            raise FedprojError(f"no column of {path} names an image in the data set")
    for setting, requested in _get_requested_columns(options).items():
        found = reader.column_names if reader else []
        if requested and not columns.find_column(found, requested):
            choices = [*found, *DRAWN_PARTITIONS, "folders"] if setting == "partition" else found
            problem = suggest_choice(requested, choices) if choices else "no table names the images"
            raise FedprojError(f"{setting}={requested} is not a column of a label table; {problem}")
    return annotations


def _get_requested_columns(options: SourceOptions) -> dict[str, str]:
    return {
        "file-column": options.file_column,
        "label-column": "" if options.label_column == "none" else options.label_column,
        "split-column": "" if options.split_column == "none" else options.split_column,
        "group-column": options.group_column,
        "partition": options.site_column,
    }


def _find_tables(root: Path, files: FileListing, labels: str) -> list[str]:
    if labels == "none":
        return []
    if labels == "auto":
        # Many tables in one directory are measurements of single images.
        counts = Counter(path.rpartition("/")[0] for path in files.tables)
        return [
            path
            for path in files.tables
            if path.count("/") <= _MAX_TABLE_DEPTH
            and counts[path.rpartition("/")[0]] <= _MAX_TABLES_IN_DIRECTORY
            and "submission" not in path.lower()
        ]
    paths = []
    for pattern in [labels] if (root / labels).is_file() else labels.split(","):
        pattern = str(Path(pattern.strip()).expanduser())
        matches = [pattern] if (root / pattern).is_file() else sorted(glob.glob(pattern, root_dir=root))  # noqa: PTH207
        if not matches:
            raise FedprojError(
                f"labels: there is no file {root / pattern}; {suggest_choice(pattern, files.tables)}"
            )
        paths += [each.removeprefix(f"{root}/") for each in matches]
    return paths


class _TableReader:
    """Adds the rows of one sheet after another to `annotations`."""

    def __init__(self, images: Sequence[str], options: SourceOptions, annotations: Annotations) -> None:
        self._options, self._annotations, self._index = options, annotations, FileIndex(images)
        parents = {PurePosixPath(directory) for directory in {path.rpartition("/")[0] for path in images}}
        self._directories = {each for parent in parents for each in (parent, *parent.parents) if each.name}
        self._image_count = len(images)
        self.column_names: list[str] = []

    def read_sheet(self, path: str, sheet: str, rows: list[Row]) -> bool:
        """Return whether the sheet names any image."""
        header_index, is_header = columns.find_header(rows, _get_requested_columns(self._options).values())
        header = rows[header_index].cells
        if not is_header and any(map(self._index.has_stem, filter(None, header))):
            header, header_index = [], header_index - 1
        table = columns.build_table(f"{path} ({sheet})" if sheet else path, header, rows[header_index + 1 :])
        if self._lists_classes(table) or (file_column := self._choose_file_column(table)) is None:
            return False
        self.column_names += table.columns
        others = [name for name in table.columns if name != file_column]
        split_column = self._choose_split_column(table, others)
        site_column = self._options.site_column and columns.find_column(others, self._options.site_column)
        site_columns = [site_column] if site_column else columns.find_columns(others, columns.SITE_COLUMN)
        group_columns = self._choose_group_columns(others)
        reserved = {split_column, *site_columns, *group_columns}
        label_name, labels = self._read_labels(table, [name for name in others if name not in reserved])
        if labels and not self._options.group_column:  # a column such as `group` may only repeat the class
            group_columns = [
                name for name in group_columns if not columns.is_one_to_one(table.columns[name], labels)
            ]

        empty = [""] * len(table.lines)
        sites, split_values = (
            table.read_values(name) if name else empty
            for name in (next(iter(site_columns), ""), split_column)
        )
        splits = self._parse_splits(table, split_column, split_values)
        default_split = parse_split_name(sheet) or parse_split_name(Path(path).stem, allow_other_words=True)
        groups = {columns.simplify_column_name(name): table.read_values(name) for name in group_columns}
        scope = self._find_scope(path, sheet)
        for index, identifier in enumerate(table.columns[file_column]):
            label, where = (labels or empty)[index], f"{table.name}, line {table.lines[index]}"
            matches = self._index.find_files(
                identifier, scope, filter(None, [sites[index], split_values[index]])
            )
            if len(matches) > 1:  # files are often in directories that repeat their label
                matches = self._index.find_files(
                    identifier, scope, [sites[index], split_values[index], label]
                )
            if len(matches) > 1:
                raise FedprojError(
                    f"{where}: the id fits {len(matches)} images. Give paths in the table, choose images "
                    "with include or exclude, or ignore the table with labels=none",
                    f"{identifier!r} fits {format_names(matches)}",
                )
            if not matches:
                self._annotations.rows_without_file += 1
                continue
            row_groups = tuple(
                f"{name}={_normalize_group(values[index])}"
                for name, values in groups.items()
                if values[index]
            )
            annotation = Annotation(
                label, splits[index] or default_split, sites[index] if site_column else "", row_groups
            )
            self._merge_annotation(matches[0], annotation, where)
        used = {
            "files": file_column,
            "labels": label_name,
            "splits": split_column,
            "groups": ", ".join(group_columns),
        }
        self._annotations.notes.append(
            f"{table.name} gives "
            + ", ".join(f"{what} in column {name!r}" for what, name in used.items() if name)
        )
        if site_columns and not site_column and not self._options.has_site_directories:
            self._annotations.notes.append(
                f"partition={site_columns[0]} would simulate a site for each value of that column"
            )
        return True

    def _lists_classes(self, table: Table) -> bool:
        """Recognise a table such as `id,class` that has one row for each class, and not for each image."""
        labels = [table.columns[name] for name in columns.find_columns(table.columns, columns.LABEL_COLUMN)]
        is_short = self._options.labels == "auto" and 1 < len(table.lines) < self._image_count / 2
        return is_short and any(len(set(values)) == len(values) for values in labels)

    def _merge_annotation(self, path: str, new: Annotation, where: str) -> None:
        known = self._annotations.images[path]
        for what in ("label", "split", "site"):
            earlier, value = getattr(known, what), getattr(new, what)
            if earlier and value and get_class_key(earlier) != get_class_key(value):
                raise FedprojError(
                    f"{where}: an image is given the {what} {value!r}, and {earlier!r} in an earlier row. An "
                    f"image has one {what}: correct the row, or choose one table with labels=FILE",
                    f"The image is {path!r}",
                )
            setattr(known, what, earlier or value)
        known.groups += new.groups

    def _choose_file_column(self, table: Table) -> str | None:
        if requested := self._options.file_column:
            return columns.find_column(table.columns, requested)
        step = 1 + len(table.lines) // _PROBED_ROW_COUNT
        matches = {
            name: {*filter(self._index.has_stem, filter(None, values[::step]))}
            for name, values in table.columns.items()
        }
        named = columns.find_columns(table.columns, columns.FILE_COLUMN)
        other_kinds = {*columns.find_columns(table.columns, columns.LABEL_COLUMN)}
        # Numbers in any column may equal numeric file names by chance, so an unnamed one must fit well.
        candidates = [
            name
            for name, found in matches.items()
            if found
            and name not in other_kinds
            and (
                name in named
                or not all(map(_NUMBER.fullmatch, found))
                or 2 * len(found) > len(table.lines[::step])
            )
        ]
        if not candidates:
            if named and other_kinds:
                raise FedprojError(
                    f"{table.name} looks like a label table, but no id in its column {named[0]!r} names an "
                    "image. Correct the ids, set file-column, or ignore the table with labels=none",
                    f"Its first id is {table.columns[named[0]][0]!r}",
                )
            return None
        ranks = {
            name: (not all(map(_NUMBER.fullmatch, matches[name])), name in named, len(matches[name]))
            for name in candidates
        }
        best = [name for name in candidates if ranks[name] == max(ranks.values())]
        best.sort(key=lambda name: -max(map(len, matches[name])))  # a path says more than a file name
        files = [[self._index.find_files(value) for value in table.columns[name][::step]] for name in best]
        if any(
            set(a).isdisjoint(b)
            for other in files[1:]
            for a, b in zip(files[0], other, strict=True)
            if a and b
        ):
            raise FedprojError(
                f"several columns of {table.name} name images: set file-column to one of {format_names(best)}"
            )
        return best[0]

    def _choose_split_column(self, table: Table, names: list[str]) -> str:
        if requested := self._options.split_column:
            return columns.find_column(names, requested) or ""
        named = columns.find_columns(names, columns.SPLIT_COLUMN)
        by_value = [
            name
            for name in names
            if len(values := set(table.columns[name]) - {""}) <= 6
            and "train" in (splits := [*map(parse_split_name, values)])
            and (name in named or (all(splits) and len(values) > 1))
        ]
        if len(by_value) > 1:
            raise FedprojError(
                f"several columns of {table.name} give a split: set split-column to one of "
                f"{format_names(by_value)}"
            )
        return next(
            iter(by_value or [name for name in named if columns.simplify_column_name(name) == "split"]), ""
        )

    def _choose_group_columns(self, names: list[str]) -> list[str]:
        if requested := self._options.group_column:
            return [name] if (name := columns.find_column(names, requested)) else []
        return [
            name
            for name in columns.find_group_columns(names)
            if not columns.find_column([name], self._options.label_column)
        ]

    def _read_labels(self, table: Table, candidates: list[str]) -> tuple[str, list[str]]:
        annotations, found = self._annotations, None
        if requested := self._options.label_column:
            if name := columns.find_column(table.columns, requested):
                found = name, table.read_values(name), True
        else:
            try:
                found = columns.read_labels(
                    table, candidates, {get_class_key(each.name) for each in self._directories}
                )
            except columns.AmbiguousLabelsError as error:
                if error.is_named or self._options.labels != "auto":
                    raise
                annotations.label_error = error
        if found is None:
            return "", []
        name, labels, is_certain = found
        annotations.label_source = f"column {name!r} of {table.name}"
        annotations.has_certain_labels |= is_certain or self._options.labels != "auto"
        return name, labels

    def _parse_splits(self, table: Table, column: str, values: list[str]) -> list[SplitName]:
        splits = {value: parse_split_name(value) for value in set(values)}
        if unknown := sorted(value for value, split in splits.items() if value and not split):
            raise FedprojError(
                f"column {column!r} of {table.name} has {format_names(unknown)} where train, test or val is "
                "expected. Correct them, or ignore the column with split-column=none"
            )
        return [splits[value] for value in values]

    def _find_scope(self, path: str, sheet: str) -> list[str]:
        """Return the directories that a table is about: those that it is named after, else its own."""
        table = PurePosixPath(path)
        base = next((each for each in table.parents if each in self._directories), PurePosixPath())
        words = _split_words(f"{table.stem} {sheet}")
        below = [each for each in self._directories if each.is_relative_to(base) and each != base]
        scores = {each: len(own) for each in below if (own := _split_words(each.name)) and own <= words}
        named = [each for each, score in scores.items() if score == max(scores.values())]
        return [f"{each}/" for each in named or [base] if each.name]


def _split_words(name: str) -> set[str]:
    words = set(re.findall(r"[^\W\d_]+|\d+", name.casefold())) - _GENERIC_WORDS
    return {parse_split_name(word) or word for word in words}


def _normalize_group(value: str) -> str:
    return value.lstrip("0") if value.isdigit() else get_class_key(value)
