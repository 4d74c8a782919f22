"""`min-class-images`, for every kind of strategy."""

import pytest
from conftest import write_images
from inprocess import assert_identical, load_stored, run_app

LARGE_CLASSES = ["blue", "cyan", "pink"]


@pytest.mark.parametrize("strategy", ["moments", "tppr", "pfedpg", "pgp", "fedrod"])
def test_the_images_of_a_small_class_shape_nothing_that_the_server_gets(small, tmp_path, strategy):
    results = []
    for seed in (1, 2):
        for site in "ab":
            write_images(tmp_path / f"data{seed}" / site, LARGE_CLASSES, train=6, seed=ord(site))
            write_images(tmp_path / f"data{seed}" / site, ["red"], train=2, test=0, seed=seed + ord(site))
        settings = small | {"dataset": tmp_path / f"data{seed}", "partition": "folders", "rounds": 1}
        results.append(run_app(tmp_path / str(seed), **settings, strategy=strategy))
    assert_identical(load_stored(tmp_path / "1"), load_stored(tmp_path / "2"))
    assert results[0]["loss"] == results[1]["loss"]
    assert results[0]["details"]["small_classes"] == ["red"]


def test_a_strategy_without_a_backlog_learns_a_small_class_once_it_has_grown(probe, tmp_path, capsys):
    data = write_images(write_images(tmp_path / "data", LARGE_CLASSES), ["red"], train=3)
    first = run_app(tmp_path / "first", **probe | {"dataset": data, "tasks": 1})
    assert first["tasks"] == [LARGE_CLASSES]
    assert "neither learnt nor scored: 'red'" in capsys.readouterr().out
    write_images(data, ["red"], train=3, test=0, seed=1)
    second = run_app(tmp_path / "second", continue_from=tmp_path / "first")
    assert (second["tasks"][1], second["details"]["small_classes"]) == (["red"], [])
    assert sum(second["lineage"][1]["sites"].values()) == 6
