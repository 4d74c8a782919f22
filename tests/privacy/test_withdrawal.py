"""`withdraw`."""

import shutil

import pytest
import torch
from conftest import write_images
from inprocess import EXACT_SUMS, LocalGrid, assert_identical, load_stored, run_app

from fedproj.errors import FedprojError

CLASSES = ["blue", "cyan", "pink", "red"]


@pytest.fixture
def settings(small, tmp_path):
    for seed, site in enumerate("abc"):
        write_images(tmp_path / "data" / site, CLASSES, seed=seed)
    return small | {"dataset": tmp_path / "data", "partition": "folders", "strategy": "moments", "rounds": 0}


@pytest.mark.parametrize("rounds", [0, 1])
def test_the_model_equals_that_of_a_run_without_the_site(settings, tmp_path, capsys, rounds):
    settings = settings | EXACT_SUMS | {"rounds": rounds}
    run_app(tmp_path / "all", 3, **settings)
    results = run_app(
        tmp_path / "withdrawn",
        grid := LocalGrid(3, record=True),
        continue_from=tmp_path / "all",
        withdraw="b",
    )
    assert ("tuned and summed again" in capsys.readouterr().out) == bool(rounds)
    shutil.rmtree(tmp_path / "data/b")
    run_app(tmp_path / "never", 2, **settings)
    assert_identical(load_stored(tmp_path / "withdrawn"), load_stored(tmp_path / "never"))
    assert [[*run["sites"]] for run in results["lineage"]] == [["a", "c"]]
    assert {request.site for request, *_ in grid.traffic} == {"", "a", "c"}


def test_the_two_totals_do_not_give_the_sites_exact_sums(settings, tmp_path):
    for name, noise in (("noisy", {}), ("exact", EXACT_SUMS)):
        run_app(tmp_path / f"{name}-all", 3, **settings | noise)
        run_app(tmp_path / name, 3, continue_from=tmp_path / f"{name}-all", withdraw="b")
    noisy, exact = load_stored(tmp_path / "noisy"), load_stored(tmp_path / "exact")
    errors = (noisy["memory.moments.sums"] - exact["memory.moments.sums"]).norm(dim=1)
    assert (errors > 2 * noisy["memory.spread"].sqrt()).all()
    assert not torch.isclose(noisy["memory.moments.gram"], exact["memory.moments.gram"]).any()


def test_real_sites_rebuild_without_the_withdrawn_node_and_it_stays_out(settings, tmp_path):
    nodes = [{"data-dir": str(tmp_path / "data" / site), "state-dir": str(tmp_path / site)} for site in "abc"]
    write_images(tmp_path / "data/b", ["yellow"])
    run_app(tmp_path / "all", nodes, **settings)
    results = run_app(tmp_path / "withdrawn", nodes[::2], continue_from=tmp_path / "all", withdraw="b")
    assert results["tasks"] == [CLASSES[:3], CLASSES[3:]]
    write_images(tmp_path / "data/a", ["dark_green"])
    results = run_app(tmp_path / "later", nodes, continue_from=tmp_path / "withdrawn")
    assert ([*results["sites"]], results["tasks"][2]) == (["a", "c"], ["dark_green"])
    assert load_stored(tmp_path / "later")["memory.moments.counts"].tolist() == [24] * 4 + [12]


def test_an_unknown_site_and_lost_images_are_refused(settings, tmp_path):
    run_app(tmp_path / "all", 3, **settings)
    with pytest.raises(FedprojError, match="no such site; the nearest is 'b'"):
        run_app(tmp_path / "typo", 3, continue_from=tmp_path / "all", withdraw="bb")
    (tmp_path / "data/a/train/red/secret-0-00.png").unlink()
    with pytest.raises(FedprojError, match="accept-changes=true"):
        run_app(tmp_path / "lost", 3, continue_from=tmp_path / "all", withdraw="b")
    run_app(tmp_path / "lost", 3, continue_from=tmp_path / "all", withdraw="b", accept_changes=True)
    assert load_stored(tmp_path / "lost")["memory.moments.counts"].tolist() == [24, 24, 24, 23]
