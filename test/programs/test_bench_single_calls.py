"""Calls timed alone, in the form of DeepSpeed's benchmark."""

import csv
import os
import pty
import subprocess

import pytest
from bench_output import assert_caught, column, report

BENCH = "@bin/onehop-bench -n 2"
SABOTAGED = "@test/onehop-bench-sabotaged -n 2 --elements 64"
COLUMNS = ["#bytes", "#repetitions", "t_min[usec]", "t_max[usec]", "t_avg[usec]", "stddev[%]"]
CSV_HEADER = (
    "#ranks,collective,reduction,dtype,dtype_size,#elements/buffer,message_size,#buffers,"
    "#repetitions,t_min[usec],t_max[usec],t_avg[usec],stddev[%],wait_t_avg[usec]"
)


def test_the_table_and_the_csv_have_deepspeeds_columns(run, tmp_path):
    done = run(f"{BENCH} --elementlist --count 20 --outfile {tmp_path}/out.csv --local_rank=0")
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines() if line]
    table = [[float(word) for word in line] for line in lines if line[0][0] != "#"]
    assert lines.count(COLUMNS) == 1 and "p99" in done.stdout
    assert [row[:2] for row in table] == [[2 << power, 20] for power in range(15)]

    header, *rest = (tmp_path / "out.csv").read_text().splitlines()
    assert header == CSV_HEADER and os.listdir(tmp_path) == ["out.csv"]
    for (size, _, least, most, mean, spread), row in zip(table, csv.reader(rest), strict=True):
        assert 0 < least <= mean <= most
        assert row[:4] == ["2", "allreduce", "sum", "bfloat16"]
        expected = [2, size / 2, size, 1, 20, least, most, mean, spread, 0]
        assert [float(cell) for cell in row[4:]] == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("dtype", ["float16", "float64", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_a_dtype_is_taken_as_the_csv_spells_it(run, dtype):
    done = run(f"{BENCH} --elements 8 --count 2 --dtype {dtype} --outfile -")
    assert done.returncode == 0, done.stderr
    assert f"2,allreduce,sum,{dtype}," in done.stdout


@pytest.mark.parametrize(
    ("words", "elements"),
    [
        ("--elementlist --elements 1", [1]),
        ("--elements 8 --elementlist", [1, 2, 4, 8]),
        ("--elementlist --elements 11", [1, 2, 4, 8, 11]),
        ("--nwarmup 0", [16384]),
    ],
)
def test_the_list_doubles_up_to_and_including_the_last(run, words, elements):
    document = report(run(f"{BENCH} --json --count 2 {words}"))
    assert column(document, "elements") == elements
    assert set(column(document, "collective")) == {"all-reduce"}


@pytest.mark.parametrize("words", ["--cache", "--compute", "--in-place", "--cache --compute"])
def test_every_collective_is_right_in_every_way(run, words):
    every = "all-reduce all-gather reduce-scatter all-reduce-rmsnorm"
    assert len(report(run(f"{BENCH} --json --count 5 {every} {words}"))["rows"]) == 4


def test_one_slow_call_is_in_the_maximum_and_not_in_p99(run):
    """Rank 1 is slow in the third call, which a longer warm-up hides."""
    (row,) = report(run(f"{SABOTAGED} --json --nwarmup 2 --count 1500", SABOTAGE="hiccup"))["rows"]
    assert row["max_us"] >= 200_000 > row["p99_us"] and row["mean_us"] >= 200_000 / 1500
    (row,) = report(run(f"{SABOTAGED} --json --nwarmup 3 --count 5", SABOTAGE="hiccup"))["rows"]
    assert row["max_us"] < 200_000


def test_inputs_are_fresh_unless_cached(run):
    assert_caught(run(f"{SABOTAGED} --count 5", SABOTAGE="frozen"), "in replay 2")
    assert run(f"{SABOTAGED} --count 5 --cache", SABOTAGE="frozen").returncode == 0


def test_a_call_that_writes_nothing_is_caught_in_reused_buffers(run):
    assert_caught(run(f"{SABOTAGED} --count 5 --cache", SABOTAGE="astray"), "in replay 2")


@pytest.mark.parametrize(
    ("name", "cause"), [("nowhere/out.csv", "No such file"), (".", "it is a folder")]
)
def test_a_file_that_cannot_be_written_is_refused_before_the_run(run, tmp_path, name, cause):
    done = run(f"{BENCH} --outfile {tmp_path}/{name}")
    assert (done.returncode, done.stdout, done.stderr.count(cause)) == (1, "", 1), done.stderr


def test_only_a_run_that_was_right_replaces_the_file(run, tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier figures")
    path.chmod(0o600)
    assert run(f"{SABOTAGED} --outfile {path}", SABOTAGE="byte").returncode == 1
    assert path.read_text() == "earlier figures" and os.listdir(tmp_path) == ["out.csv"]
    assert run(f"{SABOTAGED} --outfile {path}").returncode == 0
    assert path.read_text().startswith(CSV_HEADER) and path.stat().st_mode & 0o777 == 0o600


def test_a_link_stays_a_link(run, tmp_path):
    (tmp_path / "real.csv").touch()
    (tmp_path / "link.csv").symlink_to("real.csv")
    assert run(f"{BENCH} --count 2 --outfile {tmp_path}/link.csv").returncode == 0
    assert (tmp_path / "real.csv").read_text().startswith(CSV_HEADER)


def test_a_long_run_shows_progress_on_a_terminal_and_keeps_json_clean(build, clean_env):
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [build / "test/onehop-bench-sabotaged", "-n", "2", "--json", "--count", "220"],
        env=clean_env | {"SABOTAGE": "slow"},
        stdout=subprocess.PIPE,
        stderr=terminal,
        timeout=100,
    )
    os.write(terminal, b"end")
    shown = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert report(done) and b"row 1 of 1, all-reduce of 32768 bytes" in shown


def test_a_gpu_is_used_only_when_asked_for(run, simulator, tmp_path):
    words = "--json --elements 8 --count 2 --nwarmup 1"
    assert report(run(f"{BENCH} {words}", **simulator))["device"] == "cpu"
    done = run(f"{BENCH} {words} --device cuda --outfile {tmp_path}/out.csv", **simulator)
    assert report(done)["device"] == "cuda"
    assert (tmp_path / "out.csv").read_text().endswith("2,allreduce,sum,bfloat16,2,8,16,1,2,,,,,\n")


def test_a_dash_prints_the_csv_alone(run):
    done = run(f"{BENCH} --count 2 --outfile -")
    header, row = done.stdout.splitlines()
    assert (done.returncode, header, row[:16]) == (0, CSV_HEADER, "2,allreduce,sum,")
    assert not os.path.exists("-")
    assert "both want the standard output" in run(f"{BENCH} --outfile - --json").stderr
