"""What makes each method that method."""

import pytest
import torch
import torch.nn.functional as F
from conftest import COLOURS, write_images
from inprocess import (
    CLEAR_UPDATES,
    KilledError,
    LocalGrid,
    assert_identical,
    kill_server_when,
    list_exchanges,
    load_stored,
    run_app,
)

from clients.fedrep import FedRepClient
from clients.fedrod import FedRoDClient
from clients.lander import LanderClient
from clients.per_fedavg import PerFedAvgClient
from fedproj.errors import FedprojError
from fedproj.federation.client import Client
from fedproj.methods import losses
from fedproj.methods.prompt_generation import create_generator_weights, generate_prompts
from fedproj.methods.synthesis import Synthesizer
from fedproj.tensors import get_part, load_tensors, strip_prefix

QKV = "backbone.vit.blocks.0.attn.qkv.weight"


@pytest.fixture
def record_training(small, tmp_path):
    """Run on two sites of unequal size, and return each training message."""

    def record_training(strategy, **settings):
        grid = LocalGrid(2, record=True)
        base = small | CLEAR_UPDATES | {"tasks": 1, "partition": "dirichlet", "precision": "fp32"}
        run_app(tmp_path / "out", grid, **base | settings, strategy=strategy)
        return sorted(list_exchanges(grid, "train"), key=lambda e: (e[0].step, e[0].site))

    return record_training


@pytest.fixture
def spy(monkeypatch):
    """Record (self, arguments, result) for each call of a method."""

    def spy(kind, name, check=lambda *call: call):
        calls, original = [], getattr(kind, name)

        def method(self, *arguments):
            result = original(self, *arguments)
            calls.append(check(self, arguments, result))
            return result

        monkeypatch.setattr(kind, name, method)
        return calls

    return spy


def load_site_model(tmp_path, site):
    return load_stored(tmp_path / "out" / "sites" / site, "model")


@pytest.mark.parametrize(
    ("strategy", "settings", "shapes"),
    [
        ("fedvpt", {"head": "personal"}, {"input_prompts": (10, 48)}),
        ("fedvpt-deep", {"head": "personal", "prompts": 1}, {"prompts": (3, 1, 48)}),
        ("linear-probe", {}, {"head.weight": (6, 48)}),
        ("local-vpt", {}, {}),
        ("local-full", {}, {}),
    ],
)
def test_messages_hold_exactly_the_shared_tensors(record_training, strategy, settings, shapes):
    for _, sent, _, reply in record_training(strategy, **settings):
        assert reply.examples
        for tensors in (sent, reply.tensors):
            assert {name: value.shape for name, value in tensors.items()} == shapes


@pytest.mark.parametrize(("strategy", "name"), [("local-vpt", "input_prompts"), ("local-full", QKV)])
def test_a_local_model_is_independent_of_the_other_sites(small, tmp_path, strategy, name):
    for number in (0, 1):
        data = tmp_path / f"data{number}"
        write_images(data / "a")
        write_images(data / "b", seed=1 + number)
        run_app(
            tmp_path / str(number),
            **small | {"dataset": data, "partition": "folders", "tasks": 1},
            strategy=strategy,
        )
    assert_identical(*(load_stored(tmp_path / run / "sites/a", "model") for run in "01"))
    assert not torch.equal(*(load_stored(tmp_path / run / "sites/b", "model")[name] for run in "01"))


@pytest.mark.parametrize(
    ("strategy", "is_weighted"), [("fedavg", True), ("lander", False), ("target", False)]
)
def test_every_weight_is_trained_and_averaged(record_training, tmp_path, strategy, is_weighted):
    (_, sent, _, first), (*_, second) = record_training(strategy)[2:]
    assert first.examples != second.examples
    assert all(not value.equal(sent[name]) for name, value in first.tensors.items() if "weight" in name)
    share = first.examples / (first.examples + second.examples) if is_weighted else 0.5
    expected = share * first.tensors[QKV] + (1 - share) * second.tensors[QKV]
    torch.testing.assert_close(load_stored(tmp_path / "out", "model")[QKV], expected, atol=1e-7, rtol=1e-6)


def test_per_fedavg_takes_its_gradient_after_an_inner_step(record_training, spy, tmp_path):
    def check(client, arguments, loss):
        weights, (images, labels) = arguments
        half, names = (len(labels) + 1) // 2, list(weights)

        def compute_gradients(at, rows):
            at = {name: value.detach().requires_grad_() for name, value in at.items()}
            scores = client.backbone.extract_features(at, images[rows]) @ at["head.weight"].T
            return torch.autograd.grad(F.cross_entropy(scores, labels[rows]), list(at.values()))

        inner = {
            n: weights[n] - 0.001 * g
            for n, g in zip(names, compute_gradients(weights, slice(half)), strict=True)
        }
        expected = compute_gradients(inner, slice(-half, None))[names.index(QKV)]
        actual = torch.autograd.grad(loss, weights[QKV], retain_graph=True)[0]
        return float((actual - expected).norm() / expected.norm())

    errors = spy(PerFedAvgClient, "loss", check)
    record_training("per-fedavg", head_lr=0, rounds=1)
    assert errors
    assert max(errors) < 1e-3
    assert not load_site_model(tmp_path, "site-0")[QKV].equal(load_stored(tmp_path / "out", "model")[QKV])


def test_fedrep_fits_the_head_and_then_the_body(record_training, spy):
    def list_changed_parts(client, arguments, result):
        return {get_part(name) for name, value in result[0].items() if not value.equal(arguments[0][name])}

    phases = spy(FedRepClient, "fit", list_changed_parts)
    assert {get_part(name) for name in record_training("fedrep")[0][3].tensors} == {"backbone"}
    assert phases == [{"head"}, {"backbone"}] * 4


def test_fedrod_balances_the_generic_loss_and_keeps_the_personal_one_out_of_it(
    record_training, spy, tmp_path
):
    def check(client, arguments, loss):
        weights, (images, labels) = arguments
        features = client.backbone.extract_features(weights, images)
        generic = features @ weights["head.weight"].T
        odds = generic.exp() * torch.bincount(client.images.labels, minlength=6)
        balanced = -(odds[range(len(labels)), labels] / odds.sum(1)).log().mean()
        personal = F.cross_entropy(generic + features @ weights["own_head.weight"].T, labels)
        torch.testing.assert_close(loss, balanced + personal, atol=1e-4, rtol=1e-4)
        actual, expected = (
            torch.autograd.grad(x, weights[QKV], retain_graph=True)[0] for x in (loss, balanced)
        )
        assert (actual - expected).norm() <= 1e-2 * expected.norm()

    calls = spy(FedRoDClient, "loss", check)
    record_training("fedrod", rounds=1, head_lr=1)
    own = load_tensors(next(tmp_path.glob("out/sites/site-0/state/personal@*")))[0]["own_head.weight"]
    assert calls
    assert load_site_model(tmp_path, "site-0")["head.weight"].equal(
        load_stored(tmp_path / "out", "model")["head.weight"] + own
    )


def test_fedbabu_trains_under_one_fixed_head_and_fine_tunes_it_at_the_end(record_training, spy, tmp_path):
    heads = spy(Client, "update", lambda client, arguments, result: result[0]["head.weight"])
    record_training("fedbabu")
    assert len(heads) == 4
    assert all(head.equal(heads[0]) and head.any() for head in heads)
    assert not load_site_model(tmp_path, "site-0")["head.weight"].equal(heads[0])


@pytest.mark.parametrize("strategy", ["lander", "target"])
def test_replay_on_a_resnet_from_scratch_matches_its_batch_statistics(record_training, spy, strategy):
    def compute_statistics_term(synthesizer, arguments, total):
        pixels, labels = arguments
        with torch.no_grad():
            teacher = synthesizer._teacher
            outputs = losses.Outputs.from_features(
                teacher, synthesizer._backbone.extract_features(teacher, pixels)
            )
            return float(total - 0.5 * F.cross_entropy(outputs.logits, labels))

    terms, weights = (
        spy(Synthesizer, "compute_objective", compute_statistics_term),
        spy(LanderClient, "get_loss_weights"),
    )
    messages = record_training(
        strategy, backbone="resnet18-scratch", image_size=16, tasks=2, rounds=1, student_steps=0
    )
    _, sent, parcel, _ = messages[-1]
    assert sent["backbone.conv1.weight"].shape == (64, 3, 3, 3)
    assert sent["backbone.bn1.running_mean"].any()
    assert min(terms) > 10  # the bounding loss alone stays below 2
    if strategy == "lander":
        assert parcel.keys() == {"anchors", "images", "logits", "mapped"}
        # Six seen classes, three old: kappa = 2 and delta = sqrt(1/2).
        assert weights[0][2] == pytest.approx((1.5 * 2**0.5 * 0.2, 2**0.5 * 0.4))
    else:
        assert parcel.keys() == {"images", "logits"}
        assert weights[0][2] == (1, 25 / 2**2)


def test_random_weights_are_never_used_frozen(record_training):
    with pytest.raises(FedprojError, match="has random weights"):
        record_training("linear-probe", backbone="resnet18-scratch")


def test_pgp_grows_its_space_from_real_tokens_and_stays_out_of_it(record_training, tmp_path):
    messages = record_training("pgp", tasks=3, optimizer="sgd", lr=20, partition="iid")
    second, third = (next(m[2] for m in messages if m[0].task.index == t) for t in (1, 2))
    assert third.keys() == {"basis"}
    assert third["basis"][..., : second["basis"].shape[-1]].equal(second["basis"])
    start = next(m[1]["prompts"] for m in messages if m[0].task.index == 2)
    change = load_stored(tmp_path / "out", "model")["prompts"] - start
    assert (change @ third["basis"]).norm() < 1e-3 * change.norm()


def test_pfedpgs_update_is_autograds_and_moves_toward_the_trained_prompts(small, tmp_path):
    settings = small | {"strategy": "pfedpg", "tasks": 1, "partition": "disjoint"}
    with pytest.raises(KilledError):
        run_app(tmp_path, LocalGrid(2, kill_server_when(lambda request: request.round == 2)), **settings)
    before, grid = strip_prefix("model", load_stored(tmp_path)), LocalGrid(2, record=True)
    rate = run_app(tmp_path, grid, **settings)["settings"]["server-lr"]
    after = strip_prefix("model", load_stored(tmp_path))

    def generate_reference(model, site):
        basis, query, key, value, output = (
            model[f"generator.{n}"] for n in ("basis", "query", "key", "value", "output")
        )
        scores = (model[f"descriptor.{site}"] @ query) @ (basis @ key).T / 512**0.5
        return basis + scores.softmax(1) @ (basis @ value) @ output

    leaves, loss = {name: value.double().requires_grad_() for name, value in before.items()}, 0
    gaps = []
    for request, sent, _, reply in list_exchanges(grid, "train"):
        sent, trained = sent["input_prompts"], reply.tensors["input_prompts"]
        torch.testing.assert_close(generate_reference(before, request.site), sent)
        loss += (generate_reference(leaves, request.site) * (sent - trained)).sum()
        gaps.append(
            [(each - trained).square().sum() for each in (sent, generate_reference(after, request.site))]
        )
    loss.backward()
    for name, leaf in leaves.items():
        torch.testing.assert_close(after[name], (leaf - rate * leaf.grad).float(), atol=3e-7, rtol=1e-6)
    assert not after["generator.output"].equal(before["generator.output"])
    was, now = torch.tensor(gaps).sum(0)
    assert now < was


@pytest.mark.parametrize("kind", ["attention", "mlp", "adain", "basis"])
def test_only_the_basis_ablation_gives_all_sites_the_same_prompts(record_training, kind):
    first, second = (
        sent["input_prompts"]
        for _, sent, *_ in record_training("pfedpg", prompt_generator=kind, prompts=3)[2:]
    )
    assert first.shape == (3, 48)
    assert first.equal(second) == (kind == "basis")
    basis = torch.randn(3, 192)
    start = generate_prompts(
        kind, create_generator_weights(kind, basis, torch.Generator()), torch.randn(3, 192)
    )
    assert (start - basis).norm() < 0.05 * basis.norm()


def test_pfedpg_sends_7680_numbers_each_way_with_vit_b(record_training):
    for _, sent, _, reply in record_training(
        "pfedpg",
        backbone="vit_base_patch16_224.augreg_in21k",
        rounds=1,
        train_per_class=2,
        min_class_images=1,
    ):
        assert [sum(v.numel() for v in t.values()) for t in (sent, reply.tensors)] == [7680, 7680]


@pytest.mark.parametrize("strategy", ["pfedpg", "moments-personal"])
def test_a_site_that_joins_later_gets_a_personal_model(pretrained, tmp_path, strategy):
    data = tmp_path / "data"
    settings = pretrained | {"dataset": data, "partition": "folders", "strategy": strategy}
    for seed, site in enumerate("ab"):
        write_images(data / site, seed=seed)
    run_app(tmp_path / "first", **settings)
    write_images(data / "late", list(COLOURS)[1:5], seed=5)
    results = run_app(tmp_path / "second", 3, continue_from=tmp_path / "first")
    assert results["sites"]["late"]["accuracy"] > 90
    assert (tmp_path / "second/sites/late/model.safetensors").exists()
    if strategy == "pfedpg":
        assert "model.descriptor.late" in load_stored(tmp_path / "second")
        assert_identical(*(load_stored(tmp_path / run / "sites/a", "model") for run in ("first", "second")))
