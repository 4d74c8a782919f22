"""Label-text anchors: CLIP's embedding of a sentence about each class. Only the server needs CLIP."""

from collections.abc import Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from fedproj.errors import FedprojError, get_first_line
from fedproj.model.weight_files import OPEN_CLIP_WEIGHTS, fetch_hub_file

_MODEL, _WEIGHTS = "ViT-B-32-quickgelu", "openai"


def embed_label_texts(texts: Sequence[str], directory: str = "") -> Tensor:
    """TPPR Eq. 1: z_y = E("A photo of a {text}"), as (C, 512), not normalised.

    Each text is encoded alone, so an anchor does not depend on the other classes.
    """
    import open_clip  # slow to import, and of no use at a site

    config = open_clip.get_model_config(_MODEL)
    repository = open_clip.get_pretrained_cfg(_MODEL, _WEIGHTS)["hf_hub"].rstrip("/")
    path = Path(directory) / OPEN_CLIP_WEIGHTS if directory else fetch_hub_file(repository, OPEN_CLIP_WEIGHTS)
    with torch.device("meta"):
        clip = open_clip.CLIP(**config).eval()
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in clip.state_dict() if not name.startswith("visual.")]
            tower = {name: file.get_tensor(name).float() for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise FedprojError(f"cannot load CLIP from {path}: {get_first_line(error)}") from error
    clip.load_state_dict(tower, strict=False, assign=True)
    positions = clip.positional_embedding.detach()
    anchors = []
    for tokens in open_clip.tokenize([f"A photo of a {text}" for text in texts]):
        # Attention is causal, so the padding after the end token cannot change the result.
        length = int(tokens.argmax()) + 1
        clip.positional_embedding = torch.nn.Parameter(positions[:length])
        clip.attn_mask = torch.full((length, length), -torch.inf).triu(1)
        with torch.no_grad():
            anchors.append(clip.encode_text(tokens[None, :length]))
    return torch.cat(anchors)
