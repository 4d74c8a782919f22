"""The closed-form head, the carrying of its sums, and the personal head."""

import numpy as np
import torch
from hypothesis import given
from properties import seeded, seeds
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedproj.methods.drift import Drift, compute_drift_sums, compute_whitener
from fedproj.methods.moments import Moments, pack_triangle, solve_head, unpack_triangle
from fedproj.methods.personal import PooledStatistics, Residuals, choose_blend, compute_held_out_scores


def compute_moments(features, labels, classes):
    moments = Moments.create_empty(classes, features.shape[1])
    moments.add_batch(features, labels)
    return moments


def sample_blobs(count=60, width=6, classes=3):
    labels = torch.arange(count) % classes
    return (torch.randn(classes, width)[labels] + torch.randn(count, width)).double(), labels


@seeded
@given(seeds)
def test_the_head_is_scikit_learns_discriminant(seed):
    torch.manual_seed(seed)
    features, labels = sample_blobs()
    head, added = solve_head(compute_moments(features, labels, 3), 0.5), 0.005 + 0.5 * 6 / 60
    # scikit-learn blends the covariance with its mean diagonal, where we add to it.
    reference = LinearDiscriminantAnalysis("lsqr", added / (1 + added)).fit(features, labels)
    actual = (features.float() @ head["head.weight"].T + head["head.bias"]) * (1 + added)
    np.testing.assert_allclose(actual.softmax(1), reference.predict_proba(features), atol=1e-3)


@seeded
@given(seeds)
def test_an_affine_drift_is_carried_exactly(seed):
    torch.manual_seed(seed)
    (old, labels), (new, _) = sample_blobs(), sample_blobs()
    matrix, offset = torch.block_diag(*torch.randn(2, 3, 3)).double(), torch.randn(6).double()
    after = new @ matrix + offset
    drift = Drift.fit_to_sums(
        compute_drift_sums(new, after, 3), compute_moments(after, labels, 3), ridge=1e-10
    )
    expected = compute_moments(old @ matrix + offset, labels, 3)
    torch.testing.assert_close(
        vars(drift.transform_moments(compute_moments(old, labels, 3))), vars(expected), atol=1e-5, rtol=1e-6
    )


def test_a_drift_of_the_backbones_width_is_fitted_on_several_threads(request):
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.manual_seed(0)
    before, labels = sample_blobs(600, 4 * 192)
    drift = Drift.fit_to_sums(
        compute_drift_sums(before, 2 * before, 192), compute_moments(2 * before, labels, 3), ridge=1e-10
    )
    torch.testing.assert_close(drift.matrix, 2 * torch.eye(192).double().expand(4, -1, -1))


def test_unexplained_drift_joins_the_covariance():
    torch.manual_seed(0)
    before, labels = sample_blobs(6000, 2)
    after = before + torch.randn_like(before) * torch.tensor([0.0, 2.0])
    drift = Drift.fit_to_sums(
        compute_drift_sums(before, after, 2), compute_moments(after, labels, 3), ridge=1
    )
    old = compute_moments(before, labels, 3)
    added = drift.transform_moments(old).covariance - old.covariance
    torch.testing.assert_close(added, torch.tensor([[0.0, 0], [0, 4]]).double(), atol=0.25, rtol=0)


def test_triangles_restore_their_matrices():
    for side in (1, 2, 7, 192):
        matrix = (half := torch.randn(2, side, side)) + half.mT
        assert unpack_triangle(pack_triangle(matrix)).equal(matrix)


def create_personal_case(features, labels, here, ridge=0.1):
    moments = compute_moments(features, labels, 3)
    pooled = PooledStatistics(moments.means, moments.counts, moments.covariance + ridge * torch.eye(6))
    return pooled, Residuals.from_batch(features[here] - moments.means[labels[here]], labels[here], 3)


@seeded
@given(seeds)
def test_held_out_scores_equal_refitting_without_the_image(seed):
    torch.manual_seed(seed)
    features, labels = sample_blobs(30)
    pooled, own = create_personal_case(features, labels, slice(8))
    scores = compute_held_out_scores(pooled, own, 3, compute_whitener(pooled.covariance))
    rest, others = create_personal_case(features[1:], labels[1:], slice(7), ridge=0)
    covariance = rest.covariance * 29 / 30 + 0.1 * torch.eye(6)
    gaps = features[0] - rest.means - others.compute_shifts(3)
    torch.testing.assert_close(scores[0], -(gaps @ covariance.inverse() * gaps).sum(1) / 2)


def test_the_blend_follows_how_a_site_differs():
    torch.manual_seed(0)
    features, labels = sample_blobs(3000)
    ordinary = choose_blend(*create_personal_case(features, labels, slice(90)))
    assert ordinary.pooling >= 30
    assert ordinary.pseudocount >= 30
    assert choose_blend(*create_personal_case(features, labels, slice(0, 90, 3))).pseudocount <= 0.1
    features[:90] += 3 * torch.randn(3, 6)[labels[:90]]
    assert choose_blend(*create_personal_case(features, labels, slice(90))).pooling <= 10
