"""More ranks."""

import pytest
from test_torch import EAGER

pytestmark = pytest.mark.timeout(1800)


def test_four_ranks(run_checks):
    run_checks(4, *EAGER, "operators/*[!k]", "compiled/*less_overhead")


def test_eight_ranks(run_checks):
    run_checks(8, "backend", "others/*[p2m]", "operators/*[!k]")  # DDP, FSDP2, DTensor


def test_one_rank(run_checks):
    run_checks(1, "backend", "operators", "others/ddp")


def test_the_example_on_gloo(run_example):
    assert "the tokens are the same" in run_example(2, "--random-weights", "--backend", "gloo")
