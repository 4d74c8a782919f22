"""The contract that every backbone fulfils, over model families with random weights."""

from typing import NamedTuple

import pytest
import timm
import torch
from inprocess import run_app
from random_models import write_open_clip_model, write_timm_model

import fedproj
from fedproj.errors import FedprojError
from fedproj.model.adapters import ForwardPass, get_adapter
from fedproj.model.backbone import create_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.layout import create_initial_weights
from fedproj.tensors import add_prefix, strip_prefix

FP32, SIZE = choose_hardware("cpu", "fp32"), 64
VIT = {"embed_dim": 48, "depth": 2, "num_heads": 3, "img_size": SIZE}
STAGES = {"embed_dim": 24, "depths": (1, 1, 1, 1), "img_size": SIZE, "window_size": 2}
TIMM_FAMILIES = {
    "vit_tiny_patch16_224": VIT,
    "vit_small_patch16_dinov3": VIT | {"init_values": 1},
    "vit_base_patch16_siglip_224": VIT,
    "vit_base_mci_224": {"depth": 1, "img_size": SIZE},
    "vitamin_small_224": {"depth": 1, "img_size": SIZE},
    "deit_tiny_distilled_patch16_224": VIT,
    "beit_base_patch16_224": VIT | {"init_values": 1},
    "swin_tiny_patch4_window7_224": STAGES,
    "swinv2_tiny_window8_256": STAGES,
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32), "ls_init_value": 1},
    "test_resnet": {},
    "test_efficientnet": {},
    "mobilenetv3_small_050": {},
    "ghostnet_050": {},
    "mixer_s16_224": {"img_size": SIZE},
}
OPEN_CLIP_FAMILIES = {
    "open_clip ViT": {"width": 32, "head_width": 16, "layers": 2, "patch_size": 16},
    "open_clip ResNet": {"width": 8, "head_width": 16, "layers": [1, 1, 1, 1]},
    "open_clip timm": {"timm_model_name": "test_convnext", "timm_pool": "", "timm_proj": "linear"},
}
WITHOUT_LINEAR_LAYERS = {"test_resnet", "test_efficientnet", "mobilenetv3_small_050", "ghostnet_050"}


class Family(NamedTuple):
    name: str
    backbone: object
    reference: torch.nn.Module
    mean: list


@pytest.fixture(scope="module", params=[*TIMM_FAMILIES, *OPEN_CLIP_FAMILIES])
def family(request, tmp_path_factory):
    name, directory = request.param, tmp_path_factory.mktemp("weights")
    if name in TIMM_FAMILIES:
        write_timm_model(directory, name, **TIMM_FAMILIES[name])
        reference = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
        mean = [*reference.pretrained_cfg["mean"]]
    else:
        reference = write_open_clip_model(directory, OPEN_CLIP_FAMILIES[name] | {"image_size": SIZE}).visual
        mean = [0.1, 0.2, 0.3]
    return Family(name, create_backbone(str(directory), SIZE, FP32), reference, mean)


@pytest.fixture
def pixels():
    return torch.randn(3, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual - expected).norm() <= tolerance * expected.norm() > 0


def test_features_and_normalisation_are_the_librarys_own(family, pixels):
    features = family.backbone.extract_features({}, pixels)
    assert_close(features, family.reference(pixels))
    assert (features.shape, family.backbone.mean) == ((3, family.backbone.width), family.mean)
    assert_close(family.backbone.extract_features({}, pixels[:1]), features[:1])


def test_the_readout_adds_one_block_for_each_traced_layer(family, pixels):
    readout = family.backbone.select_readout(2)
    has_tokens = "vit" in family.name or family.name.startswith(("deit", "beit", "mixer"))
    assert family.backbone.extract_features(readout, pixels).shape[1] == family.backbone.width * (
        3 if has_tokens else 1
    )


def test_full_tuning_is_repeatable_and_leaves_the_frozen_weights_unchanged(family, pixels):
    backbone, outputs = family.backbone, []
    frozen = backbone.extract_features({}, pixels)
    for _ in range(2):
        weights = create_initial_weights(["backbone"], backbone, {"seed": 0})
        assert_close(backbone.extract_features(weights, pixels), frozen)
        outputs.append(backbone.extract_features(weights, pixels, training=True))
    assert outputs[0].equal(outputs[1])
    assert backbone.extract_features({}, pixels).equal(frozen)


def test_lora_starts_as_the_identity_and_equals_its_merged_weights(family, pixels):
    backbone, table = family.backbone, {"seed": 0, "lora-rank": 2}
    if family.name in WITHOUT_LINEAR_LAYERS:
        with pytest.raises(FedprojError, match=r"adapter=lora does not fit .*, which takes 'full'\."):
            create_initial_weights(["lora"], backbone, table)
        return
    weights, frozen = create_initial_weights(["lora"], backbone, table), backbone.extract_features({}, pixels)
    assert_close(backbone.extract_features(weights, pixels), frozen)
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.1 * torch.randn(value.shape, generator=generator) for name, value in weights.items()}
    merged = get_adapter("lora").merge_weights(ForwardPass(backbone.module), strip_prefix("lora", weights))
    adapted = backbone.extract_features(weights, pixels)
    assert_close(adapted, backbone.extract_features(add_prefix("backbone", merged), pixels))
    assert (adapted - frozen).norm() > 1e-3 * frozen.norm()


def test_prompts_are_refused_by_name_except_on_plain_vits(family):
    assert family.backbone.is_plain_vit == (family.name == "vit_tiny_patch16_224")
    if not family.backbone.is_plain_vit:
        with pytest.raises(
            FedprojError, match=r"adapter=prompts does not fit .*, which takes ('lora', )?'full'\."
        ):
            create_initial_weights(["prompts"], family.backbone, {"seed": 0, "prompts": 2})


def test_frozen_features_give_a_model_that_predicts_what_the_run_scored(family, swatches, tmp_path):
    settings = {
        "dataset": swatches,
        "backbone": family.backbone.name,
        "image_size": SIZE,
        "train_per_class": 6,
    }
    results = run_app(
        tmp_path, **settings, strategy="moments", rounds=0, precision="fp32", statistics_noise=0
    )
    files = sorted(swatches.glob("test/*/*"))
    hits = [
        label == file.parent.name
        for file, (label, _) in zip(files, fedproj.load(tmp_path).predict(files), strict=True)
    ]
    assert results["final_accuracy"] == pytest.approx(100 * sum(hits) / len(files))
    assert results["final_accuracy"] > 50


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("vit_small_patch16_dinov3", VIT), ("vit_base_patch16_siglip_224", VIT), ("test_convnext", {})],
)
def test_the_image_size_can_change_without_changing_the_fingerprint(tmp_path, architecture, options):
    name = str(write_timm_model(tmp_path, architecture, **options))
    first, second = (create_backbone(name, size, FP32) for size in (SIZE, 96))
    assert second.extract_features({}, torch.zeros(1, 3, 96, 96)).shape == (1, first.width)
    assert first.fingerprint == second.fingerprint


def test_a_size_that_the_model_cannot_take_is_named(tmp_path):
    write_open_clip_model(tmp_path, OPEN_CLIP_FAMILIES["open_clip ResNet"] | {"image_size": SIZE})
    with pytest.raises(FedprojError, match="does not accept image-size=96"):
        create_backbone(str(tmp_path), 96, FP32)
