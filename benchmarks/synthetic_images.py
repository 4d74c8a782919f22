"""Measure how close TPPR's synthetic images come to training images, against held-out ones.

    python benchmarks/synthetic_images.py RUN

RUN is a finished simulation of `tppr` on a directory. If the images held something of the training
set, they would be nearer to it than to as many test images of the same classes.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fedproj.data.images import ImageSet
from fedproj.data.site_manifest import SiteManifest
from fedproj.data.sources import open_source
from fedproj.data.store import ImageStore
from fedproj.federation.server.output_directory import OutputDirectory
from fedproj.model.backbone import INFERENCE_BATCH_SIZE, load_backbone
from fedproj.model.hardware import choose_hardware


def main(run: Path) -> None:
    """Print mean distances to the nearest neighbour, in pixels and in the bare backbone's features."""
    state, tensors = OutputDirectory(run).load_checkpoint()
    settings, synthetic = state.results.settings, tensors["memory.synthetic"]
    classes = [name for task in state.results.tasks[:-1] for name in task]
    sites = [SiteManifest.load(path, key_prefix="") for path in sorted(run.glob("sites/*/images.json"))]
    store = ImageStore(open_source(settings["dataset"]), synthetic.shape[-1], state.preprocessing)
    train = ImageSet.from_samples(store, [s for site in sites for s in site.train], classes)
    test = ImageSet.from_samples(store, [s for site in sites for s in site.test], classes)
    sizes = torch.minimum(train.count_per_class(len(classes)), test.count_per_class(len(classes))).tolist()

    def sample_equally(images: ImageSet) -> Tensor:
        rows = torch.cat([(images.labels == c).nonzero()[:n, 0] for c, n in enumerate(sizes)])
        return next(images[rows].iter_batches(len(rows))).images

    backbone = load_backbone(settings["backbone"], settings["image-size"], choose_hardware())

    def extract_features(images: Tensor) -> Tensor:
        return F.normalize(
            torch.cat([*backbone.infer_features({}, images.split(INFERENCE_BATCH_SIZE))]), dim=1
        ).cpu()

    def flatten_pixels(images: Tensor) -> Tensor:
        return images.flatten(1) / 255 / images[0].numel() ** 0.5

    sets = synthetic, sample_equally(train), sample_equally(test)
    print(f"{len(sets[0])} synthetic images against {len(sets[1])} training and as many held-out images")
    for space in (flatten_pixels, extract_features):
        made, seen, unseen = map(space, sets)
        to_seen, to_unseen = (
            torch.cdist(made, seen).amin(dim=1),
            torch.cdist(made, unseen).amin(dim=1),
        )
        # One bland image can be nearest to many, so compare with random halves of the same images.
        distances, difference = torch.cdist(made, torch.cat([seen, unseen])), (to_unseen - to_seen).mean()
        generator = torch.Generator().manual_seed(0)
        draws = (distances[:, torch.randperm(2 * len(seen), generator=generator)] for _ in range(1000))
        differences = torch.stack([each.unflatten(1, (2, -1)).amin(dim=2).diff().mean() for each in draws])
        print(
            f"{space.__name__}: to training {to_seen.mean():.3f} (least {to_seen.min():.3f}), "
            f"to held-out {to_unseen.mean():.3f} (least {to_unseen.min():.3f}), "
            f"random halves with as large a gap {(differences >= difference).float().mean():.0%}; "
            f"a held-out image to training {torch.cdist(unseen, seen).amin(dim=1).mean():.3f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
