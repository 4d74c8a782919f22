"""Resuming and continuing runs whose images have changed."""

import shutil

import pytest
from conftest import write_images
from image_files import write_directories
from inprocess import KilledError, LocalGrid, assert_identical, kill_server_when, load_stored, run_app
from PIL import Image

from fedproj.errors import FedprojError
from fedproj.storage import read_json

CLASSES = ["blue", "cyan", "pink", "red"]


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data", CLASSES)


@pytest.fixture
def settings(small, data):
    return small | {"dataset": data, "strategy": "moments", "rounds": 1}


@pytest.fixture
def interrupted(settings, tmp_path):
    """A run that was killed in its second task, beside the unbroken run in `whole`."""
    run_app(tmp_path / "whole", **settings)
    with pytest.raises(KilledError):
        run_app(
            tmp_path / "run",
            LocalGrid(2, kill_server_when(lambda request: request.task.index == 1)),
            **settings,
        )
    return tmp_path / "run"


def swap_files(first, second):
    first.rename(temporary := first.with_suffix(".tmp"))
    second.rename(first)
    temporary.rename(second)


def get_counts(out):
    return load_stored(out)["memory.moments.counts"].tolist()


def list_keys(out, side):
    return {key for path in out.glob("sites/*/images.json") for key, _ in read_json(path)[side]}


def test_a_resume_after_moves_and_additions_equals_the_uninterrupted_run(interrupted, settings, data, capsys):
    swap_files(data / "train/red/secret-0-00.png", data / "train/red/secret-0-01.png")
    (data / "train/pink/secret-0-02.png").rename(data / "train/pink/renamed.png")
    Image.open(file := data / "train/pink/secret-0-03.png").save(file, compress_level=0)
    write_images(data, ["yellow"])
    write_images(data, ["red"], train=2, test=0, seed=1)
    run_app(interrupted, **settings)
    assert_identical(load_stored(interrupted), load_stored(interrupted.with_name("whole")))
    assert "not part of it: 18 images and the classes 'yellow'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "named", "counts"),
    [
        (
            lambda data: swap_files(data / "train/red/secret-0-00.png", data / "train/pink/secret-0-00.png"),
            "Modified or replaced: 'train/(red|pink)/secret-0-00.png'",
            [12, 12, 11, 11],
        ),
        (
            lambda data: (data / "train/red/secret-0-05.png").unlink(),
            "Missing.*'train/red/secret-0-05.png'",
            [12, 12, 12, 11],
        ),
        (
            lambda data: (data / "test/blue/secret-0-01.png").write_text("cut"),
            "Missing.*'test/blue/secret-0-01.png'",
            [12] * 4,
        ),
    ],
)
def test_changed_images_stop_a_resume_until_they_are_accepted(
    interrupted, settings, data, change, named, counts
):
    change(data)
    with pytest.raises(FedprojError, match=f"site 'site-.': .*accept-changes=true.*{named}"):
        run_app(interrupted, **settings)
    assert "secret" not in (interrupted / "results.json").read_text()
    results = run_app(interrupted, **settings, accept_changes=True)
    assert (get_counts(interrupted), results["missing"]) == (counts, [])
    assert sum(site["changed_images"] for site in results["sites"].values()) == max(1, 48 - sum(counts))


@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_change_during_a_run_stops_it_and_is_named_only_at_a_real_site(
    settings, tmp_path, capsys, is_deleted
):
    nodes = [
        {
            "data-dir": str(write_images(tmp_path / name, CLASSES, seed=seed)),
            "state-dir": str(tmp_path / f"state-{name}"),
        }
        for seed, name in enumerate("abc")
    ]
    original = (file := tmp_path / "b/train/red/secret-1-00.png").read_bytes()

    def change_file(request, message, deliver):
        if (request.action, request.site, request.task.index) == ("evaluate", "b", 0):
            file.unlink() if is_deleted else shutil.copy(tmp_path / "b/train/blue/secret-1-00.png", file)
        return deliver()

    with pytest.raises(FedprojError, match="site 'b': 1 of its images changed") as caught:
        run_app(tmp_path / "run", LocalGrid(nodes, change_file), **settings)
    assert "secret" not in str(caught.value)
    assert "train/red/secret-1-00.png" in capsys.readouterr().out
    file.write_bytes(original)
    for name in ("run", "whole"):
        run_app(tmp_path / name, nodes, **settings)
    assert_identical(load_stored(tmp_path / "run"), load_stored(tmp_path / "whole"))


def test_a_resume_without_the_sites_state_is_refused(interrupted, settings):
    shutil.rmtree(interrupted / "sites")
    with pytest.raises(FedprojError, match=r"cannot resume without .*sites/site-0"):
        run_app(interrupted, **settings)


@pytest.fixture
def parent(small, tmp_path):
    """A finished run on class directories without a test set."""
    data = write_directories(tmp_path / "grown", "ab", 20)
    run_app(tmp_path / "parent", **small | {"dataset": data, "tasks": 1, "rounds": 0}, strategy="moments")
    return tmp_path / "parent"


def test_roles_hold_and_images_count_once_over_several_continuations(parent, tmp_path):
    previous = parent
    for step, (count, sites) in enumerate([(35, 3), (50, 1)]):
        write_directories(tmp_path / "grown", "ab", count)
        results = run_app(out := tmp_path / str(step), sites, continue_from=previous, seed=1 + step)
        assert list_keys(previous, "train") < list_keys(out, "train")
        assert list_keys(previous, "test") <= list_keys(out, "test")
        assert sum(get_counts(out)) == len(list_keys(out, "train"))
        previous = out
    lineage = results["lineage"]
    assert [(entry["out"], len(entry["sites"])) for entry in lineage] == [
        (str(parent), 2),
        (str(tmp_path / "0"), 3),
        (str(out), 1),
    ]
    assert sum(sum(entry["sites"].values()) for entry in lineage) == sum(get_counts(out))
    assert results["seconds"] == lineage[2]["seconds"]
    assert results["parent_seconds"] == pytest.approx(lineage[0]["seconds"] + lineage[1]["seconds"])


def test_a_run_copied_without_sites_learns_a_new_class_as_the_whole_run_does(parent, tmp_path):
    shutil.copytree(parent, tmp_path / "copy", ignore=shutil.ignore_patterns("sites"))
    write_directories(tmp_path / "grown", "c", 20)
    expected, actual = (
        run_app(tmp_path / f"from-{name}", continue_from=tmp_path / name) for name in ("parent", "copy")
    )
    assert_identical(load_stored(tmp_path / "from-parent"), load_stored(tmp_path / "from-copy"))
    assert (actual["confusion"], actual["test_set_changed"]) == (expected["confusion"], False)


def test_a_run_copied_without_sites_never_counts_or_tests_old_images(parent, tmp_path):
    shutil.copytree(parent, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("sites"))
    write_directories(tmp_path / "grown", "abc", 30)
    with pytest.raises(FedprojError, match=r"missing in .*copy/sites.*accept-changes=true"):
        run_app(tmp_path / "more", continue_from=copy)
    run_app(tmp_path / "more", continue_from=copy, accept_changes=True)
    assert get_counts(tmp_path / "more")[:2] == get_counts(parent)
    assert {key[0] for key in list_keys(tmp_path / "more", "test")} == {"c"}


def test_personal_models_cannot_continue_without_their_state(settings, data, tmp_path):
    run_app(tmp_path / "first", **settings | {"strategy": "moments-personal"})
    shutil.rmtree(tmp_path / "first/sites")
    write_images(data, ["yellow"])
    with pytest.raises(FedprojError, match="keeps the personal models there"):
        run_app(tmp_path / "second", continue_from=tmp_path / "first")


def test_a_real_site_that_missed_a_run_counts_its_images_once(settings, tmp_path):
    nodes = [
        {
            "data-dir": str(write_images(tmp_path / name, ["blue", "red"], seed=seed)),
            "state-dir": str(tmp_path / f"state-{name}"),
        }
        for seed, name in enumerate("abc")
    ]
    run_app(tmp_path / "1", nodes, **settings | {"tasks": 1})
    write_images(tmp_path / "a", ["cyan"])
    run_app(tmp_path / "2", nodes[:2], continue_from=tmp_path / "1")
    write_images(tmp_path / "c", ["pink"])
    run_app(tmp_path / "3", nodes, continue_from=tmp_path / "2")
    assert get_counts(tmp_path / "3") == [36, 36, 12, 12]


@pytest.mark.parametrize(
    "method",
    [{"strategy": "moments"}, {"strategy": "moments-personal"}, {"strategy": "tppr", "solved_head": True}],
)
def test_a_rare_class_accumulates_over_continuations(settings, data, tmp_path, method):
    write_images(data, ["yellow"], train=2)
    run_app(tmp_path / "0", **settings | method)
    for step, expected in ((1, 0), (2, 6)):
        write_images(data, ["yellow"], train=2, test=0, seed=step)
        results = run_app(tmp_path / str(step), continue_from=tmp_path / str(step - 1))
        assert get_counts(tmp_path / str(step)) == [12, 12, 12, 12, expected]
    assert (results["class_recall"]["yellow"], results["details"]["small_classes"]) == (100, [])


def test_lowering_the_threshold_admits_a_rare_class(settings, data, tmp_path):
    write_images(data, ["yellow"], train=6)
    run_app(tmp_path / "first", **settings, min_class_images=10)
    run_app(tmp_path / "second", continue_from=tmp_path / "first", min_class_images=5)
    assert [get_counts(tmp_path / name)[-1] for name in ("first", "second")] == [0, 6]


def test_a_run_whose_classes_are_all_too_small_fails(settings, tmp_path):
    with pytest.raises(FedprojError, match="every class has fewer than min-class-images=13"):
        run_app(tmp_path / "run", **settings, min_class_images=13)
    assert read_json(tmp_path / "run/results.json")["status"] == "failed"


def test_a_changed_test_set_is_flagged(settings, data, tmp_path, capsys):
    run_app(tmp_path / "first", **settings)
    write_images(data, ["yellow"])
    assert run_app(tmp_path / "same", continue_from=tmp_path / "first")["test_set_changed"] is False
    write_images(data, ["red"], train=0, test=3, seed=1)
    (data / "test/blue/secret-0-00.png").unlink()
    shutil.move(data / "train/pink/secret-0-00.png", data / "test/pink/was-trained.png")
    results = run_app(tmp_path / "changed", continue_from=tmp_path / "first", with_report=True)
    assert results["test_set_changed"] is True
    assert sum(count for *_, count in results["confusion"]) == 20 + 3 - 1
    for text in (capsys.readouterr().out, (tmp_path / "changed/report.html").read_text(encoding="utf-8")):
        assert "the old classes gained 3 test images and lost 1" in text


def test_a_continuations_records_do_not_grow_with_the_sites(small, tmp_path):
    data, sizes = write_directories(tmp_path / "many", "ab", 150), []
    for sites in (2, 12):
        run_app(
            tmp_path / f"first{sites}",
            sites,
            **small | {"dataset": data, "tasks": 1, "rounds": 0},
            strategy="moments",
            train_per_class=50,
        )
        run_app(
            out := tmp_path / f"second{sites}",
            sites,
            continue_from=tmp_path / f"first{sites}",
            train_per_class=100,
        )
        sizes.append(
            sum(
                path.stat().st_size
                for path in out.glob("sites/*/*.json")
                if path.stem in ("images", "history")
            )
        )
    assert sizes[1] < 1.2 * sizes[0]
