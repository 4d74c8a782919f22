"""Which settings a strategy accepts, and the sections of a settings file."""

import pytest
from inprocess import KilledError, LocalGrid, kill_server_when, run_app

from fedproj.errors import FedprojError
from fedproj.federation.server.configuration import check_unused_settings, configure_strategy
from fedproj.settings import Settings
from fedproj.settings.overrides import parse_assignments, read_settings_file
from fedproj.tensors import load_tensors, save_tensors


def configure_run(arguments):
    strategy_type, settings = configure_strategy(given := parse_assignments(arguments.split()))
    check_unused_settings(given, strategy_type, settings, {})
    return settings


@pytest.mark.parametrize(
    "arguments",
    [
        "strategy=moments synthesis-steps=3",
        "strategy=moments adapter=lora projection=I",
        "strategy=moments head=personal",
        "strategy=tppr shrinkage=2",
        "strategy=tppr tune=first",
        "strategy=tppr gain-lr=0.01",
        "strategy=tppr lora-rank=4",
        "strategy=target bounding-weight=1",
        "strategy=fedavg prompts=3",
        "strategy=fedavg mu=0.1",
        "strategy=fedvpt server-lr=0.1",
        "strategy=linear-probe lr=0.1",
        "strategy=pfedpg aggregation=fedadam",
        "strategy=local-vpt aggregation=fedadam",
    ],
)
def test_an_unused_setting_is_named(arguments):
    with pytest.raises(FedprojError, match=f"does not use '{arguments.split()[-1]}'"):
        configure_run(arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("strategy=pfedpg adapter=lora", "always has adapter=input-prompts, not lora"),
        ("strategy=linear-probe adapter=lora", "always has adapter=none"),
        ("strategy=tppr adapter=lora", "needs adapter=prompts"),
        ("adapter=lorra", "the nearest is 'lora'"),
    ],
)
def test_an_adapter_that_the_strategy_cannot_take_is_named(arguments, message):
    with pytest.raises(FedprojError, match=message):
        configure_run(arguments)


@pytest.mark.parametrize(
    ("arguments", "adapter", "lr"),
    [
        ("strategy=fedavg synthesis-steps=15", "full", 1e-4),
        ("strategy=tppr solved-head=true shrinkage=2", "prompts", 0.3),
        ("strategy=moments gain-lr=0.01", "prompts,gains", 0.15),
        ("strategy=moments adapter=lora lora-rank=4", "lora", 1e-3),
        ("strategy=linear-probe head-lr=0 lr=0.1", "none", 0.1),
        ("strategy=pfedpg head=personal", "input-prompts", 0.03),
    ],
)
def test_used_and_default_settings_are_accepted(arguments, adapter, lr):
    settings = configure_run(arguments)
    assert (settings.adapter, settings.lr) == (adapter, lr)


def test_every_setting_belongs_to_one_group():
    keys = [key for group in Settings.__bases__ for key in group.list_keys()]
    assert sorted(keys) == sorted(Settings.list_keys())


@pytest.mark.parametrize("repeated", [{}, {"server_lr": 0.5}])
def test_a_stored_run_with_an_unused_setting_resumes_with_or_without_it(probe, tmp_path, repeated):
    with pytest.raises(KilledError):
        run_app(tmp_path, LocalGrid(2, kill_server_when(lambda request: request.round == 2)), **probe)
    tensors, metadata = load_tensors(file := tmp_path / "checkpoint.safetensors")
    metadata["requested_settings"]["server-lr"] = 0.5
    save_tensors(file, tensors, metadata)
    assert run_app(tmp_path, **probe, **repeated)["status"] == "completed"


def test_a_section_applies_to_the_strategies_that_it_names(tmp_path):
    (file := tmp_path / "run.toml").write_text('rounds = 1\nlr = 1\n["tppr, lander"]\nrounds = 2\nlr = 2\n')
    assert read_settings_file(file, {"lr": 3}) == {"rounds": 2, "lr": 3}
    assert read_settings_file(file, {"strategy": "moments"}) == {"strategy": "moments", "rounds": 1, "lr": 1}
    file.write_text("[tpr]\nrounds = 2\n")
    with pytest.raises(FedprojError, match="the nearest is 'tppr'"):
        read_settings_file(file, {})
