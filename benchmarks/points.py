"""Published measurements, each with the machine and the path that it was taken on."""

import csv
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

import gputopo
from gputopo.hardware.speeds import Speeds
from gputopo.interconnect.expected import Expectation, along
from gputopo.interconnect.paths import CollectivePath, path_of
from gputopo.reading.measurement import COPY_TESTS, Test
from gputopo.reading.network import parse_network
from tests import published

MIB = 2**20
# Sources of measured.csv and of the logs that points.csv has under a name of its own.
SAME_SOURCE = {"superbenchmark": "superbench", "coreweave": "coreweave", "hypercomputer": "a3mega"}


class Point(NamedTuple):
    series: str
    test: Test
    size: int | None
    gb_per_s: float
    path: CollectivePath | None = None  # of a collective
    copy: Expectation | None = None
    hosts: int = 1
    is_fault: bool = False
    doubtful_share: float = 0  # of the typical rate, under which a check warns
    is_one_thread: bool = False  # for all GPUs, which is slower than a thread for each
    is_noisy: bool = False
    states_machine: bool = True

    @property
    def source(self) -> str:
        return self.series.partition(".")[0]

    def expected(self, constants: Speeds) -> Expectation | None:
        return along(self.path, self.size, constants) if self.path else self.copy


def corpus() -> Path:
    if "GPUTOPO_CORPUS" not in os.environ:
        sys.exit("Set GPUTOPO_CORPUS to the folder that holds points.csv and measured.csv.")
    return Path(os.environ["GPUTOPO_CORPUS"])


def curve_points(folder: Path) -> list[Point]:
    with (folder / "points.csv").open(newline="") as file:
        return [_point(row) for row in csv.DictReader(file)]


def other_points(folder: Path) -> list[Point]:
    """Healthy results that are not in points.csv. They are fitted to, and never scored."""
    points = []
    for row, value, *_ in published.comparisons(folder):
        size = re.search(r"(\d+) ([MG])iB", row["note"])
        is_usual = row["healthy"] == "yes" and size and not row["note"].startswith("ring")
        if row["test"] == "allreduce_busbw" and is_usual and "not recorded" not in row["source"]:
            topo = published.machine(row, int(row["gpus"]))
            names = (name for word, name in SAME_SOURCE.items() if word in row["source"])
            source = next(names, row["source"].replace(".", ""))
            path = path_of(topo._interconnect, Test.ALLREDUCE, topo.gpus)
            points.append(
                Point(
                    source, Test.ALLREDUCE, int(size[1]) * MIB << 10 * (size[2] == "G"), value, path
                )
            )
    topo = gputopo.load(folder / "nccl-tests" / "mi300x-8gpu-rccl.txt")
    path = path_of(topo._interconnect, Test.ALLREDUCE, topo.gpus)
    rows = (m for m in topo.measurements if m.size_bytes >= MIB)
    return points + [Point("rccl", m.test, m.size_bytes, m.gb_per_s, path) for m in rows]


def _point(row: dict[str, str]) -> Point:
    test, count, hosts = Test(row["test"]), int(row["gpus_per_host"]), int(row["hosts"])
    size = int(row["size_bytes"]) if row["size_bytes"] else None
    network = row["nic_gbit"] and f"{row['nics_per_host']}x{row['nic_gbit']}"
    topo = _machine(row["gpu"], count, row["wiring"], row["peer_access"])
    gpus = topo.gpus[:count]
    is_copy = test in COPY_TESTS
    return Point(
        series=row["series"],
        test=test,
        size=size,
        gb_per_s=float(row["gb_per_s"]),
        path=None
        if is_copy
        else path_of(topo._interconnect, test, gpus, hosts, parse_network(network or None)),
        copy=gputopo.expect(topo, test, gpus, size) if is_copy else None,
        hosts=hosts,
        doubtful_share=published.doubtful_share(topo, test, gpus, size) if hosts == 1 else 0,
        is_fault=row["healthy"] == "no",
        is_one_thread="one thread" in row["note"],
        is_noisy="noisy" in row["note"] and size <= MIB,
        states_machine=hosts == 1 or bool(network),
    )


@cache
def _machine(name: str, count: int, wiring: str, peer_access: str) -> gputopo.Topology:
    if wiring == "cube":
        return gputopo.build(name, 8, "mesh")
    topo = gputopo.build(name, count, wiring)
    if wiring != "pcie" or not peer_access:
        return topo
    links = tuple(replace(link, peer_access=peer_access == "yes") for link in topo.links)
    return replace(topo, links=links)
