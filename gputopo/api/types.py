"""The public types that print themselves."""

from __future__ import annotations

import os
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING

from gputopo.checks.findings import CheckResult, json_document
from gputopo.checks.verdict import check_machine
from gputopo.errors import UsageError
from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Pairing, Requirement
from gputopo.reading import Reading, ranges, snapshot
from gputopo.reading.base import json_text
from gputopo.reading.devices import Gpu, Nic
from gputopo.reading.links import Link
from gputopo.reading.lookup import GpuRef, GpuRefs, find_gpu, find_gpus
from gputopo.render.text import report_text

if TYPE_CHECKING:
    import networkx as nx


class Topology(Reading, frozen=True, kw_only=True, dict=True):
    """One machine's GPUs and the paths between them.

    Attributes:
        gpus: The GPUs that the driver can reach.
        allocated: Those that CUDA would give the probing process, in its order. In a pasted matrix,
            these are all of them. It is empty where the input does not show them.
        lost: The GPUs that the driver counts and cannot reach.
        nics: The InfiniBand and RoCE ports.
        measurements: The results of `measure()`, or those in a benchmark's log.
        problems: Sentences on what could not be read, and why.
        host: The name of the host.
        taken_at: When it was read, in ISO 8601 and UTC.
        source: What it was read from.
        driver_version: The version of the GPU driver.
        sample_name: The name of the sample or the build, if it is not a real machine.
        inputs: The kinds of output that were recognised in a text.
        events: The errors that a text logs.
        nccl: What NCCL's debug log says of the job.
    """

    @cached_property
    def _interconnect(self) -> Interconnect:
        return Interconnect(self)

    @property
    def graph(self) -> nx.Graph[str]:
        """A fresh networkx graph of the paths between GPUs, NICs and NUMA nodes.

        Its attributes are fields of a `Gpu`, a `Nic` or a `Link`. An unknown one is left out.

        - A GPU has `index`, `cuda_index`, `name`, `uuid`, `pci`, `cpu_list`, `numa_list` and `mig`.
          `allocated` says whether CUDA would give it to the process.
        - A NIC has `name`, `pci`, `active` and `link_layer`.
        - An edge between two devices has `kind`, `label`, `link_count`, `gb_per_s`, `linked`,
          `switched` and `peer_access`.
        """
        from gputopo.interconnect.graph import path_graph

        return path_graph(self)

    @property
    def physical_graph(self) -> nx.DiGraph[str]:
        """A fresh networkx graph of the parts and the links between them, switches included.

        Its nodes, by `type`:

        - `gpu`, `nic`: A device, with the name and the attributes that it has in `graph`.
        - `cpu`: A NUMA node, such as `CPU0`. It is `UnknownCPU0` if the input gives no NUMA node.
        - `nvswitch`: Such as `NVSwitch0`. Switches that cannot be told apart are one node.
        - `pcie_switch`, `host_bridge`: A part between a device and its CPU, such as `PCIeSwitch0`
          or `HostBridge0`.
        - `unseen_gpu`: A linked GPU that the job was not given, such as `UnseenGPU0`.

        The attributes of an edge:

        - `kind`: `NVLink`, `xGMI`, `C2C`, `PCIe`, or `socket` between two CPUs.
        - `link_count`: The number of NVLink, xGMI or C2C links.
        - `gb_per_s`: The nominal rate in one direction.
        - `usable`: False for a link over which the driver refuses traffic, to an unseen GPU, or to
          a NIC that is down.
        - `basis`: `seen` in the input, `inferred` from the labels of a matrix, or `assumed` from
          the model.

        An unknown value is left out. Edges inside and between CPUs have no rate, and networkx
        treats a missing capacity as infinite, so a flow across a CPU is an upper bound. Two GPUs
        behind an NVSwitch have no edge of their own, so their links stay `usable` while they reach
        any other GPU. Ask `is_paired()` about one pair.
        """
        from gputopo.interconnect.graph import physical_graph

        return physical_graph(self._interconnect)

    def gpu(self, gpu: GpuRef) -> Gpu:
        """One GPU, by index, `GPU2`, `cuda:1`, UUID or PCI address."""
        return find_gpu(self, gpu)

    def link(self, a: GpuRef, b: GpuRef) -> Link:
        """The path between two GPUs, or between a GPU and a NIC."""
        first, second = self._device(a), self._device(b)
        if first == second:
            raise UsageError(f"{first.node} has no link to itself. Name two different devices.")
        return self.between(first, second)

    def islands(self, gpus: GpuRefs | None = None) -> tuple[tuple[Gpu, ...], ...]:
        """The groups that known NVLinks join, GPUs on their own included, ordered by index."""
        return self._interconnect.islands(find_gpus(self, gpus))

    def pairing(self, gpus: GpuRefs | None = None) -> Pairing:
        """How well the cables join these GPUs to each other."""
        return self._interconnect.pairing(find_gpus(self, gpus))

    def is_paired(self, gpus: GpuRefs | None = None) -> bool:
        """True only when known: no GPU is alone in the set, and its links carry traffic."""
        return self._interconnect.meets(find_gpus(self, gpus), Requirement.PAIRED) is True

    def nearest_nic(self, gpu: GpuRef) -> Nic | None:
        """The closest NIC on PCIe that is not down. GPUs share out those that are equally good."""
        return self._interconnect.nearest_nics.get(self.gpu(gpu).index)

    def to_json(self) -> str:
        """The snapshot as text; `gputopo.parse()` reads it back."""
        return snapshot.encode(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a snapshot atomically; `gputopo.load()` gives an equal Topology."""
        snapshot.save(self, path)

    def _device(self, wanted: GpuRef) -> Gpu | Nic:
        nics = (
            nic for nic in self.nics if isinstance(wanted, str) and wanted in (nic.node, nic.name)
        )
        return next(nics, None) or self.gpu(wanted)

    def _repr_html_(self) -> str:
        from gputopo.render.picture.layout import lay_out
        from gputopo.render.picture.shapes import to_svg

        result = check_machine(self._interconnect)
        diagram, text = to_svg(lay_out(self._interconnect, result)), escape(report_text(result))
        return f'<div style="overflow-x: auto">{diagram}</div><pre>{text}</pre>'

    def __repr__(self) -> str:
        origin = f"sample {self.sample_name!r}" if self.sample_name else f"from {self.source}"
        indices = ranges.compress(self.gpus_by_index)
        return f"<Topology {origin}: {f'GPUs {indices}' if indices else 'no GPU'}>"


class Report(CheckResult, frozen=True, kw_only=True):
    """The result of `check()`. It is true only on a pass, and `str()` gives the command's text.

    Attributes:
        verdict: `pass`, `fail` or `unknown`.
        summary: The first line in words: the worst fault, or else how the GPUs are linked.
        pairing: How well the cables join the GPUs.
        gpus: The indices that were judged.
        findings: The faults and the notes, the gravest first.
        job: How the job ended and why, if the input has a job's log; else None.
        order: With `expect`, one line for each fact that was ordered. Each has `subject`,
            `ordered`, `found`, `is_met` (None if the input does not show it) and `cost`.
        undecided: What keeps the verdict from being a pass or a fail.
        next_command: The command whose output would settle an unknown verdict.
        not_tested: What the verdict does not cover.
        problems: What could not be read, and what a log shows that is no fault.
        inputs: The kinds of output that were recognised.
        sample_name: The name of the sample or the build, if it is not a real machine.
    """

    def __str__(self) -> str:
        return report_text(self)

    def to_json(self) -> str:
        """What `gputopo check --json` prints."""
        return json_text(json_document(self))

    def _repr_html_(self) -> str:
        verdict, _, rest = str(self).partition("\n")
        return f"<pre><b>{escape(verdict)}</b>\n{escape(rest)}</pre>"
