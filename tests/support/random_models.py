"""Weights directories of untrained models."""

import json

import safetensors.torch
import timm
import torch


def write_timm_model(directory, architecture, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = timm.create_model(architecture, **options)
    config = {"architecture": architecture, "model_args": options, "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_model(model, directory / "model.safetensors")
    return directory


def write_open_clip_model(directory, vision_config):
    """Return the model. Its text tower is as small as can be."""
    import open_clip

    text_config = {"width": 8, "heads": 1, "layers": 1, "vocab_size": 8}
    config = {"embed_dim": 24, "vision_cfg": vision_config, "text_cfg": text_config}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = open_clip.CLIP(**config)
    preprocessing = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    (directory / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing})
    )
    safetensors.torch.save_model(model, directory / "open_clip_model.safetensors")
    return model.eval()
