"""Each paper's settings file, started at a tiny size on a stand-in directory."""

import pytest
from commands import ROOT
from conftest import write_images
from inprocess import run_app

from fedproj.federation.server.configuration import check_unused_settings, configure_strategy
from fedproj.settings.overrides import read_settings_file

FILES = sorted(ROOT.glob("benchmarks/papers/*.toml"))
TINY = {"image-size": 16, "rounds": 1, "local-epochs": 1, "min-class-images": 1}
TINY_SYNTHESIS = {
    "synthetic-size": 8,
    "synthesis-batch": 2,
    "replay-batch": 2,
    "generator-channels": 4,
    "synthetic-per-class": 1,
    "synthesis-steps": 1,
    "synthesis-warmup": 0,
    "student-steps": 1,
}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_file_runs(file, tmp_path, tiny_backbone):
    values = read_settings_file(file, TINY)
    values |= TINY_SYNTHESIS if "synthesis-steps" in values else {}
    sites = range(values["clients"]) if values.get("partition") == "folders" else [""]
    for site in sites:
        write_images(tmp_path / "data" / str(site), train=4, test=2, seed=site or 0)
    values["backbone"] = tiny_backbone  # test_baselines.py runs replay on the ResNet
    results = run_app(tmp_path / "run", values["clients"], **values | {"dataset": tmp_path / "data"})
    assert (results["status"], results["missing"]) == ("completed", [])
    assert (len(results["accuracy"]), len(results["sites"])) == (values["tasks"], values["clients"])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.parametrize("strategy", ["moments", "fedavg", "fedvpt"])
def test_the_file_has_no_setting_that_another_strategy_refuses(file, strategy):
    given = read_settings_file(file, {"strategy": strategy, "dataset": "digits"})
    check_unused_settings(given, *configure_strategy(given), {})
