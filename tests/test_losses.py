"""Each loss against a manually computed value, and against a reference implementation."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn.losses import (
    attention_map,
    discriminator_loss,
    distillation,
    generator_loss,
    mmd,
    squared_distance,
)

hypothesis_settings = settings(derandomize=True, deadline=None, database=None, max_examples=20)


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@st.composite
def draw_pairs(draw):
    """Draw a student tensor and a teacher tensor of the same shape."""
    row_count, column_count = draw(st.integers(2, 6)), draw(st.integers(2, 8))
    return tuple(make_noise(2, row_count, column_count, seed=draw(st.integers(0, 999))))


def compute_reference_mmd(x, y):
    distances = [(a - b).square().sum() for a, b in itertools.combinations([*x, *y], 2)]
    m = torch.stack(distances).mean().detach()

    def compute_mean_kernel(left, right):
        squares = torch.stack([(a - b).square().sum() for a in left for b in right])
        return sum(torch.exp(-squares / (m * 2**j)) for j in range(-2, 3)).mean()

    return compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)


def compute_value_and_gradient(loss, student, teacher):
    student = student.clone().requires_grad_()
    value = loss(student, teacher)
    return value.float(), torch.autograd.grad(value, student)[0].float()


def test_mmd_matches_manual_value():
    x, y = torch.tensor([[0.0], [1.0]]), torch.tensor([[0.0], [2.0]])
    assert mmd(x, y).item() == pytest.approx(1.168924, abs=1e-6)


@hypothesis_settings
@given(draw_pairs(), st.integers(1, 6))
def test_mmd_value_and_gradient_match_reference(pair, teacher_row_count):
    x, y = pair[0], pair[1][:teacher_row_count]
    expected = compute_value_and_gradient(compute_reference_mmd, x.double(), y.double())
    torch.testing.assert_close(
        compute_value_and_gradient(mmd, x, y), expected, atol=1e-5, rtol=1e-4
    )


@hypothesis_settings
@given(draw_pairs(), st.floats(1e-2, 1e4), st.floats(-1000, 1000))
def test_mmd_is_symmetric_and_invariant_to_order_scale_and_shift(pair, scale, shift):
    x, y = pair
    transformed_mmd = mmd(scale * (y + shift), scale * (x.flip(0) + shift))
    assert transformed_mmd.item() == pytest.approx(mmd(x, y).item(), abs=1e-3)


@pytest.mark.parametrize("loss", [mmd, distillation, squared_distance])
@hypothesis_settings
@given(pair=draw_pairs())
def test_loss_and_gradient_are_zero_only_if_student_equals_teacher(loss, pair):
    student, teacher = pair
    value, gradient = compute_value_and_gradient(loss, teacher, teacher)
    assert abs(value) < 1e-5
    assert gradient.abs().max() < 1e-5
    assert loss(student, teacher) > 0


@pytest.mark.parametrize("loss", [mmd, distillation, squared_distance])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_identical_rows_give_zero_loss_and_finite_gradient(loss, value):
    rows = torch.full((4, 5), value)
    result, gradient = compute_value_and_gradient(loss, rows, rows)
    assert result == 0
    assert gradient.isfinite().all()


def test_mmd_is_computed_in_float32():
    x, y = make_noise(2, 8, 64).bfloat16()
    assert torch.equal(mmd(x, y), mmd(x.float(), y.float()))


def test_distillation_matches_manual_value():
    # At T = 2 the teacher's probabilities are (3/4, 1/4) and the student's (1/2, 1/2).
    teacher = torch.tensor([[2 * math.log(3), 0.0]])
    expected = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert distillation(torch.zeros(1, 2), teacher).item() == pytest.approx(expected, abs=1e-6)


@hypothesis_settings
@given(draw_pairs(), st.floats(0.5, 8))
def test_distillation_equals_mean_kl_divergence(pair, temperature):
    q, p = ((logits.double() / temperature).softmax(dim=1) for logits in pair)
    expected = (p * (p / q).log()).sum() / len(p)
    assert distillation(*pair, temperature).item() == pytest.approx(expected.item(), abs=1e-5)


def test_distillation_is_stable_for_large_logits():
    logits = torch.tensor([[1e4, -1e4]])
    value, gradient = compute_value_and_gradient(distillation, -logits, logits)
    assert value == 1e4
    assert gradient.tolist() == [[-0.5, 0.5]]


@pytest.mark.parametrize("scale", [1, 1000])
def test_squared_distance_is_relative_to_teacher_norm(scale):
    student, teacher = scale * torch.tensor([[[3.0, 5.0]], [[3.0, 4.0]]])
    assert squared_distance(student, teacher).item() == pytest.approx(1 / 25)


def test_attention_map_matches_manual_value():
    # Three channels at two positions. Their squares sum to 3 and 4, a vector of length 5.
    grid = torch.tensor([[1.0, 2.0], [-1.0, 0.0], [1.0, 0.0]]).view(1, 3, 1, 2)
    maps = attention_map(torch.cat([grid, 7 * grid]))
    torch.testing.assert_close(maps, torch.tensor([[0.6, 0.8], [0.6, 0.8]]))


def test_attention_map_of_zero_features_is_zero_with_finite_gradient():
    grid = torch.zeros(2, 3, 4, 4, requires_grad=True)
    maps = attention_map(grid)
    maps.sum().backward()
    assert torch.equal(maps, torch.zeros(2, 16))
    assert grid.grad.isfinite().all()


@hypothesis_settings
@given(draw_pairs())
def test_adversarial_losses_match_log_likelihoods(pair):
    student, teacher = pair
    real, fake = teacher.sigmoid(), student.sigmoid()
    expected = -real.log().mean() - (1 - fake).log().mean()
    torch.testing.assert_close(discriminator_loss(teacher, student), expected)
    torch.testing.assert_close(generator_loss(student), -fake.log().mean())


def test_generator_loss_does_not_saturate():
    scores = torch.tensor([-1e4], requires_grad=True)
    generator_loss(scores).backward()
    assert scores.grad.item() == -1
