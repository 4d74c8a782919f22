"""The settings that say how files become the training and test images of sites and tasks."""

import dataclasses
import math
import re
from typing import Any, Literal, Self

from pydantic import model_validator

from fedproj.data.options import SourceOptions
from fedproj.errors import FedprojError
from fedproj.settings.fields import AUTO, SettingGroup, Trait, auto_setting, setting


class DataSettings(SettingGroup):
    """Data"""

    dataset: str = setting(
        "digits",
        "`digits`, a directory, a zip or tar archive, a Hugging Face id, or `cifar10`, `cifar100`, "
        "`tiny-imagenet`, "
        "`imagenet`, `imagenet-r` or `domainnet`.",
        min_length=1,
        traits=Trait.WORKLOAD,
    )
    labels: str = auto_setting(
        AUTO,
        "Label tables, as paths or globs separated by commas, or `none`; by default those found in the "
        "data set.",
        min_length=1,
        traits=Trait.NODE,
    )
    file_column: str = setting(
        "",
        "The table's column of file names or ids; by default the one that names images.",
        traits=Trait.NODE,
    )
    label_column: str = setting(
        "",
        "The column of classes in a table or a hub data set, or `none` to take them from the directories.",
        traits=Trait.NODE,
    )
    split_column: str = setting(
        "", "The table's column that says train, test or val, or `none`.", traits=Trait.NODE
    )
    group_column: str = setting(
        "", "The column that names each image's group, such as its patient.", traits=Trait.NODE
    )
    group_by: str = auto_setting(
        AUTO,
        "`none`, or a regular expression whose match in an image's path names its group. By default groups "
        "come from group columns, directories below the class, and DICOM's PatientID.",
        min_length=1,
        traits=Trait.NODE,
    )
    split_directories: str = auto_setting(
        AUTO,
        "The top-level directories of training and test images, as `TRAIN,TEST`, or `none` if all are "
        "classes.",
        min_length=1,
        traits=Trait.NODE,
    )
    include: str = setting(
        "", "Use only the images that match one of these globs, separated by commas.", traits=Trait.NODE
    )
    exclude: str = setting("", "Leave out the images that match one of these globs.", traits=Trait.NODE)
    channels: str = setting(
        "",
        "The one to three bands, pages or frames to show, counted from 0, such as `3,2,1`.",
        traits=Trait.NODE | Trait.PREPROCESSING | Trait.FIXED,
    )
    intensity_range: str = auto_setting(
        AUTO,
        "The values shown as black and white in images of more than 8 bits, such as `-1000,400`. It replaces "
        "DICOM's window. By default it spans the images of all sites.",
        traits=Trait.NODE | Trait.PREPROCESSING,
    )
    resize: Literal["auto", "stretch", "pad", "crop"] = auto_setting(
        AUTO,
        "How an image is made square; by default `stretch`, or as the model that is continued has it.",
        traits=Trait.NODE | Trait.PREPROCESSING,
    )
    partition: str = setting(
        "dirichlet",
        "How a simulation gives images to sites: `iid`, `dirichlet`, `disjoint`, `folders`, or a "
        "column of a label table or a hub data set.",
        traits=Trait.WORKLOAD,
    )
    beta: float = setting(
        0.5, "The Dirichlet concentration. Lower is more skewed.", gt=0, le=1e6, traits=Trait.WORKLOAD
    )
    tasks: int = auto_setting(
        5,
        "How many tasks the classes are cut into. The default is lowered to leave three classes a task, "
        "and is 1 in a continued run.",
        ge=1,
        traits=Trait.PER_RUN | Trait.WORKLOAD,
    )
    class_order: str = setting(
        "shuffled", "`shuffled`, `sorted`, or a text file with one class a line.", traits=Trait.PATH
    )
    train_per_class: int = setting(
        0, "Use only each class's first training images; 0 uses all.", ge=0, traits=Trait.WORKLOAD
    )
    test_per_class: int = setting(
        0, "Use only each class's first test images; 0 uses all.", ge=0, traits=Trait.WORKLOAD
    )
    random_caps: bool = setting(
        False,
        "Draw those images at random. The first by name may all be of one kind, as in CIFAR-100.",
        traits=Trait.WORKLOAD,
    )
    test_share: float = setting(
        0.2,
        "The share of each class held out where there is no test set, and by `validate`.",
        gt=0,
        lt=1,
    )
    validation: bool = setting(
        False,
        "Score on a held-out share of the training images, for choosing settings.",
        alias="validate",
        traits=Trait.FIXED | Trait.WORKLOAD,
    )
    folds: int = setting(
        0,
        "Cross-validate over this many folds of groups; 0 makes one split.",
        ge=0,
        le=100,
        traits=Trait.WORKLOAD,
    )

    def get_channels(self) -> tuple[int, ...]:
        """Parse `channels`."""
        if not re.fullmatch(r"( *\d{1,6} *(, *\d{1,6} *){0,2})?", self.channels):
            raise FedprojError(
                f"channels={self.channels} is not valid: give one to three indices, such as 0,1,2"
            )
        return tuple(map(int, re.findall(r"\d+", self.channels)))

    def get_intensity_range(self) -> tuple[float, float] | None:
        """Parse `intensity-range`."""
        if self.intensity_range == AUTO:
            return None
        try:
            low, high = map(float, self.intensity_range.split(","))
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise FedprojError(
                f"intensity-range={self.intensity_range} is not valid: give two rising numbers, such as "
                "0,4095"
            )
        return low, high

    def get_source_options(self) -> SourceOptions:
        """Return the settings that say how files become labelled images."""
        values: dict[str, Any] = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(SourceOptions)
        }
        values["channels"] = self.get_channels()
        return SourceOptions(**values)

    @model_validator(mode="after")
    def _check_data_settings(self) -> Self:
        self.get_channels()
        self.get_intensity_range()
        if self.folds == 1:
            raise FedprojError("folds=1 is not valid: a cross-validation needs at least 2")
        try:
            re.compile(self.group_by)
        except re.error as error:
            raise FedprojError(f"group-by={self.group_by} is not a regular expression: {error}") from None
        return self
