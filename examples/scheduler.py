"""A central scheduler: nodes send `gputopo.probe().to_json()`, and jobs get the best free GPUs.

python scheduler.py node-a.json node-b.json --jobs 2 2 1
"""

import argparse
from pathlib import Path

import gputopo


def identity(gpu: gputopo.Gpu) -> str:
    """Names a GPU on its own node. The index comes last, as it changes when a GPU is lost."""
    return gpu.pci or gpu.uuid or str(gpu.index)


class Scheduler:
    def __init__(self) -> None:
        self.nodes: dict[str, gputopo.Topology] = {}
        # The node is part of the key, because UUIDs may be missing, or the same on cloned hosts.
        self.owners: dict[tuple[str, str], str] = {}

    def register(self, node: str, snapshot: str) -> gputopo.Report:
        """A node takes new jobs only while its latest snapshot passes."""
        topo = gputopo.parse(snapshot)
        if report := gputopo.check(topo):
            self.nodes[node] = topo
        else:
            self.nodes.pop(node, None)
        return report

    def place(self, job: str, count: int) -> tuple[str, gputopo.Choice] | None:
        """The node and the GPUs for a job, or None if it must wait for a paired set."""
        offers, free_counts = {}, {}
        for node, topo in sorted(self.nodes.items()):
            free = [gpu for gpu in topo.allocated if (node, identity(gpu)) not in self.owners]
            free_counts[node] = len(free)
            try:
                offers[node] = gputopo.select(topo, count, available=free, require="paired")
            except gputopo.NoFitError:
                continue
        if not offers:
            return None
        # Every sound single GPU scores 0. The fullest node then wins, which keeps others whole.
        node = max(offers, key=lambda name: (offers[name].score, -free_counts[name]))
        self.owners.update({(node, identity(gpu)): job for gpu in offers[node].gpus})
        return node, offers[node]

    def release(self, job: str) -> None:
        self.owners = {gpu: owner for gpu, owner in self.owners.items() if owner != job}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("snapshots", nargs="+", type=Path)
    parser.add_argument("--jobs", nargs="+", type=int, required=True, metavar="GPUS")
    arguments = parser.parse_args()
    scheduler = Scheduler()
    for path in arguments.snapshots:
        if not (report := scheduler.register(path.stem, path.read_text())):
            print(f"{path.stem} takes no jobs: {report.summary}")
    for number, count in enumerate(arguments.jobs):
        if placed := scheduler.place(f"job{number}", count):
            node, choice = placed
            print(f"job{number}: {node} {' '.join(map(str, choice.gpus))}")
        else:
            print(f"job{number}: waits")


if __name__ == "__main__":
    main()
