"""Runs the conformance program in one configuration."""

import dataclasses
import subprocess
from pathlib import Path

import pytest

ISA_FLAGS = {
    "scalar": set(),
    "avx2": {"avx2", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq"},
}
ALGORITHMS = ("one-shot", "two-shot")
DATA = "types values shapes reuse buffers graphs rmsnorm"


def need_isa(isa):
    if not ISA_FLAGS.get(isa, set()) <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this CPU lacks {isa}")


@dataclasses.dataclass(frozen=True)
class Gpus:
    """A simulated machine, and the mode that must come about on it."""

    machine: str
    sharing: str
    multicast: bool = False
    forced: bool = False  # by settings; otherwise the library must step down to it by itself
    hosts: int = 1
    sms: int = 0  # few SMs give few lanes, in which each thread takes several vectors a round

    def __str__(self):
        return f"{self.machine}-{self.sharing}{'-multicast' if self.multicast else ''}"


# Every mode, and every version of the PTX: pcie-nop2p runs sm_75's, and pcie-p2p sm_80's.
MODES = (
    Gpus("nvl16", "fabric", multicast=True),
    Gpus("nvl16", "fabric", forced=True, sms=2),
    Gpus("h100x8", "vmm", multicast=True),
    Gpus("pcie-p2p", "vmm", sms=4),
    Gpus("h100x8", "ipc", forced=True),
    Gpus("pcie-nop2p", "host"),
)
NVSWITCH = MODES[2]
FOUR_HOSTS = Gpus("nvl16", "fabric", multicast=True, hosts=4)
RACK = Gpus("nvl72", "fabric", multicast=True, hosts=18)


class Conformance:
    def __init__(self, build, env):
        self.build = build
        self.env = env

    def run(self, arguments, **settings):
        command = [self.build / "test/conformance/conformance", *arguments.split()]
        done = subprocess.run(
            command,
            env=self.env | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(*(f"{name}={value}" for name, value in settings.items()), *command)
        print(done.stdout)
        return done

    def passes(self, arguments, algorithm, **settings):
        expected = "" if algorithm == "auto" else f"--expect-path {algorithm}"
        done = self.run(f"{expected} {arguments}", ONEHOP_ALGORITHM=algorithm, **settings)
        assert done.returncode == 0

    def on_cpu(self, arguments, algorithm="auto", isa="auto"):
        need_isa(isa)
        self.passes(f"--expect-sharing cpu {arguments}", algorithm, ONEHOP_CPU_ISA=isa)

    def simulator(self):
        if not (self.build / "sim/libcuda.so.1").exists():
            pytest.skip("this build has no simulated driver")
        return {"LD_LIBRARY_PATH": str(self.build / "sim"), "CUDASIM_LEAKS": "fail"}

    def on_gpus(self, gpus, arguments, algorithm="auto", seed=1):
        settings = self.simulator() | {"CUDASIM_MACHINE": gpus.machine, "CUDASIM_SEED": str(seed)}
        if gpus.sms:
            settings["CUDASIM_SMS"] = str(gpus.sms)
        if gpus.forced:
            settings |= {"ONEHOP_SHARING": gpus.sharing, "ONEHOP_MULTICAST": str(gpus.multicast)}
        self.passes(
            f"--device cuda --hosts {gpus.hosts} --seed {seed} --expect-sharing {gpus.sharing} "
            f"--expect-multicast {'yes' if gpus.multicast else 'no'} {arguments}",
            algorithm,
            **settings,
        )
