"""Seeded image files, and `fedproj check` as a function."""

import contextlib
import io
import json
import tempfile

import numpy as np
from PIL import Image

from fedproj.cli.main import main
from fedproj.data.dataset import Dataset
from fedproj.data.sources import open_source
from fedproj.randomness import create_numpy_generator
from fedproj.settings import Settings


def draw_picture(name, side=96):
    """Return smooth colour blobs with fine texture. Each `name` gives another picture."""
    generator = create_numpy_generator(0, str(name))
    coarse, fine = (
        np.asarray(
            Image.fromarray(generator.integers(256, size=(cells, cells, 3), dtype=np.uint8)).resize(
                (side, side)
            )
        )
        for cells in (4, 16)
    )
    return Image.fromarray((0.8 * coarse + 0.2 * fine).astype(np.uint8))


def write_pictures(root, paths, side=32):
    """Write a distinct picture at each path."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        draw_picture(path, side).save(root / path)
    return root


def write_directories(root, directories, count=3):
    return write_pictures(root, [f"{name}/{index}.png" for name in directories for index in range(count)])


def load_dataset(root, fold_index=0, **values):
    settings = Settings.from_table({key.replace("_", "-"): value for key, value in values.items()})
    return Dataset(
        open_source(str(root)), settings.get_source_options(), settings.get_split_options(fold_index)
    )


def get_labels(root, **values):
    return {row.key: row.label for row in load_dataset(root, **values).manifest.rows}


def run_check(root, *settings):
    """Return the findings of `fedproj check --json`, whose exit status must agree with them."""
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        status = main(["check", str(root), "--json", *settings])
    findings = json.loads(output.getvalue())
    assert status == bool(findings["errors"])
    return findings
