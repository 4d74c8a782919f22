"""The deployment guide's own commands, with two SuperNodes over TLS on loopback."""

import contextlib
import os
import re
import shutil
import subprocess
import time

import psutil
import pytest
from commands import FEDPROJ, ROOT, format_arguments
from conftest import COLOURS, write_images
from inprocess import assert_identical, load_stored, run_app

import fedproj
from fedproj.errors import FedprojError
from fedproj.runtime import launcher, simulation
from fedproj.runtime.process_guard import run_guarded
from fedproj.storage import read_json

HAS_PROGRAMS = all(
    shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("nginx", "openssl", "ssh-keygen")
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (HAS_PROGRAMS or os.environ.get("CI")), reason="nginx, openssl or ssh-keygen is missing"
    ),
]

GUIDE = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"```sh\n# (\w+)\n(.*?)```", GUIDE, re.DOTALL))
SITES = {"north": list(COLOURS), "south": list(COLOURS)[:4]}


class Lab:
    def __init__(self, directory, stack):
        self.directory, self.stack, self.nodes = directory, stack, {}
        ports = {name: str(simulation.find_free_port()) for name in ("PORT", "LINK_PORT")}
        self.environment = simulation.create_private_environment(directory) | ports
        self.environment |= {"SERVER": "localhost", "LISTEN": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        self.environment["PATH"] += ":/usr/sbin"
        self.environment["no_proxy"] += ",localhost"

    def build_command(self, block):
        return ["bash", "-ec", f"cd '{self.directory}'\n{BLOCKS[block]}"]

    def run_block(self, block, **variables):
        subprocess.run(self.build_command(block), env=self.environment | variables, check=True)

    def start_block(self, block, port, **variables):
        log = self.directory / f"{block}{variables.get('NAME', '')}.log"
        output = self.stack.enter_context(log.open("ab"))
        process = self.stack.enter_context(
            run_guarded(self.build_command(block), self.environment | variables, output)
        )
        simulation.wait_for_port(int(port), process, log)
        return process

    def get_site_variables(self, name):
        return {
            "NAME": name,
            "DATA": str(self.directory / "data" / name),
            "WEIGHTS": str(self.directory / "weights"),
        }

    def start_node(self, name):
        port, empty_cache = (
            str(simulation.find_free_port()),
            {"HF_HOME": str(self.directory / "none"), "HF_HUB_OFFLINE": "1"},
        )
        self.nodes[name] = self.start_block(
            "supernode", port, NODE_PORT=port, **self.get_site_variables(name), **empty_cache
        )

    def submit_run(self, connection="lab", **settings):
        command = [
            FEDPROJ,
            *BLOCKS["run"].replace("lab", connection).replace("3", "2").split()[1:],
            *format_arguments(settings),
        ]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.directory, env=self.environment, **options)

    def get_site_directory(self, name):
        return max((self.directory / f"{name}-state").iterdir(), key=lambda path: path.stat().st_mtime)


@pytest.fixture(scope="module")
def settings(small):
    return small | {"rounds": 1, "partition": "folders"}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_backbone):
    directory = tmp_path_factory.mktemp("lab")
    shutil.copytree(tiny_backbone, directory / "weights")
    with contextlib.ExitStack() as stack:
        lab = Lab(directory, stack)
        lab.run_block("certificates")
        lab.run_block("connection")
        lab.start_block("superlink", lab.environment["LINK_PORT"])
        lab.start_block("proxy", lab.environment["PORT"])
        for seed, (name, classes) in enumerate(SITES.items()):
            write_images(directory / "data" / name, classes, train=6, seed=seed)
            lab.run_block("key", **lab.get_site_variables(name))
            lab.run_block("register", NAME=name)
            lab.start_node(name)
        yield lab


def test_a_site_cannot_submit_a_run(lab):
    with (lab.directory / ".flwr/config.toml").open("a") as file:
        address, authority = f"localhost:{lab.environment['PORT']}", lab.directory / "ca.crt"
        file.write(f'[superlink.outside]\naddress = "{address}"\nroot-certificates = "{authority}"\n')
    process = lab.submit_run("outside", out=lab.directory / "refused")
    assert "403" in process.communicate()[0]
    assert process.returncode == 1
    assert not (lab.directory / "refused").exists()


def test_real_sites_give_the_simulations_results_and_models(lab, settings, tmp_path, monkeypatch):
    settings = settings | {
        "strategy": "moments-personal",
        "tasks": 1,
        "readout_layers": 1,
        "statistics_noise": 0,
    }
    expected = run_app(tmp_path / "simulated", **settings | {"dataset": lab.directory / "data"})
    monkeypatch.chdir(lab.directory)
    monkeypatch.setenv("FLWR_HOME", lab.environment["FLWR_HOME"])
    monkeypatch.delattr(launcher, "read_json")  # the server's disk may be another machine's
    results = fedproj.run(on="lab", clients=2, **settings, out=tmp_path / "real")
    assert results == read_json(tmp_path / "real/results.json")
    assert results["sites"] == expected["sites"]
    assert_identical(load_stored(tmp_path / "real"), load_stored(tmp_path / "simulated"))
    assert "by class and site" not in (tmp_path / "real/report.html").read_text(encoding="utf-8")
    for name in SITES:
        model = fedproj.load(lab.get_site_directory(name), backbone=lab.directory / "weights")
        assert_identical(model.weights, load_stored(tmp_path / "simulated/sites" / name, "model"))


def test_a_restarted_supernode_keeps_its_personal_model(lab, settings, tmp_path):
    settings = settings | {"strategy": "pfedpg", "out": tmp_path / "run", "min_clients": 1}
    with lab.submit_run(**settings) as process:
        assert any("Task 1/2 done" in line for line in process.stdout)
        for each in psutil.Process(lab.nodes["south"].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        first = load_stored(lab.get_site_directory("south"), "model")["head.weight"]
        assert any("'south'" in line for line in process.stdout)
        # Flower accepts the key again only once it has written the old node off.
        while process.poll() is None:
            if lab.nodes["south"].poll() is not None:
                with contextlib.suppress(FedprojError):
                    lab.start_node("south")
            time.sleep(2)
        assert process.returncode == 0, process.stdout.read()
    results = read_json(tmp_path / "run/results.json")
    assert {each["site"] for each in results["missing"]} <= {"south"}
    assert results["sites"]["south"]["accuracy"] is not None
    last = load_stored(lab.get_site_directory("south"), "model")["head.weight"]
    assert len(last) == 6
    assert first.any()
    assert last[:3].equal(first)
