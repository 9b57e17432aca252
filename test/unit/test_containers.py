"""Whole communicators in what a container leaves them, on both back ends."""

import os
import signal
import subprocess
import uuid

import pytest
from bootstrap_jobs import by_hand, finish, free_port

RANKS = 3
MODES = {
    "cpu": {},
    "vmm": {"ONEHOP_SHARING": "vmm"},
    "ipc": {"ONEHOP_SHARING": "ipc"},
    "host": {"ONEHOP_SHARING": "host"},
}


@pytest.fixture(params=MODES)
def start_job(request, start, build):
    """Starts the ranks of programs/job.c, whose sums show the tag."""
    device = "cpu" if request.param == "cpu" else "cuda"
    if device == "cuda" and not (build / "sim/libcuda.so.1").exists():
        pytest.skip("this build has no simulated driver")
    mode = {"LD_LIBRARY_PATH": build / "sim", "ONEHOP_FALLBACK": "never", **MODES[request.param]}

    def start_ranks(tag, variables, inside=(), ranks=range(RANKS)):
        command = [*inside, build / "test/unit/programs/job", device, tag]
        return [start(command, by_hand(rank, RANKS, **mode, **variables)) for rank in ranks]

    return start_ranks


def sums(tag, count):
    totals = (sum(1000 * tag + 10 * call + rank for rank in range(RANKS)) for call in range(count))
    return [f"{total} {total}" for total in totals]


def call_again(ranks):
    for rank in ranks:
        rank.stdin.write("\n")
        rank.stdin.flush()


def check_ends_well(ranks, tag):
    call_again(ranks)
    assert [finish(rank) for rank in ranks] == [sums(tag, 2)] * RANKS


def kill_amid_a_call(ranks, tag):
    assert [rank.stdout.readline().strip() for rank in ranks] == sums(tag, 1) * RANKS
    call_again(ranks[1:])
    for rank in ranks:
        os.killpg(rank.pid, signal.SIGKILL)


@pytest.fixture
def container(start):
    """Gives the words that run a command with only loopback, and with the mounts of a script."""

    def make(script):
        ready = f"ip link set lo up && {script} && echo ready && read line"
        holder = start(["env", "unshare", "--mount", "--net", "sh", "-c", ready])
        if not holder.stdout.readline():
            pytest.skip(f"no container can be made: {holder.stderr.read().strip()}")
        return ["nsenter", "--mount", "--net", "--target", str(holder.pid)]

    return make


def test_no_dev_shm_no_writable_folder_and_only_loopback(start_job, container):
    read_only = "mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp"
    inside = container(f"mount -t tmpfs -o ro,size=4k none /dev/shm && {read_only}")
    assert subprocess.run([*inside, "touch", "/dev/shm/x"], capture_output=True).returncode
    check_ends_well(start_job(1, {"MASTER_PORT": 1}, inside), 1)
    tcp = {"ONEHOP_ADDRESS": "localhost:4000", "ONEHOP_TOKEN": "a"}
    check_ends_well(start_job(2, tcp, inside), 2)


def test_a_killed_job_leaves_no_file(start_job, container):
    folders = ["/dev/shm", "/run", "/var/tmp"]
    inside = container(" && ".join(f"mount -n -t tmpfs none {folder}" for folder in folders))
    places = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], "/var/tmp")
    ranks = start_job(1, {"MASTER_PORT": 1, **places}, [*inside, "env", "--chdir=/var/tmp"])
    kill_amid_a_call(ranks, 1)
    listing = subprocess.check_output([*inside, "find", *folders], text=True)
    assert listing.split() == folders


@pytest.mark.parametrize("tcp", [False, True], ids=["a name", "a port"])
def test_containers_with_one_network_and_two_boot_ids_are_one_host(start_job, tmp_path, tcp):
    (tmp_path / "boot_id").write_text(f"{uuid.uuid4()}\n")
    script = f'mount --bind {tmp_path}/boot_id /proc/sys/kernel/random/boot_id && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("no container can be made")
    address = f"127.0.0.1:{free_port()}" if tcp else uuid.uuid4().hex
    place = {"ONEHOP_ADDRESS": address, "ONEHOP_TOKEN": "a"}
    ranks = start_job(1, place, ranks=[0]) + start_job(1, place, inside, ranks=[1, 2])
    check_ends_well(ranks, 1)


def test_two_jobs_at_once_never_meet(start_job):
    run = uuid.uuid4().hex
    jobs = {1: [], 2: []}
    for rank in range(RANKS):
        for tag, ranks in jobs.items():
            ranks += start_job(tag, {"MASTER_ADDR": run, "MASTER_PORT": tag}, ranks=[rank])
    for tag, ranks in jobs.items():
        check_ends_well(ranks, tag)


@pytest.mark.parametrize("tcp", [False, True], ids=["a name", "a port"])
def test_a_job_restarts_right_after_sigkill(start_job, tcp):
    address = f"127.0.0.1:{free_port()}" if tcp else uuid.uuid4().hex
    place = {"ONEHOP_ADDRESS": address, "ONEHOP_TOKEN": "a"}
    kill_amid_a_call(start_job(1, place), 1)
    check_ends_well(start_job(2, place), 2)
