"""Each planted bug is caught by its check, which passes without it."""

import os
import re
import shutil

import pytest
from bugs import BF16, BUGS, F32_ROUNDS, GATHERS
from planting import PROGRAMS, Copy

NVCC = os.environ.get("NVCC", "")

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def copy(build):
    return Copy(build, NVCC)


@pytest.fixture(scope="module")
def controls(copy):
    """The programs with no bug, built as a mutant's are."""
    names = PROGRAMS if NVCC else ["conformance"]
    kernels = f"{BF16} {F32_ROUNDS} {GATHERS}"
    return {name: shutil.copy(copy.program(name, kernels), copy.root) for name in names}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_is_caught(bug, copy, controls, clean_env):
    if not NVCC and not bug.name.startswith("CPU"):
        pytest.skip("nvcc was not found")
    control = copy.run(controls[bug.check.program], bug.check, clean_env)
    assert control.returncode == 0, f"{bug.check} fails without the bug"

    with copy.edited(bug.file, bug.old, bug.new):
        mutant = copy.run(copy.program(bug.check.program, bug.kernels), bug.check, clean_env)
    assert mutant.returncode == 1, f"the bug survives {bug.check}"
    assert f"[  FAILED  ] {bug.check.test}" in mutant.stdout
    assert re.search(bug.symptom, mutant.stdout), "the check fails, but for another reason"
