"""The real apps in this process, with hooks to inspect messages and inject failures."""

import contextlib
import copy
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import client_app
from fedproj.federation import local_grid
from fedproj.federation.protocol import Reply, Request
from fedproj.federation.protocol.messages import decode_tensors, get_arrays, read_reply, read_request
from fedproj.federation.server import main
from fedproj.settings import Settings
from fedproj.storage import read_json
from fedproj.tensors import load_tensors

# The least work that still learns, for the methods that have these settings.
FAST_SYNTHESIS = {"synthesis_steps": 2, "synthesis_batch": 4, "student_steps": 1, "synthetic_size": 16}
METHOD_SETTINGS = dict.fromkeys(("tppr", "lander", "target"), FAST_SYNTHESIS)
METHOD_SETTINGS |= {name: {"readout_layers": 1} for name in ("moments", "moments-personal")}

CLEAR_UPDATES, EXACT_SUMS = {"secure_aggregation": False}, {"statistics_noise": 0}


class LocalGrid(local_grid.LocalGrid):
    """`intercept(request, message, deliver)` may change, replace or drop any reply."""

    def __init__(self, nodes, intercept=lambda request, message, deliver: deliver(), record=False, app=None):
        super().__init__(app or client_app.app, nodes)
        self.traffic, self._intercept, self._record = [], intercept, record

    def deliver_message(self, message):
        request, deliver = read_request(message), super().deliver_message
        reply = self._intercept(request, message, lambda: deliver(message))
        if self._record:
            self.traffic.append((request, message, copy.deepcopy(reply)))
        return reply


class Exchange(NamedTuple):
    """`parcel` is the one that the site received just before the request, if any."""

    request: Request
    sent: dict
    parcel: dict | None
    reply: Reply


def run_app(out, grid=2, *, with_report=False, **settings):
    """Run the app as Flower would, and return its results. Underscores stand for hyphens."""
    if "continue_from" not in settings:
        settings = METHOD_SETTINGS.get(settings.get("strategy", "tppr"), {}) | settings
    given = {
        key.replace("_", "-"): str(value) if isinstance(value, Path) else value
        for key, value in {"out": out, **settings}.items()
    }
    grid = grid if isinstance(grid, LocalGrid) else LocalGrid(grid)
    with contextlib.nullcontext() if with_report else mock.patch.object(main, "_write_report"):
        directory = main.serve_run(grid, Settings.get_flower_defaults() | given)
    return read_json(directory / "results.json")


def load_stored(out, name="checkpoint"):
    """Return the tensors of a run's checkpoint or model."""
    return load_tensors(Path(out) / f"{name}.safetensors")[0]


def assert_identical(first, second):
    assert first and first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []


def list_exchanges(grid, action):
    """Return the recorded exchanges of `action`."""
    sent = {(request.site, request.step, request.action): message for request, message, _ in grid.traffic}
    exchanges = []
    for request, message, reply in grid.traffic:
        if request.action == action:
            parcel = sent.get((request.site, request.step - 1, "parcel"))
            parcel = parcel and decode_tensors(get_arrays(parcel))
            exchanges.append(
                Exchange(request, decode_tensors(get_arrays(message)), parcel, read_reply(reply))
            )
    return exchanges


class KilledError(Exception):
    pass


def kill_server_when(condition):
    """Return an intercept that ends the server just after a site has handled a matching request."""

    def intercept(request, message, deliver):
        reply = deliver()
        if condition(request):
            raise KilledError
        return reply

    return intercept
