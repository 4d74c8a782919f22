"""A real simulation whose worker and server are killed at the worst moments."""

import os
import subprocess

import pytest
from commands import FEDPROJ, format_arguments
from inprocess import FAST_SYNTHESIS, assert_identical, load_stored, run_app

from fedproj.cli.main import main
from fedproj.storage import read_json

pytestmark = pytest.mark.slow

# Plug-ins that are TPPR, but send their own process SIGKILL once each.
CLIENT = """
import os, signal
from pathlib import Path

from clients.replay import ReplayClient


def kill_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)


class KilledClient(ReplayClient):
    def update(self, weights):
        if (self.site.name, self.round) == ("site-1", 2):
            kill_once(Path(self.settings.out).with_name("worker"))
        return super().update(weights)
"""
STRATEGY = """
import os
from pathlib import Path

from clients.killed import kill_once
from strategies.tppr import TPPR


class Killed(TPPR):
    client = "killed"

    def refine(self, aggregated):
        if self.task.index == 1 and not Path("checkpoint").exists():
            os.fsync = lambda descriptor: (os.ftruncate(descriptor, 1000), kill_once("checkpoint"))
        return super().refine(aggregated)
"""


def test_after_a_killed_worker_and_a_kill_during_a_write_the_run_equals_an_uninterrupted_one(small, tmp_path):
    app = tmp_path / "app"
    assert main(["new", str(app)]) == 0
    (app / "clients/killed.py").write_text(CLIENT)
    (app / "strategies/killed.py").write_text(STRATEGY)
    command = [FEDPROJ, "run", "strategy=killed", "out=run", *format_arguments(small | FAST_SYNTHESIS)]
    options = {
        "cwd": app,
        "env": os.environ | {"OMP_NUM_THREADS": "1"},
        "capture_output": True,
        "timeout": 900,
    }
    first = subprocess.run(command, check=False, **options)
    assert first.returncode == 1
    assert b"A simulation worker was killed" in first.stdout
    assert (app / "run/checkpoint.safetensors.partial").stat().st_size == 1000
    subprocess.run(command, check=True, **options)
    run_app(tmp_path / "unbroken", **small)
    assert read_json(app / "run/results.json")["missing"] == []
    assert_identical(load_stored(app / "run"), load_stored(tmp_path / "unbroken"))
