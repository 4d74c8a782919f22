"""Inspecting a source's images on all cores, with a cache that makes a rescan cost one `stat` a file."""

import contextlib
import functools
import itertools
import json
import os
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedproj.cores import count_usable_cores
from fedproj.data.cache_directory import lock_cache_entry
from fedproj.data.decoding import ImageInput
from fedproj.data.decoding.raster import ChannelSelectionError, UnreadableImageError
from fedproj.data.disjoint_sets import DisjointSets
from fedproj.data.inspection import ImageInfo, compute_digest, inspect_image
from fedproj.data.parallel import map_in_processes
from fedproj.data.sources import Source
from fedproj.errors import FedprojError

_CACHE_VERSION = 1
"""Increment this when `inspect_image` or `find_copies` changes its results."""
_COMMIT_INTERVAL = 5000
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS images (key PRIMARY KEY, stamp, digest, short_side, signature, low, high, patient);
CREATE TABLE IF NOT EXISTS thumbnails (key PRIMARY KEY, pixels);
CREATE TABLE IF NOT EXISTS copies (digest_of_set PRIMARY KEY, pairs);
"""


@dataclass
class Scan:
    """The result of a scan, by key."""

    infos: dict[str, ImageInfo] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    copies: DisjointSets[str] = field(default_factory=DisjointSets)
    """The digests of an image's re-encoded and resized copies are in one set."""


def scan_images(
    source: Source, keys: Sequence[str], channels: tuple[int, ...], present: Collection[str]
) -> Scan:
    """Inspect the images at `keys`. The cache forgets the images that are not in `present`."""
    with lock_cache_entry(repr(("scan", _CACHE_VERSION, source.identity, channels))) as directory:
        path = directory / "scan.sqlite"
        with contextlib.suppress(sqlite3.DatabaseError):  # a damaged cache is built again
            return _scan_with_cache(path, source, keys, channels, present)
        path.unlink(missing_ok=True)
        try:
            return _scan_with_cache(path, source, keys, channels, present)
        except sqlite3.DatabaseError as error:
            raise FedprojError(f"cannot write {path}: {error}. XDG_CACHE_HOME moves the cache") from error


def _scan_with_cache(
    path: Path, source: Source, keys: Sequence[str], channels: tuple[int, ...], present: Collection[str]
) -> Scan:
    scan = Scan(stamps={key: source.read_stamp(key) for key in keys})
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        deleted = []
        for row in database.execute("SELECT * FROM images"):
            if scan.stamps.get(key := os.fsdecode(row[0])) == row[1]:
                scan.infos[key] = ImageInfo._make(row[2:])
            elif key not in present:
                deleted.append(row[:1])
        for table in ("images", "thumbnails"):
            database.executemany(f"DELETE FROM {table} WHERE key = ?", deleted)
        _inspect_images(database, source, [key for key in keys if key not in scan.infos], channels, scan)
        for pair in _find_copies(database, scan):
            scan.copies.merge_sets(*pair)
    return scan


def _inspect_images(
    database: sqlite3.Connection, source: Source, keys: list[str], channels: tuple[int, ...], scan: Scan
) -> None:
    inspect = functools.partial(_inspect_or_return_error, channels=channels)
    if not keys:
        return
    results = map_in_processes(inspect, map(source.open_image, keys), len(keys), count_usable_cores())
    with contextlib.closing(results):
        for count, key, result in zip(itertools.count(1), keys, results):
            if isinstance(result, ChannelSelectionError):
                raise FedprojError(f"an image cannot be used because {result}", f"It is {key!r}")
            if isinstance(result, UnreadableImageError):
                scan.unreadable[key] = str(result)
                continue
            (scan.infos[key], thumbnail), encoded_key = result, os.fsencode(key)
            row = encoded_key, scan.stamps[key], *scan.infos[key]
            database.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            database.execute("REPLACE INTO thumbnails VALUES (?, ?)", (encoded_key, thumbnail))
            if not count % _COMMIT_INTERVAL:  # an interrupted scan keeps its progress
                database.commit()


def _inspect_or_return_error(
    image: ImageInput, channels: tuple[int, ...]
) -> tuple[ImageInfo, bytes] | UnreadableImageError:
    try:
        return inspect_image(image, channels)
    except UnreadableImageError as error:
        return error


def _find_copies(database: sqlite3.Connection, scan: Scan) -> Iterator[tuple[str, str]]:
    keys = {info.digest: key for key, info in scan.infos.items()}
    if len(digests := sorted(keys)) < 2:
        return
    digest_of_set = compute_digest("".join(digests))
    if cached := database.execute(
        "SELECT pairs FROM copies WHERE digest_of_set = ?", [digest_of_set]
    ).fetchone():
        pairs = json.loads(cached[0])
    else:
        from fedproj.data.duplicates import find_copies  # scipy is slow to import

        def read_thumbnail(index: int) -> bytes:
            key = os.fsencode(keys[digests[index]])
            return database.execute("SELECT pixels FROM thumbnails WHERE key = ?", [key]).fetchone()[0]

        pairs = list(find_copies([scan.infos[keys[digest]] for digest in digests], read_thumbnail))
        database.execute("REPLACE INTO copies VALUES (?, ?)", (digest_of_set, json.dumps(pairs)))
    yield from ((digests[first], digests[second]) for first, second in pairs)
