"""Runs one exhaustive SPIN search of lane.pml or shm.pml and says what it found."""

import re
import resource
import shutil
import subprocess
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path


class Violation(Enum):
    """The properties, by the names that the verifier prints."""

    STALE = "no_stale_word_is_consumed"
    OVERWRITE = "no_live_word_is_overwritten"
    WRONG_RESULT = "no_wrong_result_is_accepted"
    FALSE_LOSS = "no_rank_is_lost_that_has_sent"
    DEADLOCK = "invalid end state"


@dataclass(frozen=True)
class Case:
    """The parameters of lane.pml, which describes them."""

    ranks: int
    data_threads: int
    calls: tuple[str, ...]
    vectors: int = 2
    free_order: bool = False
    fault: str = "NONE"
    host_memory: bool = False
    model = "lane.pml"

    def settings(self) -> dict[str, object]:
        return {
            "RANKS": self.ranks,
            "DATA_THREADS": self.data_threads,
            "VECTORS": self.vectors,
            "FREE_ORDER": int(self.free_order),
            "CALLS": " ".join(f"OFFER({call})" for call in self.calls),
            "FAULT": self.fault,
            "HOST_MEMORY": int(self.host_memory),
        }


@dataclass(frozen=True)
class ShmCase:
    """The parameters of shm.pml."""

    ranks: int
    hubs: int
    sleeps: bool = False
    leaves: bool = False
    uneven: bool = False
    refusals: bool = False
    model = "shm.pml"

    def settings(self) -> dict[str, object]:
        return {name.upper(): int(value) for name, value in asdict(self).items()}


@dataclass(frozen=True)
class Limits:
    """Time is processor time, so that a loaded machine changes no outcome."""

    depth: int = 1_000_000
    megabytes: int = 3000
    seconds: int = 60
    optimisation: str = "-O0"  # a small search takes less time than compiling it well


@dataclass(frozen=True)
class Outcome:
    violation: Violation | None  # None: every state was visited and none is bad
    states: int


class UnfinishedSearch(Exception):
    """The search found no violation, and did not visit every state."""


def case_source(case: Case | ShmCase, mutant: str) -> str:
    settings = case.settings() | {"MUTANT": mutant}
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    return defines + f'#include "{case.model}"\n'


def build_verifier(source: str, folder: Path, limits: Limits) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for model in Path(__file__).parent.glob("*.pml"):
        shutil.copy(model, folder)
    (folder / "case.pml").write_text(source)
    # Every step touches shared state, so partial-order reduction would only cost time.
    flags = ["-w", "-DSAFETY", "-DNOREDUCE", "-DNOCOMP", f"-DMEMLIM={limits.megabytes}"]
    for command in (
        ["spin", "-a", "case.pml"],
        ["cc", limits.optimisation, *flags, "-o", "pan", "pan.c"],
    ):
        step = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if step.returncode != 0:
            raise RuntimeError(f"{command[0]} failed in {folder}:\n{step.stdout}{step.stderr}")


def read_report(report: str, status: int) -> Outcome:
    """The verifier exits with 0 and prints "errors: 0" even when it gave up."""
    stored = re.search(r"^\s*([\d.e+]+) states, stored", report, re.MULTILINE)
    if status != 0 or not stored:
        raise UnfinishedSearch(f"the verifier ended with status {status}:\n{report}")
    states = int(float(stored[1]))
    if error := re.search(r"^pan:1: (.*)", report, re.MULTILINE):
        for kind in Violation:
            if kind.value in error[1]:
                return Outcome(kind, states)
        raise RuntimeError(f"the model itself is at fault: {error[1]}")
    gave_up = re.search("max search depth too small|Search not completed|MEMLIM bound", report)
    if gave_up or "Full statespace search" not in report or "errors: 0" not in report:
        raise UnfinishedSearch(report)
    return Outcome(None, states)


def search(case: Case | ShmCase, folder: Path, limits: Limits, mutant: str = "NONE") -> Outcome:
    """Replaces `folder`. There, `spin -t -p case.pml` replays a violation."""
    build_verifier(case_source(case, mutant), folder, limits)
    verifier = subprocess.run(
        ["./pan", "-n", "-w22", f"-m{limits.depth}"],
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (limits.seconds,) * 2),
    )
    (folder / "report.txt").write_text(verifier.stdout)
    return read_report(verifier.stdout, verifier.returncode)
