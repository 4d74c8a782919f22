"""Using a run's model: `fedproj predict` and `fedproj.load`."""

import csv
import io
import os
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import COLOURS, SMALL, write_images
from inprocess import run_app
from PIL import Image

import fedproj
from fedproj.cli.main import main
from fedproj.data.options import SourceOptions
from fedproj.data.sources.digits import DigitsSource
from fedproj.results.spreadsheet import format_csv_line
from fedproj.storage import read_json


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """At four patches these are hard enough for many images to be near a boundary."""
    directory, source = tmp_path_factory.mktemp("digits"), DigitsSource()
    for number, (key, label, *_) in enumerate(source.list_entries(SourceOptions()).entries[:200]):
        path = directory / ("train" if number < 120 else "test") / label / f"{key}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        source.open_image(key).save(path)
    return directory


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small):
    run_app(out := tmp_path_factory.mktemp("trained"), **small, strategy="moments")
    return out


def run_predict(capsys, *arguments):
    capsys.readouterr()
    status = main(["predict", *map(str, arguments)])
    output = capsys.readouterr()
    return status, list(csv.DictReader(io.StringIO(output.out))), output.err


def compute_accuracy(rows):
    return 100 * sum(row["label"] == row["path"].split("/")[-2] for row in rows) / len(rows)


@pytest.mark.parametrize("strategy", ["tppr", "moments", "fedavg"])
def test_the_test_images_get_the_runs_accuracy_together_or_one_at_a_time(digits, tmp_path, capsys, strategy):
    results = run_app(tmp_path, **SMALL, dataset=digits, strategy=strategy)
    status, rows, _ = run_predict(capsys, tmp_path, digits / "test")
    assert (status, len(rows)) == (0, 80)
    assert 10 < results["final_accuracy"] < 100
    assert compute_accuracy(rows) == pytest.approx(results["final_accuracy"])
    model = fedproj.load(tmp_path)
    for row in rows:
        [alone] = model.predict([row["path"]])
        assert alone == (row["label"], pytest.approx(float(row["confidence"]), abs=1e-3))


def test_rows_keep_their_order_on_several_cores(trained, digits, capsys, request):
    alone = run_predict(capsys, trained, digits)[1]
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    assert [row["path"] for row in alone] == sorted(map(str, digits.rglob("*.png")))
    assert [[*row.values()][:2] for row in run_predict(capsys, trained, digits)[1]] == [
        [*row.values()][:2] for row in alone
    ]


def test_a_site_gets_its_own_model_and_accuracy(digits, tmp_path, capsys):
    results = run_app(tmp_path, **SMALL | {"partition": "dirichlet"}, dataset=digits, strategy="pfedpg")
    for name, site in results["sites"].items():
        files = [digits / key for key, _ in read_json(tmp_path / "sites" / name / "images.json")["test"]]
        rows = run_predict(capsys, tmp_path, *files, "--site", name)[1]
        assert compute_accuracy(rows) == pytest.approx(site["accuracy"])
        assert run_predict(capsys, tmp_path / "sites" / name, *files)[1] == rows  # as at a real site
    assert (
        "only personal models, so name a site: 'site-0', 'site-1'" in run_predict(capsys, tmp_path, digits)[2]
    )
    assert "the nearest is 'site-1'" in run_predict(capsys, tmp_path, digits, "--site", "site1")[2]


def test_an_unreadable_image_is_named_and_the_rest_are_labelled(trained, swatches, tmp_path, capsys):
    shutil.copytree(swatches / "test/red", tmp_path / "red")
    (tmp_path / "red/secret-0-01.png").write_bytes(b"")
    status, rows, errors = run_predict(capsys, trained, tmp_path / "gone.png", tmp_path / "red")
    assert (status, [row["label"] for row in rows]) == (1, ["red"] * 3)
    assert errors.splitlines() == [
        f"Unreadable: {tmp_path}/gone.png: No such file or directory",
        f"Unreadable: {tmp_path}/red/secret-0-01.png: empty, or not in a known image format",
    ]
    assert run_predict(capsys, trained, tmp_path / "gone.png")[:2] == (1, [])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("nowhere", "there is no run at"),
        ("sites", "holds no model"),
        ("checkpoint.safetensors", "not a model"),
    ],
)
def test_an_invalid_model_path_is_refused(trained, swatches, capsys, model, message):
    status, rows, errors = run_predict(capsys, trained / model, swatches)
    assert (status, rows) == (1, [])
    assert message in errors


def test_names_like_formulas_stay_text(tmp_path, monkeypatch, capsys):
    data = write_images(tmp_path / "data", ["red", "blue"])
    for split in ("train", "test"):
        (data / split / "red").rename(data / split / '=SUM(1,"2")')
    run_app(tmp_path / "run", **SMALL | {"tasks": 1, "rounds": 0}, dataset=data, strategy="moments")
    (tmp_path / "new").mkdir()
    monkeypatch.chdir(tmp_path / "new")
    for name in ("=1+1.png", "@a,\r=b.png"):
        Image.new("RGB", (8, 8), COLOURS["red"]).save(name)
    rows = run_predict(capsys, "../run", ".")[1]
    assert [row["path"] for row in rows] == ["./=1+1.png", "./@a,\r=b.png"]
    assert [row["label"] for row in rows] == ['\'=SUM(1,"2")'] * 2


def test_a_number_is_not_escaped_as_a_formula():
    assert format_csv_line(["-1", "+2.5", -3, "-1+A1", " =x", "a-b"]) == "-1,+2.5,-3,'-1+A1,' =x,a-b\n"


def test_a_file_name_that_is_not_utf_8_comes_out_as_it_is(trained, tmp_path, capsysbinary):
    Image.new("RGB", (8, 8), COLOURS["blue"]).save(tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert main(["predict", str(trained), str(tmp_path)]) == 0
    assert b"/caf\xe9.png,blue," in capsysbinary.readouterr().out


def test_the_loaded_model_is_a_torch_module(trained):
    model = fedproj.load(trained, "site-0", device="cpu").eval().to("cpu")
    assert model.classes == sorted(COLOURS)
    images = torch.stack([model.preprocess(Image.new("RGB", (9, 7), each)) for each in COLOURS.values()])
    floats = (images / 255).requires_grad_()
    assert model(floats).argmax(dim=1).tolist() == list(range(6))
    assert torch.autograd.grad(model(floats)[0, 0], floats)[0][0].any()
    assert model.to("meta").weights["head.weight"].is_meta
    assert fedproj.load(trained, device="cpu")(images).is_cpu


def test_loading_does_not_import_flower(trained):
    code = f"import sys, fedproj; fedproj.load({str(trained)!r}); sys.exit('flwr' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
