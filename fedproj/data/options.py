"""The plain values that say how a data set is read, split and preprocessed. Importing this is fast."""

from dataclasses import dataclass
from typing import Literal

DRAWN_PARTITIONS = ("iid", "dirichlet", "disjoint")

type ResizeMode = Literal["stretch", "pad", "crop"]


@dataclass(frozen=True)
class SourceOptions:
    """How files become labelled images. The fields mirror the settings of the same names."""

    labels: str = "auto"
    file_column: str = ""
    label_column: str = ""
    split_column: str = ""
    group_column: str = ""
    split_directories: str = "auto"
    group_by: str = "auto"
    include: str = ""
    exclude: str = ""
    channels: tuple[int, ...] = ()
    partition: str = "iid"

    @property
    def has_site_directories(self) -> bool:
        """Whether each top-level directory is a site with a layout of its own."""
        return self.partition == "folders"

    @property
    def site_column(self) -> str:
        """The column that names each image's site, or an empty string."""
        return "" if self.partition in (*DRAWN_PARTITIONS, "folders") else self.partition


@dataclass(frozen=True)
class SplitOptions:
    """How images become training and test images. `fold_index` counts from 0."""

    seed: int = 0
    test_share: float = 0.2
    validation: bool = False
    train_per_class: int = 0
    test_per_class: int = 0
    random_caps: bool = False
    folds: int = 0
    fold_index: int = 0
    has_exact_shares: bool = False
    """Hold out exactly `test_share` of each class, which suits only a data set that never grows."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image file becomes the square of bytes that a backbone is given. Models store it."""

    resize: ResizeMode = "stretch"
    channels: tuple[int, ...] = ()
    intensity_range: tuple[float, float] | None = None
    """The values of a high-bit-depth image that become black and white. None scales by bit depth."""
    apply_dicom_window: bool = True
    version: int = 2
    """Version 1 reads every TIFF and PNG with Pillow, ignores grey profiles and composites on white."""


VERSION_1_PREPROCESSING = Preprocessing(resize="crop", version=1)
"""That of the models and checkpoints that store none."""
