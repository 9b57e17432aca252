"""Reads the programs' JSON into what plot.py draws."""

import json
from dataclasses import dataclass, field
from pathlib import Path

MOST_FILE_BYTES = 16 << 20
MOST_LABEL_LETTERS = 100
MOST_PANELS = 16
MOST_RANKS = 72
MOST_NUMBER = 1e15
PEER_NAMES = {
    "intelmpi": "Intel MPI",
    "openmpi5": "Open MPI 5",
    "mpich5": "MPICH 5",
    "openmpi": "Open MPI 4",
    "mpich": "MPICH 4",
}


class BadInput(Exception):
    pass


@dataclass
class Series:
    label: str
    is_floor: bool = False  # a bound, not a way to run the collective
    times: dict[float, float] = field(default_factory=dict)  # microseconds, by bytes
    p99: dict[float, float] = field(default_factory=dict)


@dataclass
class Chart:
    title: str
    panels: dict[str, list[Series]] = field(default_factory=dict)  # by collective

    def add(self, row: "Node", label: str, time: "Node", is_floor: bool = False) -> Series:
        panel = self.panels.setdefault(row["collective"].text(), [])
        series = next((known for known in panel if known.label == label), None)
        if series is None:
            panel.append(series := Series(label, is_floor))
        series.times[row["bytes"].number()] = time.number()
        return series


@dataclass
class Grid:
    title: str
    values: dict[tuple[int, int], float] = field(default_factory=dict)


@dataclass
class Pairs:
    title: str
    labels: list[str]
    grids: list[Grid]
    flagged: set[tuple[int, int]]


def printable(text: str) -> str:
    shown = "".join(letter if letter.isprintable() else " " for letter in text)
    return shown if len(shown) <= MOST_LABEL_LETTERS else shown[:MOST_LABEL_LETTERS] + "…"


@dataclass
class Node:
    """A JSON value that knows its place, for errors. An absent one is null."""

    value: object
    place: str = ""

    def __bool__(self) -> bool:
        return self.value is not None

    def refuse(self, wanted: str) -> BadInput:
        found = printable(json.dumps(self.value)) if self else "missing"
        return BadInput(f"{self.place or 'the file'} should be {wanted}, but is {found}")

    def __getitem__(self, key: str) -> "Node":
        if not isinstance(self.value, dict):
            raise self.refuse("an object")
        return Node(self.value.get(key), f"{self.place}.{printable(key)}".lstrip("."))

    def members(self) -> list[tuple[str, "Node"]]:
        if not self:
            return []
        if not isinstance(self.value, dict):
            raise self.refuse("an object")
        return [(printable(key), self[key]) for key in self.value]

    def elements(self) -> list["Node"]:
        if not isinstance(self.value, list) or not self.value:
            raise self.refuse("a list with entries")
        return [Node(value, f"{self.place}[{i}]") for i, value in enumerate(self.value)]

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.refuse("text")
        return printable(self.value)

    def number(self) -> float:
        value = self.value
        if not isinstance(value, int | float) or value is True or not 0 < value < MOST_NUMBER:
            raise self.refuse("a positive number")
        return value

    def index(self, count: int) -> int:
        if not isinstance(self.value, int | float) or self.value not in range(count):
            raise self.refuse(f"a whole number below {count}")
        return int(self.value)


def refuse_simulated(run: Node) -> None:
    if run["times"].text() != "measured":
        raise BadInput("the run was simulated, so it has no times to plot")


def read_benchmark(run: Node) -> Chart:
    rows = run["rows"].elements()
    refuse_simulated(run)
    if run["correct"].value is False:
        raise BadInput("the run gave wrong results, so its times are not plotted")
    chart = Chart(
        f"Measured on {run['device_name'].text()}: {run['dtype'].text()} {run['op'].text()}\n"
        f"{run['ranks'].number():g} ranks, {run['placement'].text()}"
    )
    for row in rows:
        nccl = [("NCCL at its best", row["nccl"])] if row["nccl"] else []
        for label, result in [("onehop", row), *nccl, *row["baselines"].members()]:
            is_floor = label.startswith("empty-kernel")
            series = chart.add(row, label, result["time_us"], is_floor)
            if result["p99_us"]:
                series.p99[row["bytes"].number()] = result["p99_us"].number()
    return chart


def read_comparison(run: Node) -> Chart:
    """Only the fewest ranks, with inputs rewritten, as an application's are."""
    rows = [row for row in run["rows"].elements() if row["input"].text() == "rewritten"]
    if not rows:
        raise BadInput("no row has rewritten inputs")
    ranks = min(row["ranks"].number() for row in rows)
    chart = Chart(
        f"Measured on {run['machine'].text()} ({run['cores'].number():g} cores, "
        f"{run['isa'].text()})\n{ranks:g} ranks, fp32, inputs rewritten before each call"
    )
    for row in rows:
        if row["ranks"].number() != ranks:
            continue
        chart.add(row, "onehop", row["onehop_us"])
        for name, peer in row["peers"].members():
            # A peer's own time is from another job, when the machine may have been slower.
            time = Node(row["onehop_us"].number() * peer["ratio"].number(), peer.place)
            chart.add(row, f"{PEER_NAMES.get(name, name)} at its best", time)
    return chart


def read_pairs(run: Node) -> Pairs:
    check = run["check"]
    if not check:
        raise BadInput("it has no pairs; run `onehop-probe --check --json`")
    refuse_simulated(check)
    labels = [rank["label"].text() for rank in check["ranks"].elements()]
    if len(labels) > MOST_RANKS:
        raise BadInput(f"it has {len(labels)} ranks, and the most is {MOST_RANKS}")
    grids = {"latency_us": Grid("latency, µs"), "bandwidth_gbps": Grid("bandwidth, GB/s")}
    flagged = set()
    for pair in check["pairs"].elements():
        a, b = pair["a"].index(len(labels)), pair["b"].index(len(labels))
        for key, grid in grids.items():
            if pair[key]:
                grid.values[a, b] = grid.values[b, a] = pair[key].number()
        if pair["outlier"].value is True or pair["ok"].value is False:
            flagged |= {(a, b), (b, a)}
    measured = [grid for grid in grids.values() if grid.values]
    if not measured:
        raise BadInput("no pair has a time")
    return Pairs(f"Pairs measured from {run['host'].text()}", labels, measured, flagged)


def read(path: Path) -> Chart | Pairs:
    with path.open("rb") as file:
        content = file.read(MOST_FILE_BYTES + 1)
    try:
        if len(content) > MOST_FILE_BYTES:
            raise BadInput(f"it is larger than {MOST_FILE_BYTES >> 20} MiB")
        run = Node(json.loads(content))
        kind = run["kind"]
        if kind and kind.value not in ("probe", "compare"):
            raise kind.refuse('"probe" or "compare"')
        if kind.value == "probe":
            return read_pairs(run)
        chart = read_comparison(run) if kind else read_benchmark(run)
        if len(chart.panels) > MOST_PANELS:
            raise BadInput(f"it has more than {MOST_PANELS} collectives")
        return chart
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: this is not the output of --json: {error}") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def overlay(charts: list[tuple[Path, Chart]]) -> Chart:
    """Several runs in one chart, each line named after its file."""
    if len(charts) == 1:
        return charts[0][1]
    lines = dict.fromkeys(line for _, chart in charts for line in chart.title.splitlines())
    merged = Chart("\n".join(lines))
    stems_differ = len({path.stem for path, _ in charts}) == len(charts)
    for path, chart in charts:
        name = printable(path.stem if stems_differ else str(path))
        for collective, panel in chart.panels.items():
            for series in panel:
                series.label = f"{name}: {series.label}"
            merged.panels.setdefault(collective, []).extend(panel)
    return merged
