"""Runs the commands of the users' pages, in a folder that looks like a built checkout.

A command that needs other machines or programs, or takes minutes, is only checked: a make goal must
exist, and our programs and scripts must know each option.
"""

import re
import shlex
import shutil
import sys

import pytest
from commands import ROOT, output, shell_blocks

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# long_tutorial.py runs make, pip and torchrun as written, and test/engines runs the engines.
ONLY_CHECKED = re.compile(
    r"\b(make|pip|venv|torchrun|vllm|sglang|deepspeed|srun|curl|llama-server|python|nvcc|taskset|numactl)\b"
    r"|--nccl|--tune|--require|--topology|gpu|\.ci/run"
)


def commands_of(page):
    for block in shell_blocks(page):
        block = re.sub(r"^cat >.*<<'END'\n(.*\n)*?END\n", "", block, flags=re.MULTILINE)
        yield from filter(None, block.replace("\\\n", " ").splitlines())


@pytest.fixture(scope="module")
def known(build):
    """What each of our programs and scripts says of its options, and make's goals."""
    texts = {path.name: output(path, "--help") for path in (build / "bin").glob("onehop-*")}
    scripts = [*ROOT.glob("bench/**/*.py"), *ROOT.glob("examples/*.py")]
    texts |= {str(path.relative_to(ROOT)): path.read_text() for path in scripts}
    return texts, output("make", "-s", "help", cwd=ROOT)


def check(command, texts, goals):
    ours = None
    words = shlex.split(command, comments=True)
    for before, word in zip(["", *words], words, strict=False):
        if before == "make":
            assert word.startswith("-") or re.search(f"^{word} ", goals, re.MULTILINE), command
        elif word.startswith(("bench/", "examples/")):
            assert (ROOT / word).exists(), command
        if word.startswith("--") and ours:
            assert word.partition("=")[0] in texts[ours], command
        elif word in texts or ours == "onehop-run" and not word.startswith("-"):
            ours = word if word in texts else None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_work(page, known, build, staged, clean_env, run_command, tmp_path):
    for folder in "bench", "examples", "include":
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "build").symlink_to(build)
    for placeholder in "program", "your-job":
        shutil.copy(build / "examples/launcher", tmp_path / placeholder)
    prefix = staged / "opt/x"
    env = clean_env | {
        "PATH": f"{prefix}/bin:{sys.prefix}/bin:{clean_env['PATH']}",
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "PKG_CONFIG_SYSROOT_DIR": str(staged),
        "CUDA_VISIBLE_DEVICES": "",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    for command in commands_of(page):
        check(command, *known)
        if not ONLY_CHECKED.search(command):
            run_command(["bash", "-c", command], env, 100)
