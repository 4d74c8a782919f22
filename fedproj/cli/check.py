"""`fedproj check`: what a run would find in a data set. A run makes the same checks before it starts."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedproj.data.dataset import Dataset, check_class_count, estimate_intensity_range
from fedproj.data.manifest import ManifestRow, has_conflicting_labels
from fedproj.data.names import get_class_key, get_natural_sort_key
from fedproj.data.options import Preprocessing
from fedproj.data.sources import open_source
from fedproj.data.sources.files import CONTACT_SHEET_FILE
from fedproj.data.splits import Split
from fedproj.errors import FedprojError, format_names
from fedproj.events import escape_text
from fedproj.settings import AUTO, Settings
from fedproj.settings.overrides import convert_values
from fedproj.settings.resolution import drop_auto_values, resolve_settings

_MAX_LISTED_SETS = 20


@dataclass
class Findings:
    """The output of `fedproj check --json`."""

    dataset: str
    classes: dict[str, dict[str, int]] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)
    groups: int = 0
    shared_groups: int = 0
    shared_group_images: int = 0
    duplicates: int = 0
    unscored_test_images: int = 0
    conflicting_copies: list[dict[str, str]] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    skipped_examples: dict[str, list[str]] = field(default_factory=dict)
    rows_without_file: int = 0
    intensity_range: tuple[float, float] | None = None
    contact_sheet: str | None = None
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def check_dataset(values: Mapping[str, Any], *, as_json: bool) -> int:
    """Print the findings and write a contact sheet. Return 1 if there is any error."""
    findings = Findings(str(values["dataset"]))
    try:
        settings = resolve_settings(drop_auto_values(convert_values(values, Settings.get_flower_defaults())))
        _inspect_dataset(settings, findings)
    except FedprojError as error:
        if not (as_json or findings.classes or findings.skipped):
            raise
        findings.errors.append(str(error))
    print(
        *(
            [json.dumps(asdict(findings), indent=2)]
            if as_json
            else map(escape_text, _format_findings(findings))
        ),
        sep="\n",
    )
    return 1 if findings.errors else 0


def _inspect_dataset(settings: Settings, findings: Findings) -> None:
    dataset = Dataset(
        open_source(settings.dataset), settings.get_source_options(), settings.get_split_options()
    )
    manifest, split = dataset.manifest, dataset.split()
    names = {
        get_class_key(label): label for label in sorted({row.label for row in manifest.rows}, reverse=True)
    }
    train, test = (Counter(get_class_key(row.label) for row in rows) for rows in (split.train, split.test))
    findings.dataset, findings.sites = settings.dataset, dataset.site_names
    findings.classes = {
        names[key]: {"train": train[key], "test": test[key]}
        for key in sorted(names, key=get_natural_sort_key)
    }
    findings.groups = _count_groups(manifest.rows, split)
    findings.shared_groups = _count_groups((row for row in split.test if row.key in split.shared), split)
    findings.shared_group_images, findings.unscored_test_images = len(split.shared), len(split.unscored)
    findings.duplicates = sum(len(copies) - 1 for copies in dataset.copy_sets)
    findings.conflicting_copies = [
        {row.key: row.label for row in copies}
        for copies in dataset.copy_sets
        if has_conflicting_labels(copies)
    ]
    skipped = defaultdict(list)
    for key, reason in manifest.skipped.items():
        skipped[reason].append(key)
    findings.skipped = {reason: len(keys) for reason, keys in skipped.items()}
    findings.skipped_examples = {reason: keys[:3] for reason, keys in skipped.items()}
    findings.rows_without_file = manifest.rows_without_file
    findings.intensity_range = settings.get_intensity_range() or estimate_intensity_range(split.train)
    findings.notes = [*dict.fromkeys(manifest.notes), *_list_class_notes(findings, settings, dataset)]
    findings.errors = [
        f"cannot read {Path(settings.dataset, key)}: {cause}" for key, cause in manifest.unreadable.items()
    ]
    if manifest.rows:
        _write_contact_sheet(dataset, settings, findings)
    check_class_count({row.label for row in split.train})


def _count_groups(rows: Iterable[ManifestRow], split: Split) -> int:
    """Groups that share an image or a copy count once."""
    return len({split.unit_ids[row.key] for row in rows if row.groups})


def _list_class_notes(findings: Findings, settings: Settings, dataset: Dataset) -> list[str]:
    counts, minimum = findings.classes.items(), settings.min_class_images
    classes = {
        "No training images here": [name for name, count in counts if not count["train"]],
        "No test images here": [name for name, count in counts if not count["test"]],
        f"Fewer than {minimum} training images here": [
            name for name, count in counts if 0 < count["train"] < minimum
        ],
    }
    notes = [f"{what}: {format_names(names)}" for what, names in classes.items() if names]
    if settings.folds:
        notes.append(f"The counts are those of the first of {settings.folds} folds")
    elif any(not row.split for row in dataset.manifest.rows):
        notes.append(
            f"No test set is given, so about {settings.test_share:.0%} of the images are held out; "
            "folds=5 tests on all"
        )
    return notes


def _write_contact_sheet(dataset: Dataset, settings: Settings, findings: Findings) -> None:
    from fedproj.data.contact_sheet import render_contact_sheet

    preprocessing = Preprocessing(
        resize=Preprocessing.resize if settings.resize == "auto" else settings.resize,
        channels=settings.get_channels(),
        intensity_range=findings.intensity_range,
        apply_dicom_window=settings.intensity_range == AUTO,
    )
    path = Path(CONTACT_SHEET_FILE).resolve()
    try:
        render_contact_sheet(dataset, settings.image_size or 224, preprocessing).save(path)
        findings.contact_sheet = str(path)
    except OSError as error:
        findings.notes.append(f"The contact sheet cannot be written to {path}: {error.strerror}")


def _format_findings(findings: Findings) -> list[str]:
    train, test = (sum(count[side] for count in findings.classes.values()) for side in ("train", "test"))
    lines = [
        f"{findings.dataset}: {len(findings.classes)} classes, {train:,} training and {test:,} test images"
    ]
    lines += [f"{'train':>8} {'test':>8}  class"]
    lines += [f"{count['train']:8,} {count['test']:8,}  {name}" for name, count in findings.classes.items()]
    if findings.sites:
        lines.append(f"Sites: {format_names(findings.sites, limit=20)}")
    lines.append(f"Groups: {findings.groups:,}")
    if findings.shared_groups:
        lines.append(
            f"  The given split leaks: {findings.shared_groups:,} groups have training images and "
            f"{findings.shared_group_images:,} test images. A run also reports its accuracy without those"
        )
    lines.append(f"Duplicates: {findings.duplicates:,}")
    if findings.unscored_test_images:
        lines.append(
            f"  {findings.unscored_test_images:,} test images are copies of training images, and are not "
            "scored"
        )
    for copies in findings.conflicting_copies[:_MAX_LISTED_SETS]:
        lines.append(
            "  Copies with different labels: "
            + ", ".join(f"{key} ({label})" for key, label in copies.items())
        )
    if (remainder := len(findings.conflicting_copies) - _MAX_LISTED_SETS) > 0:
        lines.append(f"  --json lists {remainder:,} more such sets")
    lines.append(f"Skipped files: {sum(findings.skipped.values()):,}")
    lines += [
        f"  {count:,} {reason}, such as {findings.skipped_examples[reason][0]}"
        for reason, count in findings.skipped.items()
    ]
    if findings.rows_without_file:
        lines.append(f"Table rows without a file: {findings.rows_without_file:,}")
    if findings.intensity_range:
        lines.append("Intensity range: {:g} is black and {:g} is white".format(*findings.intensity_range))
    if findings.contact_sheet:
        lines.append(f"What the model will see: {findings.contact_sheet}")
    return [
        *lines,
        *(f"Note: {note}" for note in findings.notes),
        *(f"Error: {error}" for error in findings.errors),
    ]
