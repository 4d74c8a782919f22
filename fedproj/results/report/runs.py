"""What a report reads from a run's directory. It needs neither torch nor Flower."""

import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray
from pydantic import ValidationError

from fedproj.data.names import get_class_key
from fedproj.errors import FedprojError, get_first_line
from fedproj.results.files import (
    CHECKPOINT_FILE,
    MANIFEST_FILE,
    RESULTS_FILE,
    get_fold_directory,
    get_site_directory,
    list_simulated_sites,
)
from fedproj.results.run_results import RunResults
from fedproj.storage import read_json

_SYNTHETIC = "memory.synthetic"


@dataclass(frozen=True)
class Run:
    """A run's directory and its results."""

    directory: Path
    results: RunResults

    @classmethod
    def from_path(cls, path: Path) -> "Run":
        """Open a run by its directory or its `results.json`."""
        file = path if path.is_file() else path / RESULTS_FILE
        if not file.exists():
            raise FedprojError(f"{path} is not a run: it has no {RESULTS_FILE}")
        try:
            return cls(file.parent, RunResults.model_validate(read_json(file)))
        except ValidationError as error:
            detail = error.errors()[0]
            where = ".".join(map(str, detail["loc"]))
            raise FedprojError(
                f"{file} is not results that this version can read: {where}: {detail['msg']}"
            ) from None

    def expand_folds(self) -> list["Run"]:
        """Return the folds that a cross-validation has begun, or else this run."""
        count = self.results.settings.get("folds", 0)
        directories = (
            get_fold_directory(self.directory, index)
            for index in range(count if isinstance(count, int) else 0)
        )
        return [Run.from_path(each) for each in directories if (each / RESULTS_FILE).exists()] or [self]

    @property
    def classes(self) -> list[str]:
        """All classes, in the order of the tasks."""
        return [*itertools.chain(*self.results.tasks)]

    def count_site_images(self) -> dict[str, list[int]]:
        """Count each simulated site's training images of each class. Real sites keep their counts."""
        split, keys = {}, [get_class_key(name) for name in self.classes]
        for site in list_simulated_sites(self.directory):
            if (file := get_site_directory(self.directory, site) / MANIFEST_FILE).exists():
                counts: Counter[str] = Counter()
                for name, count in Counter(label for _, label in read_json(file)["train"]).items():
                    counts[get_class_key(name)] += count
                split[site] = [counts[key] for key in keys]
        return split

    def load_synthetic_images(self, limit: int) -> NDArray[np.uint8] | None:
        """Return some of the latest synthetic images (B, h, w, 3), if the method makes any."""
        if not (path := self.directory / CHECKPOINT_FILE).exists():
            return None
        try:
            with safetensors.safe_open(path, "np") as file:
                images = file.get_tensor(_SYNTHETIC) if _SYNTHETIC in file.keys() else None  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise FedprojError(f"cannot read {path}: {get_first_line(error)}") from error
        return None if images is None else images[:limit].transpose(0, 2, 3, 1)
