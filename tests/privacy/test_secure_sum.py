"""What the server can see of a sum, with and without sites that drop out."""

import pytest
import torch
from conftest import write_images
from flwr.app import Error, Message
from hypothesis import given
from hypothesis import strategies as st
from inprocess import CLEAR_UPDATES, LocalGrid, assert_identical, list_exchanges, load_stored, run_app
from masks import is_uniform
from properties import seeded, seeds

from fedproj.errors import FedprojError
from fedproj.federation.protocol.messages import attach_request, read_reply
from fedproj.privacy import masking
from fedproj.storage import read_json, write_json


@pytest.fixture
def frozen(small):
    return small | {"strategy": "moments", "rounds": 0, "tasks": 1}


@seeded
@given(seeds, st.integers(2, 22))
def test_masks_cancel_exactly(seed, count):
    torch.manual_seed(seed)
    sites = [f"site-{i}" for i in range(count)]
    private = {site: masking.create_secret() for site in sites}
    values, total = torch.randn(count, 5).double() * 1e6, {"x": torch.zeros(5, dtype=torch.long)}
    for site, value in zip(sites, values, strict=True):
        peers = {
            peer: masking.derive_public_key(private[peer]) for peer in masking.list_neighbours(sites, site)
        }
        own = masking.create_secret()
        masked = masking.Masker(site, private[site], peers, "nonce").mask_tensors({"x": value}, count, own)
        masking.add_mask(masked, own, -1)
        assert is_uniform(masked)
        total["x"] += masked["x"]
    assert total["x"].equal((values * 2**24).round().long().sum(0))


@pytest.mark.parametrize("value", [2.0**37, -(2.0**37), torch.nan, torch.inf])
def test_a_value_out_of_range_is_an_error(value):
    with pytest.raises(FedprojError, match="'gram' is not a number or is beyond the limit"):
        masking.encode_fixed_point({"gram": torch.tensor([1.0, value])}, site_count=2)


def test_masks_do_not_follow_the_seed(frozen, tmp_path):
    grids = [LocalGrid(2, record=True), LocalGrid(2, record=True)]
    for number, grid in enumerate(grids):
        run_app(tmp_path / str(number), grid, **frozen)
    first, second = (list_exchanges(grid, "sum_moments")[0][3].tensors["gram"] for grid in grids)
    assert (first != second).all()
    assert_identical(load_stored(tmp_path / "0"), load_stored(tmp_path / "1"))


def test_sums_cannot_be_asked_for_in_the_clear(frozen, tmp_path):
    def strip(request, message, deliver):
        if request.action == "survey_task":
            bare = request.model_copy(update={"sum_terms": None})
            message.content = attach_request(message.content, bare)
        return deliver()

    with pytest.raises(FedprojError, match="only answered within a secure sum"):
        run_app(tmp_path, LocalGrid(2, strip), **frozen)


def drop_reply(site, action, late):
    """Let a site act on a request, but hold its reply back until the server has given up."""

    def intercept(request, message, deliver):
        reply = deliver()
        if (request.site, request.action) != (site, action):
            return reply
        late.append((request, reply))
        return None

    return intercept


def test_a_site_that_drops_before_unmasking_is_left_out_and_its_late_reply_stays_masked(frozen, tmp_path):
    late = []
    grid = LocalGrid(3, drop_reply("site-1", "sum_moments", late), record=True)
    results = run_app(tmp_path, grid, **frozen, timeout=0.1)
    assert load_stored(tmp_path)["memory.moments.counts"].tolist() == [8] * 6
    assert [(each["site"], each["action"]) for each in results["missing"]] == [("site-1", "sum_moments")]
    assert results["final_accuracy"] == 100

    abandoned = late[0][0].sum_terms.nonce
    assert all(r.sum_terms.nonce != abandoned for r, *_ in grid.traffic if r.action == "unmask")
    on_time = [m for r, _, m in grid.traffic if m and r.sum_terms and r.sum_terms.nonce == abandoned]
    total = sum(read_reply(each).tensors["gram"] for each in [*on_time, late[0][1]])
    assert len(on_time) == 2
    assert is_uniform({"gram": total})  # the pair masks have cancelled, the self masks have not


@pytest.mark.parametrize("sites", [2, 4])
def test_a_site_that_drops_during_unmasking_is_still_in_the_sum(frozen, tmp_path, sites):
    run_app(tmp_path / "whole", sites, **frozen)
    run_app(
        tmp_path / "dropped",
        LocalGrid(sites, drop_reply("site-1", "unmask", [])),
        **frozen,
        timeout=0.1,
    )
    assert_identical(load_stored(tmp_path / "whole"), load_stored(tmp_path / "dropped"))


def test_the_last_site_of_several_is_never_summed_alone(frozen, tmp_path):
    grid = LocalGrid(2, drop_reply("site-1", "sum_moments", []), record=True)
    with pytest.raises(FedprojError, match="a secure sum needs 2 sites"):
        run_app(tmp_path, grid, **frozen, timeout=0.1, min_clients=1)
    assert all(r.sum_terms.site_count == 2 for r, *_ in grid.traffic if r.sum_terms)


@pytest.mark.parametrize("strategy", ["fedvpt-deep", "lander"])
def test_the_masked_mean_equals_the_clear_one(small, tmp_path, strategy):
    settings = small | {"strategy": strategy, "tasks": 1, "rounds": 1, "partition": "dirichlet"}
    masked, clear = (
        run_app(tmp_path / "masked", 3, **settings),
        run_app(tmp_path / "clear", 3, **settings | CLEAR_UPDATES),
    )
    torch.testing.assert_close(
        load_stored(tmp_path / "masked"), load_stored(tmp_path / "clear"), atol=1e-6, rtol=1e-6
    )
    assert (masked["confusion"], masked["sites"]) == (clear["confusion"], clear["sites"])
    assert masked["loss"][0] == pytest.approx(clear["loss"][0])
    assert [each["privacy"]["secure_aggregation"] for each in (masked, clear)] == [True, False]


def test_beyond_the_dense_limit_only_the_predicted_classes_of_errors_are_lost(probe, tmp_path, monkeypatch):
    expected = run_app(tmp_path / "dense", **probe | {"rounds": 0})
    monkeypatch.setattr("fedproj.federation.protocol.confusion.MAX_DENSE_CLASSES", 2)
    actual = run_app(tmp_path / "sparse", **probe | {"rounds": 0}, with_report=True)
    assert (actual["class_recall"], actual["accuracy_matrix"]) == (
        expected["class_recall"],
        expected["accuracy_matrix"],
    )
    assert actual["confusion"][:2] == [[0, 0, 4], [1, -1, 4]]


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_repeated_round_is_reweighted_only_if_a_late_reply_could_complete_the_first(
    small, tmp_path, is_silent
):
    def fail(request, message, deliver):
        if (request.site, request.action) != ("site-1", "train"):
            return deliver()
        return None if is_silent else Message(Error(2, "failed"), reply_to=message)

    settings = small | {"strategy": "fedrod", "tasks": 1, "rounds": 1, "timeout": 0.1}
    for name, protection in (("masked", {}), ("clear", CLEAR_UPDATES)):
        assert len(run_app(tmp_path / name, LocalGrid(3, fail), **settings | protection)["missing"]) == 1
    masked, clear = (load_stored(tmp_path / name)["model.head.weight"] for name in ("masked", "clear"))
    assert torch.allclose(masked, clear, atol=1e-6) != is_silent
    personal = [
        load_stored(file.parent, file.stem) for file in tmp_path.glob("*/sites/site-0/state/personal@*")
    ]
    assert_identical(*personal)  # the repeated round did not train the personal head twice


def test_neighbours_are_drawn_anew_for_each_sum(probe, tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "NEIGHBOURS_EACH_SIDE", 1)
    run_app(tmp_path, grid := LocalGrid(6, record=True), **probe | {"rounds": 4})
    peers = {
        (*request.sum_terms.peers,)
        for request, *_ in grid.traffic
        if request.sum_terms and request.site == "site-0"
    }
    assert len(peers) > 2 == max(map(len, peers))


@pytest.fixture
def nodes(tmp_path):
    return [
        {
            "data-dir": str(write_images(tmp_path / name, seed=seed)),
            "state-dir": str(tmp_path / f"state-{name}"),
        }
        for seed, name in enumerate("abc")
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda peers: {}, "needs 1 other sites in a secure sum, and was given 0"),
        (
            lambda peers: {peer: key | {"public_key": "09" * 32} for peer, key in peers.items()},
            "is not signed",
        ),
        (lambda peers: dict(zip(peers, [*peers.values()][::-1], strict=True)), "has another identity than"),
    ],
)
def test_a_site_refuses_missing_or_replaced_peers(probe, tmp_path, nodes, change, message):
    def replace_peers(request, sent, deliver):
        if request.action == "train":
            terms = request.sum_terms.model_copy(update={"peers": change(request.sum_terms.peers)})
            sent.content = attach_request(sent.content, request.model_copy(update={"sum_terms": terms}))
        return deliver()

    with pytest.raises(FedprojError, match=message):
        run_app(tmp_path / "run", LocalGrid(nodes, replace_peers), **probe)


def test_a_site_can_demand_more_peers_and_known_identities(probe, tmp_path, nodes):
    nodes[0] |= {"min-peers": 2, "trust-new-peers": False}
    with pytest.raises(FedprojError, match="a secure sum needs 3 sites"):
        run_app(tmp_path / "run", nodes, **probe)
    identities = read_json(tmp_path / "state-b/identity.json") | read_json(tmp_path / "state-c/identity.json")
    write_json(tmp_path / "state-a/peers.json", identities)
    assert (
        run_app(tmp_path / "run", grid := LocalGrid(nodes, record=True), **probe, client_share=0.1)["missing"]
        == []
    )
    assert {each.request.sum_terms.site_count for each in list_exchanges(grid, "train")} == {3}
    assert (tmp_path / "state-a/secret.json").stat().st_mode & 0o077 == 0
