"""The loading of pretrained weights."""

import json
import shutil

import httpx2
import huggingface_hub
import open_clip
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from fedproj.errors import FedprojError
from fedproj.methods.anchors import embed_label_texts
from fedproj.model.backbone import create_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.pretrained import load_pretrained
from fedproj.model.weight_files import fetch_hub_file
from fedproj.settings import Settings

FP32 = choose_hardware("cpu", "fp32")


@pytest.fixture
def weights_directory(tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(fetch_hub_file(f"timm/{Settings().backbone}", name), tmp_path / name)
    return tmp_path


def test_a_local_directory_gives_the_same_fingerprint_and_its_own_normalisation(backbone, weights_directory):
    assert create_backbone(str(weights_directory), 32, FP32).fingerprint == backbone.fingerprint
    config = json.loads((weights_directory / "config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0.1, 0.2, 0.3]
    (weights_directory / "config.json").write_text(json.dumps(config))
    changed = create_backbone(str(weights_directory), 32, FP32)
    assert changed.fingerprint != backbone.fingerprint
    assert changed.normalize_images(torch.zeros(1, 3, 32, 32))[0, :, 0, 0].tolist() == pytest.approx(
        [-0.2, -0.4, -0.6]
    )


def test_missing_or_truncated_weights_are_never_replaced_by_random_ones(weights_directory):
    file = weights_directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(FedprojError, match="cannot load backbone"):
        load_pretrained(str(weights_directory), 32)
    file.unlink()
    with pytest.raises(FedprojError, match=r"has no model\.safetensors"):
        load_pretrained(str(weights_directory), 32)


def test_eq_1_and_openais_image_tower_match_open_clip():
    clip = open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai").eval().requires_grad_(False)
    expected = clip.encode_text(open_clip.tokenize(["A photo of a cat", "A photo of a pickup truck"]))
    torch.testing.assert_close(embed_label_texts(["cat", "pickup truck"]), expected, atol=1e-4, rtol=1e-4)

    backbone = create_backbone("vit_base_patch32_clip_224.openai", None, FP32)
    assert backbone.mean == pytest.approx(open_clip.OPENAI_DATASET_MEAN)
    pixels = backbone.normalize_images(torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)))
    actual = backbone.extract_features({}, pixels) @ clip.visual.proj
    torch.testing.assert_close(actual, clip.encode_image(pixels), atol=1e-3, rtol=1e-3)


def create_hub_error(kind, status):
    return kind(
        f"{status} Client Error",
        response=httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1")),
    )


def test_a_weights_file_is_found_under_either_name(monkeypatch):
    def download(repository, name):
        if name != "open_clip_model.safetensors":
            raise create_hub_error(RemoteEntryNotFoundError, 404)
        return f"{repository}/{name}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert (
        fetch_hub_file("a/b", "model.safetensors", "open_clip_model.safetensors").name
        == "open_clip_model.safetensors"
    )
    with pytest.raises(FedprojError, match=r"has none of the files 'model\.safetensors'"):
        fetch_hub_file("a/b", "model.safetensors")


def test_a_gated_repository_says_how_to_get_access(monkeypatch):
    def download(repository, name):
        raise create_hub_error(GatedRepoError, 401)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(FedprojError, match=r"gated.*huggingface\.co/a/b.*HF_TOKEN"):
        fetch_hub_file("a/b", "model.safetensors")


@pytest.mark.parametrize(
    "name", ["open-clip:ViT-B-32/openai", "hf-hub:timm/vit_base_patch32_clip_224.openai"]
)
def test_an_open_clip_tower_gives_open_clips_embedding(name):
    clip = open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai", force_image_size=96).eval()
    backbone = create_backbone(name, 96, FP32)
    pixels = backbone.normalize_images(torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)))
    torch.testing.assert_close(
        backbone.extract_features({}, pixels), clip.encode_image(pixels), atol=1e-3, rtol=1e-3
    )
    assert backbone.mean == pytest.approx(open_clip.OPENAI_DATASET_MEAN)
