"""Run attacks on real messages and files, with each protection off and on, and print their success.

    python -m benchmarks.privacy --data DIRECTORY [PART ...] [--seeds 0 1 2]

DIRECTORY holds `cifar40` and `cifar40-order.txt`. docs/privacy.md describes each attack.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import attacks
from benchmarks.speed.timing import QUICK
from fedproj.settings.overrides import parse_assignments, read_settings_file

_NOISE = {"noise off": {"statistics-noise": 0}, "default": {}}


def measure_update(settings: dict[str, Any], scratch: Path) -> Iterator[str]:
    """A site has one image, of a class that two other sites have too."""
    classes = sorted(Path(settings["dataset"], "train").iterdir())[:4]
    for site, directories, files in (
        ("a", classes[:1], slice(1)),
        ("b", classes, slice(1, 21)),
        ("c", classes, slice(21, 41)),
    ):
        for directory in directories:
            (target := scratch / "data" / site / "train" / directory.name).mkdir(parents=True)
            for file in sorted(directory.iterdir())[files]:
                shutil.copy(file, target)
            shutil.copytree(
                directory.parents[1] / "test" / directory.name,
                scratch / "data" / site / "test" / directory.name,
            )
    settings = settings | {
        "dataset": str(scratch / "data"),
        "partition": "folders",
        "clients": 3,
        "tasks": 1,
        "rounds": 1,
    }
    for strategy in ("moments", "tppr"):
        for is_secure in (False, True):
            run = attacks.RecordedRun(
                settings
                | {
                    "strategy": strategy,
                    "secure-aggregation": is_secure,
                    "out": str(scratch / f"{strategy}-{is_secure}"),
                }
            )
            cosine = attacks.recover_features(run, "a", classes[0].name)
            yield f"{strategy}, secure-aggregation={is_secure}: cosine {cosine:.3f}"


def measure_quick(settings: dict[str, Any], scratch: Path) -> Iterator[str]:
    """The quick benchmark."""
    for name, noise in _NOISE.items():
        run = attacks.RecordedRun(settings | noise | {"out": str(scratch / name)})
        yield (
            f"{name}: accuracy {run.results['final_accuracy']:.1f}, AUC "
            f"{attacks.attack_checkpoint(run):.3f} from the "
            f"checkpoint and {attacks.attack_task_totals(run):.3f} from each task's total"
        )


def measure_small_classes(settings: dict[str, Any], scratch: Path) -> Iterator[str]:
    """The quick benchmark with 12 training images a class."""
    return measure_quick(settings | {"train-per-class": 12, "test-per-class": 12}, scratch)


def measure_other_site(settings: dict[str, Any], scratch: Path) -> Iterator[str]:
    """Two sites of `moments-personal`, each with 14 images of each of 5 classes."""
    settings = settings | {
        "strategy": "moments-personal",
        "clients": 2,
        "tasks": 1,
        "rounds": 0,
        "partition": "iid",
    }
    for directory in sorted(Path(settings["dataset"]).glob("*/*")):
        if directory.name in Path(settings["class-order"]).read_text().split()[:5]:
            shutil.copytree(directory, scratch / "data" / directory.parent.name / directory.name)
    settings |= {"dataset": str(scratch / "data"), "train-per-class": 28}
    for name, noise in _NOISE.items():
        run = attacks.RecordedRun(settings | noise | {"out": str(scratch / name)})
        yield f"{name}: AUC {attacks.attack_other_site(run, 'site-0', 'site-1'):.3f}"


_PARTS = {
    "update": measure_update,
    "quick": measure_quick,
    "small-classes": measure_small_classes,
    "other-site": measure_other_site,
}


def main() -> None:
    """Run the parts that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(_PARTS)}")
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="further settings")
    options = parser.parse_args()
    torch.set_num_threads(1)
    paths = {"dataset": str(options.data / "cifar40"), "class-order": str(options.data / "cifar40-order.txt")}
    settings = read_settings_file(QUICK, paths | {"strategy": "moments"} | parse_assignments(options.set))
    for part in options.parts or _PARTS:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                for line in _PARTS[part](settings | {"seed": seed}, Path(scratch)):
                    print(f"{part}, seed {seed}, {line}", flush=True)


if __name__ == "__main__":
    main()
