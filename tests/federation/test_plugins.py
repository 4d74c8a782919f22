"""Plug-ins in an app of one's own."""

import re
import tomllib

import pytest
from commands import ROOT
from flwr.cli.build import build_fab_from_disk
from inprocess import load_stored, run_app

from fedproj.cli.main import main
from fedproj.errors import FedprojError
from fedproj.plugins import compute_code_fingerprint

CLIENT = """
from fedproj.federation.client import Client, Reply, action


class CountingClient(Client):
    @action
    def count_labels(self, received):
        counts = self.images.count_per_class(self.task.class_count)
        return Reply({"counts": received["factor"] * counts}, len(self.images))

    def read_secret(self, received):
        return Reply()
"""
STRATEGY = """
import torch
from fedproj.federation.strategy import Strategy


class Counting(Strategy):
    client = "counting"

    def end_task(self):
        replies = self.federation.ask({action!r}, {{"factor": torch.tensor([10])}})
        self.details["counts"] = {{site: reply.tensors["counts"].tolist() for site, reply in replies.items()}}
"""


def test_the_server_calls_a_plug_ins_action(small, tmp_path, add_plugin):
    add_plugin("clients", "counting", CLIENT)
    add_plugin("strategies", "counting", STRATEGY.format(action="count_labels"))
    results = run_app(tmp_path / "run", **small, strategy="counting")
    assert results["details"]["counts"] == {site: [0, 0, 0, 60, 60, 60] for site in ("site-0", "site-1")}


def test_a_method_that_is_not_an_action_cannot_be_called(small, tmp_path, add_plugin):
    add_plugin("clients", "counting", CLIENT)
    add_plugin("strategies", "counting", STRATEGY.format(action="read_secret"))
    with pytest.raises(FedprojError, match="has no action 'read_secret'"):
        run_app(tmp_path / "run", **small, strategy="counting")


@pytest.mark.parametrize(
    "name", ["an app with a name of far more than 28 characters", "x" * 27 + "_y", "2027", "é"]
)
def test_flower_bundles_a_new_app_of_any_name(tmp_path, name):
    assert main(["new", str(tmp_path / name)]) == 0
    assert b"strategies/example.py" in build_fab_from_disk(tmp_path / name)
    assert len(tomllib.loads((tmp_path / name / "pyproject.toml").read_text())["project"]["name"]) <= 32


@pytest.mark.parametrize("name", ["test-idea", "idea-test"])
def test_a_plug_in_that_flower_would_not_bundle_is_refused(tmp_path, monkeypatch, capsys, name):
    main(["new", str(tmp_path)])
    (tmp_path / f"strategies/{name.replace('-', '_')}.py").write_text(STRATEGY)
    monkeypatch.chdir(tmp_path)
    assert main(["run", f"strategy={name}"]) == 1
    assert "out of the app bundle: rename it" in capsys.readouterr().err


def test_a_new_app_has_one_example_and_no_copy_of_a_built_in(small, tmp_path, add_plugin):
    main(["new", str(app := tmp_path / "new")])
    files = [str(path.relative_to(app)) for path in sorted(app.rglob("[!_]*.*"))]
    assert files == ["client_app.py", "pyproject.toml", "server_app.py", "strategies/example.py"]
    add_plugin("strategies", "example", (app / "strategies/example.py").read_text())
    assert run_app(tmp_path / "run", **small, strategy="example")["final_accuracy"] > 60


def test_a_file_of_the_app_overrides_the_built_in_one(small, tmp_path, add_plugin):
    fingerprint = compute_code_fingerprint()
    add_plugin("clients", "counting", CLIENT)
    add_plugin("strategies", "fedavg", STRATEGY.format(action="count_labels"))
    assert "counts" in run_app(tmp_path / "run", **small, strategy="fedavg")["details"]
    assert run_app(tmp_path / "other", **small, strategy="fedrep")["settings"]["adapter"] == "full"
    assert compute_code_fingerprint() != fingerprint


def test_an_import_error_in_a_plug_in_names_its_line(small, tmp_path, add_plugin):
    add_plugin("strategies", "broken", "import math\nfrom fedproj.nothing import Missing")
    with pytest.raises(FedprojError, match=r"broken\.py:2: No module named 'fedproj\.nothing'"):
        run_app(tmp_path / "run", **small, strategy="broken")


def test_the_adapter_and_the_flower_example_of_the_how_to_page_run(small, tmp_path, add_plugin):
    page = (ROOT / "docs/strategies.md").read_text(encoding="utf-8")
    adapter, strategy, client = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[2:]
    add_plugin("adapters", "bias", adapter)
    add_plugin("strategies", "clipped_fedadam", strategy)
    add_plugin("clients", "clipped", client)
    results = run_app(tmp_path / "run", **small | {"tasks": 1}, strategy="clipped-fedadam", adapter="bias")
    assert results["privacy"]["clear_update_reason"].startswith("DifferentialPrivacyClientSideFixedClipping")
    assert load_stored(tmp_path / "run", "model")["bias.vit.norm.bias"].any()
