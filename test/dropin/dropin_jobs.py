"""Starts the processes of an NCCL program on the simulator, with or without the drop-in."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

COUNTS = re.compile(r"calls by path: one-shot (\d+), two-shot (\d+), NCCL 0, declined (\d+)")
PLAIN = re.compile(r"calls on plain NCCL: (\d+)")
NCCL_CALLS = re.compile(
    r"NCCL count: nccl(?:AllReduce|AllGather|ReduceScatter|Broadcast|AlltoAll) (\d+)"
)
QUIET = {"ONEHOP_LOG": ""}
NEVER = {"ONEHOP_FALLBACK": "never"}
SMALL_LIMITS = {"ONEHOP_TUNING": str(Path(__file__).parents[1] / "faults/small-limits.txt")}


@dataclass
class Process:
    status: int
    out: str
    log: str

    @property
    def ours(self):
        return sum(int(one) + int(two) for one, two, _ in COUNTS.findall(self.log))

    @property
    def passed(self):
        """The calls that the drop-in says it left to NCCL."""
        declined = [passed for _, _, passed in COUNTS.findall(self.log)]
        return sum(map(int, declined + PLAIN.findall(self.log)))

    @property
    def by_nccl(self):
        """The calls of onehop's five collectives that the stand-in NCCL says it was given."""
        return sum(map(int, NCCL_CALLS.findall(self.log)))

    @property
    def messages(self):
        return [line for line in self.log.splitlines() if line.startswith("onehop")]


def counts(done):
    """Ours by our count, and NCCL's by its own, if they are the same in every process."""
    [same] = {(one.ours, one.by_nccl) for one in done}
    return same


def messages(done):
    return [line for one in done for line in one.messages]


def compile_library(source, library):
    command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


class Jobs:
    def __init__(self, build, env, folder):
        self.build, self.folder = build, folder
        self.env = env | {
            "LD_LIBRARY_PATH": str(build / "sim"),
            "CUDASIM_NCCL_COUNTS": "1",
            "ONEHOP_LOG": "info",
            "ONEHOP_MAX_BUFFER_BYTES": "2M",
        }

    def run(
        self,
        scenario,
        size=2,
        *,
        making="rank",
        ending="destroy",
        processes=None,
        drop_in=None,
        env=None,
        own=None,
        program=None,
        statuses=None,
    ):
        """`drop_in` lists the processes that have it, by default all; `own` maps one to its own
        settings, and `statuses` to an exit status other than 0."""
        processes = processes or size
        each = size // processes
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        started = []
        for index in range(processes):
            has_it = drop_in is None or index in drop_in
            command = [self.build / "bin/onehop-run", "--nccl"] if has_it else []
            command += program or [self.build / "test/dropin/app"]
            command += [scenario, making, ending, str(index * each), str(each), str(size), folder]
            settings = self.env | (env or {}) | (own or {}).get(index, {})
            with open(folder / f"out{index}", "w") as out, open(folder / f"log{index}", "w") as log:
                started.append(subprocess.Popen(command, env=settings, stdout=out, stderr=log))
        done = self.finish(started, folder)
        assert [one.status for one in done] == [
            (statuses or {}).get(i, 0) for i in range(processes)
        ]
        return done

    @staticmethod
    def finish(started, folder):
        try:
            for process in started:
                process.wait(60)
        except subprocess.TimeoutExpired:
            pass
        done = []
        for index, process in enumerate(started):
            status = process.poll()
            process.kill()
            process.wait()
            out, log = ((folder / f"{name}{index}").read_text() for name in ("out", "log"))
            print(f"--- process {index}, status {status}\n{out}{log}")
            done.append(Process(status, out, log))
        return done

    def compare(self, scenario, size=2, **options):
        """Runs it both ways. The program must see no difference, and no call may go astray."""
        plain = self.run(scenario, size, **options | {"drop_in": ()})
        done = self.run(scenario, size, **options)
        assert [one.out for one in done] == [one.out for one in plain]
        assert all(not one.messages for one in plain)
        return done
