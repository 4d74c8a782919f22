"""A private SuperLink for one simulation, which calls no outside host and leaves nothing behind."""

import contextlib
import importlib.util
import math
import os
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import tomli_w

from fedproj.cores import count_cores_per_site, count_usable_cores
from fedproj.errors import FedprojError
from fedproj.runtime.process_guard import is_alive, run_guarded

CONNECTION = "simulation"
_WATCH_SECONDS, _LAST_LINES_SECONDS = 0.5, 5
_START_SECONDS, _CLIENTS_PER_GPU = 120, 4


def create_quiet_environment() -> dict[str, str]:
    """Return this environment with telemetry and update checks off, and Flower's commands in reach."""
    return os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "PYTHONUNBUFFERED": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def create_private_environment(home: Path) -> dict[str, str]:
    """Return a quiet environment with a home of its own. The user's model cache stays in use."""
    # Ray probes cloud metadata addresses, whatever its switches say, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    environment = {
        "XDG_CACHE_HOME": str(cache),
        "PYTHONUSERBASE": site.getuserbase(),
        **create_quiet_environment(),
        "HOME": str(home),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
    }
    environment["no_proxy"] = ",".join(
        ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))]
    )
    if "RAY_ADDRESS" not in environment:  # else the user has a cluster
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback
    return environment


def require_ray() -> None:
    """Refuse a simulation in an environment without Ray, which Flower simulates with."""
    if importlib.util.find_spec("ray") is None:
        raise FedprojError(
            f"a simulation needs Ray, which is not installed for Python {sys.version.split()[0]}. Ray has "
            "no build for Python 3.15 or later, so install fedproj under Python 3.14, as `uv sync` does in "
            "a checkout. Sites, run --on, check, predict and report do not need Ray"
        )


def select_gpus(device: str) -> list[str]:
    """Return the GPUs that a simulation on `device` uses, as entries of CUDA_VISIBLE_DEVICES."""
    if device in ("cpu", "mps") or (device == "auto" and not shutil.which("nvidia-smi")):
        return []  # avoids importing torch
    from fedproj.model.hardware import find_gpus

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[index].strip() if visible else str(index) for index in find_gpus(device)]


def format_federation_config(client_count: int, gpus: int) -> str:
    """Share this machine's cores and `gpus` GPUs among the clients that run at once."""
    cores = count_usable_cores()
    clients_per_gpu = min(math.ceil(client_count / gpus), _CLIENTS_PER_GPU) if gpus else 0
    concurrent_count = min(client_count, cores, gpus * clients_per_gpu or client_count)
    cores_per_site = count_cores_per_site(concurrent_count)
    config = f"num-supernodes={client_count} client-resources-num-cpus={cores_per_site}"
    if gpus:
        config += f" client-resources-num-gpus={math.floor(100 / clients_per_gpu) / 100}"
    if "RAY_ADDRESS" not in os.environ:  # Flower starts as many workers as fit, needed or not
        config += f" init-args-num-cpus={cores_per_site * concurrent_count}"
    return config


def find_free_port() -> int:
    """Return a loopback port that nothing uses now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def write_connection(home: Path, name: str, port: int) -> None:
    """Name a SuperLink on loopback in the Flower configuration of a private home."""
    (home / ".flwr").mkdir()
    table = {"default": name, name: {"address": f"127.0.0.1:{port}", "insecure": True}}
    (home / ".flwr" / "config.toml").write_text(tomli_w.dumps({"superlink": table}))


@contextlib.contextmanager
def run_superlink(home: Path, gpus: Sequence[str]) -> Iterator[tuple[dict[str, str], int]]:
    """Run a SuperLink that sees only `gpus`. Yield an environment that has it as CONNECTION, and its pid."""
    environment, port, log = create_private_environment(home), find_free_port(), home / "superlink.log"
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    write_connection(home, CONNECTION, port)
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    with (
        # Ray's sockets need a short path, which TMPDIR may not be.
        tempfile.TemporaryDirectory(prefix="fp", dir="/tmp", ignore_cleanup_errors=True) as sockets,
        log.open("wb") as output,
        run_guarded(command, {"RAY_TMPDIR": sockets} | environment, output) as process,
    ):
        wait_for_port(port, process, log)
        yield environment, process.pid


def end_stream_with_simulation(superlink_pid: int, stream: subprocess.Popen[str]) -> None:
    """Kill `flwr run --stream` if the simulation's process dies. Flower takes minutes to notice that."""
    simulation, is_running = None, True
    while stream.poll() is None and is_running:
        time.sleep(_WATCH_SECONDS)
        with contextlib.suppress(psutil.Error):
            if simulation is None:
                descendants = psutil.Process(superlink_pid).children(recursive=True)
                simulation = next((each for each in descendants if each.name() == "flwr-simulation"), None)
        is_running = simulation is None or is_alive(simulation)
    with contextlib.suppress(subprocess.TimeoutExpired):
        stream.wait(_LAST_LINES_SECONDS)
    stream.kill()


def wait_for_port(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    """Wait until a server listens on loopback."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise FedprojError(f"Flower's SuperLink did not start: {last}")
