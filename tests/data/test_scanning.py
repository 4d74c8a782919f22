"""Copies of images, the scan cache, and the store of decoded images."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from image_files import draw_picture, load_dataset, run_check, write_directories
from PIL import Image

from fedproj.data import parallel, scanning, store
from fedproj.data.decoding import decode_image
from fedproj.data.options import Preprocessing
from fedproj.data.sources import open_source


@pytest.mark.parametrize(
    ("side", "suffix", "options"),
    [
        (96, "bmp", {}),
        (96, "jpg", {"quality": 50}),
        (96, "webp", {}),
        (200, "png", {}),
        (70, "jpg", {}),
        (40, "png", {}),
    ],
)
def test_re_encoded_and_resized_copies_are_found(tmp_path, side, suffix, options):
    for index in range(20):
        draw_picture(index).save(write_directories(tmp_path, ["cat"], 1) / f"cat/a{index}.png")
        draw_picture(index).resize((side, side)).save(tmp_path / f"cat/b{index}.{suffix}", **options)
    copy_sets = {frozenset(row.key for row in copies) for copies in load_dataset(tmp_path).copy_sets}
    assert copy_sets == {frozenset([f"cat/a{index}.png", f"cat/b{index}.{suffix}"]) for index in range(20)}


def test_no_two_digits_are_copies():
    assert load_dataset("digits").copy_sets == []


def test_one_pattern_under_different_noise_or_colours_is_not_a_copy(tmp_path):
    (tmp_path / "bars").mkdir()
    generator, bars = np.random.default_rng(0), 50 + 150 * (np.sin(np.arange(64) / 3) > 0)
    for index in range(30):
        Image.fromarray((bars + generator.normal(0, 10, (64, 64))).astype(np.uint8)).save(
            tmp_path / f"bars/{index}.png"
        )
    grey = draw_picture("tinted").convert("L")
    for name, color in (("a", (1.1, 1, 0.9)), ("b", (0.9, 1, 1.1))):
        Image.merge("RGB", [grey.point(lambda level, gain=gain: level * gain) for gain in color]).save(
            tmp_path / f"bars/{name}.png"
        )
    assert load_dataset(tmp_path).copy_sets == []


def test_test_copies_of_training_images_are_not_scored_and_conflicts_are_named(tmp_path):
    write_directories(tmp_path, ["train/cat", "train/dog", "test/cat", "test/dog"])
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "test/cat/copy.png")
    Image.open(tmp_path / "train/cat/1.png").save(tmp_path / "test/dog/copy.jpg", quality=90)
    findings = run_check(tmp_path)
    assert findings["classes"] == {name: {"train": 3, "test": 3} for name in ("cat", "dog")}
    assert (findings["duplicates"], findings["unscored_test_images"]) == (2, 2)
    assert findings["conflicting_copies"] == [{"train/cat/1.png": "cat", "test/dog/copy.jpg": "dog"}]


def test_a_rescan_decodes_only_the_files_that_changed(tmp_path, monkeypatch):
    before = {
        row.key: row.info for row in load_dataset(write_directories(tmp_path, ["cat", "dog"])).manifest.rows
    }
    inspected, inspect_image = [], scanning.inspect_image
    monkeypatch.setattr(
        scanning,
        "inspect_image",
        lambda file, channels: inspected.append(file) or inspect_image(file, channels),
    )
    assert {row.key: row.info for row in load_dataset(tmp_path).manifest.rows} == before
    assert inspected == []
    status = (changed := tmp_path / "cat/1.png").stat()
    changed.write_bytes((tmp_path / "dog/1.png").read_bytes().ljust(status.st_size))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(load_dataset(tmp_path).copy_sets) == 1
    assert inspected == [str(changed)]


def test_the_cache_is_private_and_a_damaged_one_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = load_dataset(data := write_directories(tmp_path / "data", ["cat", "dog"])).manifest
    [database] = (tmp_path / "cache").rglob("*.sqlite")
    database.write_bytes(b"damaged" * 1000)
    assert load_dataset(data).manifest == expected
    assert (tmp_path / "cache/fedproj").stat().st_mode & 0o077 == 0


def test_worker_processes_keep_the_order(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_MULTIPROCESS_SECONDS", 0)
    monkeypatch.setattr(parallel, "_CHUNK_SECONDS", 1e-6)
    results = list(parallel.map_in_processes(lambda item: (item, os.getpid()), range(200), 200, 2))
    assert [item for item, _ in results] == list(range(200))
    assert results[-1][1] != os.getpid()


@pytest.mark.parametrize(("obstacle", "decode_count"), [("none", 24), ("limit", 45), ("full disk", 48)])
def test_stored_pixels_are_the_decoded_ones_whatever_fits(swatches, monkeypatch, obstacle, decode_count):
    if obstacle == "limit":
        monkeypatch.setattr(store, "MAX_STORED_BYTES", 3 * 16 * 16 * 3)
    elif obstacle == "full disk":
        monkeypatch.setattr(
            os, "pwrite", lambda file, data, offset, write=os.pwrite: write(file, bytes(data)[:400], offset)
        )
    decoded = []
    monkeypatch.setattr(
        store, "decode_image", lambda *arguments: decoded.append(1) or decode_image(*arguments)
    )
    images = store.ImageStore(open_source(str(swatches)), 16, Preprocessing())
    files = sorted(swatches.glob("test/*/*"))
    for _ in range(2):
        actual = images.read_images([str(Path(file).relative_to(swatches)) for file in files])
        np.testing.assert_array_equal(actual, [decode_image(file, 16, Preprocessing()) for file in files])
    assert len(decoded) == decode_count
