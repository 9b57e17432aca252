"""Addresses, deaths and limits, with each rank in its own process."""

import os
import re
import resource
import signal
import socket
import time
import uuid

import pytest
from bootstrap_jobs import by_hand, finish, free_port, listening_names, wait_for_root, wait_until


@pytest.fixture(params=["one host", "three hosts"])
def place(request):
    """The variables of each rank of three."""
    if request.param == "one host":
        name = uuid.uuid4().hex
        return lambda rank: by_hand(rank, 3, ONEHOP_ADDRESS=name)
    tcp = {"ONEHOP_ADDRESS": f"127.0.0.1:{free_port()}", "ONEHOP_TOKEN": uuid.uuid4().hex}
    return lambda rank: by_hand(rank, 3, ONEHOP_HOST_ID=rank, **tcp)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_host_and_port_with_a_token(start, rank_program, host):
    if "::" in host and not has_ipv6():
        pytest.skip("no IPv6 on loopback")
    tcp = {"ONEHOP_ADDRESS": f"{host}:{free_port()}", "ONEHOP_TOKEN": "sesame"}
    ranks = [
        start([rank_program, "again"], by_hand(rank, 3, ONEHOP_HOST_ID=rank // 2, **tcp))
        for rank in (2, 1, 0)
    ]
    assert [finish(rank)[1][-3:] for rank in ranks] == ["nny", "yyn", "yyn"]


def test_sixteen_ranks_on_four_hosts_under_one_launcher(start, onehop_run, rank_program):
    script = 'ONEHOP_HOST_ID=$((ONEHOP_RANK / 4)) exec "$0" barrier'
    lines = finish(start([onehop_run, "-n", 16, "sh", "-c", script, rank_program]))
    reached = {int(line.split("|")[1]): line.split("|")[-1] for line in lines}
    assert reached == {r: "".join("ny"[p // 4 == r // 4] for p in range(16)) for r in range(16)}


def test_a_made_address_travels_as_text(start, rank_program):
    first = start([rank_program, "make"], by_hand(0, 2, NCCL_SOCKET_IFNAME="lo"))
    address = first.stdout.readline()
    second = start([rank_program], by_hand(1, 2, ONEHOP_ADDRESS=address))
    assert finish(second)[0].endswith("|yy")
    assert first.wait() == 0


def test_another_jobs_rank_is_turned_away_and_the_job_starts(start, rank_program):
    address = f"127.0.0.1:{free_port()}"

    def rank(number, token):
        secret = {"ONEHOP_ADDRESS": address, "ONEHOP_TOKEN": token, "ONEHOP_TEST_TAG": token}
        return start([rank_program], by_hand(number, 2, **secret))

    stranger, first = rank(1, "b"), rank(0, "a")
    assert "another secret" in finish(stranger, status=1)[0]
    assert all("|aa|" in finish(process)[0] for process in (rank(1, "a"), first))


def test_a_port_that_is_taken_is_named(start, rank_program):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        variables = by_hand(0, 2, ONEHOP_ADDRESS=address, ONEHOP_TOKEN="a", ONEHOP_TIMEOUT="100ms")
        [line] = finish(start([rank_program], variables), status=1)
    assert f"{address}: the port is in use" in line


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_is_named_though_a_forked_child_lives_on(start, rank_program, place, victim):
    ranks = [
        start([rank_program, *(["fork", "hold"] if rank == victim else ["barrier"])], place(rank))
        for rank in range(3)
    ]
    dead = ranks.pop(victim)
    assert [dead.stdout.readline() for _ in range(2)][1] == "forked\n"
    dead.kill()
    for rank in ranks:
        assert f"peer lost: rank {victim} died" in finish(rank, status=1)[0]
    # The same address serves again at once, while that child is still there.
    for rank in [start([rank_program, "barrier"], place(rank)) for rank in range(3)]:
        finish(rank)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_while_joining_is_named(start, rank_program, victim):
    name = uuid.uuid4().hex
    ranks = [start([rank_program], by_hand(0, 3, ONEHOP_ADDRESS=name))]
    wait_for_root(ranks[0])
    ranks.append(start([rank_program], by_hand(1, 3, ONEHOP_ADDRESS=name)))
    wait_until(lambda: listening_names(ranks[1]))
    wait_until(lambda: all(is_asleep(rank) for rank in ranks * 3))
    ranks.pop(victim).kill()
    assert f"peer lost: rank {victim} died" in finish(ranks[0], status=1)[0]


def is_asleep(process):
    with open(f"/proc/{process.pid}/stat") as stat:
        return stat.read().rsplit(") ", 1)[1][0] == "S"


def test_a_rank_that_aborts_and_exits_is_reported_as_aborted(start, rank_program, place):
    steps = ["barrier", "abort", "barrier"]
    ranks = [start([rank_program, step], place(rank)) for rank, step in enumerate(steps)]
    for rank in (ranks[0], ranks[2]):
        output, log = rank.communicate()
        assert output.endswith("aborted: rank 1 gave up\n")
        assert log.count("rank 1 gave up") == 1


def test_a_closed_stderr_raises_no_sigpipe(start, rank_program):
    process = start([rank_program, "hold", "abort"])
    process.stderr.close()
    process.stdin.close()
    assert process.wait() == 0


def test_a_paused_rank_only_delays_the_rest(start, rank_program, place):
    ranks = [start([rank_program, "hold", *["barrier"] * 3], place(rank)) for rank in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    ranks[0].send_signal(signal.SIGSTOP)
    for rank in ranks:
        rank.stdin.close()
    wait_until(lambda: is_asleep(ranks[1]) and is_asleep(ranks[2]))
    ranks[0].send_signal(signal.SIGCONT)
    assert [rank.wait() for rank in ranks] == [0, 0, 0]


@pytest.mark.parametrize("limit", [9, 14], ids=["while joining", "while receiving descriptors"])
def test_one_rank_out_of_descriptors_tells_all_the_cure(start, rank_program, limit):
    name = uuid.uuid4().hex

    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    ranks = [start([rank_program, "barrier"], by_hand(0, 7, ONEHOP_ADDRESS=name))]
    wait_for_root(ranks[0])
    for rank in range(1, 7):
        variables = by_hand(rank, 7, ONEHOP_ADDRESS=name)
        ranks.append(
            start([rank_program, "barrier"], variables, preexec_fn=restrict if rank == 3 else None)
        )
    for rank in ranks:
        line = finish(rank, status=1)[0]
        assert "rank 3" in line and f"limit of {limit} open files; raise it (ulimit -n)" in line


def test_time_spent_stopped_does_not_count_against_joining(start, rank_program):
    place = {"ONEHOP_ADDRESS": uuid.uuid4().hex, "ONEHOP_TIMEOUT": "4s"}
    ranks = [start([rank_program], by_hand(0, 3, **place))]
    wait_for_root(ranks[0])
    ranks.append(start([rank_program], by_hand(1, 3, **place)))
    wait_until(lambda: listening_names(ranks[1]))
    for rank in ranks:
        rank.send_signal(signal.SIGSTOP)
    time.sleep(4.2)
    for rank in ranks:
        rank.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    ranks.append(start([rank_program], by_hand(2, 3, **place)))
    assert [finish(rank)[0][-4:] for rank in ranks] == ["|yyy"] * 3


def test_a_goodbye_reaches_a_stopped_peer_whose_socket_is_full(start, rank_program):
    place = {"ONEHOP_ADDRESS": uuid.uuid4().hex}
    leaver = start([rank_program, "hold", "arrive"], by_hand(0, 2, **place))
    stopped = start([rank_program, "hold", "arrive", "wait"], by_hand(1, 2, **place))
    assert leaver.stdout.readline() and stopped.stdout.readline()
    stopped.send_signal(signal.SIGSTOP)
    leaver.stdin.close()
    time.sleep(1)
    stopped.send_signal(signal.SIGCONT)
    assert finish(stopped) == [] and leaver.wait() == 0


@pytest.mark.parametrize("hard", [False, True], ids=["soft", "hard"])
def test_many_communicators_outgrow_only_a_hard_limit_on_files(start, onehop_run, build, hard):
    limits = (128, 128 if hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    job = start(
        [onehop_run, "-n", 2, build / "test/unit/programs/job", "cpu", 1, 120],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
    )
    lines = finish(job, status=int(hard))
    expected = r".*\([a-z_4, ]+\): this process has reached its limit.*" if hard else "2001 2001"
    assert [bool(re.fullmatch(expected, line)) for line in lines] == [True, True], lines


def test_a_local_job_needs_no_interface(start, rank_program):
    first = start([rank_program, "make"], by_hand(0, 2, NCCL_SOCKET_IFNAME="nosuch"))
    made = {"ONEHOP_ADDRESS": first.stdout.readline()}
    assert finish(start([rank_program], by_hand(1, 2, **made)))[0].endswith("|yy")
    tcp = {"ONEHOP_ADDRESS": f"127.0.0.1:{free_port()}", "ONEHOP_TOKEN": "a"}
    ranks = [start([rank_program], by_hand(r, 2, NCCL_SOCKET_IFNAME="nosuch", **tcp)) for r in "01"]
    assert [finish(rank)[0][-3:] for rank in ranks] == ["|yy"] * 2


def test_closed_standard_descriptors_stay_free(start, rank_program, place):
    script = 'exec "$0" barrier <&- 2>&-'
    ranks = [start(["sh", "-c", script, rank_program], place(rank)) for rank in range(2)]
    last = start([rank_program, "hold", "barrier"], place(2))
    reached = [rank.stdout.readline().split("|")[-1] for rank in ranks]
    assert reached in (["yyy\n", "yyy\n"], ["ynn\n", "nyn\n"])
    for rank in ranks:
        assert not {"0", "2"} & set(os.listdir(f"/proc/{rank.pid}/fd"))
    for rank in [last, *ranks]:
        finish(rank)


@pytest.mark.parametrize(("level", "lines"), [("error", 1), ("off", 0)])
def test_the_log_level_is_the_one_read_with_the_settings(start, rank_program, level, lines):
    process = start([rank_program, "quiet", "abort"], {"ONEHOP_LOG": level})
    assert process.communicate()[1].count("gave up") == lines
