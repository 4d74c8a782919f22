"""Hugging Face data sets."""

import io
from pathlib import Path
from typing import IO, Any

import datasets

from fedproj.data.names import normalize_name
from fedproj.data.options import SourceOptions
from fedproj.data.sources import Entry, Listing, Source, SplitName
from fedproj.data.sources.columns import find_group_columns
from fedproj.errors import FedprojError, format_names, suggest_choice
from fedproj.hub_client import describe_hub_error

_LABEL_COLUMNS = ("fine_label", "label", "labels", "class_name", "class", "cls")
_TEST_SPLITS = ("test", "validation", "valid", "val")


class HubSource(Source):
    """A data set on the hub, or a local copy of one in Parquet files. A key is `<split>/<row>`."""

    def __init__(self, name: str) -> None:
        datasets.disable_progress_bars()
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else each load is reported, even a local one
        self.identity = name
        try:
            self._splits: dict[str, Any] = dict(datasets.load_dataset(name))
        except Exception as error:  # from the hub client, the network or the file readers
            raise FedprojError(
                f"dataset {name!r} is not a directory of images ({Path(name).resolve()}) and cannot be "
                f"loaded as a Hugging Face data set: {describe_hub_error(error, f'datasets/{name}')}"
            ) from error
        self._train_split = "train" if "train" in self._splits else next(iter(self._splits))
        self._features = self._splits[self._train_split].features
        image_columns = [
            column for column, kind in self._features.items() if isinstance(kind, datasets.Image)
        ]
        if not image_columns:
            raise FedprojError(f"dataset {name!r} has no image column among {format_names(self._features)}")
        self._image_column = column = image_columns[0]
        self._files = {
            split: rows.select_columns(column).cast_column(column, datasets.Image(decode=False))
            for split, rows in self._splits.items()
        }

    def list_entries(self, options: SourceOptions) -> Listing:
        label_column = options.label_column or next((c for c in _LABEL_COLUMNS if c in self._features), "")
        if not label_column:
            raise FedprojError(
                f"dataset {self.identity!r} has no known label column: set label-column to one of "
                f"{format_names(self._features)}"
            )
        group_columns = [options.group_column] if options.group_column else find_group_columns(self._features)
        result = Listing()

        def add_split(split: str, role: SplitName) -> bool:
            labels, count = self._read_column(split, label_column), len(result.entries)
            sites = (
                self._read_column(split, options.site_column) if options.site_column else [""] * len(labels)
            )
            groups = {column: self._read_column(split, column) for column in group_columns}
            for row, (label, site) in enumerate(zip(labels, sites, strict=True)):
                named = tuple(f"{column}={values[row]}" for column, values in groups.items() if values[row])
                if label:
                    result.entries.append(Entry(f"{split}/{row}", label, role, site, named))
                else:
                    result.skipped[f"{split}/{row}"] = "no label"
            return len(result.entries) > count

        add_split(self._train_split, "train")
        for split in _TEST_SPLITS:
            if split in self._splits and split != self._train_split and add_split(split, "test"):
                break
        return result

    def open_image(self, key: str) -> Path | IO[bytes]:
        split, _, row = key.rpartition("/")
        file = self._files[split][int(row)][self._image_column]
        return io.BytesIO(file["bytes"]) if file["bytes"] else Path(file["path"])

    def read_stamp(self, key: str) -> str:
        split = self._splits.get(key.rpartition("/")[0])
        return "missing" if split is None else str(split._fingerprint)

    def _read_column(self, split: str, column: str) -> list[str]:
        rows = self._splits[split]
        if column not in rows.features:
            raise FedprojError(
                f"dataset {self.identity!r} has no column {column!r}; "
                + suggest_choice(column, rows.features)
            )
        values = rows.data.column(column).to_pylist()
        if isinstance(kind := rows.features[column], datasets.ClassLabel):
            values = [None if value in (None, -1) else kind.names[value] for value in values]
        return ["" if value is None else normalize_name(str(value)) for value in values]
