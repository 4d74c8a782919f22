"""Walking a directory, and sorting its files into images, tables and the rest."""

import fnmatch
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fedproj.data.decoding import HEADER_LENGTH, has_image_signature
from fedproj.errors import FedprojError

CONTACT_SHEET_FILE = "fedproj-contact-sheet.png"
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods")
IMAGE_SUFFIXES = {
    *("avif", "bmp", "dcm", "dicom", "gif", "heic", "heif", "hif", "ima", "j2k", "jfif", "jp2", "jpe"),
    *("jpeg", "jpg", "mpo", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff", "webp"),
}
_SYSTEM_NAMES = frozenset(
    ["__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "DICOMDIR", CONTACT_SHEET_FILE]
)
_HIDDEN_REASON = "hidden or system file"


@dataclass
class FileListing:
    """Paths relative to the root, in the order of a depth-first walk by name."""

    images: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def skip_images(self, reasons: dict[str, str]) -> None:
        """Move images to `skipped`."""
        if reasons:
            self.images = [path for path in self.images if path not in reasons]
            self.skipped |= reasons


def list_files(root: Path, include: str = "", exclude: str = "") -> FileListing:
    """List the files under `root`. Links are followed, except into a cycle."""
    files = FileListing()
    _walk_directory(str(root), "", frozenset(), files)
    if include:
        pattern = _compile_globs(include)
        files.skip_images(
            {path: "not matched by include" for path in files.images if not pattern.search(path)}
        )
    if exclude:
        pattern = _compile_globs(exclude)
        files.skip_images({path: "matched by exclude" for path in files.images if pattern.search(path)})
    return files


def is_hidden(name: str) -> bool:
    """Say whether a file or directory is hidden, or one that tools leave."""
    return name.startswith((".", "~$")) or name in _SYSTEM_NAMES


def read_file_stamp(path: str) -> str:
    """Return a value that changes when a file is written, replaced, swapped with another or deleted."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return "missing"
    return f"{status.st_size:x}.{status.st_mtime_ns:x}.{status.st_ctime_ns:x}.{status.st_ino:x}"


def _compile_globs(globs: str) -> re.Pattern[str]:
    """A glob matches a relative path, a file's name or a directory, in any letter case."""
    patterns = [each.strip().removeprefix("./").removeprefix("**/").strip("/") for each in globs.split(",")]
    options = (fnmatch.translate(each + below) for each in patterns if each for below in ("", "/*"))
    return re.compile(f"(?:^|/)(?:{'|'.join(options)})", re.IGNORECASE)


def _walk_directory(directory: str, prefix: str, ancestors: frozenset[str], files: FileListing) -> None:
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    try:
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
    except OSError as error:
        raise FedprojError(f"cannot list a directory: {error.strerror}", f"It is {directory}") from error
    for entry in entries:
        name = entry.name
        path, suffix = prefix + name, name.rpartition(".")[2].lower()
        if is_hidden(name):
            _skip_hidden_entry(entry, path, files)
        elif entry.is_dir():
            _walk_directory(entry.path, f"{path}/", ancestors | {real_path}, files)
        elif not entry.is_file() and os.path.exists(entry.path):  # noqa: PTH110
            files.skipped[path] = "not a regular file"  # opening a named pipe would block
        elif suffix in IMAGE_SUFFIXES:
            files.images.append(path)
        elif f".{suffix}" in TABLE_SUFFIXES:
            files.tables.append(path)
        elif "." not in name or not suffix.isalpha():
            _classify_by_content(entry.path, path, files)  # DICOM files often have no extension
        else:
            files.skipped[path] = "not an image"


def _skip_hidden_entry(entry: os.DirEntry[str], path: str, files: FileListing) -> None:
    if not entry.is_dir():
        files.skipped[path] = _HIDDEN_REASON
    for directory, _, names in os.walk(entry.path):
        files.skipped |= {f"{path}{directory[len(entry.path) :]}/{name}": _HIDDEN_REASON for name in names}


def _classify_by_content(file: str, path: str, files: FileListing) -> None:
    try:
        with Path(file).open("rb") as content:
            is_image = has_image_signature(content.read(HEADER_LENGTH))
    except OSError as error:
        files.skipped[path] = f"cannot be opened: {error.strerror}"
        return
    if is_image:
        files.images.append(path)
    else:
        files.skipped[path] = "not an image"
