"""What the `dataset` setting refers to."""

from pathlib import Path

from fedproj.errors import FedprojError, suggest_choice

NAMED_SETS = {
    "cifar10": "uoft-cs/cifar10",
    "cifar100": "uoft-cs/cifar100",
    "tiny-imagenet": "zh-plus/tiny-imagenet",
    "imagenet": "ILSVRC/imagenet-1k",
    "imagenet-r": "axiong/imagenet-r",
    "domainnet": "wltjr1007/DomainNet",
}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def locate_dataset(dataset: str) -> str:
    """Turn the `dataset` setting into `digits`, the absolute path of a directory or archive, or a hub id."""
    path = Path(dataset).expanduser()
    if dataset == "digits":
        return dataset
    if path.is_dir() or is_archive(path):
        return str(path.resolve())
    if path.is_file():
        raise FedprojError(
            f"{path.resolve()} is not a directory or a zip or tar archive. For a label table, name the "
            "images' directory as the data set, and the table as labels"
        )
    if dataset in NAMED_SETS:
        return NAMED_SETS[dataset]
    if len(path.parts) == 2 and dataset[0].isalnum() and not path.parent.is_dir():
        return dataset
    hint = suggest_choice(dataset, ["digits", *NAMED_SETS])
    raise FedprojError(
        f"there is no image directory at {path.resolve()}"
        + (f", nor a data set of that name; {hint}" if len(path.parts) == 1 else "")
    )


def is_archive(location: str | Path) -> bool:
    """Say whether a location is a zip or tar file."""
    return str(location).lower().endswith(_ARCHIVE_SUFFIXES) and Path(location).is_file()


def is_image_directory(location: str) -> bool:
    """Tell a located directory of images from a hub data set, or a local copy of one in Parquet files."""
    path = Path(location)
    return path.is_absolute() and not any([*path.glob("*.parquet"), *path.glob("data/*.parquet")])
