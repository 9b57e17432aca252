"""C programs under the real torchrun. test/unit/test_launchers.py has the other launchers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

# Each rank 1 comes only once both jobs' rank 0 are there, so the two jobs wait at once.
LATE = (
    'touch "$ONEHOP_TEST_TAG$RANK"; '
    'while [ "$RANK" = 1 ] && ! [ -e a0 -a -e b0 ]; do sleep 0.05; done; '
    'sleep "0.$RANK"; "$0" again; :'
)


@pytest.mark.timeout(600)
def test_two_jobs_at_once_never_meet(torchrun, build):
    def job(tag):
        command = "--no-python", "sh", "-c", LATE, build / "test/unit/programs/rank"
        output = torchrun(2, *command, ONEHOP_TEST_TAG=tag)
        return sorted(line for line in output.splitlines() if line.startswith("torchrun|"))

    with ThreadPoolExecutor() as pool:
        for tag, lines in zip("ab", pool.map(job, "ab"), strict=True):
            assert lines == [f"torchrun|{rank}|2|{rank}|2|{tag * 2}|yy" for rank in (0, 0, 1, 1)]
