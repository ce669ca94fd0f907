import random

import pytest

from ompcli import InputError
from ompcli.core.radius import format_radius, parse_radii


@pytest.mark.parametrize(
    ("text", "radii"),
    [
        ("8/255", [8 / 255]),
        (" 8 / 255 ", [8 / 255]),
        ("0.031", [0.031]),
        (0.5, [0.5]),
        ("0", [0]),
        ("1.0", [1]),
        ("2,4,8/255", [2 / 255, 4 / 255, 8 / 255]),
        ("0.01,8/255", [0.01, 8 / 255]),
        ("0.5,1,2/255", [0.5 / 255, 1 / 255, 2 / 255]),
        ("0,0.5/255,1,2/255", [0, 0.5 / 255, 1 / 255, 2 / 255]),
        ("1..3/255", [1 / 255, 2 / 255, 3 / 255]),
        ("1..2,8/255", [1 / 255, 2 / 255, 8 / 255]),
        (["4/255", 0.1, "4/255"], [4 / 255, 0.1]),
    ],
)
def test_forms(text, radii):
    assert parse_radii(text) == radii


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8", r"did you mean 8/255\?"),
        ("1", r"did you mean 1/255\?"),
        ("1..12", r"did you mean 1..12/255\?"),
        ("0,031", r"did you mean 0.031\?"),
        ("0.25,0.5,1/255", "write 0.25/255,0.5/255,1/255"),
        ("-0.1", "at least 0"),
        ("nan", "finite"),
        ("8/0", "cannot read"),
        ("", "cannot read"),
        ("eight", "cannot read"),
        ("9..1/255", "must rise"),
        ("1..99999999999/255", "at most"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        parse_radii(text)


def test_l2_radii_may_pass_one():
    assert parse_radii("1,3", per_pixel=False) == [1, 3]


def test_a_printed_radius_reads_back():
    rng = random.Random(0)
    for radius in [k / 255 for k in range(256)] + [round(rng.random(), 4) for _ in range(200)]:
        assert parse_radii(format_radius(radius)) == [pytest.approx(radius)]
