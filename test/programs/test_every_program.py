"""What holds for each program that is installed."""

import re

import pytest

# With the arguments of a short run.
PROGRAMS = {
    "onehop-bench": "-n 2 --elements 8 --graph-repeats 1 --warmup-replays 0 --samples 1",
    "onehop-probe": "",
    "onehop-run": "-n 2 echo done",
}


def test_no_program_is_left_out(build):
    assert {path.name for path in (build / "bin").iterdir()} == set(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_help_fits_a_screen_and_has_an_example(run, name):
    done = run(f"@bin/{name} --help")
    lines = done.stdout.splitlines()
    assert done.returncode == 0
    assert len(lines) <= (40 if name == "onehop-bench" else 24)
    assert max(map(len, lines)) <= 80
    assert re.search(f"^Examples:\n  {name} ", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_child_that_the_shell_left_it_is_not_waited_for(run, name):
    script = f'exec "$0" {PROGRAMS[name]} > >(cat)'
    done = run(f"bash -c '{script}' @bin/{name}")
    assert done.returncode == 0, done.stderr
    assert done.stdout
