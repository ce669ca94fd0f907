"""Every registered threat model, against properties and against SciPy's solvers."""

import pytest
import torch
from scipy import optimize

from ompcli.attacks.problem import radii
from ompcli.core.draws import Draws
from ompcli.threats import THREATS

EVERY = pytest.mark.parametrize("threat", THREATS.values(), ids=THREATS)


def images(count, shape=(3, 8, 8)):
    return torch.rand(count, *shape).mul(1.4).sub(0.2).clamp(0, 1)


@EVERY
@pytest.mark.parametrize("eps", [0, 1e-3, 0.3, 40])
def test_projections_land_inside_and_leave_the_inside_alone(threat, eps):
    clean = images(64)
    points = clean + torch.randn_like(clean) * torch.logspace(-6, 1, 64).view(-1, 1, 1, 1)
    eps = radii(eps, clean)
    for inside in (
        threat.project(points, clean, eps),
        threat.linear_optimum(points - clean, clean, eps),
        threat.random_point(clean, eps, Draws(0, torch.arange(64)), "start"),
    ):
        assert (threat.norm(inside - clean) <= eps * 1.00001 + 1e-6).all()
        assert torch.equal(inside, inside.clamp(0, 1))
        torch.testing.assert_close(threat.project(inside, clean, eps), inside)


@pytest.mark.parametrize("eps", [1e-4, 0.01, 12])
def test_l1_stays_inside_on_large_images_whose_rounding_adds_up(eps):
    threat, clean = THREATS["l1"], images(4, (3, 224, 224))
    points = clean + torch.randn_like(clean).sign() * torch.logspace(-7, -1, 4).view(-1, 1, 1, 1)
    projected = threat.project(points, clean, radii(eps, clean))
    assert (threat.norm(projected - clean) <= eps * 1.00001 + 1e-6).all()


def test_the_l1_projection_is_the_nearest_point():
    clean = images(5, (1, 3, 4))
    points = clean + 0.5 * torch.randn_like(clean)
    found = THREATS["l1"].project(points, clean, radii(1.5, clean))
    for image, point, ours in zip(
        clean.flatten(1), points.flatten(1), found.flatten(1), strict=True
    ):
        change = (point - image).double()
        size, room = change.abs().numpy(), torch.where(change > 0, 1 - image, image).tolist()
        nearest = optimize.minimize(
            lambda kept, size=size: ((kept - size) ** 2).sum(),
            0 * size,
            bounds=[(0, each) for each in room],
            constraints=optimize.LinearConstraint([1] * len(size), ub=1.5),
            tol=1e-12,
        )
        expected = image + change.sign().float() * torch.from_numpy(nearest.x).float()
        torch.testing.assert_close(ours, expected, rtol=0, atol=2e-4)


def test_the_l1_optimum_is_the_linear_programmes():
    clean = images(5, (1, 4, 4))
    gradient = torch.randn_like(clean)
    found = THREATS["l1"].linear_optimum(gradient, clean, radii(2.5, clean))
    for image, slope, ours in zip(
        clean.flatten(1), gradient.flatten(1), found.flatten(1), strict=True
    ):
        bounds = [(0, each) for each in torch.where(slope > 0, 1 - image, image).tolist()]
        best = optimize.linprog(-slope.abs().numpy(), [[1] * 16], [2.5], bounds=bounds)
        assert (slope @ (ours - image)).item() == pytest.approx(-best.fun, rel=1e-4)


def test_a_vanishing_gradient_still_gives_a_whole_l2_step():
    points = torch.full((4, 1, 8, 8), 0.5)
    step = THREATS["l2"].direction(1e-30 * torch.randn_like(points), points, radii(1, points))
    torch.testing.assert_close(step.flatten(1).norm(dim=1), torch.ones(4))


@EVERY
@pytest.mark.parametrize("seed", range(5))
def test_rounding_to_8_bits_stays_in_the_ball(threat, seed):
    torch.manual_seed(seed)
    clean = torch.randint(256, (16, 3, 8, 8)) / 255
    eps = radii(0.3 * torch.rand(()).item() ** 3, clean)
    points = threat.project(clean + torch.randn_like(clean), clean, eps)
    rounded = threat.to_8_bits(points, clean, eps)
    assert torch.equal(rounded, (255 * rounded).round() / 255)
    assert (threat.norm(rounded - clean) <= eps + 1e-5).all()
    assert (rounded - points).abs().max() < 1.01 / 255
    assert torch.equal(threat.to_8_bits(rounded, clean, eps), rounded)
