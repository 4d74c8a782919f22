"""What the shortcuts must not change, and what a step must not do on a GPU."""

import subprocess
import sys

import pytest
import torch
from commands import ROOT
from inprocess import run_app

from benchmarks.speed import synthetic_site
from clients.replay import ReplayClient
from fedproj.model.backbone import create_backbone
from fedproj.model.hardware import Hardware, choose_hardware
from fedproj.model.int8 import Int8Linear
from fedproj.settings import Settings
from fedproj.tensors import add_prefix

INT8 = choose_hardware("cpu", "int8")
needs_vnni = pytest.mark.skipif(INT8.min_int8_width > 0, reason="this CPU has no VNNI")


@needs_vnni
@pytest.mark.parametrize("seed", range(4))
def test_int8_products_and_gradients_are_near_the_exact_ones_at_any_scale(seed):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(96, 40 + seed, bias=seed % 2).requires_grad_(False).bfloat16()
    scales = 10 ** torch.randint(-6, 6, (2, 70, 1)).float()
    tokens, probe = ((scales * torch.randn(2, 70, n)).bfloat16() for n in (96, 40 + seed))
    tokens[0, 0] = probe[0, 0] = 0
    quantized, exact = (each(tokens.requires_grad_()) for each in (Int8Linear(layer), layer))
    assert not quantized.equal(exact)
    for actual, reference in [
        (quantized, exact),
        [torch.autograd.grad(each, tokens, probe)[0] for each in (quantized, exact)],
    ]:
        assert ((actual - reference).float().norm(dim=-1) <= 0.03 * reference.float().norm(dim=-1)).all()


@needs_vnni
def test_int8_touches_neither_scores_nor_a_backbone_that_is_trained():
    quantized, half = (
        create_backbone(Settings().backbone, 112, each) for each in (INT8, choose_hardware("cpu", "bf16"))
    )
    generator = torch.Generator().manual_seed(0)
    pixels = half.normalize_images(torch.rand(3, 3, 8, 8, generator=generator))
    prompts = {"prompts": torch.randn(12, 2, 192, generator=generator)}
    assert quantized.extract_features(prompts, pixels).equal(half.extract_features(prompts, pixels))
    backbone = add_prefix(
        "backbone", {k: v.requires_grad_() for k, v in half.load_trainable_weights(generator).items()}
    )
    assert quantized.extract_features(backbone, pixels).equal(half.extract_features(backbone, pixels))
    prompts["prompts"].requires_grad_()
    actual, reference = quantized.extract_features(prompts, pixels), half.extract_features(prompts, pixels)
    assert 0 < (actual - reference).norm() < 0.25 * reference.norm()


def test_a_cpu_without_bf16_gets_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert choose_hardware("cpu") == Hardware(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("projection", ["I", "II"])
def test_a_step_reads_nothing_back_from_the_device(projection):
    """On the meta device tensors have no values, so any read fails, as does a tensor left on the CPU."""
    backbone = create_backbone(Settings().backbone, 32, Hardware(torch.device("meta"), torch.bfloat16))
    settings = Settings.from_table({"augment": "crop-flip", "projection": projection})
    weights, parcel = (
        synthetic_site.create_random_weights(backbone, settings),
        synthetic_site.create_random_parcel(backbone, settings),
    )
    client = ReplayClient(synthetic_site.create_random_site(backbone, settings, parcel, 4))
    client.start = {name: value.requires_grad_() for name, value in weights.items()}
    client.loss(weights, next(client.trainer.iter_batches(client.images, 1, client.stream))).backward()
    with torch.no_grad():
        client.constrain(weights)
    assert all(value.grad.is_meta for value in weights.values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("strategy", ["tppr", "moments-personal", "pfedpg", "fedavg"])
def test_a_gpu_learns_what_the_cpu_does(small, tmp_path, strategy):
    settings = small | {"strategy": strategy, "precision": "fp32"}
    cpu, gpu = (run_app(tmp_path / device, **settings, device=device) for device in ("cpu", "cuda"))
    assert gpu["loss"][0] == pytest.approx(cpu["loss"][0], rel=0.05, abs=0.01)
    assert gpu["final_accuracy"] == pytest.approx(cpu["final_accuracy"], abs=10)


def test_the_step_benchmark_does_not_import_flower():
    code = "import sys, benchmarks.speed.step; sys.exit('flwr' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False)
    assert done.returncode == 0
