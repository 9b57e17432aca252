import re
import subprocess


def test_counts_are_logged_once_at_destroy_or_exit_and_not_by_a_child(build, clean_env):
    program = build / "test/unit/programs/counted"
    env = clean_env | {"ONEHOP_LOG": "info"}
    logged = subprocess.run(program, env=env, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"calls by path: one-shot (\d+)", logged) == ["1", "2"]
    assert subprocess.run(program, env=clean_env, capture_output=True, check=True).stderr == b""
