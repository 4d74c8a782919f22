"""A directory or an archive of image files, labelled by its directories or by tables."""

from collections import Counter, defaultdict
from pathlib import Path

from fedproj.data.locate import is_archive
from fedproj.data.names import get_class_key
from fedproj.data.options import SourceOptions
from fedproj.data.sources import Entry, Listing, Source, SplitName
from fedproj.data.sources.archive import extract_archive
from fedproj.data.sources.columns import is_one_to_one
from fedproj.data.sources.files import FileListing, is_hidden, list_files, read_file_stamp
from fedproj.data.sources.label_tables import Annotation, Annotations, read_annotations
from fedproj.data.sources.layout import Placement, find_group_in_path, infer_layout, parse_split_name
from fedproj.data.sources.masks import find_masks
from fedproj.errors import FedprojError

MASK_REASON = "mask or overlay"

type _Layout = dict[str, Placement | str]


class DirectorySource(Source):
    """A key is a path from the root."""

    def __init__(self, path: Path) -> None:
        if not (path.is_dir() or is_archive(path)):
            raise FedprojError(f"there is no image directory at {path}")
        self.identity, self.root = str(path), path if path.is_dir() else extract_archive(path)

    def list_images(self, options: SourceOptions) -> FileListing:
        """List the image files, whatever their labels. `include=*` keeps masks too."""
        files = list_files(self.root, options.include, options.exclude)
        if options.include != "*":
            files.skip_images(dict.fromkeys(find_masks(self.root, files.images), MASK_REASON))
        return files

    def list_sites(self) -> list[str]:
        return sorted(each.name for each in self.root.iterdir() if each.is_dir() and not is_hidden(each.name))

    def list_entries(self, options: SourceOptions) -> Listing:
        files = self.list_images(options)
        annotations = read_annotations(self.root, files, options)
        result = Listing([], files.skipped, annotations.rows_without_file, annotations.notes)
        for path in files.tables:
            if path not in annotations.used_tables:
                result.skipped[path] = "table that is not used"
        sites: dict[str, list[str]] = defaultdict(list)
        for path in files.images:
            if options.has_site_directories and "/" not in path:
                result.skipped[path] = "outside the site directories"
            else:
                sites[path.partition("/")[0] if options.has_site_directories else ""].append(path)
        for site, paths in sites.items():
            try:
                _add_entries(result, site, paths, annotations, options)
            except FedprojError as error:
                raise FedprojError(f"{Path(self.identity, site)}: {error.summary}", error.detail) from error
        return result

    def open_image(self, key: str) -> str:
        return f"{self.root}/{key}"

    def read_stamp(self, key: str) -> str:
        return read_file_stamp(self.open_image(key))


def _add_entries(
    result: Listing, site: str, paths: list[str], annotations: Annotations, options: SourceOptions
) -> None:
    """Add the images of one site, or of the whole data set."""
    start = len(site) + 1 if site else 0
    directories = {path: path[start:].rpartition("/")[0] for path in paths}
    rows = (
        {path: row for path in paths if (row := annotations.images.get(path))} if annotations.images else {}
    )
    labels = {path: row.label for path, row in rows.items() if row.label}
    try:
        layout = _infer_class_directories(Counter(directories.values()), options, annotations)
    except FedprojError:
        if not labels:
            raise
        layout = {}
    groups = {directory: each.group for directory, each in layout.items() if isinstance(each, Placement)}
    if uses_table := bool(labels) and _prefers_table(labels, directories, layout, annotations, options):
        # A table may label one split only, such as a flat val/ beside class directories in train/.
        covered = {directories[path].partition("/")[0] for path in labels}
        rest = Counter(
            each
            for each in directories.values()
            if "/" in each and (top := each.partition("/")[0]) not in covered and parse_split_name(top)
        )
        layout = infer_layout(rest, "auto") if rest else {}
    splits: dict[str, SplitName] = {}
    no_row = Annotation()
    for path, directory in directories.items():
        row, placement = rows.get(path, no_row), layout.get(directory)
        if uses_table and row.label:
            if directory not in splits:
                splits[directory] = _find_split_in_path(directory, row.label, options.split_directories)
                groups[directory] = groups.get(directory) or find_group_in_path(directory, row.label)
            placement = Placement(row.label, splits[directory], groups[directory])
        if isinstance(placement, Placement):
            split = row.split or placement.split
            result.entries.append(
                Entry(path, placement.label, split, site or row.site, row.groups, placement.group)
            )
        else:
            result.skipped[path] = placement or ("no row in the label table" if row is no_row else "no label")


def _infer_class_directories(
    image_counts: Counter[str], options: SourceOptions, annotations: Annotations
) -> _Layout:
    layout = infer_layout(image_counts, options.split_directories)
    labels = {each.label for each in layout.values() if isinstance(each, Placement)}
    if annotations.label_error:
        hint = ", or label-column=none if the directories are the classes" if len(labels) > 1 else ""
        raise FedprojError(f"{annotations.label_error}{hint}")
    if not labels:
        raise FedprojError(
            "the images are not in one directory for each class, and no table labels them: name one with "
            "labels=FILE and, if its columns have unusual names, file-column and label-column"
        )
    return layout


def _prefers_table(
    labels: dict[str, str],
    directories: dict[str, str],
    layout: _Layout,
    annotations: Annotations,
    options: SourceOptions,
) -> bool:
    """Choose between the classes of the table and those of the directories."""
    pairs = [
        (label, placement.label)
        for path, label in labels.items()
        if isinstance(placement := layout.get(directories[path]), Placement)
    ]
    classes = {get_class_key(each.label) for each in layout.values() if isinstance(each, Placement)}
    if options.label_column or len(classes) < 2 or not pairs:
        return True
    agreement = sum(get_class_key(label) == get_class_key(name) for label, name in pairs) / len(pairs)
    if agreement == 1 and len(pairs) == len(labels):
        return False  # the directories also label the images that have no row
    if options.labels != "auto":
        return True
    if classes.isdisjoint(map(get_class_key, set(labels.values()))) and 2 * len(labels) >= len(directories):
        if len({name for _, name in pairs}) > 1 and is_one_to_one(*zip(*pairs, strict=True)):
            return False  # the table has codes for the directories' names
        if annotations.has_certain_labels:
            return True
    raise FedprojError(
        f"the classes may be the directories or {annotations.label_source}, which differ. Set label-column "
        "for the table's, or label-column=none for the directories"
    )


def _find_split_in_path(directory: str, label: str, split_directories: str) -> SplitName:
    names = [name for name in directory.split("/") if get_class_key(name) != get_class_key(label)]
    if split_directories == "auto":
        return next(filter(None, map(parse_split_name, names)), "")
    train, *tests = split_directories.split(",")
    return "test" if set(tests) & set(names) else "train" if train in names else ""
