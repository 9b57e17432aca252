"""NEON against the same references as on x86-64, so with the same bits. qemu keeps this host's
memory order: the weak one is for test/model."""

import shutil
import subprocess

import pytest


@pytest.fixture
def emulate(build, clean_env):
    def run(program, *arguments, **settings):
        path = build / "aarch64/test" / program
        if not shutil.which("qemu-aarch64") or not path.exists():
            pytest.skip("it needs qemu-user, the AArch64 cross compiler and cmocka for arm64")
        done = subprocess.run(
            ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", path, *arguments],
            env=clean_env | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


def test_the_kernels_give_the_reference_bits(emulate):
    assert emulate("unit/test_cpu_kernels", "* in NEON").count("OK ]") == 4


def test_the_callers_flush_to_zero_changes_no_bit(emulate):
    assert emulate("unit/test_cpu_backend", "*float_mode*").count("OK ]") == 1


def test_the_library_conforms_and_picks_neon_by_itself(emulate):
    groups = ["types", "values", "groups", "mismatch"]
    output = emulate("conformance/conformance", "-n", "3", "--effort", "quick", *groups)
    assert "one-shot neon" in output
