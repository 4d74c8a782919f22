"""A client's training steps against the plain form, with random weights and without Flower."""

import argparse
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import synthetic_site
from benchmarks.speed.plain import PlainClient
from benchmarks.speed.timing import measure_seconds, time_interleaved
from clients.replay import ReplayClient
from fedproj.federation.client import Client
from fedproj.model.backbone import Backbone, create_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.settings import Settings
from fedproj.tensors import StateDict, filter_by_prefix, move_to_device

# The architecture, the image size, and the steps in a turn on a CPU.
_MODELS = (("vit_tiny_patch16_224", 112, 12), ("vit_base_patch16_224", 224, 1))
_GPU_STEPS = 50


def main(options: argparse.Namespace) -> None:
    """Print a line for each model and client."""
    torch.set_num_threads(options.threads)
    hardware = choose_hardware(options.device, options.precision)
    settings = Settings.from_table({"batch-size": options.batch, "replay-batch": max(1, options.batch // 2)})
    for architecture, size, cpu_steps in _MODELS:
        with tempfile.TemporaryDirectory() as directory:
            backbone = create_backbone(
                synthetic_site.write_random_backbone(architecture, Path(directory)), size, hardware
            )
            weights = synthetic_site.create_random_weights(backbone, settings)
            steps = cpu_steps if backbone.device.type == "cpu" else _GPU_STEPS
            print(f"{architecture} at {size} px on {hardware}", flush=True)
            if backbone.device.type != "cpu":
                print(
                    "  features differ from the CPU's in fp32 by "
                    f"{_compute_relative_error(backbone, weights):.2%}"
                )
            if options.compile:
                backbone.module.compile()
            parcel = synthetic_site.create_random_parcel(backbone, settings)
            _compare_steps("tppr", backbone, settings, weights, parcel, steps, options.repeats)
            _compare_steps(
                "prompts",
                backbone,
                settings,
                filter_by_prefix(weights, ["prompts", "head"]),
                {},
                steps,
                options.repeats,
            )


def _compare_steps(
    name: str,
    backbone: Backbone,
    settings: Settings,
    weights: StateDict,
    parcel: StateDict,
    steps: int,
    repeats: int,
) -> None:
    images = steps * settings.batch_size
    client = (ReplayClient if parcel else Client)(
        synthetic_site.create_random_site(backbone, settings, parcel, images)
    )
    plain = PlainClient(backbone, settings, weights, parcel)
    candidates = {
        "plain": _add_synchronization(
            lambda: plain.fit(
                client.trainer.iter_batches(client.images, 1, client.stream), synthetic_site.OLD_CLASS_COUNT
            ),
            backbone,
        ),
        "ours": _add_synchronization(lambda: client.fit(weights, ("prompts", "head", "mapper")), backbone),
    }
    means = time_interleaved(candidates, repeats)
    with torch.compiler.set_stance("force_eager"):
        share = _estimate_matmul_seconds(candidates["ours"], backbone) / means["ours"]
    print(
        f"  {name}: {1000 * means['ours'] / steps:.0f} ms a step "
        f"against {1000 * means['plain'] / steps:.0f}: "
        f"{means['plain'] / means['ours']:.2f} times. {images / means['ours']:.1f} real images a second, "
        f"{share:.0%} of the matrix-product rate",
        flush=True,
    )


def _add_synchronization(function: Callable[[], Any], backbone: Backbone) -> Callable[[], None]:
    def run() -> None:
        function()
        torch.get_device_module(backbone.device).synchronize()

    return run


def _estimate_matmul_seconds(function: Callable[[], None], backbone: Backbone) -> float:
    """Return how long the work's matrix products would take at the best rate for their type."""
    integer_product = torch.ops.onednn.qlinear_pointwise
    formulas = {integer_product: lambda rows, *_, out_shape, **__: 2 * math.prod(out_shape) * rows[-1]}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        function()
    integer = counter.get_flop_counts()["Global"].get(integer_product, 0)
    counts = {backbone.hardware.dtype: counter.get_total_flops() - integer, torch.int8: integer}
    return sum(count / _measure_peak_rate(backbone, dtype) for dtype, count in counts.items() if count)


def _measure_peak_rate(backbone: Backbone, dtype: torch.dtype) -> float:
    side = 1024 if backbone.device.type == "cpu" else 8192
    matrix = (10 * torch.randn(side, side, device=backbone.device)).to(dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    rate = (
        2
        * side**3
        / min(
            measure_seconds(_add_synchronization(lambda: multiply(matrix, matrix), backbone))
            for _ in range(20)
        )
    )
    print(f"  the best rate in {dtype} is {rate / 1e9:,.0f} billion operations a second")
    return rate


def _compute_relative_error(backbone: Backbone, weights: StateDict) -> float:
    reference = create_backbone(backbone.name, backbone.image_size, choose_hardware("cpu", "fp32"))
    images = [torch.rand(4, 3, 32, 32)]
    exact, here = (
        next(reference.infer_features(move_to_device(weights, "cpu"), images)),
        next(backbone.infer_features(weights, images)),
    )
    return float((here.cpu() - exact).norm() / exact.norm())
