"""The searches of `make test-long`. The name keeps a bare `pytest` from collecting them."""

from pathlib import Path

import pytest
from cases import LONG, SHM_LONG
from spin import Limits, search
from test_model import pytestmark as pytestmark


@pytest.mark.parametrize("name", LONG)
def test_the_protocol_holds_in_a_larger_case(name: str, build: Path) -> None:
    limits = Limits(depth=4_000_000, seconds=180, optimisation="-O2")
    assert search(LONG[name], build / "model" / name, limits).violation is None


@pytest.mark.parametrize("name", SHM_LONG)
def test_the_cpu_protocol_holds_in_a_larger_case(name: str, build: Path) -> None:
    limits = Limits(optimisation="-O2")
    assert search(SHM_LONG[name], build / "model" / f"shm-{name}", limits).violation is None
