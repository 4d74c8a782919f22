"""Reading classes, splits and groups from the names and the structure of directories."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedproj.data.names import get_class_key, normalize_name
from fedproj.data.sources import SplitName
from fedproj.errors import FedprojError, format_names, suggest_choice

_SPLIT_WORDS: dict[SplitName, str] = {
    "train": "train(?:ing)?",
    "test": "test(?:ing)?|hold[ _-]?out|held[ _-]?out",
    "validation": "val(?:id(?:ation)?)?|eval(?:uation)?|dev",
}
_FILLER = r"(?:[\W_\d]|sets?|data|datasets?|images?|imgs?|splits?|seg|dir|folder|labels?)*"
_WRAPPER = re.compile(r"images?|imgs?|data(?:set)?", re.IGNORECASE)
_GROUP_NAME = re.compile(
    r"(?:p|pt|pat|patient|s|sub|subj|subject|case|id|slide|vid|video|clip|scan|study|series|session|batch"
    r"|writer|person|participant|donor|plate|cam|camera|day|run)[\W_]*(?:\d.*|[\W_][a-z])",
    re.IGNORECASE,
)

type _Parts = tuple[str, ...]


class Placement(NamedTuple):
    """What a directory says about the images in it."""

    label: str
    split: SplitName
    group: str


@dataclass
class _Node:
    own_count: int = 0
    nested_count: int = 0
    children: dict[str, "_Node"] = field(default_factory=dict)

    @property
    def has_subdirectories(self) -> bool:
        """Whether most of its images are in subdirectories, as those of a split are."""
        return self.nested_count > self.own_count


def parse_split_name(name: str, *, allow_other_words: bool = False) -> SplitName:
    """Recognise names such as `Train`, `test_set` and `val2017`, or with `allow_other_words`, `cells_val`."""
    filler = r"(?:.*[\W_\d])?", r"(?:[\W_\d].*)?"
    before, after = filler if allow_other_words else (_FILLER, _FILLER)
    splits = [
        split
        for split, words in _SPLIT_WORDS.items()
        if re.fullmatch(f"{before}(?:{words}){after}", name, re.I)
    ]
    return splits[0] if len(splits) == 1 else ""


def find_group_in_path(directory: str, label: str) -> str:
    """Return the first directory that is named like a group, such as `patient17`, and is not the class."""
    names = map(get_class_key, filter(_GROUP_NAME.fullmatch, directory.split("/")))
    return next((name for name in names if name != get_class_key(label)), "")


def infer_layout(image_counts: Mapping[str, int], split_directories: str) -> dict[str, Placement | str]:
    """Map each directory that has images to its placement, or to the reason why they are skipped."""
    parts = {directory: tuple(filter(None, directory.split("/"))) for directory in image_counts}
    root = _build_tree((parts[directory], count) for directory, count in image_counts.items())
    depth = 0
    while (child := _get_only_child(root)) and _is_wrapper_of_data_set(*child):
        root, depth = child[1], depth + 1
    splits = _find_splits(root, split_directories)
    placements: dict[str, Placement | str] = {}
    for directory in image_counts:
        node, names = root, parts[directory][depth:]
        split: SplitName = ""
        if splits and names:
            if names[0] not in splits:
                placements[directory] = "outside the split directories"
                continue
            node, names, split = root.children[names[0]], names[1:], splits[names[0]]
            if (child := _get_only_child(node)) and _WRAPPER.fullmatch(child[0]):
                node, names = child[1], names[1:]
        placements[directory] = (
            _place_in_class(node, names, split) if names else "outside the class directories"
        )
    _check_spellings(placements)
    return placements


def _build_tree(counts: Iterable[tuple[_Parts, int]]) -> _Node:
    root = _Node()
    for names, count in counts:
        node = root
        for name in names:
            node.nested_count += count
            node = node.children.setdefault(name, _Node())
        node.own_count += count
    return root


def _get_only_child(node: _Node) -> tuple[str, _Node] | None:
    return next(iter(node.children.items())) if len(node.children) == 1 and not node.own_count else None


def _is_wrapper_of_data_set(name: str, node: _Node) -> bool:
    return bool(_WRAPPER.fullmatch(name)) or _has_split_directories(node)


def _has_split_directories(node: _Node) -> bool:
    return any(
        parse_split_name(name) == "train" and child.has_subdirectories
        for name, child in node.children.items()
    )


def _place_in_class(parent: _Node, names: _Parts, split: SplitName) -> Placement:
    """The first directory below the class is a group, unless it is a split or holds the whole class."""
    node, label, group = parent.children[names[0]], names[0], ""
    for name in names[1:]:
        if not split and all(map(parse_split_name, node.children)):  # <class>/<split>/
            split = parse_split_name(name)
        elif not _get_only_child(node) or (name != label and re.search(r"\d", name)):
            group = get_class_key(name)
            break
        node = node.children[name]
    return Placement(label, split, group)


def _find_splits(root: _Node, split_directories: str) -> dict[str, SplitName]:
    """Return the top-level directories that are splits. If there are none, they are classes."""
    directories = root.children
    if split_directories != "auto":
        return _parse_split_directories(split_directories, directories)
    nested = {name: node for name, node in directories.items() if node.has_subdirectories}
    for name, node in nested.items():
        if _has_split_directories(node) and not parse_split_name(name):
            raise FedprojError(
                f"{name!r} has its own train directory, so it is not a class: name it as the data set, or "
                "set partition=folders if each such directory is a site"
            )
    parallel = _find_parallel_directories(nested)
    splits: dict[str, SplitName] = {
        name: split
        for name in nested
        if (split := parse_split_name(name, allow_other_words=name in parallel))
    }
    has_train, has_test = "train" in splits.values(), bool(set(splits.values()) - {"train"})
    if has_train and has_test:
        return splits
    others = [name for name in directories if name not in splits]
    unnamed = [name for name in parallel if name not in splits]
    if splits and len(unnamed) == 1 and set(splits) & set(parallel):
        return splits | {unnamed[0]: "test" if has_train else "train"}
    flat_splits = [name for name in others if parse_split_name(name)]
    if flat_splits and (splits or len(flat_splits) == len(others)):
        raise FedprojError(
            f"the images in {', '.join(f'{name}/' for name in flat_splits)} are not in class directories: "
            f"name their label table with labels=FILE, or leave them out with exclude={flat_splits[0]}"
        )
    if not (splits or parallel) or not others:
        return splits
    # A class may be called "train" or "valid". It has images of its own, or subdirectories such as patients.
    if (
        not parallel
        and all(
            directories[name].own_count
            or all(re.search(r"\d", child) for child in directories[name].children)
            for name in splits
        )
        and not (splits and _has_numbered_classes(directories, splits))
    ):
        return {}
    names = parallel or [*splits, *others]
    raise FedprojError(
        f"the directories {format_names(names)} can be read in three ways. Set split-directories=TRAIN,TEST, "
        f"such as split-directories={','.join(names[:2] if parallel else splits)}, for splits; "
        "split-directories=none if they are classes; or partition=folders if they are sites"
    )


def _has_numbered_classes(directories: dict[str, _Node], splits: Iterable[str]) -> bool:
    """`train/0`, `train/1` beside a flat `unlabeled/` are classes, although their names have digits."""
    is_nested = all(node.has_subdirectories for node in directories.values())
    return not is_nested and not any(directories[name].own_count for name in splits)


def _find_parallel_directories(nested: dict[str, _Node]) -> list[str]:
    """Return the directories that have mostly the same subdirectories as another, as splits and sites do."""
    children = {
        name: {
            get_class_key(child)
            for child in node.children
            if not (_GROUP_NAME.fullmatch(child) or parse_split_name(child))
        }
        for name, node in nested.items()
    }
    counts = Counter(itertools.chain(*children.values()))
    shared = {name: sum(counts[child] > 1 for child in names) for name, names in children.items()}
    return [name for name, count in shared.items() if count > 1 and 2 * count >= len(nested[name].children)]


def _parse_split_directories(value: str, directories: Mapping[str, _Node]) -> dict[str, SplitName]:
    if value == "none":
        return {}
    names = [name.strip().strip("/") for name in value.split(",")]
    for name in names:
        if name not in directories:
            raise FedprojError(
                f"split-directories: there are no images in {name!r}; {suggest_choice(name, directories)}"
            )
    return {name: "test" if index else "train" for index, name in enumerate(names)}


def _check_spellings(placements: dict[str, Placement | str]) -> None:
    spellings: dict[tuple[str, str], set[str]] = defaultdict(set)
    for directory, placement in placements.items():
        if isinstance(placement, Placement):
            spellings[placement.split, get_class_key(placement.label)].add(placement.label)
            placements[directory] = placement._replace(label=normalize_name(placement.label))
    for names in spellings.values():
        if len(names) > 1:
            first, second, *_ = sorted(names)
            raise FedprojError(
                f"the directories {first!a} and {second!a} are one class: merge or rename them"
            )
