"""Runs written at each format version must open whole in every later release. Never rewrite them.

They are of the embedded digits, with the settings that their results.json gives. `tppr`, `moments`,
`moments-3` and `moments-4` were stopped in their second task.
"""

import shutil

import pytest
import torch
from commands import ROOT
from inprocess import load_stored, run_app

from fedproj.data.sources.digits import DigitsSource
from fedproj.errors import FedprojError
from fedproj.model.saved import Classifier
from fedproj.settings.data import DataSettings
from fedproj.storage import read_json
from fedproj.tensors import load_tensors, save_tensors

DATA_KEYS = {*DataSettings.list_keys(), "strategy", "seed", "out", "rounds", "image-size"}


@pytest.fixture
def runs(tmp_path):
    for directory in (ROOT / "tests/stored").iterdir():
        shutil.copytree(directory, tmp_path / "runs", dirs_exist_ok=True)
    return tmp_path / "runs"


@pytest.mark.parametrize("strategy", ["moments-personal", "pfedpg"])
def test_stored_models_give_their_stored_accuracy(runs, strategy):
    digits = DigitsSource()
    for name, site in read_json(runs / strategy / "results.json")["sites"].items():
        directory = runs / strategy / "sites" / name
        model, test = (
            Classifier(directory / "model.safetensors"),
            read_json(directory / "images.json")["test"],
        )
        predictions = model(
            torch.stack([model.preprocess(digits.open_image(key)) for key, _ in test])
        ).argmax(1)
        hits = sum(
            model.classes[predicted] == label for predicted, (_, label) in zip(predictions, test, strict=True)
        )
        assert 100 * hits / len(test) == pytest.approx(site["accuracy"])


def test_a_stored_run_is_continued_with_its_sums_and_site_state(runs, tmp_path):
    results = run_app(tmp_path / "more", continue_from=runs / "moments-personal", train_per_class=12)
    assert results["accuracy"][0] == read_json(runs / "moments-personal/results.json")["accuracy"][0]
    assert (
        load_tensors(tmp_path / "more/checkpoint.safetensors")[0]["memory.moments.counts"].tolist()
        == [12] * 10
    )
    latest = [
        max(site.glob("state/residuals@*"), key=lambda p: p.stat().st_mtime)
        for site in tmp_path.glob("more/sites/*")
    ]
    assert sum(load_tensors(path)[0]["counts"] for path in latest).tolist() == [12] * 10


def list_keys(out, side):
    return {key for path in out.glob("sites/*/images.json") for key, _ in read_json(path)[side]}


@pytest.mark.parametrize("strategy", ["tppr", "moments", "moments-3", "moments-4"])
def test_a_stored_checkpoint_resumes_with_its_images_and_is_then_continued(runs, tmp_path, strategy):
    before, out = read_json(runs / strategy / "results.json"), runs / strategy
    train, test = list_keys(out, "train"), list_keys(out, "test")
    results = run_app(out, **{key: value for key, value in before["settings"].items() if key != "out"})
    assert results["status"] == "completed"
    assert (results["accuracy"][0], results["loss"][0]) == (before["accuracy"][0], before["loss"][0])
    assert min(results["accuracy_matrix"][1]) > 20  # chance is 10
    assert (list_keys(out, "train"), list_keys(out, "test")) == (train, test)
    assert results["preprocessing"] == before.get(
        "preprocessing", results["preprocessing"] | {"resize": "crop", "version": 1}
    )
    if strategy == "tppr":
        with pytest.raises(FedprojError, match="no training images of a new class"):
            run_app(tmp_path / "more", continue_from=out)
    else:
        run_app(tmp_path / "more", continue_from=out, train_per_class=20)
        assert load_stored(tmp_path / "more")["memory.moments.counts"].tolist() == [20] * 10


@pytest.mark.parametrize("strategy", ["moments-personal", "pfedpg"])
def test_continuing_a_stored_run_keeps_its_training_and_test_images(runs, tmp_path, strategy):
    results = run_app(tmp_path / "more", continue_from=runs / strategy, train_per_class=12)
    assert list_keys(runs / strategy, "train") < list_keys(tmp_path / "more", "train")
    assert list_keys(runs / strategy, "test") == list_keys(tmp_path / "more", "test")
    assert results["test_set_changed"] is False
    new_count = len(list_keys(tmp_path / "more", "train") - list_keys(runs / strategy, "train"))
    assert [sum(entry["sites"].values()) for entry in results["lineage"]] == [120 - new_count, new_count]


def test_stored_test_features_match_the_stored_gains(runs):
    model, digits, site = (
        Classifier(runs / "moments/model.safetensors"),
        DigitsSource(),
        runs / "moments/sites/site-0",
    )
    keys = [key for key, label in read_json(site / "images.json")["test"] if label in model.classes]
    pixels = model.backbone.normalize_images(
        torch.stack([model.preprocess(digits.open_image(key)) for key in keys])
    )
    kept = load_stored(site / "state", next(site.glob("state/test@*")).stem)["features"]
    assert model.weights["gains"].any()
    torch.testing.assert_close(
        model.backbone.extract_features(model.weights, pixels), kept, atol=1e-3, rtol=0
    )


def test_a_later_format_is_refused(tmp_path):
    save_tensors(tmp_path / "model.safetensors", {}, {"format": 5})
    with pytest.raises(FedprojError, match="format 5, from a later fedproj"):
        Classifier(tmp_path / "model.safetensors")


def test_a_new_run_on_the_digits_has_the_images_of_a_stored_one(runs, tmp_path):
    settings = read_json(runs / "pfedpg/results.json")["settings"] | {"out": tmp_path / "new", "rounds": 0}
    run_app(**{key: value for key, value in settings.items() if key in DATA_KEYS})
    for site in ("site-0", "site-1"):
        old, new = (
            read_json(out / "sites" / site / "images.json") for out in (runs / "pfedpg", tmp_path / "new")
        )
        assert (new["train"], new["test"]) == (old["train"], old["test"])


def test_a_stored_private_run_is_continued_with_its_statistics_and_its_ledger(runs, tmp_path):
    results = run_app(tmp_path / "more", continue_from=runs / "private", train_per_class=120)
    ledger = read_json(tmp_path / "more/sites/site-0/privacy-ledger.json")
    assert results["privacy"]["epsilon"] == ledger["epsilon"] == 16
    assert load_stored(tmp_path / "more")["memory.private.counts"].mean() == pytest.approx(120, abs=15)
