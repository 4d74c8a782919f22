"""`fedproj run`: it checks the settings, starts and stops Flower, and fails if the run does."""

import collections
import contextlib
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedproj.data.locate import is_image_directory
from fedproj.errors import FedprojError
from fedproj.events import RunEnded, escape_text, parse_line
from fedproj.plugins import BUILT_IN_APP
from fedproj.results.files import RESULTS_FILE
from fedproj.results.parent_run import inherit_settings, read_finished_results
from fedproj.runtime import simulation
from fedproj.runtime.app_directory import find_app, write_app
from fedproj.settings import Settings, Trait
from fedproj.settings.overrides import (
    check_strategy_name,
    convert_values,
    read_declared_settings,
    read_settings_file,
)
from fedproj.settings.resolution import drop_auto_values, resolve_settings
from fedproj.storage import read_json

DEFAULT_CLIENT_COUNT = 2


def launch_run(
    file: Path | None, values: Mapping[str, Any], connection: str | None = None, *, verbose: bool = False
) -> dict[str, Any]:
    """Run the app in the working directory, else the built-in one, and return its results."""
    app = find_app()
    declared = read_declared_settings(app or BUILT_IN_APP)
    overrides = convert_values(read_settings_file(file, values, app or BUILT_IN_APP), declared)
    settings = Settings.from_table(drop_auto_values(declared | overrides))
    check_strategy_name(settings.strategy, app or BUILT_IN_APP)
    with (
        tempfile.TemporaryDirectory(prefix="fp", ignore_cleanup_errors=True) as name,
        contextlib.ExitStack() as stack,
    ):
        home = Path(name)
        if app is None:
            write_app(app := home / "app")
        command = [
            "flwr",
            "run",
            str(app),
            connection or simulation.CONNECTION,
            "--run-config",
            str(home / "settings.toml"),
        ]
        if connection:
            (home / "settings.toml").write_text(tomli_w.dumps(overrides), encoding="utf-8")
            stream = stack.enter_context(_submit_remote_run(command, connection))
        else:
            stream = stack.enter_context(_start_simulation(command, home, declared, overrides))
        event = _relay_stream(stream, verbose)
    print(escape_text(f"Completed. Results: {event.output_directory}"), flush=True)
    return event.results or read_json(Path(event.output_directory, RESULTS_FILE))


@contextlib.contextmanager
def _start_simulation(
    command: list[str], home: Path, declared: dict[str, Any], overrides: dict[str, Any]
) -> Iterator[subprocess.Popen[str]]:
    for key in ("dataset", "labels", *Settings.list_keys(Trait.PATH)):
        if (value := str((declared | overrides).get(key))).startswith("~"):  # the server gets another home
            overrides[key] = str(Path(value).expanduser())
    settings = resolve_settings(inherit_settings(drop_auto_values(declared | overrides)))
    client_count = _check_data_and_count_sites(settings)
    simulation.require_ray()
    gpus = simulation.select_gpus(settings.device)
    if settings.device.startswith("cuda:"):  # that GPU is the only one that the simulation sees
        overrides["device"] = "cuda"
    (home / "settings.toml").write_text(tomli_w.dumps(overrides), encoding="utf-8")
    options = [
        "--stream",
        "--federation-config",
        simulation.format_federation_config(client_count, len(gpus)),
    ]
    print("Starting Flower", flush=True)
    with (
        simulation.run_superlink(home, gpus) as (environment, superlink_pid),
        _open_stream([*command, *options], environment) as stream,
    ):
        threading.Thread(
            target=simulation.end_stream_with_simulation, args=(superlink_pid, stream), daemon=True
        ).start()
        yield stream


def _check_data_and_count_sites(settings: Settings) -> int:
    """Make the checks of `fedproj check` on local images."""
    site_names = []
    if settings.partition == "folders" or is_image_directory(settings.dataset):
        from fedproj.data.dataset import Dataset  # NumPy and Pillow would slow `fedproj --help` down
        from fedproj.data.sources import open_source

        options = settings.get_source_options(), settings.get_split_options()
        dataset = Dataset(
            open_source(settings.dataset), *options, needs_two_classes=not settings.continue_from
        )
        site_names = dataset.site_names
        dataset.check_site_count(settings.clients or len(site_names))
    parent = read_finished_results(Path(settings.continue_from)) if settings.continue_from else None
    if not parent:
        return settings.clients or len(site_names) or DEFAULT_CLIENT_COUNT
    withdrawn = Settings.from_table(parent["settings"]).list_withdrawn_sites()  # they keep their partitions
    return settings.clients or len(site_names) or len(parent["sites"]) + len(withdrawn)


@contextlib.contextmanager
def _submit_remote_run(command: list[str], connection: str) -> Iterator[subprocess.Popen[str]]:
    """Submit the run and stream its log. Ctrl-C stops it on the SuperLink."""
    options: Any = {"env": simulation.create_quiet_environment(), "capture_output": True, "text": True}
    process = subprocess.run([*command, "--format", "json"], check=False, **options)
    try:
        submission = json.loads(process.stdout)
    except ValueError:
        submission = {"error-message": process.stderr or process.stdout}
    if not submission.get("success"):
        raise FedprojError(
            f"cannot start the run on {connection!r}: {' '.join(submission['error-message'].split())}"
        )
    try:
        with _open_stream(
            ["flwr", "log", submission["run-id"], connection, "--stream"], options["env"]
        ) as stream:
            yield stream
    except KeyboardInterrupt:
        subprocess.run(["flwr", "stop", submission["run-id"], connection], check=False, **options)
        raise


@contextlib.contextmanager
def _open_stream(command: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    process = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def _relay_stream(stream: subprocess.Popen[str], verbose: bool) -> RunEnded:
    """Print the server's log until its final event. Flower's commands exit with 0 even if the run fails."""
    flower_lines: collections.deque[str] = collections.deque(maxlen=60)
    for line in map(str.rstrip, stream.stdout or ()):
        match parse_line(line):
            case RunEnded(error=str(error)):
                raise FedprojError(error)
            case RunEnded() as event:
                return event
            case str(message):
                print(message, flush=True)
            case None if verbose:
                print(line, file=sys.stderr, flush=True)
            case None:
                flower_lines.append(line)
    print(*flower_lines, sep="\n", file=sys.stderr)
    raise FedprojError("the run ended before it was complete; Flower's last lines are above")
