import os
import signal
import sys
from pathlib import Path

import pytest
from bootstrap_jobs import finish, wait_until


@pytest.fixture
def job(start, onehop_run):
    def start_job(size, script, *options):
        return start([onehop_run, "-n", size, *options, "sh", "-c", script])

    return start_job


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0]


def is_gone(pid):
    try:
        return state_of(pid) == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def read_pids(process, lines):
    return [int(word) for _ in range(lines) for word in process.stdout.readline().split()]


def test_every_rank_gets_its_number_and_the_arguments_untouched(start, onehop_run):
    script = 'echo "$ONEHOP_RANK/$ONEHOP_WORLD_SIZE $0 $1 $2"'
    process = start([onehop_run, "-n", " 3\r", "sh", "-c", script, "-n", "--help", "a  b"])
    assert finish(process) == [f"{rank}/3 -n --help a  b" for rank in range(3)]


def test_only_rank_0_reads_stdin(job):
    output, _ = job(3, 'echo "$ONEHOP_RANK:$(cat)"').communicate("typed")
    assert sorted(output.split()) == ["0:typed", "1:", "2:"]


def test_the_others_may_speak_after_a_failure_and_are_then_ended(job):
    script = """case $ONEHOP_RANK in
        0) trap '' TERM; exec sleep 100;;
        1) trap 'echo terminated; exit' TERM; sleep 100 & wait;;
        2) exit 7;;
        3) sleep 0.1; echo last words;;
    esac"""
    process = job(4, script)
    output, errors = process.communicate(timeout=60)
    assert sorted(output.splitlines()) == ["last words", "terminated"]
    assert errors == "onehop-run: rank 2 exited with status 7\n"
    assert process.returncode == 7


def test_a_killed_rank_is_blamed_rather_than_those_that_noticed(job):
    process = job(3, "[ $ONEHOP_RANK = 1 ] && kill -KILL $$; exit 1")
    assert "rank 1 was killed by signal 9" in process.communicate()[1]
    assert process.returncode == 128 + 9


def test_every_failed_rank_is_listed_with_its_status(job):
    process = job(5, "case $ONEHOP_RANK in 0|2) exit 1;; 3) sleep 0.1; exit 42;; esac")
    assert process.communicate()[1].splitlines() == [
        "onehop-run: ranks 0, 2 exited with status 1",
        "onehop-run: rank 3 exited with status 42",
    ]


def test_np_is_taken_as_mpirun_takes_it(start, onehop_run):
    assert finish(start([onehop_run, "-np", 2, "printenv", "ONEHOP_RANK"])) == ["0", "1"]


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_are_passed_on(start, onehop_run, name):
    number = getattr(signal, "SIG" + name)
    script = f"trap 'echo caught; exit 0' {name}; echo $$; sleep 100 & wait"
    process = start(
        [onehop_run, "-n", 2, "sh", "-c", script],
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    read_pids(process, 2)
    process.send_signal(number)
    assert finish(process) == ["caught", "caught"]


@pytest.mark.parametrize(
    ("stop", "then"), [("TSTP", "CONT"), ("TTIN", "CONT"), ("TTOU", "CONT"), ("TSTP", "KILL")]
)
def test_job_control_reaches_the_ranks_and_their_children(start, onehop_run, stop, then):
    # A process group of its own, as a shell gives it. Linux drops stop signals to an orphaned one.
    shell = (
        "import os, subprocess, sys;"
        "job = subprocess.Popen(sys.argv[1:], preexec_fn=os.setpgrp); job.wait(); input()"
    )
    script = "setsid sleep 100 & other=$!; sleep 100 & echo $PPID $$ $other $!; wait"
    process = start([sys.executable, "-c", shell, onehop_run, "-n", 2, "sh", "-c", script])
    pids = read_pids(process, 2)
    launcher = os.getpgid(pids[0])
    try:
        wait_until(lambda: os.getpgid(pids[2]) == pids[2] and os.getpgid(pids[6]) == pids[6])
        os.kill(launcher, getattr(signal, "SIG" + stop))
        wait_until(lambda: {state_of(pid) for pid in [launcher, *pids]} == {"T"})
        if then == "CONT":
            os.kill(launcher, signal.SIGCONT)
            wait_until(lambda: {state_of(pid) for pid in [launcher, *pids]} == {"S"})
    finally:
        os.kill(launcher, signal.SIGKILL)
    wait_until(lambda: all(is_gone(pid) for pid in pids))


@pytest.mark.parametrize("victim", ["onehop-run", "its supervisor", "nobody"])
def test_no_orphan_is_left(job, victim):
    process = job(2, "setsid sleep 100 & echo $PPID $$ $!; [ $ONEHOP_RANK = 1 ] || read line; :")
    pids = read_pids(process, 2)
    if victim == "nobody":
        process.stdin.close()
    else:
        os.kill(process.pid if victim == "onehop-run" else pids[0], signal.SIGKILL)
    wait_until(lambda: all(is_gone(pid) for pid in pids))


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-n", 0, "true"], 64, "must be 1 to 72"),
        (["-n", 73, "true"], 64, "must be 1 to 72"),
        (["-n", "two", "true"], 64, '-n is "two"'),
        (["true"], 64, "give -n"),
        (["-n", 2], 64, "no program"),
        (["-n", 2, "--bind-to", "rack", "true"], 64, "core, numa, socket or none"),
        (["-n", 2, "no-such-program"], 127, "cannot run no-such-program: No such file"),
        (["-n", 2, "/dev/null"], 126, "Permission denied"),
    ],
)
def test_bad_arguments_get_one_message_with_the_cause(start, onehop_run, arguments, status, cause):
    process = start([onehop_run, *arguments])
    assert process.communicate()[1].count(cause) == 1
    assert process.returncode == status
