"""The fast forward pass against timm's own."""

import pytest
import timm
import torch

from fedproj.model.adapters import get_adapter
from fedproj.model.backbone import create_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.vit import PromptedViT, is_plain_vit
from fedproj.settings import Settings

FP32 = choose_hardware("cpu", "fp32")
FAMILIES = {
    "plain": {},
    "layer scale": {"init_values": 0.3},
    "register tokens": {"reg_tokens": 4, "no_embed_class": True},
    "pre-norm": {"pre_norm": True},
    "qk-norm": {"qk_norm": True},
    "average pooling": {"global_pool": "avg"},
    "no class token": {"global_pool": "avg", "class_token": False},
}


def compute_plain_features(vit, pixels, prompts=None, input_prompts=None):
    """Concatenate the prompts and run timm's blocks as they are."""
    tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(pixels)))
    count = tokens.shape[1]
    if input_prompts is not None:
        tokens = torch.cat([tokens, input_prompts.expand(len(tokens), -1, -1)], 1)
    for layer, block in enumerate(vit.blocks):
        if prompts is not None:
            tokens = torch.cat([tokens[:, :count], prompts[layer].expand(len(tokens), -1, -1)], 1)
        tokens = block(tokens)
    return vit.forward_head(vit.norm(tokens[:, :count]), pre_logits=True)


def assert_same_with_gradients(vit, kind, shape):
    torch.manual_seed(0)
    pixels, prompts = torch.randn(3, 3, 32, 32), torch.randn(shape)
    probe, inputs = torch.randn(3, shape[-1]), [pixels.requires_grad_(), prompts.requires_grad_()]
    fast, plain = (
        PromptedViT(vit)(pixels, **{kind: prompts}),
        compute_plain_features(vit, pixels, **{kind: prompts}),
    )
    torch.testing.assert_close(fast, plain, atol=2e-4, rtol=1e-4)
    for actual, reference in zip(
        *(torch.autograd.grad(f, inputs, probe) for f in (fast, plain)), strict=True
    ):
        assert (actual - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.parametrize(("kind", "shape"), [("prompts", (12, 5, 192)), ("input_prompts", (5, 192))])
def test_the_pretrained_fast_pass_and_its_gradients_equal_the_plain_ones(backbone, kind, shape):
    assert_same_with_gradients(backbone.module.vit, kind, shape)


def test_gains_and_their_gradients_equal_scaling_the_pretrained_norms(backbone):
    torch.manual_seed(0)
    vit, pixels, gains = backbone.module.vit, torch.randn(3, 3, 32, 32), 0.2 * torch.randn(12, 2, 192)
    gains.requires_grad_()
    scaled = {
        f"blocks.{layer}.norm{which + 1}.{name}": value * (1 + gains[layer, which])
        for layer, block in enumerate(vit.blocks)
        for which, norm in enumerate([block.norm1, block.norm2])
        for name, value in norm.named_parameters()
    }
    fast, plain = (
        backbone.extract_features({"gains": gains}, pixels),
        torch.func.functional_call(vit, scaled, pixels),
    )
    torch.testing.assert_close(fast, plain, atol=2e-4, rtol=1e-4)
    actual, reference = (torch.autograd.grad(each[:, 0].sum(), gains)[0] for each in (fast, plain))
    assert (actual - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_supported_family_equals_timm(family):
    torch.manual_seed(1)
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
    vit = timm.models.VisionTransformer(num_classes=0, **options, **FAMILIES[family]).eval()
    assert is_plain_vit(vit)
    pixels = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(PromptedViT(vit)(pixels), vit(pixels))
    assert_same_with_gradients(vit, "prompts", (3, 2, 24))
    assert_same_with_gradients(vit, "input_prompts", (2, 24))


def test_other_families_are_not_plain_vits():
    with torch.device("meta"):
        for name in (
            "deit_tiny_distilled_patch16_224",
            "vit_base_patch16_siglip_224",
            "eva02_tiny_patch14_224",
            "vit_base_mci_224",
            "vitamin_small_224",
        ):
            assert not is_plain_vit(timm.create_model(name))


def test_without_prompts_the_features_are_timms_own(backbone):
    vit = timm.create_model(Settings().backbone, pretrained=True, num_classes=0, img_size=32).eval()
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(backbone.extract_features({}, pixels), vit(pixels), atol=2e-4, rtol=1e-4)


def test_bf16_stays_close_to_fp32(backbone):
    half = create_backbone(backbone.name, 32, choose_hardware("cpu", "bf16"))
    pixels = backbone.normalize_images(torch.rand(4, 3, 4, 4, generator=torch.Generator().manual_seed(0)))
    exact, approximate = backbone.extract_features({}, pixels), half.extract_features({}, pixels)
    assert approximate.dtype == torch.float32
    assert 0 < (approximate - exact).norm() < 0.08 * exact.norm()
    assert half.fingerprint == backbone.fingerprint


def test_initial_prompts_change_the_features_less_than_random_ones(backbone):
    generator = torch.Generator().manual_seed(0)
    pixels = backbone.normalize_images(torch.rand(8, 3, 4, 4, generator=generator))
    actual, bare = (
        get_adapter("prompts").create_tensors(backbone, {"prompts": 8}, generator)[""],
        backbone.extract_features({}, pixels),
    )
    random = torch.randn(actual.shape, generator=generator)
    change = [
        (backbone.extract_features({"prompts": each}, pixels) - bare).norm() for each in (actual, random)
    ]
    assert change[0] < change[1] / 2
