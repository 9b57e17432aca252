"""More ranks, and the ways to install that build everything anew."""

import shutil
import subprocess
from pathlib import Path

import pytest
from test_torch import EAGER

pytestmark = pytest.mark.timeout(1800)

ROOT = Path(__file__).resolve().parent.parent.parent
USE = """
import onehop, torch, torch.distributed as dist
dist.init_process_group("onehop", store=dist.HashStore(), rank=0, world_size=1)
print(onehop.__file__, torch.ops.onehop.all_reduce(torch.arange(3)).tolist())
print(dist.group.WORLD.onehop_calls(), "call")
"""


@pytest.mark.parametrize("source", ["folder", "git"])
def test_pip_installs_a_package_that_outlives_its_source(
    source, pip, torch_python, clean_env, tmp_path
):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    clone, site = tmp_path / "a clone", tmp_path / "site"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    requirement = "." if source == "folder" else f"git+{clone.as_uri()}"
    pip("install", requirement, "--target", site, cwd=clone, env=clean_env)
    shutil.rmtree(clone)
    output = torch_python("-c", USE, path=site)
    assert f"{site}/onehop/__init__.py [0, 1, 2]\n1 call" in output


def test_four_ranks(run_checks):
    run_checks(4, *EAGER, "operators/*[!k]", "compiled/*less_overhead")


def test_eight_ranks(run_checks):
    run_checks(8, "backend", "others/*[p2m]", "operators/*[!k]")  # DDP, FSDP2, DTensor


def test_one_rank(run_checks):
    run_checks(1, "backend", "operators", "others/ddp")


def test_the_example_on_gloo(run_example):
    assert "the tokens are the same" in run_example(2, "--random-weights", "--backend", "gloo")
