"""Flower's own strategies, wrappers and client mods, unmodified, inside the task loop."""

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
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
from fedproj.federation.message_types import QUERY_NAMES
from fedproj.runtime.worker_proxy import dispatch_message

STRATEGY = """
from flwr.serverapp.strategy import *
from fedproj.federation.strategy import Strategy


class Wrapped(Strategy):
    client = {client!r}

    def create_round_strategy(self):
        return {expression}
"""
CLIPPED_CLIENT = """
from flwr.clientapp.mod import {mod}
from fedproj.federation.client import Client


class Clipped(Client):
    mods = [{mod}]
"""


@pytest.fixture
def run_wrapped(small, tmp_path, add_plugin):
    def run_wrapped(expression, grid=3, client="plain", out="run", **settings):
        add_plugin("strategies", "wrapped", STRATEGY.format(expression=expression, client=client))
        grid = LocalGrid(grid, record=True) if isinstance(grid, int) else grid
        run_app(
            tmp_path / out,
            grid,
            **small | {"partition": "dirichlet", "tasks": 1} | settings,
            strategy="wrapped",
        )
        return list_exchanges(grid, "train"), load_stored(tmp_path / out, "model")

    return run_wrapped


def flatten_weights(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).double()


def average_updates(exchanges, round_number, max_norm=np.inf):
    """Return the weighted mean of the sites' updates, each clipped to `max_norm`."""
    updates = [
        (flatten_weights(each.reply.tensors) - flatten_weights(each.sent), each.reply.examples)
        for each in exchanges
        if each.request.round == round_number
    ]
    assert len({count for _, count in updates}) > 1
    return sum(update * min(1, max_norm / update.norm()) * count for update, count in updates) / sum(
        count for _, count in updates
    )


def test_fedavg_gives_the_weighted_mean_in_every_task(run_wrapped, small, tmp_path):
    _, model = run_wrapped("FedAvg()", tasks=3, beta=0.1)
    run_app(
        tmp_path / "own",
        3,
        **small | {"partition": "dirichlet", "tasks": 3},
        beta=0.1,
        strategy="fedvpt-deep",
    )
    expected = flatten_weights(load_stored(tmp_path / "own", "model"))
    assert (flatten_weights(model) - expected).norm() < 1e-3 * expected.norm()


def test_fedadam_takes_adams_steps_on_the_mean_update(run_wrapped):
    exchanges, model = run_wrapped("FedAdam(eta=0.05)", **CLEAR_UPDATES)
    expected, first_moment, second_moment = flatten_weights(exchanges[0].sent), 0, 0
    for number in (1, 2):
        update = average_updates(exchanges, number)
        first_moment, second_moment = (
            0.9 * first_moment + 0.1 * update,
            0.99 * second_moment + 0.01 * update**2,
        )
        rate = 0.05 * (1 - 0.99 ** (number + 1)) ** 0.5 / (1 - 0.9 ** (number + 1))
        expected += rate * first_moment / (second_moment.sqrt() + 1e-3)
    torch.testing.assert_close(flatten_weights(model), expected, atol=1e-5, rtol=0)
    assert model["prompts"].dtype == torch.float32
    masked = run_wrapped("FedAdam(eta=0.05)", out="masked")
    assert masked[0][0].reply.tensors["prompts"].dtype == torch.int64
    torch.testing.assert_close(masked[1], model, atol=1e-3, rtol=0)


@pytest.mark.parametrize("inner", ["FedAvg()", "self"])
def test_the_server_side_wrapper_clips_updates_and_adds_its_noise(run_wrapped, inner):
    exchanges, model = run_wrapped(
        f"DifferentialPrivacyServerSideFixedClipping({inner}, 0.003, 2.0, 3)", rounds=1
    )
    noise = (
        flatten_weights(model)
        - flatten_weights(exchanges[0].sent)
        - average_updates(exchanges, 1, max_norm=2)
    )
    assert float(noise.std()) == pytest.approx(0.003 * 2 / 3, rel=0.15)
    assert average_updates(exchanges, 1).norm() > 4


@pytest.mark.parametrize("owner", ["client", "app"])
def test_a_client_mod_clips_to_the_norm_in_the_wrappers_config(run_wrapped, add_plugin, owner):
    add_plugin("clients", "clipped", CLIPPED_CLIENT.format(mod="fixedclipping_mod"))
    app = ClientApp()
    for register in (app.train(mods=[fixedclipping_mod]), app.evaluate(), *map(app.query, QUERY_NAMES)):
        register(dispatch_message)
    grid = LocalGrid(3, record=True, app=app if owner == "app" else None)
    expression = "DifferentialPrivacyClientSideFixedClipping(FedAvg(), 0, 0.5, 3)"
    exchanges, _ = run_wrapped(
        expression, grid, "clipped" if owner == "client" else "plain", tasks=3, beta=0.1
    )
    norms = [
        float((flatten_weights(each.reply.tensors) - flatten_weights(each.sent)).norm()) for each in exchanges
    ]
    assert norms == pytest.approx([0.5 if each.reply.examples else 0 for each in exchanges], abs=1e-4)
    assert 0 in norms


@pytest.mark.parametrize("expression", ["FedAdam(fraction_train=0.5)", "FedAvgM(server_momentum=0.9)"])
def test_sampling_and_moments_survive_a_resume(run_wrapped, expression):
    settings = {"tasks": 2, "rounds": 3}
    with pytest.raises(KilledError):
        run_wrapped(
            expression, LocalGrid(4, kill_server_when(lambda request: request.round == 3)), **settings
        )
    assert_identical(
        run_wrapped(expression, 4, **settings)[1], run_wrapped(expression, 4, out="whole", **settings)[1]
    )


def test_a_strategy_that_waits_for_more_nodes_times_out(run_wrapped):
    with pytest.raises(FedprojError, match="lower its min_train_nodes"):
        run_wrapped("FedAvg()", 1, connect_timeout=0.1)


def test_training_messages_are_plain_and_all_others_are_queries(small, tmp_path):
    run_app(tmp_path, grid := LocalGrid(2, record=True), **small, solved_head=True)
    for request, message, reply in grid.traffic:
        assert [
            len(each)
            for each in (
                message.content.array_records,
                message.content.config_records,
                reply.content.array_records,
            )
        ] == [1, 1, 1]
        assert message.metadata.message_type.startswith("query.") != (request.action in ("train", "evaluate"))
        assert "num-examples" in reply.content["metrics"]
