"""onehop-probe --settings"""

import json
import re
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def listed(build, clean_env):
    def listed(*arguments, **variables):
        command = [build / "bin/onehop-probe", "--settings", *arguments]
        return subprocess.run(command, env=clean_env | variables, capture_output=True, text=True)

    return listed


def test_it_lists_the_settings_that_the_manual_has(listed):
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    documented = re.findall(r"^\| `([A-Z0-9_]+)`", manual, re.MULTILINE)
    assert sorted(line.split()[0] for line in listed().stdout.splitlines()) == sorted(documented)
    assert re.search(r"^ONEHOP_TIMEOUT +600s \(default\)$", listed().stdout, re.MULTILINE)


def test_values_are_shown_as_they_were_understood(listed):
    typed = {
        "ONEHOP_TIMEOUT": (" 1.5 S", "1500ms"),
        "ONEHOP_WARN_AFTER": ("never", "forever"),
        "ONEHOP_MAX_BUFFER_BYTES": ("64K\r", "65536"),
        "ONEHOP_SHARING": ("Host, cudaIpc", "ipc,host"),
        "ONEHOP_MULTICAST": ("No", "off"),
        "ONEHOP_ALGORITHM": ("TWO_SHOT", "two-shot"),
        "ONEHOP_TUNING": ('a "b".txt', 'a "b".txt'),
    }
    shown = json.loads(listed("--json", **{name: pair[0] for name, pair in typed.items()}).stdout)
    assert {name: entry["value"] for name, entry in shown.items() if entry["set"]} == {
        name: pair[1] for name, pair in typed.items()
    }


def test_secrets_stay_out_and_mistakes_are_named(listed):
    done = listed(ONEHOP_TOKEN="hunter2", ONEHOP_ADDRESS="hunter3", ONEHOP_TIMOUT="1")
    assert done.returncode == 0
    assert "hunter" not in done.stdout
    assert "ONEHOP_TIMOUT is not one of" in done.stderr
    bad = listed(ONEHOP_FALLBACK="maybe")
    assert (bad.returncode, bad.stdout) == (64, "")
    assert 'ONEHOP_FALLBACK is "maybe"' in bad.stderr
    assert listed("--require", "gpu").returncode == 64


def test_bytes_that_are_not_utf8_do_not_spoil_the_json(probe):
    report = probe("--settings", "--json", ONEHOP_HOST_ID='é"\udcff1\udcc3')
    assert report["ONEHOP_HOST_ID"]["value"] == 'é"1'
