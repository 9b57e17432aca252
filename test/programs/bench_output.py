"""Reading what onehop-bench printed."""

import json


def report(done):
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert document["correct"] and document["rows"]
    assert all(row["correct"] for row in document["rows"])
    return document


def column(document, key):
    return [row[key] for row in document["rows"]]


def assert_caught(done, place):
    assert done.returncode == 1, done.stderr
    assert "WRONG" in done.stdout and place in done.stderr, done.stderr
