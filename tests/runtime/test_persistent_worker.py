"""The persistent worker of a real site, behind ClientApp processes that last for one message each."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from commands import ROOT
from conftest import write_images
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from inprocess import LocalGrid, assert_identical, load_stored, run_app

from fedproj.errors import FedprojError
from fedproj.federation.protocol.messages import read_request

# What a SuperNode does for each message: a new process, and a state that it keeps for the run.
CLIENT_APP = """
import json, sys
from pathlib import Path
from flwr.app import Context
from flwr.common import serde
from flwr.proto.message_pb2 import Message
from flwr.proto.recorddict_pb2 import RecordDict as ProtoState
from flwr.supercore.task_identity import TaskIdentity
from client_app import app

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
message, state = Path(sys.argv[1], "message"), Path(sys.argv[1], "state")
kept = serde.recorddict_from_proto(ProtoState.FromString(state.read_bytes()))
context = Context(1, 1, json.loads(sys.argv[2]), kept, {})
reply = app(serde.message_from_proto(Message.FromString(message.read_bytes())), context)
message.write_bytes(serde.message_to_proto(reply).SerializeToString())
state.write_bytes(serde.recorddict_to_proto(context.state).SerializeToString())
assert "torch" not in sys.modules
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def settings(small):
    return small | {"strategy": "pfedpg", "tasks": 1}


class Node(LocalGrid):
    """`during(request, process)` is called while each ClientApp runs."""

    def __init__(self, directory, during=lambda request, process: None, **config):
        data, state = write_images(directory / "data"), directory / "site"
        super().__init__([{"data-dir": str(data), "state-dir": str(state), "min-peers": 0, **config}])
        self.directory, self.during, self.class_count = directory, during, []
        (directory / "state").touch()

    def find_workers(self):
        found = []
        for process in psutil.process_iter(["cmdline"]):
            line = " ".join(process.info["cmdline"] or [])
            if "runtime.persistent_worker" in line and str(self.directory) in line:
                found.append(process)
        return found

    def deliver_message(self, message):
        (self.directory / "message").write_bytes(message_to_proto(message).SerializeToString())
        command = [sys.executable, "-c", CLIENT_APP, self.directory, json.dumps(*self.nodes.values())]
        self.class_count += self.find_workers()
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
            self.during(read_request(message), process)
        assert process.returncode == 0
        return message_from_proto(ProtoMessage.FromString((self.directory / "message").read_bytes()))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_one_worker_serves_a_run_and_ends_with_it(settings, tmp_path):
    node = Node(tmp_path)
    run_app(tmp_path / "relayed", node, **settings)
    run_app(tmp_path / "direct", LocalGrid([*node.nodes.values()]), **settings)
    assert_identical(load_stored(tmp_path / "relayed"), load_stored(tmp_path / "direct"))
    assert (len(node.class_count), len(set(node.class_count))) == (6, 1)
    wait_until(lambda: not node.find_workers())


def test_a_worker_exits_after_its_idle_timeout_and_is_replaced(settings, tmp_path):
    def wait_after_the_first_round(request, process):
        process.wait()
        if (request.action, request.round) == ("train", 1):
            wait_until(lambda: not node.find_workers())

    node = Node(tmp_path, wait_after_the_first_round, **{"keep-warm": 3})
    results = run_app(tmp_path / "run", node, **settings)
    assert (results["status"], results["missing"]) == ("completed", [])


def test_a_worker_that_is_killed_at_work_gives_a_clear_error(settings, tmp_path):
    def kill(request, process):
        wait_until(node.find_workers)
        node.find_workers()[0].kill()

    node = Node(tmp_path, kill)
    with pytest.raises(FedprojError, match="its process ended without a reply"):
        run_app(tmp_path / "run", node, **settings)


def test_a_worker_stops_working_when_its_client_app_is_stopped(settings, tmp_path):
    def stop(request, process):
        if request.action == "train":
            [worker] = node.find_workers()
            idle = worker.cpu_times().user
            wait_until(lambda: worker.cpu_times().user > idle + 1)
            process.kill()
            wait_until(lambda: not node.find_workers())
            raise InterruptedError

    node = Node(tmp_path, stop)
    with pytest.raises(InterruptedError):
        run_app(tmp_path / "run", node, **settings, local_epochs=10_000, batch_size=1)
