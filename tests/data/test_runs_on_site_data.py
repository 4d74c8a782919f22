"""Whole runs on data as sites keep it."""

import shutil
import unicodedata

import numpy as np
import pytest
import tifffile
from conftest import COLOURS, write_images
from image_files import draw_picture, write_directories
from inprocess import KilledError, LocalGrid, assert_identical, kill_server_when, load_stored, run_app
from PIL import Image

import fedproj
from fedproj.cli.main import main
from fedproj.errors import FedprojError
from fedproj.storage import read_json


@pytest.fixture
def frozen(small):
    return small | {"strategy": "moments", "rounds": 0, "tasks": 1}


def sum_sites(results, key):
    return sum(site[key] for site in results["sites"].values())


def test_a_messy_directory_trains_as_the_clean_one(small, swatches, tmp_path):
    messy = tmp_path / "messy"
    shutil.copytree(swatches / "train", messy / "Train")
    (messy / "valid").symlink_to(swatches / "test")
    (messy / "Train/red/deep").mkdir()
    for file in messy.glob("Train/red/*.png"):
        file.rename(file.parent / "deep" / f"{file.stem}.JPG")
    (messy / "Train/red/loop").symlink_to(messy / "Train/red")
    for junk in (
        "Train/.ipynb_checkpoints/a.png",
        "__MACOSX/b.png",
        "Train/blue/._c.jpg",
        "Train/blue/Thumbs.db",
        "notes.txt",
    ):
        (messy / junk).parent.mkdir(exist_ok=True)
        (messy / junk).write_text("junk")
    (messy / "Train/empty").mkdir()
    (messy / "Train/pink/zero.png").touch()
    run_app(tmp_path / "clean", **small, strategy="fedvpt-deep")
    results = run_app(
        tmp_path / "out",
        2,
        **small | {"dataset": messy, "train_per_class": 12},
        strategy="fedvpt-deep",
    )
    assert_identical(load_stored(tmp_path / "clean"), load_stored(tmp_path / "out"))
    assert sum(site["train_images"] for site in results["sites"].values()) == 72


def test_an_unreadable_image_is_named_at_its_site_and_only_counted_at_the_server(small, tmp_path, capsys):
    write_images(tmp_path / "data/a")
    (tmp_path / "data/a/train/red/patient-7.png").touch()
    results = run_app(
        tmp_path / "out",
        1,
        **small | {"dataset": tmp_path / "data", "partition": "folders"},
        strategy="linear-probe",
    )
    counts = {key: count for key, count in results["sites"]["a"].items() if count and key != "accuracy"}
    assert counts == {"train_images": 72, "test_images": 24, "unreadable_images": 1, "skipped_files": 1}
    assert read_json(tmp_path / "out/sites/a/unreadable.json") == {
        "train/red/patient-7.png": "empty, or not in a known image format"
    }
    assert "patient" not in str(results) + capsys.readouterr().out


def test_classes_are_matched_by_name_across_sites(small, tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))
    names = {
        "a": {"blue": "1", "red": "2", "cyan": "10", "pink": "Cat", "yellow": composed},
        "b": {"blue": "1", "cyan": "10", "pink": "cat ", "yellow": decomposed},
    }
    for site, mapping in names.items():
        write_images(tmp_path / "data" / site, mapping)
        for directory in [*(tmp_path / "data" / site).glob("*/*")]:
            directory.rename(directory.with_name(mapping[directory.name]))
    (tmp_path / "data/b/train/2").mkdir()
    settings = small | {"dataset": tmp_path / "data", "partition": "folders", "rounds": 0}
    results = run_app(tmp_path / "out", **settings, strategy="moments")
    assert results["class_recall"] == dict.fromkeys(["1", "2", "10", "Cat", composed], 100)


def test_validate_never_opens_a_test_image(small, tmp_path):
    data = write_images(tmp_path / "data")
    for file in data.glob("test/*/*"):
        file.write_text("not an image")
    sites = run_app(tmp_path / "out", **small | {"dataset": data}, strategy="linear-probe", validate=True)[
        "sites"
    ]
    totals = [
        sum(site[f"{key}_images"] for site in sites.values()) for key in ("train", "test", "unreadable")
    ]
    assert (totals[0] + totals[1], totals[2]) == (72, 0)
    assert 5 < totals[1] < 25


@pytest.fixture(scope="module")
def hub_copy(swatches, tmp_path_factory):
    """The swatches in the hub's format: Parquet files with an image and a class column."""
    import datasets

    directory, names = tmp_path_factory.mktemp("hub"), list(COLOURS)
    features = datasets.Features(
        img=datasets.Image(),
        fine_label=datasets.ClassLabel(names=names),
        domain=datasets.Value("string"),
    )
    for split in ("train", "test"):
        files = sorted(swatches.glob(f"{split}/*/*"))
        columns = {
            "img": [{"bytes": file.read_bytes(), "path": None} for file in files],
            "fine_label": [names.index(file.parent.name) for file in files],
            "domain": [("art/sketch", "photo")[i % 4 > 0] for i in range(len(files))],
        }
        datasets.Dataset.from_dict(columns, features).to_parquet(
            directory / f"data/{split}-00000-of-00001.parquet"
        )
    return directory


def test_a_hub_set_trains_as_the_same_images_in_directories(small, hub_copy, tmp_path):
    run_app(tmp_path / "directory", **small, strategy="linear-probe")
    run_app(tmp_path / "hub", **small | {"dataset": hub_copy}, strategy="linear-probe")
    assert_identical(load_stored(tmp_path / "directory"), load_stored(tmp_path / "hub"))


def test_a_hub_sets_column_gives_the_sites(small, hub_copy, tmp_path):
    settings = small | {"dataset": hub_copy, "strategy": "linear-probe"}
    sites = run_app(tmp_path / "out", **settings | {"partition": "domain"})["sites"]
    assert {name: site["train_images"] for name, site in sites.items()} == {
        "art/sketch": 18,
        "photo": 54,
    }
    with pytest.raises(FedprojError, match="no column 'domian'; the nearest is 'domain'"):
        run_app(tmp_path / "typo", **settings | {"partition": "domian"})


def test_random_caps_draw_from_the_whole_class_and_grow_by_adding(small, tmp_path):
    def chosen(count, **settings):
        out = tmp_path / f"{count}{len(settings)}"
        run_app(
            out,
            1,
            **small | {"rounds": 0},
            strategy="linear-probe",
            train_per_class=count,
            min_class_images=1,
            **settings,
        )
        return {key for key, _ in read_json(out / "sites/site-0/images.json")["train"]}

    first, few, more = chosen(4), chosen(4, random_caps=True), chosen(8, random_caps=True)
    assert (len(first), len(few), len(more)) == (24, 24, 48)
    assert few < more
    assert len({key[-6:] for key in first}) == 4 < len({key[-6:] for key in few})


def write_patients(root, splits):
    """Write four noisy views of each of 30 patients, whose labels carry no information."""
    generator = np.random.default_rng(0)
    for patient in range(30):
        for view, split in enumerate(splits):
            (directory := root / split / "abc"[patient % 3] / f"patient{patient}").mkdir(
                parents=True, exist_ok=True
            )
            pixels = np.roll(draw_picture(patient, 64), view, axis=1) + generator.normal(0, 12, (64, 64, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{view}.png")
    return root


def test_cross_validation_over_patients_gives_chance_and_over_images_does_not(frozen, tmp_path, capsys):
    settings = frozen | {
        "dataset": write_patients(tmp_path / "data", [""] * 4),
        "folds": 3,
        "statistics_noise": 0,
    }
    grouped = run_app(tmp_path / "grouped", **settings, with_report=True)
    folds = [read_json(tmp_path / f"grouped/fold-{number}/results.json") for number in (1, 2, 3)]
    accuracies = [fold["final_accuracy"] for fold in folds]
    assert sum(sum_sites(fold, "test_images") for fold in folds) == 120
    assert grouped["cross_validation"] == {
        "accuracy": accuracies,
        "mean": pytest.approx(np.mean(accuracies)),
        "standard_deviation": pytest.approx(np.std(accuracies, ddof=1)),
    }
    assert (
        f"{np.mean(accuracies):.2f}% ± {np.std(accuracies, ddof=1):.2f} over 3 folds"
        in capsys.readouterr().out
    )
    assert ",completed,3," in (tmp_path / "grouped/report.csv").read_text()
    assert (
        grouped["final_accuracy"]
        < 50
        < 60
        < run_app(tmp_path / "leaky", **settings, group_by="none")["final_accuracy"]
    )


def test_a_killed_cross_validation_resumes_in_its_fold(frozen, tmp_path):
    kill_server = kill_server_when(
        lambda request: request.run.fold_index == 1 and request.action == "sum_moments"
    )
    with pytest.raises(KilledError):
        run_app(tmp_path / "resumed", LocalGrid(2, kill_server), **frozen, folds=2)
    first = (tmp_path / "resumed/fold-1/results.json").read_bytes()
    with pytest.raises(FedprojError, match="a different run, with folds=2"):
        run_app(tmp_path / "resumed", **frozen, folds=3)
    for name in ("resumed", "whole"):
        run_app(tmp_path / name, **frozen, folds=2)
    assert (tmp_path / "resumed/fold-1/results.json").read_bytes() == first
    assert_identical(load_stored(tmp_path / "resumed/fold-2"), load_stored(tmp_path / "whole/fold-2"))


def test_a_given_split_that_shares_patients_is_reported_beside_the_score_without_them(
    frozen, tmp_path, capsys
):
    data = write_patients(tmp_path / "data", ["train", "train", "train", "test"])
    for patient in range(9):
        shutil.rmtree(next(data.glob(f"train/*/patient{patient}")))
    results = run_app(tmp_path / "run", **frozen | {"dataset": data}, with_report=True)
    files = [next(data.glob(f"test/*/patient{patient}/*")) for patient in range(9)]
    predictions = fedproj.load(tmp_path / "run").predict(files)
    expected = 100 * np.mean(
        [predicted.label == file.parts[-3] for predicted, file in zip(predictions, files, strict=True)]
    )
    assert results["shared_group_images"] == 21
    assert results["accuracy_without_shared_groups"] == pytest.approx(expected)
    assert expected < results["final_accuracy"]
    for text in (capsys.readouterr().out, (tmp_path / "run/report.html").read_text(encoding="utf-8")):
        assert f"has training images. Without them, the accuracy is {expected:.2f}%" in text


def write_intensity_sites(root):
    """Site a has the two dark classes and site b the two bright ones. Classes differ only in level."""
    for site, level in (("a", 225), ("a", 900), ("b", 900), ("b", 3600)):
        for index in range(12):
            (directory := root / site / ("train" if index < 8 else "test") / str(level)).mkdir(
                parents=True, exist_ok=True
            )
            texture = np.asarray(draw_picture(f"{site} {level} {index}", 32))[..., 0] / 2550
            tifffile.imwrite(directory / f"{index}.tif", (level * (0.9 + texture)).astype(np.uint16))
    return [{"data-dir": str(root / site), "state-dir": str(root / f"state-{site}")} for site in "ab"]


def test_all_sites_and_the_model_share_one_intensity_scale(frozen, tmp_path):
    results = run_app(tmp_path / "run", write_intensity_sites(tmp_path), **frozen)
    low, high = results["preprocessing"]["intensity_range"]
    assert (results["final_accuracy"], 150 < low < 225, 3500 < high < 3700) == (100, True, True)
    model = fedproj.load(tmp_path / "run")
    levels = [model.preprocess(tmp_path / f"{site}/train/900/0.tif").float().mean() for site in "ab"]
    assert levels == pytest.approx([255 * (855 - low) / (high - low)] * 2, abs=2)


def test_node_configs_give_data_settings_but_cannot_split_the_preprocessing(frozen, tmp_path):
    first, second = write_intensity_sites(tmp_path)
    first |= {"exclude": "0.tif", "intensity-range": "0,4095"}
    results = run_app(tmp_path / "run", [first, second], **frozen)
    assert [site["skipped_files"] for site in results["sites"].values()] == [2, 0]
    assert results["preprocessing"]["intensity_range"] == [0, 4095]
    with pytest.raises(FedprojError, match=r"resize must be the same.*the run has pad, site 'b' has crop"):
        run_app(tmp_path / "other", [first, second | {"resize": "crop"}], **frozen, resize="pad")


def test_predict_reads_archives_and_skips_masks_as_a_run_does(frozen, tmp_path, capsys):
    run_app(tmp_path / "run", **frozen)
    data = write_images(tmp_path / "new", ["red"], train=0, test=2)
    shutil.copy(data / "test/red/secret-0-00.png", data / "test/red/secret-0-00_mask.png")
    file = shutil.make_archive(tmp_path / "new", "zip", data / "test")
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), file]) == 0
    output = capsys.readouterr()
    assert [line.split(",")[:2] for line in output.out.splitlines()[1:]] == [
        [f"{file}/secret-0-0{n}.png", "red"] for n in (0, 1)
    ]
    assert "1 mask or overlay" in output.err


def test_a_run_on_one_class_fails(frozen, tmp_path):
    with pytest.raises(FedprojError, match="at least two classes"):
        run_app(tmp_path / "run", **frozen | {"dataset": write_directories(tmp_path / "data", ["cat"], 9)})
