"""What every origin of labelled images has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from fedproj.data.locate import is_archive, is_image_directory
from fedproj.data.options import SourceOptions

if TYPE_CHECKING:
    from fedproj.data.decoding import ImageInput

type SplitName = Literal["", "train", "validation", "test"]


class Entry(NamedTuple):
    """One image as its source lists it. An empty `split` leaves the choice to `test-share`."""

    key: str
    label: str
    split: SplitName = ""
    site: str = ""
    column_groups: tuple[str, ...] = ()
    """Its values in the group columns, each as `column=value`."""
    directory_group: str = ""


@dataclass
class Listing:
    """A source's labelled images, in an order that is the same on every machine."""

    entries: list[Entry] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each file that is not an entry."""
    rows_without_file: int = 0
    notes: list[str] = field(default_factory=list)
    """How the layout was read, for `fedproj check`."""


class Source(ABC):
    """Labelled images that are read one at a time."""

    identity: str
    """Names the source's cached scan."""
    can_grow = True

    @abstractmethod
    def list_entries(self, options: SourceOptions) -> Listing:
        """List every image."""

    @abstractmethod
    def open_image(self, key: str) -> "ImageInput":
        """Return one image, undecoded where possible."""

    def list_sites(self) -> list[str]:
        """Name the top-level directories, which are the sites of `partition=folders`."""
        return []

    def read_stamp(self, key: str) -> str:
        """Return a value that changes whenever the image at `key` does."""
        return ""


def open_source(location: str) -> Source:
    """Open `digits`, a directory, an archive or a hub data set. Each imports only what it needs."""
    if location == "digits":
        from fedproj.data.sources.digits import DigitsSource

        return DigitsSource()
    if is_archive(location) or is_image_directory(location):
        from fedproj.data.sources.directory import DirectorySource

        return DirectorySource(Path(location))
    from fedproj.data.sources.hub import HubSource

    return HubSource(location)
