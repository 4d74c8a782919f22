"""The `aggregation` setting."""

import pytest
import torch
from corruption import change_head, corrupt_replies
from inprocess import (
    CLEAR_UPDATES,
    KilledError,
    LocalGrid,
    assert_identical,
    kill_server_when,
    list_exchanges,
    load_stored,
    run_app,
)

from fedproj.errors import FedprojError


@pytest.mark.parametrize("rule", ["fedadam", "fedavgm", "fedyogi"])
def test_a_flower_rule_keeps_its_moments_through_a_resume(probe, tmp_path, rule):
    options = "server-momentum=0.9" if rule == "fedavgm" else "eta=0.01"
    settings = probe | {"rounds": 3, "aggregation": rule, "aggregation_options": options}
    with pytest.raises(KilledError):
        run_app(
            tmp_path / "resumed",
            LocalGrid(2, kill_server_when(lambda request: request.round == 3)),
            **settings,
        )
    for out in ("resumed", "whole"):
        run_app(tmp_path / out, **settings)
    assert any(name.startswith("memory.m") for name in load_stored(tmp_path / "whole"))
    assert_identical(load_stored(tmp_path / "resumed"), load_stored(tmp_path / "whole"))


def test_fedmedian_and_fedavgm_compute_their_rules(probe, tmp_path):
    def collect_heads(out, **settings):
        grid = LocalGrid(3, record=True)
        run_app(tmp_path / out, grid, **probe | CLEAR_UPDATES | {"tasks": 1}, **settings)
        return torch.stack(
            [reply.tensors["head.weight"] for *_, reply in list_exchanges(grid, "train")]
        ).split(3)

    median = collect_heads("median", aggregation="fedmedian")[1].median(dim=0).values
    assert load_stored(tmp_path / "median")["model.head.weight"].equal(median)
    for options, momentum in (("", 0.9), ("server-momentum=0.5", 0.5)):
        first, second = collect_heads(str(momentum), aggregation="fedavgm", aggregation_options=options)
        expected = second.mean(0) + momentum * first.mean(0)
        torch.testing.assert_close(load_stored(tmp_path / str(momentum))["model.head.weight"], expected)


@pytest.mark.parametrize("sites", [3, 4, 6])
@pytest.mark.parametrize("rule", ["multikrum", "fedtrimmedavg"])
def test_a_robust_rule_rejects_an_outlier_by_default(probe, tmp_path, rule, sites):
    grid = LocalGrid(sites, corrupt_replies(change_head(lambda head: head + 100)), record=True)
    run_app(tmp_path, grid, **probe | {"tasks": 1}, aggregation=rule)
    heads = torch.stack(
        [reply.tensors["head.weight"] for r, *_, reply in list_exchanges(grid, "train") if r.round == 2]
    )
    expected = heads[heads.mean(dim=(1, 2)) < 50] if rule == "multikrum" else heads.sort(dim=0).values[1:-1]
    torch.testing.assert_close(load_stored(tmp_path)["model.head.weight"], expected.mean(dim=0))


@pytest.mark.parametrize("rule", ["krum", "multikrum", "fedtrimmedavg"])
def test_a_robust_rule_refuses_two_sites(probe, tmp_path, rule):
    with pytest.raises(FedprojError, match="needs at least 3 sites"):
        run_app(tmp_path, **probe, aggregation=rule)
