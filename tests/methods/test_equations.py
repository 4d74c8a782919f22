"""TPPR's equations, each against a value derived here."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded, seeds

from fedproj.methods import losses
from fedproj.methods.generator import ImageGenerator, NoisyLayer
from fedproj.methods.losses import Outputs
from fedproj.methods.projection import compute_protected_basis, compute_token_moments, project_change
from fedproj.methods.synthesis import SynthesisConfig, Synthesizer
from fedproj.settings import Settings
from fedproj.training import damping
from fedproj.training.losses import compute_task_cross_entropy

tensor = torch.tensor


def compute_kl(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


def test_eq_2_is_a_hinge_for_each_sample():
    mapped, anchors = tensor([[1.0, 3.0], [0.1, 0.1]]), torch.zeros(2, 2)
    # Mean squares are 5 and 0.01; only the first passes r.
    assert losses.compute_bounding_loss(mapped, anchors, 0.5) == pytest.approx((4.5 + 0) / 2)


def test_eq_3_ignores_old_logits_unless_the_task_has_one_class():
    scores = tensor([[math.log(4), 0.0, math.log(3)]])
    assert compute_task_cross_entropy(scores, tensor([2]), first_class=1) == pytest.approx(-math.log(3 / 4))
    assert compute_task_cross_entropy(scores, tensor([2]), first_class=2) == pytest.approx(-math.log(3 / 8))


def test_eq_4_and_9_add_kl_on_the_old_logits_to_mse():
    student = Outputs(tensor([[0.0, 0.0, 9.0]]), tensor([[1.0, 2.0]]))
    teacher = Outputs(tensor([[2 * math.log(3), 0.0]]), tensor([[0.0, 0.0]]))
    expected = 4 * compute_kl([0.75, 0.25], [0.5, 0.5]) + (1 + 4) / 2
    assert losses.compute_distillation_loss(student, teacher, 2) == pytest.approx(expected)


def test_eq_6():
    # kappa = log2(6 / 2 + 1) = 2 and delta = sqrt(54 / 6) = 3.
    assert losses.compute_adaptive_weights(54, 6, 0.2, 0.4) == pytest.approx((1.5 / 3 * 0.2, 2 * 3 * 0.4))


def test_eq_7_standardises_the_generators_output():
    torch.manual_seed(0)
    anchors = torch.randn(12, 512)
    layer, generator = NoisyLayer(anchors), ImageGenerator(8, 4, [0.0] * 3, [1.0] * 3)
    normal = (anchors - anchors.mean(0)) / (anchors.var(0, correction=0) + 1e-5).sqrt()
    codes = torch.cat([normal[:10] @ layer.maps[0], normal[10:] @ layer.maps[1]])
    torch.testing.assert_close(layer(), codes, atol=1e-3, rtol=1e-4)
    raw = generator(codes)
    assert raw.shape == (12, 3, 8, 8)
    assert 0 < raw.min() < raw.max() < 1
    generator.mu.data.fill_(0.5)
    generator.sigma.data.fill_(0.2)
    torch.testing.assert_close(generator(codes), (raw - 0.5) / 0.2)


def test_eq_8():
    assert losses.compute_label_loss(tensor([[10 * math.log(3), 0.0]]), tensor([1]), 10) == pytest.approx(
        10 * math.log(4)
    )


def test_eq_10_counts_only_disagreement():
    teacher, student = tensor([[3.0, 1.0], [3.0, 1.0]]).log(), tensor([[1.0, 4.0], [9.0, 1.0]]).log()
    assert losses.compute_adversarial_loss(student, teacher) == pytest.approx(
        -compute_kl([0.75, 0.25], [0.2, 0.8]) / 2
    )
    reversed_mask = losses.compute_adversarial_loss(student, teacher, where_agreed=True)
    assert reversed_mask == pytest.approx(-compute_kl([0.75, 0.25], [0.9, 0.1]) / 2, rel=1e-4)


def create_weights(seed):
    torch.manual_seed(seed)
    return {
        "prompts": torch.randn(12, 2, 192),
        "head.weight": torch.randn(3, 192) / 50,
        "mapper.weight": torch.randn(512, 192) / 100,
        "mapper.bias": torch.zeros(512),
    }


def test_eq_11_and_12_with_a_student_that_learns_and_a_mu_and_sigma_that_move(backbone):
    table = {
        "synthesis-steps": 8,
        "synthesis-batch": 3,
        "synthesis-temperature": 1,
        "synthetic-size": 16,
    }
    teacher, student, anchors = create_weights(0), create_weights(1), torch.randn(3, 512)
    generator = torch.Generator().manual_seed(0)
    synthesizer = Synthesizer(
        backbone, Settings.from_table(table), SynthesisConfig(), teacher, student, anchors, generator
    )
    images, outputs = synthesizer.synthesize_images()
    assert (images.shape, images.dtype) == ((6, 3, 16, 16), torch.uint8)
    torch.testing.assert_close(
        outputs,
        Outputs.from_features(teacher, backbone.extract_features(teacher, backbone.normalize_images(images))),
        atol=1e-3,
        rtol=1e-3,
    )
    assert not synthesizer.student["head.weight"].equal(student["head.weight"])
    assert (synthesizer.generator.mu != 0.5).all()
    assert (synthesizer.generator.sigma != 0.5).all()

    pixels, labels = torch.randn(16, 3, 32, 32), torch.arange(16) % 3
    features = backbone.extract_features(teacher, pixels)
    actual = (features @ teacher["head.weight"].T).softmax(1)
    student = synthesizer.student
    reference = (backbone.extract_features(student, pixels) @ student["head.weight"].T).softmax(1)
    disagree = actual.argmax(1) != reference.argmax(1)
    assert disagree.any()
    adversarial = -((actual * (actual / reference).log()).sum(1) * disagree).mean()
    one_hot = -actual[range(16), labels].log().mean()
    bound = ((features @ teacher["mapper.weight"].T - anchors[labels]).square().mean(1) - 0.015).mean()
    torch.testing.assert_close(
        synthesizer.compute_objective(pixels, labels), adversarial + 0.5 * one_hot + 5 * bound
    )


def test_section_c_sums_the_moments_of_token_plus_prompt():
    tokens, prompts = tensor([[[3.0, -3.0], [-5.0, 5.0]]]), tensor([[[7.0, -7.0]]])
    # Standardised, the tokens are (1, -1) and (-1, 1) and the prompt (1, -1): s is (2, -2) and 0.
    torch.testing.assert_close(compute_token_moments([tokens], prompts), tensor([[[2.0, -2.0], [-2.0, 2.0]]]))


def test_the_protected_space_is_the_fewest_directions_that_reach_the_threshold():
    basis = compute_protected_basis(torch.diag_embed(tensor([[1.0, 6.0, 3.0], [0.5, 0.5, 9.0]])), 0.8)
    torch.testing.assert_close(basis @ basis.mT, torch.diag_embed(tensor([[0.0, 1, 1], [0, 0, 1]])))


@seeded
@given(seeds, st.integers(1, 5))
def test_eq_20_a_projected_change_is_orthogonal_to_the_old_tokens(seed, rank):
    torch.manual_seed(seed)
    tokens, change = torch.linalg.qr(torch.randn(2, 8, rank)).Q.mT, torch.randn(2, 3, 8)
    basis = compute_protected_basis(tokens.mT @ tokens, 0.999)
    kept = project_change(change, basis)
    assert (tokens @ kept.mT).abs().max() < 1e-5
    torch.testing.assert_close(kept + change @ tokens.mT @ tokens, change)


@seeded
@given(seeds, st.floats(1, 1e4), st.floats(0, 100))
def test_a_damped_step_is_bounded_however_alike_the_features_are(seed, rate, common):
    torch.manual_seed(seed)
    features = (torch.randn(6, 20) + common).double()
    gain = features @ damping.damp_features(features, rate).T / 6  # logits' change per unit of error
    assert torch.linalg.eigvals(gain).real.min() > 0
    assert torch.linalg.eigvals(gain).real.max() < 1 / damping.DAMPING


def test_damping_changes_only_the_heads_own_gradient():
    torch.manual_seed(0)
    features, head, error = (
        torch.randn(4, 6, requires_grad=True),
        torch.randn(3, 6, requires_grad=True),
        torch.randn(4, 3),
    )
    scores = damping.apply_damped_layer({"head.weight": head}, features, 2.0)
    torch.testing.assert_close(scores, features @ head.T)
    to_features, to_head = torch.autograd.grad(scores, [features, head], error)
    torch.testing.assert_close(to_features, error @ head)
    torch.testing.assert_close(to_head, error.T @ damping.damp_features(features, 2.0))
