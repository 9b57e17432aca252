import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCH = Path(__file__).parents[2] / "bench"
sys.path.insert(0, str(BENCH))
import plot  # noqa: E402

ROW = {"collective": "all-reduce", "bytes": 1024, "time_us": 2.0, "p99_us": 2.5}
RUN = {
    "times": "measured",
    "device_name": "a GPU",
    "dtype": "bf16",
    "op": "sum",
    "ranks": 2,
    "placement": "a GPU each",
    "rows": [ROW | {"bytes": 4096, "time_us": 3.0, "nccl": {"time_us": 9.0}}, ROW],
}


@pytest.fixture
def save(tmp_path):
    def save(document, name="run.json"):
        text = document if isinstance(document, str) else json.dumps(document)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def words_in(svg):
    return [text.strip() for text in ElementTree.parse(svg).getroot().itertext()]


def lines_of(*files):
    (axes,) = plot.draw_chart(plot.load(list(files), None)).axes
    return {line.get_label(): line.get_xydata().tolist() for line in axes.get_lines()}


def test_the_script_plots_a_real_run(run, save, tmp_path):
    names = "all-reduce reduce-scatter broadcast all-to-all all-gather-v"
    file = save(run(f"@bin/onehop-bench -n 2 --device cpu --json --samples 2 -e 64 {names}").stdout)
    done = run(f"{sys.executable} -B {BENCH}/plot.py {file} -o {tmp_path}/run.svg")
    assert done.returncode == 0, done.stderr
    assert {*names.split(), "onehop"} <= set(words_in(tmp_path / "run.svg"))


def test_a_run_of_every_collective_has_a_panel_for_each(run, save):
    names = (
        run("@bin/onehop-bench none").stderr.split("choose from ")[1].splitlines()[0].split(", ")
    )
    assert "all-reduce" in names
    rows = [ROW | {"collective": name} for name in names]
    assert len(plot.load([save(RUN | {"rows": rows})], None).panels) == len(names)


def test_lines_hold_the_files_times_in_order_of_size(save):
    assert lines_of(save(RUN)) == {
        "onehop": [[1024, 2], [4096, 3]],
        "NCCL at its best": [[4096, 9]],
    }
    assert {"a: onehop", "b: onehop"} < set(lines_of(save(RUN, "a.json"), save(RUN, "b.json")))


def test_a_comparison_shows_the_fewest_ranks_with_rewritten_inputs(save):
    row = {"collective": "all-reduce", "ranks": 2, "bytes": 8, "input": "rewritten"}
    row |= {"onehop_us": 1, "peers": {"mpich": {"us": 12, "ratio": 4}}}
    rows = [row, row | {"ranks": 8, "onehop_us": 30}, row | {"input": "untouched", "onehop_us": 7}]
    document = {"kind": "compare", "machine": "a CPU", "cores": 2, "isa": "avx2", "rows": rows}
    assert lines_of(save(document)) == {
        "onehop": [[8, 1]],
        "MPICH 4 at its best": [[8, 4]],
    }


def test_pairs_are_mirrored_and_a_failed_one_is_marked(save):
    pairs = [
        {"a": 0, "b": 1, "ok": True, "latency_us": 2, "bandwidth_gbps": 300},
        {"a": 0, "b": 2, "ok": True, "latency_us": 5, "bandwidth_gbps": 20, "outlier": True},
        {"a": 1, "b": 2, "ok": False, "latency_us": None, "bandwidth_gbps": None},
    ]
    check = {"times": "measured", "ranks": [{"label": f"GPU{i}"} for i in range(3)], "pairs": pairs}
    file = save({"kind": "probe", "host": "node", "check": check})
    latency, bandwidth = (a for a in plot.draw_pairs(plot.load([file], None)).axes if a.images)
    assert latency.images[0].get_array().tolist() == [
        [None, 2, 5],
        [2, None, None],
        [5] + [None] * 2,
    ]
    assert bandwidth.images[0].get_array()[2, 0] == 20
    assert len(latency.patches) == 4 and "failed" in [text.get_text() for text in latency.texts]


def test_labels_stay_text(save, tmp_path):
    label = r"_$\frac{a$ <b> & 100%"
    row = ROW | {"baselines": {label: {"time_us": 5}}}
    file = save(RUN | {"device_name": label + "\x00\ud800", "rows": [row]})
    plot.plot([file], tmp_path / "run.SVG", "ALL_REDUCE", None)
    assert sum(label in text for text in words_in(tmp_path / "run.SVG")) == 2


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("", "not the output of --json"),
        ("onehop 0.1.0 on a GPU", "line 1 column 1"),
        pytest.param("[" * 100_000, "not the output of --json", id="nested"),
        ([], "the file should be an object"),
        ({}, "rows should be a list with entries, but is missing"),
        (RUN | {"times": "simulated: no time"}, "was simulated"),
        (RUN | {"correct": False}, "gave wrong results"),
        (RUN | {"rows": [ROW, ROW | {"time_us": "2,5"}]}, "rows[1].time_us should be a posit"),
        (RUN | {"rows": [ROW | {"bytes": float("nan")}]}, "rows[0].bytes should be a positive"),
        ({"kind": "probe"}, "run `onehop-probe --check --json`"),
    ],
)
def test_a_bad_file_is_named_with_the_cause_and_an_old_plot_stays(save, document, cause):
    output = save("an earlier plot", "run.png")
    with pytest.raises(plot.BadInput) as refusal:
        plot.plot([save(document)], output, None, None)
    assert "run.json: " in str(refusal.value) and cause in str(refusal.value)
    assert output.read_text() == "an earlier plot"
