"""C programs under the real torchrun. test/unit/test_launchers.py has the other launchers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
# Each rank 1 comes only once both jobs' rank 0 are there, so the two jobs wait at once.
LATE = (
    'touch "$ONEHOP_TEST_TAG$RANK"; '
    'while [ "$RANK" = 1 ] && ! [ -e a0 -a -e b0 ]; do sleep 0.05; done; '
    'sleep "0.$RANK"; "$0" again; :'
)


@pytest.mark.timeout(600)
def test_two_jobs_at_once_never_meet(torch_python, build):
    def job(tag):
        ranks = ["--nproc-per-node", "2", "--no-python", "sh", "-c", LATE]
        output = torch_python(
            *TORCHRUN, *ranks, build / "test/unit/programs/rank", ONEHOP_TEST_TAG=tag
        )
        return sorted(line for line in output.splitlines() if line.startswith("torchrun|"))

    with ThreadPoolExecutor() as pool:
        for tag, lines in zip("ab", pool.map(job, "ab"), strict=True):
            assert lines == [f"torchrun|{rank}|2|{rank}|2|{tag * 2}|yy" for rank in (0, 0, 1, 1)]
