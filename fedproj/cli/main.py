"""The command line. Whatever is slow to import is imported by the command that needs it."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from fedproj.errors import FedprojError
from fedproj.events import escape_text
from fedproj.results.files import REPORT_FILE
from fedproj.runtime.app_directory import find_app, write_app
from fedproj.runtime.launcher import launch_run
from fedproj.settings import Settings
from fedproj.settings.overrides import parse_assignments, read_settings_file

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = _build_parser()
    options, rest = parser.parse_known_args(arguments)
    if any(word.startswith("-") or options.command not in (_run_training, _check_data) for word in rest):
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    options.rest = rest  # argparse leaves the settings that follow an option
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status: int | None = options.command(options)
    except FedprojError as error:
        print(f"Error: {escape_text(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print(
            "Stopped." + " The same command resumes the run." * (options.command is _run_training),
            file=sys.stderr,
        )
        return _INTERRUPTED
    return status or 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fedproj", description="Federated, class-incremental and personal tuning of a vision model."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="train in a simulation, or on a federation of real sites")
    run.add_argument("settings", nargs="*", metavar="key=value", help="such as strategy=moments")
    run.add_argument("--clients", metavar="N", help="how many sites to simulate, or to wait for")
    run.add_argument("--on", metavar="CONNECTION", help="a SuperLink in Flower's config.toml")
    run.add_argument("-c", "--config", type=Path, metavar="FILE.toml", help="a file of settings")
    run.add_argument("-v", "--verbose", action="store_true", help="show Flower's log and the clients' output")
    run.set_defaults(command=_run_training)

    predict = commands.add_parser("predict", help="label images with a run's model, as CSV")
    predict.add_argument(
        "run", type=Path, metavar="RUN", help="a run's directory, or a real site's for the run"
    )
    predict.add_argument("inputs", nargs="+", type=Path, metavar="IMAGE_OR_DIRECTORY")
    predict.add_argument("--site", metavar="NAME", help="use this simulated site's personal model")
    predict.add_argument("--device", default="auto", help="by default CUDA where there is one")
    predict.add_argument("--backbone", type=Path, metavar="DIR", help="a directory with the frozen weights")
    predict.add_argument("--include", default="", metavar="GLOBS", help="in directories, only these images")
    predict.add_argument("--exclude", default="", metavar="GLOBS", help="in directories, not these images")
    predict.add_argument("--channels", default="", metavar="I,J,K", help="other bands than the model stores")
    predict.set_defaults(command=_predict_images)

    report = commands.add_parser("report", help="write a page and a CSV table of one run, or of several")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    report.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE.html",
        help="by default report.html: in a lone run, else here",
    )
    report.set_defaults(command=_write_report)

    check = commands.add_parser("check", help="say what a site holds, and what is wrong with it")
    check.add_argument("dataset", metavar="DATA", help="a directory or an archive of images")
    check.add_argument("settings", nargs="*", metavar="key=value", help="the data settings of a run")
    check.add_argument("-c", "--config", type=Path, metavar="FILE.toml", help="a file of settings")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    check.set_defaults(command=_check_data)

    new = commands.add_parser("new", help="write an app directory to add strategies to")
    new.add_argument("directory", type=Path, metavar="DIR")
    new.set_defaults(command=_create_app)
    return parser


def _run_training(options: argparse.Namespace) -> None:
    values = parse_assignments([*options.settings, *options.rest])
    if options.clients is not None:
        values["clients"] = options.clients
    launch_run(options.config, values, options.on, verbose=options.verbose)


def _predict_images(options: argparse.Namespace) -> int:
    from fedproj.cli.predict import print_predictions

    if app := find_app():  # its plug-in adapters may be in the model
        sys.path.append(str(app))
    values = {key: getattr(options, key) for key in ("include", "exclude", "channels")}
    return print_predictions(
        options.run,
        options.inputs,
        options.site,
        options.device,
        options.backbone,
        Settings.from_table(values),
    )


def _write_report(options: argparse.Namespace) -> None:
    from fedproj.results.report.page import write_report

    runs = [*dict.fromkeys(options.runs)]
    page = (
        options.output or (runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()) / REPORT_FILE
    ).resolve()
    print(escape_text(f"Wrote {page} and {write_report(runs, page).name}"))


def _check_data(options: argparse.Namespace) -> int:
    from fedproj.cli.check import check_dataset

    values = read_settings_file(options.config, parse_assignments([*options.settings, *options.rest]))
    return check_dataset(values | {"dataset": options.dataset}, as_json=options.json)


def _create_app(options: argparse.Namespace) -> None:
    write_app(options.directory)
    print(
        f"Wrote {options.directory.resolve()}. In it, fedproj run strategy=example runs "
        "strategies/example.py."
    )
