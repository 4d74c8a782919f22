"""Three SuperNodes on this machine, with resident processes and with one process for each message."""

import argparse
import contextlib
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.samples import write_image_directory
from benchmarks.speed.timing import FEDPROJ, collect_timed_lines
from fedproj.runtime import simulation
from fedproj.runtime.process_guard import run_guarded

_SITES, _IMAGES = 3, 60
_NODE_CONFIGS = {"resident": "", "keep-warm=0": "keep-warm=0"}


def main(options: argparse.Namespace) -> None:
    """Print the seconds for a round, and for a second task of two rounds with all that follows them."""
    for strategy, (name, node_config) in itertools.product(("tppr", "moments"), _NODE_CONFIGS.items()):
        with tempfile.TemporaryDirectory() as home, _start_federation(Path(home), node_config) as environment:
            command = [FEDPROJ, "run", "--on", "lab", f"clients={_SITES}", "tasks=2", "rounds=2"]
            lines = collect_timed_lines(
                [*command, f"strategy={strategy}", f"out={home}/run"], env=environment
            )
        rounds = [when for when, line in lines if ", round " in line]
        tasks = [when for when, line in lines if " done: " in line]
        each_round = statistics.fmean([rounds[1] - rounds[0], rounds[3] - rounds[2]])
        print(
            f"{strategy}, {name}: {each_round:.1f} s a round, {tasks[1] - tasks[0]:.1f} s a task", flush=True
        )


@contextlib.contextmanager
def _start_federation(home: Path, node_config: str) -> Iterator[dict[str, str]]:
    environment, link = simulation.create_private_environment(home), simulation.find_free_port()
    simulation.write_connection(home, "lab", link)
    servers = [(link, ["flower-superlink"], {})]
    for number in range(_SITES):
        data = write_image_directory(home / f"site-{number}", _IMAGES, 640, 480)
        node = ["--superlink", f"127.0.0.1:{link}", "--node-config", f"data-dir='{data}' {node_config}"]
        servers.append((simulation.find_free_port(), ["flower-supernode", *node], {"OMP_NUM_THREADS": "1"}))
    with contextlib.ExitStack() as stack:
        output = stack.enter_context((log := home / "log").open("ab"))
        for port, command, variables in servers:
            command = [*command, "--insecure", "--host", "127.0.0.1", "--port", str(port)]
            process = stack.enter_context(run_guarded(command, environment | variables, output))
            simulation.wait_for_port(port, process, log)
        yield environment
