"""Zip and tar archives, extracted once into the cache."""

import shutil
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, NamedTuple

from fedproj.data.cache_directory import lock_cache_entry
from fedproj.data.sources.files import is_hidden, read_file_stamp
from fedproj.errors import FedprojError, get_first_line

MAX_EXPANDED_BYTES, MAX_MEMBERS = 50 * 10**9, 2_000_000
MAX_EXPANSION_RATIO, _MIN_BYTES_FOR_RATIO = 200, 10**9


class _Member(NamedTuple):
    name: str
    content: IO[bytes]


def extract_archive(archive: Path) -> Path:
    """Return the directory with the archive's files, below its top-level directory if it has just one."""
    with lock_cache_entry(f"archive {archive}") as directory:
        root, stamp_file, stamp = directory / "files", directory / "stamp", read_file_stamp(str(archive))
        if not (stamp_file.exists() and stamp_file.read_text() == stamp):
            stamp_file.unlink(missing_ok=True)
            shutil.rmtree(root, ignore_errors=True)
            try:
                _extract_members(archive, root)
            except Exception as error:  # each container and compressor raises its own types
                shutil.rmtree(root, ignore_errors=True)
                detail = error.detail if isinstance(error, FedprojError) else ""
                raise FedprojError(f"cannot extract {archive}: {get_first_line(error)}", detail) from error
            stamp_file.write_text(stamp)
    children = [child for child in root.iterdir() if not is_hidden(child.name)]
    return children[0] if len(children) == 1 and children[0].is_dir() else root


def _extract_members(archive: Path, root: Path) -> None:
    root.mkdir()
    limits = _Limits(archive.stat().st_size, shutil.disk_usage(root).free)
    read_members = _read_zip_members if archive.suffix.lower() == ".zip" else _read_tar_members
    for name, content in read_members(archive, limits):
        path = root / name.replace("\\", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("wb") as file:
            shutil.copyfileobj(content, file)


class _Limits:
    """Checks each member's header before its content is read. No reader returns more than is declared."""

    def __init__(self, archive_bytes: int, free_bytes: int) -> None:
        self._archive_bytes, self._free_bytes = archive_bytes, free_bytes
        self._byte_count = self._member_count = 0

    def check_member(self, name: str, byte_count: int) -> None:
        if PureWindowsPath(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise FedprojError("it has a path outside the archive", f"The path is {name!r}")
        self._byte_count += byte_count
        self._member_count += 1
        if self._member_count > MAX_MEMBERS:
            raise FedprojError(f"it has more than the limit of {MAX_MEMBERS:,} files")
        ratio_limit = max(_MIN_BYTES_FOR_RATIO, MAX_EXPANSION_RATIO * self._archive_bytes)
        if self._byte_count > (limit := min(MAX_EXPANDED_BYTES, ratio_limit)):
            raise FedprojError(
                f"it expands to more than the limit of {limit:,} bytes, so extract it yourself"
            )
        if self._byte_count > self._free_bytes:
            raise FedprojError(f"the cache has only {self._free_bytes:,} bytes free; XDG_CACHE_HOME moves it")


def _read_zip_members(archive: Path, limits: _Limits) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as file:
        members = [each for each in file.infolist() if not each.filename.endswith(("/", "\\"))]
        for member in members:
            limits.check_member(member.filename, member.file_size)
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _build_link_error(member.filename)
        yield from (_Member(member.filename, file.open(member)) for member in members)


def _read_tar_members(archive: Path, limits: _Limits) -> Iterator[_Member]:
    with tarfile.open(archive) as file:
        for member in file:
            if member.isdir():
                continue
            if not (member.isfile() or member.islnk()):  # a hard link refers to an earlier member
                raise _build_link_error(member.name)
            limits.check_member(
                member.name, file.getmember(member.linkname).size if member.islnk() else member.size
            )
            if content := file.extractfile(member):
                yield _Member(member.name, content)


def _build_link_error(name: str) -> FedprojError:
    return FedprojError("it has a symbolic link or a device, which may point outside it", f"That is {name!r}")
