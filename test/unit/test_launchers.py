"""Each launcher needs no configuration. The mpiruns are real; the rest are their variables."""

import select
import shutil
import socket
import subprocess
import uuid

import pytest
from bootstrap_jobs import by_hand, finish, free_port, wait_for_root

MPIRUNS = {
    "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"],
    "MPICH": ["mpirun.mpich"],
}
RUN = uuid.uuid4().int % 10**9


def torchrun(job, rank, size):
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500 + job,
        "TORCHELASTIC_RUN_ID": RUN,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }


def deepspeed(job, rank, size):
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank,
        "LOCAL_SIZE": size,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500 + job,
    }


def batch_script(size):
    return {"SLURM_JOB_ID": RUN, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": size}


def srun(job, rank, size):
    return {
        **batch_script(64),
        "SLURM_STEP_ID": job,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
        "SLURM_NODEID": 0,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_TASKS_PER_NODE": size,
        "PMI_RANK": rank,
        "PMI_SIZE": size,
    }


def report(name, size, tag="-"):
    return [f"{name}|{r}|{size}|{r}|{size}|{tag * size}|{'y' * size}" for r in range(size)]


@pytest.fixture
def launch(onehop_run):
    def command(name, size):
        words = MPIRUNS.get(name, [onehop_run])
        if not shutil.which(words[0]):
            pytest.skip(f"{words[0]} is not installed")
        return [*words, "-n", size]

    return command


@pytest.mark.parametrize("launcher", [torchrun, deepspeed, srun])
def test_two_jobs_on_one_host_never_meet(start, rank_program, launcher):
    order = [(0, 0), (1, 1), (1, 0), (0, 1)]
    processes = {}
    for job, rank in order:
        variables = {**launcher(job, rank, 2), "ONEHOP_TEST_TAG": job}
        processes[job, rank] = start([rank_program], variables)
        if len(processes) <= 2:
            wait_for_root(processes[job, rank])
    for (job, rank), process in processes.items():
        assert finish(process) == [report(launcher.__name__, 2, str(job))[rank]]


@pytest.mark.parametrize("name", ["onehop-run", *MPIRUNS])
def test_real_jobs_never_meet(start, launch, rank_program, name):
    # Each job's rank 1 comes late, so both wait at once.
    late = 'case $ONEHOP_RANK$PMI_RANK$OMPI_COMM_WORLD_RANK in 1) sleep 0.2;; esac; "$0" again; :'
    command = [*launch(name, 2), "sh", "-c", late, rank_program]
    # MPICH's launcher fails if its input ends just as its ranks do.
    jobs = {tag: start(command, {"ONEHOP_TEST_TAG": tag}, subprocess.DEVNULL) for tag in "ab"}
    for tag, job in jobs.items():
        assert finish(job) == sorted(report(name, 2, tag) * 2)


def test_deepspeed_jobs_with_the_default_port_never_meet(start, rank_program):
    script = 'RANK=0 LOCAL_RANK=0 "$0" & sleep 0.2; RANK=1 LOCAL_RANK=1 "$0"; wait'
    common = {k: v for k, v in deepspeed(0, 0, 2).items() if k not in ("RANK", "LOCAL_RANK")}
    jobs = {
        tag: start(["sh", "-c", script, rank_program], {**common, "ONEHOP_TEST_TAG": tag})
        for tag in "ab"
    }
    for tag, job in jobs.items():
        assert finish(job) == report("deepspeed", 2, tag)


def staggered(start, commands, variables):
    """Job a's rank 0 waits while job b's rank 1 comes; a line on stdin starts each job's other."""
    first = start(commands[0], {**variables, "ONEHOP_TEST_TAG": "a"})
    second = start(commands[1], {**variables, "ONEHOP_TEST_TAG": "b"})
    streams = [first.stderr, second.stderr, first.stdout]
    ready = select.select(streams, [], [], 60)[0]
    assert "waiting while another job joins" in ready[0].readline()
    for job in (first, second):
        job.stdin.write("\n")
        job.stdin.flush()
    return [[line.split("|")[5] for line in finish(job)] for job in (first, second)]


def test_two_scripts_with_one_master_port_never_mix(start, rank_program):
    script = 'RANK=$1 "$0" & read line; RANK=$2 "$0"; wait'
    commands = [["sh", "-c", script, rank_program, *order] for order in ("01", "10")]
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": uuid.uuid4().hex, "MASTER_PORT": 29500}
    assert staggered(start, commands, variables) == [["aa", "aa"], ["bb", "bb"]]


@pytest.mark.parametrize("has_address", [False, True])
def test_ranks_that_outlive_their_script_need_an_address(start, rank_program, has_address):
    """Those of two scripts would have one parent."""
    later = 'while [ "$(cut -d " " -f 4 /proc/$$/stat)" = "$1" ]; do sleep 0.01; done; exec "$0"'
    script = 'for rank in 0 1; do RANK=$rank sh -c "$1" "$0" $$ & done'
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": uuid.uuid4().hex, "MASTER_PORT": 29500}
    variables |= {"ONEHOP_ADDRESS": uuid.uuid4().hex} if has_address else {}
    job = start(["sh", "-c", script, rank_program, later], variables)
    output = "".join(job.communicate(timeout=60))
    assert output.count("|yy" if has_address else "have it wait for its ranks") == 2, output


@pytest.mark.parametrize("tcp", [False, True], ids=["a name", "a port"])
def test_two_launched_jobs_at_one_address_never_mix(start, rank_program, tcp):
    script = 'export SLURM_STEP_ID=$3; SLURM_PROCID=$1 "$0" & read line; SLURM_PROCID=$2 "$0"; wait'
    commands = [["sh", "-c", script, rank_program, *words] for words in ("011", "102")]
    address = f"127.0.0.1:{free_port()}" if tcp else uuid.uuid4().hex
    variables = {**srun(0, 0, 2), "ONEHOP_ADDRESS": address, "ONEHOP_TOKEN": "a"}
    del variables["PMI_RANK"], variables["PMI_SIZE"]
    assert staggered(start, commands, variables) == [["aa", "aa"], ["bb", "bb"]]


def test_a_rank_left_by_a_killed_torchrun_is_not_taken_into_the_next(start, rank_program):
    def rank(number, agent):
        error_file = f"/tmp/torchelastic_{agent}/none_x/attempt_0/{number}/error.json"
        own = {"TORCHELASTIC_ERROR_FILE": error_file, "ONEHOP_TEST_TAG": agent}
        return start([rank_program], torchrun(0, number, 2) | own)

    wait_for_root(rank(1, "a"))
    assert [finish(one)[0] for one in [rank(0, "b"), rank(1, "b")]] == report("torchrun", 2, "b")


@pytest.mark.parametrize("name", ["onehop-run", "MPICH"])
def test_wrappers_that_set_master_port_meet_under_a_launcher(start, launch, rank_program, name):
    script = f'RANK=$ONEHOP_RANK$PMI_RANK WORLD_SIZE=2 MASTER_PORT={RUN} "$0"; :'
    lines = finish(start([*launch(name, 2), "sh", "-c", script, rank_program]))
    assert [line[-3:] for line in lines] == ["|yy", "|yy"]


@pytest.mark.parametrize("nested", [False, True])
def test_mpichs_pmi_port_is_not_taken_for_a_world_of_one(start, launch, rank_program, nested):
    outer = launch("onehop-run", 1) if nested else []
    job = start([*outer, *launch("MPICH", 2), "-pmi-port", "sh", "-c", '"$0"; :', rank_program])
    assert ["PMI_ID is set by a launcher" in line for line in finish(job)] == [True, True]


def test_master_port_is_left_alone(start, rank_program):
    with socket.create_server(("127.0.0.1", 0)) as store:
        port = {"MASTER_PORT": store.getsockname()[1]}
        ranks = [start([rank_program], {**torchrun(0, rank, 2), **port}) for rank in range(2)]
        assert [finish(rank)[0] for rank in ranks] == report("torchrun", 2)
        store.setblocking(False)
        with pytest.raises(BlockingIOError):
            store.accept()


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("MPICH", "onehop-run"), ("onehop-run", "MPICH"), ("onehop-run", "Open MPI")],
)
def test_the_innermost_of_two_real_launchers_wins(start, launch, rank_program, outer, inner):
    job = start([*launch(outer, 1), *launch(inner, 3), rank_program])
    assert finish(job) == report(inner, 3)


@pytest.mark.parametrize("outer", [torchrun, srun])
@pytest.mark.parametrize("inner", ["onehop-run", "MPICH"])
def test_a_real_launcher_wins_over_inherited_variables(start, launch, rank_program, outer, inner):
    assert finish(start([*launch(inner, 2), rank_program], outer(0, 3, 4))) == report(inner, 2)


def test_torchrun_wins_inside_srun_and_inside_onehop_run(start, launch, rank_program):
    inner = ["env", *(f"{name}={value}" for name, value in torchrun(0, 0, 1).items()), rank_program]
    agent = ["sh", "-c", '"$@"; :', "agent", *inner]
    assert finish(start(agent, srun(0, 1, 2))) == report("torchrun", 1)
    assert finish(start([*launch("onehop-run", 1), *agent])) == report("torchrun", 1)


def test_copying_the_rank_into_another_variable_launches_nothing(start, launch, rank_program):
    script = 'RANK=$ONEHOP_RANK WORLD_SIZE=2 "$0"; :'
    job = start([*launch("onehop-run", 2), "sh", "-c", script, rank_program])
    assert finish(job) == report("onehop-run", 2)


@pytest.mark.parametrize(
    "variables",
    [{}, {"RANK": 3}, batch_script(8), {**batch_script(8), "SLURM_STEP_ID": 0xFFFFFFFA}],
    ids=["nothing", "a stray RANK", "sbatch", "salloc"],
)
def test_what_is_no_launcher_gives_rank_0_of_1(start, rank_program, variables):
    assert finish(start([rank_program], variables)) == ["none|0|1|-1|-1|-|y"]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({**torchrun(0, 0, 2), "RANK": "first"}, 'RANK is "first"'),
        ({**torchrun(0, 0, 2), "RANK": -1}, 'RANK is "-1"'),
        (torchrun(0, 2, 2), "RANK is 2, which is out of range since WORLD_SIZE is 2"),
        ({"PMI_RANK": 0}, "PMI_RANK is set, but PMI_SIZE is not"),
        ({"WORLD_SIZE": 2}, "WORLD_SIZE is set, but RANK is not"),
        ({"RANK": 1, "LOCAL_RANK": 1}, "RANK is set by a launcher that onehop cannot read"),
        ({"PMIX_RANK": 0}, "PMIX_RANK is set by a launcher that onehop cannot read"),
        ({**torchrun(0, 0, 16), "LOCAL_WORLD_SIZE": 8}, "8 of the 16 ranks on this host"),
        (
            {**srun(0, 9, 11), "SLURM_NODEID": 2, "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"},
            "3 of the 11 ranks on this host; across hosts, set ONEHOP_ADDRESS",
        ),
        *(
            ({**torchrun(0, 0, 16), "LOCAL_WORLD_SIZE": 8, name: "127.0.0.1"}, "add :port")
            for name in ("ONEHOP_ADDRESS", "ONEHOP_TEST_ADDRESS")
        ),
        *(
            ({**torchrun(0, 3, 4), "ONEHOP_TEST_GROUP": 2, **address}, "needs its own address")
            for address in ({}, {"ONEHOP_ADDRESS": "all"}, {"ONEHOP_TEST_ADDRESS": " "})
        ),
    ],
)
def test_variables_that_cannot_work_are_refused_at_once(start, rank_program, variables, cause):
    [line] = finish(start([rank_program], variables), status=1)
    assert line.startswith("invalid argument") and cause in line


def test_an_unknown_setting_gets_one_warning_without_its_value(start, rank_program):
    names = ["ONEHOP_TIMOUT", "onehop_token", "ONEHOP_BUILD", "ONEHOP_TEST_ANY"]
    process = start(
        [rank_program, "make"], dict.fromkeys(names, "hidden") | {"NCCL_SOCKET_IFNAME": "lo"}
    )
    warnings = process.communicate()[1]
    assert [warnings.count(word) for word in [*names, "hidden"]] == [1, 1, 0, 0, 0]
    assert process.returncode == 0


@pytest.mark.parametrize("size", [1, 2])
def test_sub_groups_with_their_own_names_meet_in_a_job_across_hosts(start, rank_program, size):
    ranks = []
    for rank in range(4):
        group = {"ONEHOP_TEST_GROUP": size, "ONEHOP_TEST_TAG": rank, "LOCAL_WORLD_SIZE": 2}
        if size > 1:
            group["ONEHOP_TEST_ADDRESS"] = f"{RUN}-{rank // size}"
        ranks.append(start([rank_program], torchrun(0, rank, 4) | group))
    tags = [finish(rank)[0].split("|")[5] for rank in ranks]
    assert tags == (["01", "01", "23", "23"] if size > 1 else list("0123"))


@pytest.mark.parametrize("port", ["", f"MASTER_PORT={RUN}"], ids=["no port", "a port"])
def test_ranks_from_subshells_are_told_the_cure_which_works(start, rank_program, port):
    script = f'for r in 0 1; do (RANK=$r WORLD_SIZE=2 {port} "$0"; :) & done; wait'
    command = ["sh", "-c", script, rank_program]
    apart = finish(start(command, {"ONEHOP_TIMEOUT": "100ms"}))
    assert ["give all the same ONEHOP_ADDRESS" in line for line in apart] == [True, True]
    together = finish(start(command, {"ONEHOP_ADDRESS": uuid.uuid4().hex}))
    assert [line[-3:] for line in together] == ["|yy", "|yy"]


def test_a_long_join_gets_one_warning_and_goes_on(start, rank_program):
    local = {"ONEHOP_ADDRESS": uuid.uuid4().hex}
    tcp = {"ONEHOP_ADDRESS": f"127.0.0.1:{free_port()}", "ONEHOP_TOKEN": "sesame"}

    def rank(number, size, place):
        return start([rank_program], by_hand(number, size, ONEHOP_TIMEOUT=60, **place))

    root = rank(0, 4, local)
    wait_for_root(root)
    early = {
        "rank 1, rank 3": root,
        "the other ranks": rank(2, 4, local),
        "rank 0": rank(1, 2, tcp),
    }
    for awaited, process in early.items():
        assert f"still waiting for {awaited} to join at" in process.stderr.readline()
    for process in [rank(1, 4, local), rank(3, 4, local), rank(0, 2, tcp), *early.values()]:
        assert (process.wait(), process.stderr.read()) == (0, "")
