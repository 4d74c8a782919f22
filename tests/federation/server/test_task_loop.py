"""The shared loop: results, faults, resuming and continuing."""

import errno
import os
import shutil
import threading

import pytest
import torch
from conftest import COLOURS, write_images
from corruption import change_head, corrupt_replies
from flwr.app import Error, Message
from inprocess import (
    KilledError,
    LocalGrid,
    assert_identical,
    kill_server_when,
    list_exchanges,
    load_stored,
    run_app,
)

from fedproj.errors import FedprojError
from fedproj.federation.client import Client
from fedproj.federation.protocol import Reply
from fedproj.federation.protocol.messages import encode_reply, read_reply
from fedproj.federation.site import site as site_module
from fedproj.settings import Settings
from fedproj.storage import read_json


def test_sites_of_any_size_train_all_their_images(probe, tmp_path):
    for site, count in (("a", 0), ("b", 1), ("c", 3), ("d", 33)):
        write_images(tmp_path / "data" / site, ["blue"], train=count, seed=count)
    write_images(tmp_path / "data/b", ["red"], train=1)
    grid = LocalGrid(4, record=True)
    results = run_app(
        tmp_path / "out",
        grid,
        **probe | {"dataset": tmp_path / "data", "partition": "folders"},
        batch_size=32,
        min_class_images=1,
    )
    trained = {(r.task.index, r.site): reply.examples for r, *_, reply in list_exchanges(grid, "train")}
    assert [trained[0, site] for site in "abcd"] == [0, 1, 3, 33]
    assert [trained[1, site] for site in "abcd"] == [0, 1, 0, 0]
    assert sum(count for *_, count in results["confusion"]) == 20


def test_a_seeded_share_of_the_sites_trains_and_each_gets_the_parcel_once(small, tmp_path):
    grid = LocalGrid(4, record=True)
    run_app(tmp_path, grid, **small | {"rounds": 4, "tasks": 1}, client_share=0.5)
    messages = list_exchanges(grid, "train")
    rounds = [frozenset(r.site for r, *_ in messages if r.round == number) for number in (1, 2, 3, 4)]
    assert [len(each) for each in rounds] == [2] * 4
    assert len(set(rounds)) > 1
    assert sorted(r.site for r, _, parcel, _ in messages if parcel) == sorted(frozenset().union(*rounds))
    assert len(list_exchanges(grid, "evaluate")) == 4


FAILURES = {
    "NaN": change_head(lambda head: head * torch.nan),
    "has shape": change_head(lambda head: head[:, :5]),
    "no reply": lambda message, reply: None,
    "out of memory": lambda message, reply: Message(Error(2, "out of memory"), reply_to=message),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_site_is_named_and_excluded_from_the_round(probe, tmp_path, cause):
    grid = LocalGrid(3, corrupt_replies(FAILURES[cause]))
    results = run_app(tmp_path, grid, **probe | {"tasks": 1}, timeout=0.1)
    [failure] = results["missing"]
    assert (failure["site"], failure["task"], failure["round"]) == ("site-1", 1, 2)
    assert cause in failure["cause"]
    assert results["final_accuracy"] > 60


def test_too_few_sites_stop_the_run_which_then_resumes(probe, tmp_path):
    with pytest.raises(FedprojError, match=r"task 1, round 2: 1 of 3 sites answered.*'site-1'.*NaN"):
        run_app(
            tmp_path / "broken",
            LocalGrid(3, corrupt_replies(FAILURES["NaN"], ["site-1", "site-2"])),
            **probe,
        )
    assert read_json(tmp_path / "broken/results.json")["status"] == "failed"
    assert run_app(tmp_path / "broken", 3, **probe)["status"] == "completed"
    run_app(tmp_path / "whole", 3, **probe)
    assert_identical(load_stored(tmp_path / "broken"), load_stored(tmp_path / "whole"))


def test_divergence_is_reported_and_the_checkpoint_stays_finite(small, tmp_path):
    with pytest.raises(FedprojError, match=r"task 1, round \d.*site 'site-\d'.*lower lr"):
        run_app(tmp_path, **small, strategy="fedavg", lr=1e30)
    assert all(value.isfinite().all() for value in load_stored(tmp_path).values())


def test_a_full_disk_leaves_the_last_checkpoint_intact(probe, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(request, message, deliver):
        if request.round == 2:
            monkeypatch.setattr(os, "fsync", raise_disk_full)
        return deliver()

    with pytest.raises(FedprojError, match="No space left"):
        run_app(tmp_path / "full", LocalGrid(2, fill_disk), **probe)
    monkeypatch.undo()
    assert not list(tmp_path.rglob("*.partial"))
    run_app(tmp_path / "full", **probe)
    run_app(tmp_path / "whole", **probe)
    assert_identical(load_stored(tmp_path / "full"), load_stored(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("field", "message"), [("code_fingerprint", "other code"), ("backbone_fingerprint", "other backbone")]
)
def test_a_site_that_differs_is_refused_before_training(probe, tmp_path, field, message):
    def change_fingerprint(request, sent, deliver):
        metadata = read_reply(deliver()).metadata
        changed = metadata | ({field: "other"} if metadata["name"] == "site-1" else {})
        return Message(encode_reply(Reply(metadata=changed)), reply_to=sent)

    with pytest.raises(FedprojError, match=f"site 'site-1' .*{message}"):
        run_app(tmp_path / "runs/out", LocalGrid(2, change_fingerprint), **probe)
    results = read_json(tmp_path / "runs/out/results.json")
    assert (results["status"], message in results["error"]) == ("failed", True)
    assert run_app(tmp_path / "runs/out", **probe, seed=1)["status"] == "completed"


@pytest.mark.parametrize(
    "invalid",
    [{"strategy": "../nothing"}, {"lr": float("nan")}, {"dataset": "./nowhere"}, {"image_size": 33}],
)
def test_an_early_failure_is_recorded_but_never_over_another_run(probe, tmp_path, monkeypatch, invalid):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FedprojError) as caught:
        run_app("auto", **probe | invalid)
    [results] = map(read_json, tmp_path.rglob("results.json"))
    assert (results["status"], results["error"]) == ("failed", str(caught.value))
    assert any(tmp_path.glob("runs/*/results.json"))
    finished = run_app(tmp_path / "finished", **probe)
    with pytest.raises(FedprojError):
        run_app(tmp_path / "finished", **probe | invalid)
    assert read_json(tmp_path / "finished/results.json") == finished


@pytest.mark.parametrize("change", ["backbone", "code", "name"])
def test_a_node_that_restarts_with_its_id_is_checked_again(probe, tmp_path, monkeypatch, change):
    def restart(request, message, deliver):
        config = grid.nodes[message.metadata.dst_node_id]
        with monkeypatch.context() as patch:
            if (request.site, request.round) == ("c", 2) and change == "code":
                patch.setattr(site_module, "_get_code_fingerprint", lambda session_id: "other")
            elif (request.site, request.round) == ("c", 2):
                config |= {"name": "d"} if change == "name" else {"backbone-dir": Settings().backbone}
            return deliver()

    nodes = [
        {"data-dir": str(probe["dataset"]), "name": name, "state-dir": str(tmp_path / name)} for name in "abc"
    ]
    grid = LocalGrid(nodes, restart)
    missing = run_app(tmp_path / "run", grid, **probe | {"tasks": 1})["missing"]
    assert [(each["site"], each["action"]) for each in missing] == [("c", "train"), ("c", "evaluate")]
    assert all(change in each["cause"] for each in missing)


def test_a_node_that_goes_offline_with_a_message_is_not_awaited(probe, tmp_path):
    def disconnect(request, message, deliver):
        if (request.site, request.action) != ("site-1", "evaluate"):
            return deliver()
        del grid.nodes[message.metadata.dst_node_id]
        return None

    grid = LocalGrid(3, disconnect)
    assert [each["site"] for each in run_app(tmp_path, grid, **probe | {"tasks": 1})["missing"]] == ["site-1"]


def test_the_wait_for_sites_is_bounded(probe, tmp_path):
    with pytest.raises(FedprojError, match="only 0 of 2 sites connected"):
        run_app(tmp_path, [], **probe, clients=2, connect_timeout=0.1)


def test_finished_different_and_foreign_directories_are_never_overwritten(probe, tmp_path):
    run_app(tmp_path / "finished", **probe)
    with pytest.raises(KilledError):
        run_app(
            tmp_path / "other",
            LocalGrid(2, kill_server_when(lambda request: request.round == 2)),
            **probe,
            seed=1,
        )
    write_images(tmp_path / "photos", ["red"])
    shutil.copytree(tmp_path / "other", tmp_path / "partial", ignore=shutil.ignore_patterns("checkpoint.*"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out, cause in (
        ("finished", "a finished run"),
        ("other", "seed=1 instead of 0"),
        ("photos", "not a run"),
        ("partial", "not a run"),
    ):
        with pytest.raises(FedprojError, match=cause):
            run_app(tmp_path / out, **probe)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_simulation_does_not_resume_with_another_number_of_sites(probe, tmp_path):
    with pytest.raises(KilledError):
        run_app(tmp_path, LocalGrid(2, kill_server_when(lambda request: request.round == 2)), **probe)
    with pytest.raises(FedprojError, match="began with clients=2"):
        run_app(tmp_path, 3, **probe, clients=3)


def test_the_default_directory_is_resumed_or_numbered(probe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KilledError):
        run_app("auto", LocalGrid(2, kill_server_when(lambda request: request.round == 2)), **probe)
    first, second = (run_app("auto", **probe)["settings"]["out"] for _ in range(2))
    assert second == f"{first}-2"
    assert len(list(tmp_path.glob("runs/*"))) == 2


@pytest.mark.parametrize(
    ("strategy", "gain_lr"),
    [
        ("tppr", 0),
        ("pfedpg", 0),
        ("moments", 0),
        ("moments", 0.01),
        ("moments-personal", 0),
        ("moments-personal", 0.01),
    ],
)
def test_continuing_without_the_old_images_equals_one_run(small, tmp_path, strategy, gain_lr):
    (order := tmp_path / "order.txt").write_text("\n".join(names := sorted(COLOURS, reverse=True)))
    settings, data = (
        small | {"class_order": order, "strategy": strategy, "rounds": 1, "gain_lr": gain_lr},
        tmp_path / "data",
    )
    uninterrupted = run_app(tmp_path / "whole", **settings | {"tasks": 3})
    run_app(tmp_path / "first", **settings | {"dataset": write_images(data, names[:4])})
    first = load_stored(tmp_path / "first")
    shutil.rmtree(data / "train")
    write_images(data, names[4:])
    second = run_app(tmp_path / "second", continue_from=tmp_path / "first")
    assert second["accuracy_matrix"] == uninterrupted["accuracy_matrix"]
    assert_identical(load_stored(tmp_path / "second"), load_stored(tmp_path / "whole"))
    assert_identical(first, load_stored(tmp_path / "first"))
    for model in tmp_path.glob("whole/sites/*/model.safetensors"):
        assert_identical(
            load_stored(model.parent, "model"),
            load_stored(tmp_path / "second/sites" / model.parent.name, "model"),
        )


@pytest.mark.parametrize("strategy", ["moments", "fedvpt-deep"])
def test_new_images_of_old_classes_are_counted_once_or_ignored(small, tmp_path, capsys, strategy):
    data = write_images(tmp_path / "data", ["blue", "pink", "red"])
    run_app(tmp_path / "first", **small | {"dataset": data, "tasks": 1}, strategy=strategy)
    write_images(data, ["blue"], train=6, test=0, seed=1)
    write_images(data, ["yellow"])
    (data / "train/red/secret-0-00.png").rename(data / "train/red/moved.png")
    results = run_app(tmp_path / "second", continue_from=tmp_path / "first")
    assert results["tasks"] == [["blue", "pink", "red"], ["yellow"]]
    assert results["class_recall"]["yellow"] == 100
    if strategy == "moments":
        assert load_stored(tmp_path / "second")["memory.moments.counts"].tolist() == [18, 12, 12, 12]
    else:
        assert "cannot use the 6 new images of old classes" in capsys.readouterr().out


def test_real_sites_give_the_simulations_model(small, tmp_path):
    for seed, site in enumerate("ab"):
        write_images(tmp_path / "data" / site, seed=seed)
    run_app(tmp_path / "simulated", **small | {"dataset": tmp_path / "data", "partition": "folders"})
    nodes = [{"data-dir": str(tmp_path / "data" / s), "state-dir": str(tmp_path / s)} for s in "ba"]
    run_app(tmp_path / "real", nodes, **small | {"dataset": "digits"})
    assert_identical(load_stored(tmp_path / "simulated"), load_stored(tmp_path / "real"))
    assert not (tmp_path / "real/sites").exists()


def test_a_run_killed_before_its_first_checkpoint_leaves_no_site_state(probe, tmp_path):
    run_app(tmp_path / "first", **probe, train_per_class=6)
    for name in ("checkpoint.safetensors", "model.safetensors", "results.json"):
        (tmp_path / "first" / name).unlink()
    (tmp_path / "first/.fedproj-lock").touch()
    assert sum(site["train_images"] for site in run_app(tmp_path / "first", **probe)["sites"].values()) == 72


def test_an_exception_in_every_client_is_reported_in_one_line(probe, tmp_path, monkeypatch):
    monkeypatch.setattr(Client, "loss", lambda *arguments: 1 / 0)
    with pytest.raises(
        FedprojError, match=r"0 of 2 .* ZeroDivisionError in test_task_loop.py:\d+: division by zero$"
    ):
        run_app(tmp_path, **probe)
    assert read_json(tmp_path / "results.json")["status"] == "failed"


def test_a_site_that_restarts_as_a_new_node_is_waited_for_and_keeps_its_state(small, tmp_path):
    def restart(request, message, deliver):
        reply = deliver()
        if (request.action, request.site, request.task.index) == ("evaluate", "site-1", 0):
            config = grid.nodes.pop(message.metadata.dst_node_id)
            threading.Timer(0.5, grid.nodes.__setitem__, (99, config)).start()
        return reply

    grid = LocalGrid(2, restart)
    assert run_app(tmp_path / "restarted", grid, **small, strategy="moments-personal")["missing"] == []
    run_app(tmp_path / "whole", **small, strategy="moments-personal")
    assert_identical(
        *(load_stored(tmp_path / out / "sites/site-1", "model") for out in ("restarted", "whole"))
    )
