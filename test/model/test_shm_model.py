"""The CPU protocol holds in a weak memory order, and needs each of its orderings."""

from pathlib import Path

import pytest
from cases import SHM_QUICK
from spin import Limits, UnfinishedSearch, Violation, search
from test_model import pytestmark as pytestmark

# Each runs in a case that passes without it.
MUTANTS = [
    ("NO_RELEASE", "2-ranks", Violation.STALE),
    ("RELEASE_OF_STORES_ONLY", "2-ranks-uneven", Violation.OVERWRITE),
    ("NO_ACQUIRE", "2-ranks", Violation.STALE),
    ("NO_SLEEPER_FENCE", "2-ranks", Violation.DEADLOCK),
    ("WAITER_BEFORE_EPOCH", "2-ranks", Violation.DEADLOCK),
    ("NAP_NEVER_ENDS", "2-ranks", Violation.DEADLOCK),
    ("ARRIVAL_BEFORE_DEPARTURE", "2-ranks", Violation.FALSE_LOSS),
    ("NO_FENCE_ON_LEAVING", "2-ranks", Violation.FALSE_LOSS),
    ("SLOTS_KEEP_THEIR_OWNER", "2-ranks-spinning", Violation.OVERWRITE),
    ("HUB_STEPS_FORWARD", "2-ranks", Violation.STALE),
    ("ROOT_DOES_NOT_WAIT", "2-ranks-uneven", Violation.OVERWRITE),
    ("EMPTY_RANK_DOES_NOT_WAIT", "2-ranks-uneven", Violation.OVERWRITE),
    ("REFUSALS_ARE_NOT_COMPARED", "2-ranks-uneven", Violation.WRONG_RESULT),
]


@pytest.mark.parametrize("name", SHM_QUICK)
def test_the_protocol_holds(name: str, build: Path) -> None:
    outcome = search(SHM_QUICK[name], build / "model" / f"shm-{name}", Limits(optimisation="-O1"))
    assert outcome.violation is None


@pytest.mark.parametrize(("mutant", "name", "expected"), MUTANTS)
def test_dropping_an_ordering_is_caught(
    mutant: str, name: str, expected: Violation, build: Path
) -> None:
    outcome = search(SHM_QUICK[name], build / "model" / f"shm-{name}-{mutant}", Limits(), mutant)
    assert outcome.violation is expected


def test_a_search_that_gives_up_is_no_pass(tmp_path: Path) -> None:
    with pytest.raises(UnfinishedSearch, match="depth too small"):
        search(SHM_QUICK["2-ranks"], tmp_path, Limits(depth=100))
