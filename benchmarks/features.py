"""The frozen features of a data set with `train/` and `test/` class directories, cached in one file."""

import itertools
from pathlib import Path

import torch

from fedproj.data.decoding import decode_image
from fedproj.data.options import Preprocessing
from fedproj.model.backbone import INFERENCE_BATCH_SIZE, Backbone
from fedproj.tensors import StateDict, load_tensors, save_tensors


def extract_file_features(backbone: Backbone, weights: StateDict, files: list[Path]) -> torch.Tensor:
    """Return the features of image `files` under `weights`."""
    images = (decode_image(str(file), backbone.image_size, Preprocessing()) for file in files)
    batches = (
        torch.stack([torch.from_numpy(image).permute(2, 0, 1) for image in batch])
        for batch in itertools.batched(images, INFERENCE_BATCH_SIZE)
    )
    return torch.cat([each.cpu() for each in backbone.infer_features(weights, batches)])


def load_dataset_features(backbone: Backbone, weights: StateDict, dataset: Path, cache: Path) -> StateDict:
    """Return `train.features` and `test.features` in the order of the paths, from `cache` if it exists."""
    if not cache.exists():
        tensors = {}
        for split in ("train", "test"):
            files = sorted(dataset.glob(f"{split}/*/*"))
            tensors[f"{split}.features"] = extract_file_features(backbone, weights, files)
        save_tensors(cache, tensors)
    return load_tensors(cache)[0]
