"""What every registered strategy must do."""

import pytest
import torch
from commands import ROOT
from inprocess import KilledError, LocalGrid, assert_identical, kill_server_when, list_exchanges, run_app
from masks import is_uniform

from fedproj.federation.protocol.messages import get_arrays, read_reply
from fedproj.model.saved import Classifier
from fedproj.plugins import list_plugins
from fedproj.privacy import masking
from fedproj.storage import read_json
from fedproj.tensors import get_part, load_tensors

STRATEGIES = list_plugins([ROOT / "strategies"])
SHARES_BACKBONE = {"fedavg", "per-fedavg", "fedrep", "fedrod", "fedbabu", "lander", "target"}
TUNES_INPUT_PROMPTS = {"fedvpt", "local-vpt", "pfedpg"}
FINE_TUNES_ON_THE_LAST_TASK = {"fedbabu", "per-fedavg"}
HAS_PERSONAL_HEAD = {"pfedpg", "fedrep", "fedbabu", "local-vpt", "local-full"}


@pytest.fixture(scope="module", params=STRATEGIES)
def settings(request, small, pretrained):
    """Prompts at the first layer can steer only a pretrained backbone."""
    return (pretrained if request.param in TUNES_INPUT_PROMPTS else small) | {
        "strategy": request.param,
        "rounds": 3,
    }


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    out, grid = tmp_path_factory.mktemp(settings["strategy"]), LocalGrid(2, record=True)
    yield settings["strategy"], out, grid, run_app(out, grid, **settings)
    grid.traffic.clear()


def list_model_files(out):
    return {str(path.relative_to(out)): path for path in sorted(out.rglob("model.safetensors"))}


def test_one_task_is_learnt(settings, tmp_path):
    results = run_app(tmp_path, **settings | {"tasks": 1})
    assert results["final_accuracy"] >= 60  # chance is 17
    assert results["forgetting"] is None


def test_both_tasks_exceed_chance_accuracy(finished):
    results = finished[3]
    [[first], [retained, second]] = results["accuracy_matrix"]
    assert results["status"] == "completed"
    assert min(first, second) >= 60  # chance is 33 and 17
    if finished[0] not in FINE_TUNES_ON_THE_LAST_TASK:
        assert retained >= 30  # total forgetting gives 0
    assert sum(count for *_, count in results["confusion"]) == 24


def test_a_killed_and_resumed_run_repeats_exactly(finished, settings, tmp_path):
    _, out, _, results = finished
    kill_server = kill_server_when(lambda request: (request.task.index, request.round) == (1, 2))
    with pytest.raises(KilledError):
        run_app(tmp_path, LocalGrid(2, kill_server), **settings)
    again = run_app(tmp_path, **settings)
    for key in ("accuracy_matrix", "confusion", "loss", "sites", "upload_bytes", "download_bytes"):
        assert again[key] == results[key]
    assert list_model_files(tmp_path).keys() == list_model_files(out).keys()
    for file in list_model_files(out):
        assert_identical(load_tensors(out / file)[0], load_tensors(tmp_path / file)[0])


def test_no_message_holds_frozen_or_personal_tensors(finished):
    name, out, grid, _ = finished
    personal = [
        value
        for pattern in ("personal@*", "residuals@*")
        for path in out.rglob(pattern)
        for value in load_tensors(path)[0].values()
    ]
    for _, message, answer in grid.traffic:
        sent = get_arrays(message)
        reply = read_reply(answer)
        parts = {get_part(key) for key in (*sent, *reply.tensors)}
        assert "backbone" not in parts or name in SHARES_BACKBONE
        assert "head" not in parts or name not in HAS_PERSONAL_HEAD
        assert not parts & {"own_head", "sample", "labels"}
        assert "secret" not in str(reply.metadata)
        for value in reply.tensors.values():
            assert value.dtype != torch.uint8
            assert not any(value.shape == own.shape and value.equal(own) for own in personal)
    assert list_exchanges(grid, "train")


def test_no_reply_holds_a_clear_value_unless_the_results_say_so(finished):
    name, _, grid, results = finished
    needs_updates = name == "pfedpg"
    assert results["privacy"]["secure_aggregation"] != needs_updates
    assert results["privacy"]["clear_update_reason"] == ("pfedpg needs them" if needs_updates else None)
    seeds = {
        (each.request.site, each.request.sum_terms.nonce): each.reply.metadata["seed"]
        for each in list_exchanges(grid, "unmask")
    }
    for request, _, message in grid.traffic:
        reply = read_reply(message)
        if request.action in ("handshake", "parcel", "unmask"):
            assert not reply.tensors
        elif not (needs_updates and request.action == "train"):
            assert (reply.loss, reply.metadata.keys() - {"sealed", "correct"}) == (0, set())
            if request.action != "train":  # even without the self mask, which the server learns
                masking.add_mask(
                    reply.tensors, bytes.fromhex(seeds[request.site, request.sum_terms.nonce]), -1
                )
            assert is_uniform(reply.tensors)


def test_the_saved_models_give_the_reported_accuracy(finished, swatches):
    _, out, _, results = finished
    for site, score in results["sites"].items():
        own = out / "sites" / site / "model.safetensors"
        model = Classifier(own if own.exists() else out / "model.safetensors")
        test = read_json(own.parent / "images.json")["test"]
        predictions = [model(model.preprocess(swatches / key)[None]).argmax() for key, _ in test]
        hits = [
            model.classes[predicted] == label for predicted, (_, label) in zip(predictions, test, strict=True)
        ]
        assert 100 * sum(hits) / len(hits) == pytest.approx(score["accuracy"])
