import functools
import importlib
import os
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from random_models import write_timm_model

from fedproj.methods import anchors
from fedproj.model.adapters import find_adapters, get_adapter
from fedproj.model.backbone import load_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.plugins import get_search_path
from fedproj.settings import Settings
from strategies import _replay

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
torch.set_num_threads(1)  # the tensors here are too small to gain from more

COLOURS = {
    "blue": (30, 60, 220),
    "cyan": (40, 220, 220),
    "dark_green": (20, 120, 40),
    "pink": (250, 120, 200),
    "red": (220, 30, 30),
    "yellow": (240, 230, 40),
}
# Four patches, with the least work that still learns.
SMALL = {"image_size": 32, "rounds": 2, "tasks": 2, "class_order": "sorted", "partition": "iid"}


def write_images(directory, classes=COLOURS, train=12, test=4, seed=0):
    """Write noisy swatches as {train,test}/<class>/. A class's files do not depend on the others."""
    for name in classes:
        random = np.random.default_rng([seed, *COLOURS[name]])
        for split, count in (("train", train), ("test", test)):
            (directory / split / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = np.clip(COLOURS[name] + random.normal(0, 12, (8, 8, 3)), 0, 255)
                path = directory / split / name / f"secret-{seed}-{number:02}.png"
                Image.fromarray(pixels.astype(np.uint8)).save(path)
    return directory


@pytest.fixture(scope="session")
def swatches(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("swatches"))


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """A weights directory with a random ViT of 3 layers and width 48, which suffices for colours."""
    options = {"embed_dim": 48, "depth": 3, "img_size": 32}
    return write_timm_model(tmp_path_factory.mktemp("backbone"), "vit_tiny_patch16_224", **options)


@pytest.fixture(scope="session")
def small(swatches, tiny_backbone):
    return SMALL | {"dataset": swatches, "backbone": tiny_backbone}


@pytest.fixture(scope="session")
def probe(small):
    return small | {"strategy": "linear-probe"}


@pytest.fixture(scope="session")
def pretrained(swatches):
    """`small` on the real pretrained ViT-Ti."""
    return SMALL | {"dataset": swatches}


@pytest.fixture(scope="session", autouse=True)
def isolate_caches(tmp_path_factory):
    """Keep scans out of the user's cache, which still provides the weights, and embed each text once."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    embed_texts = functools.cache(anchors.embed_label_texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(user_cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(
            _replay, "embed_label_texts", lambda texts, directory: embed_texts(tuple(texts), directory)
        )
        yield


@pytest.fixture(scope="session")
def backbone():
    return load_backbone(Settings().backbone, 32, choose_hardware("cpu", "fp32"))


def pytest_collection_modifyitems(items):
    """Start the slow files first, so that the workers finish together."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name != "test_deployment.py", item.path not in slow_files))


@pytest.fixture
def add_plugin(tmp_path, monkeypatch):
    """Write a file into a temporary app, whose plug-ins take precedence over the built-in ones."""
    modules = []

    def add_plugin(package, name, source):
        (directory := tmp_path / "app" / package).mkdir(parents=True, exist_ok=True)
        (directory / f"{name}.py").write_text(textwrap.dedent(source))
        search_path = [str(directory), *map(str, get_search_path(package))]
        monkeypatch.setattr(sys.modules[package], "__path__", search_path)
        monkeypatch.delitem(sys.modules, f"{package}.{name}", raising=False)
        importlib.invalidate_caches()
        modules.append(f"{package}.{name}")

    yield add_plugin
    for module in modules:
        sys.modules.pop(module, None)
    get_adapter.cache_clear()
    find_adapters.cache_clear()
