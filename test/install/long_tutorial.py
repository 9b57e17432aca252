"""The tutorial from top to bottom, as written: one shell, in a fresh clone of the last commit."""

import re
import shutil

import pytest
from commands import ROOT, output, shell_blocks

pytestmark = pytest.mark.timeout(3600)

OUTER_MAKE = ("MAKEFLAGS", "MAKELEVEL", "MFLAGS", "PYTHONDONTWRITEBYTECODE")
SAME_BITS = """
python -c 'import torch; a, b, c = (torch.load(f"{n}.pt").view(torch.int32) for n in (1, 2, 4))
assert a.equal(b) and a.equal(c)'
"""
WITHOUT_THE_SOURCE = """
find . -mindepth 1 -maxdepth 1 ! -name .venv ! -name sums.py -exec rm -rf {} +
torchrun --standalone --nproc-per-node 2 sums.py
"""


@pytest.fixture
def clone(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path / "a clone"
    output("git", "clone", "-q", ROOT, folder)
    yield folder
    shutil.rmtree(folder)


def test_the_tutorial_prints_what_it_says(clone, clean_env, run_command):
    page = clone / "docs/tutorial.md"
    # This page's command needs the tutorial's environment, which takes minutes to make.
    determinism = shell_blocks(clone / "docs/determinism.md")
    script = ['cd "$1"\n', *shell_blocks(page), *determinism, SAME_BITS, WITHOUT_THE_SOURCE]
    shown = re.findall(r"^rank \d.*", page.read_text(), re.MULTILINE)
    env = {name: value for name, value in clean_env.items() if name not in OUTER_MAKE}

    printed = run_command(["bash", "-ec", "".join(script), "tutorial", clone], env, 3500)

    assert "is right" in printed and "VLLM_PLUGINS=onehop" in printed
    assert shown and all(line in printed for line in shown)
    assert printed.count("tensor([2., 1.])") == 4
    assert "2 ranks on onehop" in printed and "2 ranks on gloo" in printed
    assert printed.count("the tokens are the same") == 5
