"""Directories and archives as sites keep them."""

import io
import os
import shutil
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pytest
from image_files import draw_picture, get_labels, load_dataset, run_check, write_directories, write_pictures
from PIL import Image

from fedproj.data.sources import archive
from fedproj.errors import FedprojError


def count_rows(root, **settings):
    return dict(Counter((row.split, row.label) for row in load_dataset(root, **settings).manifest.rows))


def count_split(splits, count=3):
    return {(split, name): count for split in splits for name in ("cat", "dog")}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Train", "valid"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("train", "eval"),
        ("cells_train", "cells_holdout"),
        ("train", "later"),
        ("learning", "test"),
        ("pets/train", "pets/test"),
        ("images/train", "images/test"),
        ("train/images", "test/images"),
    ],
)
def test_split_directories_are_found_by_name_or_structure(tmp_path, train, test):
    write_directories(tmp_path, [f"{train}/cat", f"{train}/dog"], 4)
    write_directories(tmp_path, [f"{test}/cat", f"{test}/dog"])
    assert count_rows(tmp_path) == count_split(["train"], 4) | count_split(["test"])


def test_splits_may_be_below_the_classes(tmp_path):
    write_directories(tmp_path, ["cat/train", "cat/test", "dog/train", "dog/test"])
    assert count_rows(tmp_path) == count_split(["train", "test"])


@pytest.mark.parametrize(
    "directories",
    [
        ["train", "test", "tram"],
        ["train", "train/freight", "bus"],
        ["train", "train/freight", "train/metro", "bus"],
        ["train/video1", "train/video2", "bus/video3", "bus/video4"],
        ["valid/p1", "valid/p2", "invalid/p1", "invalid/p2"],
        ["test_tube/a", "test_tube/b", "train_station/c", "train_station/d"],
    ],
)
def test_a_class_may_be_named_like_a_split(tmp_path, directories):
    write_directories(tmp_path, directories)
    assert count_rows(tmp_path) == {
        ("", name): 3 * n for name, n in Counter(d.split("/")[0] for d in directories).items()
    }


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["Cat", "cat "], "'Cat' and 'cat ' are one class"),
        (["a/train/cat", "b/train/cat"], "partition=folders"),
        (["train/cat", "train/dog", "val"], r"val/ are not in class directories.*labels=FILE"),
        (["train", "test"], r"test/, train/ are not in class directories"),
        (["lab1/cat", "lab1/dog", "lab2/cat", "lab2/dog"], "split-directories=lab1,lab2.*partition=folders"),
        (["train/0", "train/1", "unlabeled"], "split-directories=train"),
        (["."], "not in one directory for each class.*labels=FILE"),
        (["cat"], "at least two classes.*only 'cat'"),
    ],
)
def test_an_ambiguous_or_unusable_layout_is_an_error(tmp_path, directories, message):
    [error] = run_check(write_directories(tmp_path, directories))["errors"]
    assert pytest.RaisesExc(match=message).matches(Exception(error)), error


def test_split_directories_chooses_a_reading(tmp_path):
    write_directories(tmp_path, ["a/cat", "a/dog", "b/cat", "b/dog"])
    assert count_rows(tmp_path, split_directories="b,a") == count_split(["train", "test"])
    assert count_rows(tmp_path, split_directories="none") == {("", "a"): 6, ("", "b"): 6}
    assert load_dataset(tmp_path, partition="folders").site_names == ["a", "b"]


def test_every_file_is_an_image_or_is_counted_by_reason(tmp_path):
    write_directories(
        tmp_path, [f"{split}/{name}" for split in ("train", "test", "val") for name in ("cat", "dog")]
    )
    write_pictures(
        tmp_path,
        [
            "logo.png",
            "train/loose.png",
            "extra/1.png",
            ".git/a/1.png",
            "train/cat/._0.png",
            "train/cat/x_old.png",
        ],
    )
    for name in ("README", "train/cat/Thumbs.db", "train/cat/empty.png", "notes.csv"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "train/cat/pipe.png")
    findings = run_check(tmp_path, "exclude=*_OLD.png")
    assert findings["skipped"] == {
        "hidden or system file": 2,
        "in a validation split beside the test split": 6,
        "matched by exclude": 1,
        "not a regular file": 1,
        "not an image": 2,
        "outside the class directories": 2,
        "outside the split directories": 1,
        "table that is not used": 1,
        "unreadable": 1,
    }
    assert sum(findings["skipped"].values()) + 12 == sum(not path.is_dir() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("image", "mask", "is_overlay"),
    [
        ("{}/{}.png", "{}/{}_mask.png", False),
        ("{}/x ({}).jpg", "{}/x ({})_mask_1.png", False),
        ("{}/{}.png", "{}/mask_{}.png", False),
        ("{}/image_{}.png", "{}/mask_{}.png", False),
        ("{}/{}_image.png", "{}/{}_gt.png", False),
        ("{}/{}.png", "{}/{}-overlay.jpg", True),
        ("{}/{}.png", "{}/{}_nucleus.png", False),
        ("{}/{}.bmp", "{}/{}.png", False),
        ("{}/images/{}.png", "{}/masks/{}.png", False),
        ("{}/{}.png", "masks/{}/{}.png", False),
        ("images/{}/{}.png", "overlays/{}/{}.png", True),
        ("{}/{}.png", "{} GT/{}.png", False),
    ],
)
def test_masks_and_overlays_are_not_samples(tmp_path, image, mask, is_overlay):
    expected = {image.format(name, index): name for name in ("cat", "dog") for index in range(4)}
    write_pictures(tmp_path, expected)
    for name, index in np.ndindex(2, 4):
        (path := tmp_path / mask.format(("cat", "dog")[name], index)).parent.mkdir(
            parents=True, exist_ok=True
        )
        picture = draw_picture(path.name)
        (picture if is_overlay else picture.convert("L").point(lambda level: level // 100 * 127)).save(path)
    assert get_labels(tmp_path) == expected
    assert run_check(tmp_path)["skipped"] == {"mask or overlay": 8}


@pytest.mark.parametrize("prefix", ["", "images/"])
def test_photographs_of_masks_are_samples(tmp_path, prefix):
    paths = [
        f"{prefix}{name}/{stem}.png"
        for name in ("mask", "bare")
        for stem in ("1", "2", "1_flip", "with_mask_3")
    ]
    assert set(get_labels(write_pictures(tmp_path, paths))) == set(paths)


@pytest.mark.parametrize(
    ("directories", "settings", "group_count"),
    [
        (["cat/p1", "cat/p2", "dog/p2", "dog/p3"], [], 3),
        (["cat/p1/left", "cat/p1/right", "cat/p2/left", "dog/p3"], [], 3),
        (["cat/images", "dog/dog"], [], 0),
        (["cat/2024", "dog/2024"], [], 0),
        (["cat/p1", "cat/p2", "dog/p3"], ["group-by=none"], 0),
        (["cat/x/p1", "cat/y/p1", "dog/x/p2"], [r"group-by=p(\d+)"], 2),
    ],
)
def test_groups_come_from_directories_below_the_class(tmp_path, directories, settings, group_count):
    assert run_check(write_directories(tmp_path, directories), *settings)["groups"] == group_count


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_an_archive_reads_as_its_directory_and_follows_changes(tmp_path, archive_format):
    for count in (3, 4):
        write_directories(tmp_path / "photos", ["cat", "dog"], count)
        file = shutil.make_archive(tmp_path / "set", archive_format, tmp_path, "photos")
        assert get_labels(file) == get_labels(tmp_path / "photos")


@pytest.mark.parametrize("name", ["../outside.png", "{}/outside.png", "cat\\..\\..\\outside.png"])
def test_an_archive_with_a_path_outside_it_is_refused(tmp_path, name):
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file,
        tarfile.open(tmp_path / "a.tar", "w") as tar_file,
    ):
        zip_file.writestr(name.format(tmp_path), b"")
        tar_file.addfile(tarfile.TarInfo(name.format(tmp_path)), io.BytesIO())
    for file in ("a.zip", "a.tar"):
        with pytest.raises(FedprojError, match="a path outside the archive"):
            load_dataset(tmp_path / file)
    assert not any(tmp_path.parent.rglob("outside.png"))


def test_archives_with_links_or_beyond_the_limit_or_cut_short_are_refused(tmp_path, monkeypatch):
    link = tarfile.TarInfo("cat")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "link.tar", "w") as file:
        file.addfile(link)
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("cat/1.png", bytes(2000))
    (tmp_path / "cut.zip").write_bytes((tmp_path / "large.zip").read_bytes()[:50])
    monkeypatch.setattr(archive, "MAX_EXPANDED_BYTES", 1999)
    for name, cause in (
        ("link.tar", "symbolic link"),
        ("large.zip", "limit of 1,999 bytes"),
        ("cut.zip", "not a zip"),
    ):
        with pytest.raises(FedprojError, match=f"cannot extract .*{cause}"):
            load_dataset(tmp_path / name)


def test_a_class_of_masks_in_split_directories_of_images_is_kept(tmp_path):
    write_directories(
        tmp_path, [f"{split}_images/{name}" for split in ("train", "test") for name in ("mask", "bare")]
    )
    assert len(get_labels(tmp_path)) == 12


def test_images_without_an_extension_are_found_by_content(tmp_path):
    write_directories(tmp_path, ["cat", "dog"])
    for index, name in enumerate(["IM0001", "1.2.840.10008.77"]):
        Image.open(tmp_path / f"cat/{index}.png").rotate(90).save(tmp_path / "cat" / name, "PNG")
    assert Counter(get_labels(tmp_path).values()) == {"cat": 5, "dog": 3}
