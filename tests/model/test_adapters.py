"""Adapters: LoRA against peft, combinations, plug-ins, and unknown tensors."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from inprocess import load_stored, run_app

import fedproj
from fedproj.errors import FedprojError
from fedproj.model.layout import create_initial_weights
from fedproj.model.pretrained import load_pretrained
from fedproj.tensors import get_part, load_tensors, save_tensors

BIAS_ADAPTER = """
import torch
from fedproj.model.adapters import Adapter


class BiasShift(Adapter):
    setting_keys = ("first-bias",)

    def list_tensor_names(self, backbone):
        return [name for name, _ in backbone.module.named_parameters() if name.endswith("fc2.bias")]

    def create_tensors(self, backbone, settings, generator):
        names = self.list_tensor_names(backbone)
        return {name: torch.full((backbone.width,), settings["first-bias"]) for name in names}

    def merge_weights(self, forward, tensors):
        return {name: forward.get_weight(name) + shift for name, shift in tensors.items()}
"""


def create_random_lora(backbone, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = create_initial_weights(["lora"], backbone, {"seed": 0, "lora-rank": 4})
    return {name: 0.03 * torch.randn(value.shape, generator=generator) for name, value in weights.items()}


def test_lora_and_its_gradients_equal_pefts(backbone):
    weights = {name: value.requires_grad_() for name, value in create_random_lora(backbone, 0).items()}
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=r".*\.(attn\.qkv|attn\.proj|fc1|fc2)")
    reference = peft.inject_adapter_in_model(config, load_pretrained(backbone.name, 32).module)
    parameters = {}
    for name, value in weights.items():
        layer, _, factor = name.removeprefix("lora.vit.").rpartition(".weight.")
        parameters[name] = reference.get_parameter(f"{layer}.lora_{factor}.default.weight")
        parameters[name].data.copy_(value)
    assert len(parameters) == sum(each.requires_grad for each in reference.parameters()) == 12 * 4 * 2
    pixels = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(1))
    actual, expected = backbone.extract_features(weights, pixels), reference(pixels)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(x[:, 0].sum(), [*w.values()])
        for x, w in ((actual, weights), (expected, parameters))
    ]
    assert all((a - b).norm() < 1e-3 * b.norm() for a, b in zip(*gradients, strict=True))


@pytest.mark.parametrize("part", ["lora", "backbone"])
def test_threads_that_share_a_backbone_do_not_see_each_others_weights(backbone, part):
    models = [create_random_lora(backbone, seed) for seed in range(4)]
    if part == "backbone":
        models = [{"backbone.vit.norm.bias": torch.full((192,), float(seed))} for seed in range(4)]
    pixels = torch.ones(1, 3, 32, 32)
    expected = [backbone.extract_features(weights, pixels) for weights in models] * 4
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda weights: backbone.extract_features(weights, pixels), models * 4))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "adapter", "parts"),
    [
        ("fedvpt-deep", "lora", {"lora"}),
        ("fedavg", "gains", {"gains"}),
        ("tppr", "prompts,lora", {"prompts", "lora"}),
        ("moments", "lora", {"lora"}),
        ("moments", "full", {"backbone"}),
        ("moments-personal", "lora, input-prompts", {"lora", "input_prompts"}),
        ("fedrod", "lora", {"lora"}),
        ("lander", "lora", {"lora"}),
    ],
)
def test_a_strategy_trains_the_chosen_adapters(small, tmp_path, strategy, adapter, parts):
    assert run_app(tmp_path, **small, strategy=strategy, adapter=adapter)["accuracy"][0] > 60
    model = fedproj.load(tmp_path)
    assert {*map(get_part, model.weights)} - {"head", "mapper", "readout"} == parts
    assert {*model.spec.adapters} == {name.strip() for name in adapter.split(",")}
    initial = create_initial_weights(parts, model.backbone, {"seed": 0, "prompts": 8, "lora-rank": 8})
    assert {
        get_part(name) for name, value in initial.items() if not value.equal(model.weights[name])
    } == parts


def test_each_adapter_steps_at_its_own_rate(small, tmp_path):
    settings = small | {"tasks": 1, "rounds": 1, "batch_size": 8, "local_steps": 2}
    run_app(tmp_path, 1, **settings, strategy="fedavg", adapter="lora,gains", lr=1e-4, lora_rank=3)
    # The head starts at zero, so only the second step has a gradient. It is Adam's, bias-corrected.
    model, step = load_stored(tmp_path, "model"), (0.1 / (1 - 0.9**2)) / (0.001 / (1 - 0.999**2)) ** 0.5
    factor = model["lora.vit.blocks.0.mlp.fc2.weight.B"]
    assert factor.shape == (48, 3)
    assert [float(each.abs().max()) for each in (factor, model["gains"])] == pytest.approx(
        [1e-4 * step, 1e-3 * step], rel=0.01
    )


def test_one_file_adds_an_adapter_with_its_own_setting(small, tmp_path, add_plugin):
    add_plugin("adapters", "bias_shift", BIAS_ADAPTER)
    run_app(tmp_path / "run", **small, strategy="fedavg", adapter="bias-shift", first_bias=0.25)
    shift = fedproj.load(tmp_path / "run").weights["bias_shift.vit.blocks.0.mlp.fc2.bias"]
    assert 0 < (shift - 0.25).abs().max() < 0.05


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("promts", "tensors named 'promts', which belong to no head and no adapter"),
        ("full.vit.norm.bias", "tensors named 'full'"),
        ("prompts.extra", "no use for the tensors 'prompts.extra'"),
        ("backbone.vit.nothing", "no use for the tensors 'backbone.vit.nothing'"),
        ("lora.vit.norm.weight.A", "no use for"),
        ("head.wieght", "no use for"),
    ],
)
def test_an_unknown_tensor_is_an_error(backbone, name, message):
    with pytest.raises(FedprojError, match=message):
        backbone.extract_features({name: torch.zeros(1)}, torch.zeros(1, 3, 32, 32))


def test_a_model_does_not_load_without_its_plug_in_adapter(probe, tmp_path):
    run_app(tmp_path, **probe)
    weights, metadata = load_tensors(tmp_path / "model.safetensors")
    save_tensors(tmp_path / "model.safetensors", weights | {"bias_shift.x": torch.zeros(1)}, metadata)
    with pytest.raises(FedprojError, match=r"run this in the app that has adapters/bias_shift\.py"):
        fedproj.load(tmp_path)
