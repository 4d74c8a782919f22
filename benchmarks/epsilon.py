"""Plot the exact test accuracy of `moments rounds=0` against epsilon.

    python -m benchmarks.epsilon DATA CACHE [key=value ...] [--epsilons 1 8] [--plot FILE.png]

DATA has `train/` and `test/` class directories. Its features are computed once and kept in the file CACHE.
Each point is the mean of real runs that look their features up there.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from matplotlib.figure import Figure

from benchmarks.accuracy import serve_quietly
from benchmarks.features import load_dataset_features
from fedproj.data.images import ImageSet
from fedproj.model.backbone import load_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.heads import compute_logits
from fedproj.settings.overrides import parse_assignments
from fedproj.settings.resolution import resolve_settings
from fedproj.tensors import StateDict, load_tensors
from fedproj.training.trainer import Trainer


def measure_accuracy(table: dict[str, Any], features: dict[str, torch.Tensor]) -> float:
    """Run with `table`, and return the saved model's accuracy on all test images. `features` is by file."""

    def look_up_features(
        trainer: Trainer, weights: StateDict, images: ImageSet, trace: None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for start in range(0, len(images), 1024):
            batch = images[start : start + 1024]
            yield torch.stack([features[key] for key in batch.keys]), batch.labels

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Trainer, "iter_features", look_up_features):
        weights, metadata = load_tensors(serve_quietly(table | {"out": out}) / "model.safetensors")
    keys = [key for key in features if key.startswith("test/")]
    predictions = compute_logits(weights, torch.stack([features[key] for key in keys])).argmax(dim=1)
    return 100 * statistics.fmean(
        metadata["classes"][index] == key.split("/")[1] for key, index in zip(keys, predictions, strict=True)
    )


def plot_accuracies(accuracies: dict[float, float], file: Path) -> None:
    """Plot the accuracies by epsilon, with that of epsilon 0, which means no budget, as a line."""
    figure, private = (
        Figure((5, 3.2), layout="constrained"),
        {key: each for key, each in accuracies.items() if key},
    )
    axes = figure.add_subplot(xscale="log", xlabel="epsilon", ylabel="Test accuracy, %")
    axes.plot(private.keys(), private.values(), marker="o", label="with epsilon")
    if 0 in accuracies:
        axes.axhline(accuracies[0], color="grey", linestyle="dashed", label="default privacy")
    axes.set_xticks([*private], [f"{each:g}" for each in private])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=110)


def main() -> None:
    """Print a line for each epsilon."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--epsilons", nargs="+", type=float, default=[0.25, 0.5, 1, 2, 4, 8, 0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    table = {
        "strategy": "moments",
        "rounds": 0,
        "clients": 5,
        "dataset": str(options.data),
    } | parse_assignments(options.settings)
    settings = resolve_settings(table)
    backbone = load_backbone(settings.backbone, settings.image_size or None, choose_hardware())
    cached = load_dataset_features(
        backbone, backbone.select_readout(settings.readout_layers), options.data, options.cache
    )
    features = {
        str(file.relative_to(options.data)): row
        for split in ("train", "test")
        for file, row in zip(
            sorted(options.data.glob(f"{split}/*/*")), cached[f"{split}.features"], strict=True
        )
    }
    accuracies = {}
    for epsilon in options.epsilons:
        runs = [
            measure_accuracy(table | {"epsilon": epsilon, "seed": seed}, features)
            for seed in range(options.repeats)
        ]
        accuracies[epsilon] = statistics.fmean(runs)
        print(
            f"epsilon={epsilon:g}: {accuracies[epsilon]:.1f}, from "
            f"{', '.join(f'{each:.1f}' for each in runs)}",
            flush=True,
        )
    if options.plot:
        plot_accuracies(accuracies, options.plot)


if __name__ == "__main__":
    main()
