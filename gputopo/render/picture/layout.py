"""Places a machine's parts: NUMA nodes on top, then PCIe switches, NICs, GPUs, and their links.

Each NIC is drawn beside its closest GPU, and a label such as `+1` means that the GPU has that many
more. A paste hides the PCIe path between linked GPUs, so its diagram may lack switches.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import combinations, groupby

from gputopo.checks.findings import CheckResult
from gputopo.defects import Actor, Effect, Part, Severity
from gputopo.defects.gpus import Throttled
from gputopo.defects.network import NicDown, NicSlow
from gputopo.defects.pairing import Unpaired
from gputopo.interconnect import Interconnect
from gputopo.interconnect.islands import Pairing
from gputopo.interconnect.pcie_tree import pcie_tree
from gputopo.prose import counted, short_name
from gputopo.reading.devices import Gpu, LostGpu, Nic
from gputopo.reading.links import PCIE_LEVELS, LinkKind
from gputopo.render.picture.shapes import (
    ALLOCATED,
    FAULTY,
    LINKED,
    PLAIN,
    UNALLOCATED,
    Box,
    Drawing,
    Label,
    Style,
)
from gputopo.render.text import first_line, printable, sample_notice

_MARGIN, _COLUMN, _GPU_WIDTH, _GPU_HEIGHT = 16, 104, 92, 56
_ROW_HEIGHT, _GAP, _LANE = 24, 22, 18
_NARROWEST = 440
_CHARACTER = 6.6  # the width of one, with room to spare
_LONGEST_NAME = 13
_MEMORY_SIZE = re.compile(r"[ -][0-9]+GB?\b")
_MOST_DRAWN_PAIR_BY_PAIR = 16


def lay_out(machine: Interconnect, report: CheckResult) -> Drawing:
    return _Arrangement(machine, report).drawing


class _Arrangement:
    def __init__(self, machine: Interconnect, report: CheckResult) -> None:
        self._machine, self._report = machine, report
        # Each defect that the report names, with those of its GPUs that the report blames.
        self._faults = [
            (defect, blamed)
            for defect in machine.defects
            for finding in report.findings
            if finding.code == defect.kind.code and (blamed := {*finding.gpus} & {*defect.gpus})
        ]
        codes = {finding.code for finding in report.findings}
        self._bad_nics = {
            defect.nic: "DOWN" if isinstance(defect, NicDown) else "SLOW"
            for defect in machine.defects
            if isinstance(defect, NicDown | NicSlow) and defect.kind.code in codes
        }
        self._tree = pcie_tree(machine.reading)
        self._switch_groups = self._pcie_switch_groups()
        self._gpus = [gpu for group in self._switch_groups for gpu in group]
        self.drawing = Drawing(first_line(report))
        columns: list[Gpu | LostGpu] = [*self._gpus, *machine.reading.lost]
        self.drawing.width = max(_NARROWEST, 2 * _MARGIN + _COLUMN * len(columns))
        left = (self.drawing.width - _COLUMN * len(columns)) / 2
        self._x = {gpu.index: left + _COLUMN * (n + 0.5) for n, gpu in enumerate(columns)}
        bottom = self._links(self._gpu_row(self._host_side(_MARGIN))) if columns else 0
        self.drawing.height = self._key(bottom + _GAP)

    def _pcie_switch_groups(self) -> list[list[Gpu]]:
        """The GPUs under each topmost switch, by NUMA node. A GPU without one is alone."""
        groups = defaultdict(list)
        for gpu in self._machine.gpus:
            groups[self._switch_above(gpu) or gpu.node].append(gpu)
        return sorted(groups.values(), key=lambda group: (group[0].numa_nodes or ())[:1])

    def _switch_above(self, device: Gpu | Nic) -> str | None:
        return next((part.name for part in self._tree[device.node][2:]), None)

    def _is_faulty(self, gpu: Gpu, *parts: Part) -> bool:
        return any(
            defect.part in parts and gpu.index in blamed and defect.kind.actor != Actor.JOB
            for defect, blamed in self._faults
        )

    def _is_bad_wire(self, a: Gpu, b: Gpu) -> bool:
        pairs = [{*defect.gpus} for defect, _ in self._faults if defect.part == Part.PAIR]
        return {a.index, b.index} in pairs or all(self._is_faulty(g, Part.LINKS) for g in (a, b))

    def _fault_of(self, gpu: Gpu) -> str | None:
        errors = [each for each in self._report.findings if each.severity == Severity.ERROR]
        # A slow collective names every GPU, which would hide the ones that are at fault.
        is_placed = any(0 < len(each.gpus) < len(self._report.gpus) for each in errors)
        codes, marked_elsewhere = set(), set()
        for defect, blamed in self._faults:
            is_slow_collective = defect.part == Part.COLLECTIVE and defect.effect == Effect.SLOWS
            if defect.part == Part.NIC or (is_slow_collective and is_placed):
                marked_elsewhere.add((defect.kind.code, tuple(sorted(defect.gpus))))
            elif defect.part == Part.GPU and defect.effect and gpu.index in blamed:
                codes.add(defect.kind.code)  # also as a warning, and outside the set
        for finding in errors:
            places = {(finding.code, finding.gpus), (finding.code, (gpu.index,))}
            if gpu.index in finding.gpus and marked_elsewhere.isdisjoint(places):
                codes.add(finding.code)
        if Unpaired.kind.code in codes:
            return "UNPAIRED"
        return "THROTTLED" if codes == {Throttled.kind.code} else "FAULT" if codes else None

    def _bar(self, gpus: Sequence[Gpu], y: float, style: Style, title: str) -> None:
        xs = [self._x[gpu.index] for gpu in gpus]
        left, width = min(xs) - _GPU_WIDTH / 2, max(xs) - min(xs) + _GPU_WIDTH
        self.drawing.box(Box(left, y, width, _ROW_HEIGHT, style), title)

    def _host_side(self, top: float) -> float:
        """Returns the top of the GPUs."""
        nics = self._nics_by_gpu()
        switches = [group for group in self._switch_groups if self._switch_above(group[0])]
        switch_top = top + _ROW_HEIGHT + _GAP
        row = _ROW_HEIGHT + _GAP / 2
        nic_top = switch_top + row if switches else switch_top
        gpu_top = (nic_top + row if nics else nic_top) + _GAP / 2
        for nodes, gpus in groupby(self._gpus, key=lambda gpu: (gpu.numa_nodes or ())[:1]):
            self._bar(list(gpus), top, PLAIN, f"CPU, NUMA {nodes[0]}" if nodes else "CPU, NUMA ?")
        for group in self._switch_groups:
            is_switched = group in switches
            if is_switched:
                middle = (self._x[group[0].index] + self._x[group[-1].index]) / 2
                self.drawing.line(PLAIN, (middle, top), (middle, switch_top))
                self._bar(group, switch_top, PLAIN, "PCIe switch")
            for gpu in group:
                x = self._x[gpu.index] - (_GPU_WIDTH / 2 - 8 if nics else 0)
                self._way_to_cpu(gpu, x, switch_top if is_switched else top, gpu_top)
                if near := nics.get(gpu.index):
                    is_beside = is_switched and self._switch_above(near[0]) == self._switch_above(
                        gpu
                    )
                    self._nic(gpu, near, switch_top if is_beside else top, nic_top)
        return gpu_top

    def _way_to_cpu(self, gpu: Gpu, x: float, top: float, bottom: float) -> None:
        is_pcie = gpu.host_link is None or gpu.host_link.kind == LinkKind.PCIE
        style = FAULTY if self._is_faulty(gpu, Part.HOST_LINK) else PLAIN if is_pcie else LINKED
        self.drawing.line(style, (x, top), (x, bottom))
        if gpu.host_link and not is_pcie:
            self.drawing.labels.append(
                Label(x, bottom - 16, gpu.host_link.kind, 10, has_backing=True)
            )

    def _nics_by_gpu(self) -> dict[int, list[Nic]]:
        """Each NIC stands by the closest GPU; among equals, by the one that has the fewest."""
        reading, nics = self._machine.reading, defaultdict[int, list[Nic]](list)

        def distance(gpu: Gpu, nic: Nic) -> int:
            return PCIE_LEVELS.index(reading.between(gpu, nic).kind)

        for nic in reading.nics:
            if known := [
                gpu for gpu in self._gpus if reading.between(gpu, nic).kind in PCIE_LEVELS
            ]:
                gpu = min(known, key=lambda gpu: (distance(gpu, nic), len(nics.get(gpu.index, ()))))
                nics[gpu.index] = sorted([*nics[gpu.index], nic], key=partial(distance, gpu))
        return nics

    def _nic(self, gpu: Gpu, nics: Sequence[Nic], top: float, y: float) -> None:
        shown = next((nic for nic in nics if nic in self._bad_nics), nics[0])
        fault = self._bad_nics.get(shown)
        style = FAULTY if fault else PLAIN
        box = Box(
            self._x[gpu.index] - _GPU_WIDTH / 2 + 18, y, _GPU_WIDTH - 18, _ROW_HEIGHT - 4, style
        )
        more = f" +{len(nics) - 1}" if len(nics) > 1 else ""
        middle = box.x + box.width / 2
        self.drawing.line(PLAIN, (middle, top), (middle, y))
        self.drawing.box(box, _cut(str(shown), 12 - len(more)) + more)
        if fault:
            self.drawing.labels.append(Label(middle, y + box.height + 9, fault, 10))

    def _gpu_row(self, top: float) -> float:
        def box(index: int, style: Style) -> Box:
            return Box(self._x[index] - _GPU_WIDTH / 2, top, _GPU_WIDTH, _GPU_HEIGHT, style)

        for gpu in self._gpus:
            style, state = UNALLOCATED, "not allocated"
            if fault := self._fault_of(gpu):
                style, state = FAULTY, fault
            elif gpu.index in self._report.gpus:
                style, state = ALLOCATED, "allocated"
            name = _MEMORY_SIZE.sub("", short_name(gpu.name or ""))
            model = [_cut(name, _LONGEST_NAME)] if name else []
            self.drawing.box(box(gpu.index, style), gpu.node, *model, state)
        for lost in self._machine.reading.lost:
            self.drawing.box(box(lost.index, FAULTY), f"GPU{lost.index}", "LOST")
        return top + _GPU_HEIGHT

    def _links(self, top: float) -> float:
        """Returns the lowest point that was drawn."""
        machine, pairs, y = self._machine, [], top + _GAP / 2
        for island in machine.islands(machine.gpus):
            links = machine.reading.links_among(island)
            is_uniform = len({link.label for link in links}) == 1
            if len(island) == 1:
                y = max(y, self._loose_end(island[0], top))
            elif all(link.switched for link in links if link.linked):
                y = self._shared_bar(island, top, y, "NVSwitch")
            elif (is_uniform and len(island) > 4) or len(island) > _MOST_DRAWN_PAIR_BY_PAIR:
                title = f"Every pair: {links[0].label}" if is_uniform else "Mesh"
                y = self._shared_bar(island, top, y, title)
            else:
                pairs += [
                    (a, b)
                    for a, b in combinations(island, 2)
                    if machine.reading.between(a, b).linked
                ]
        return max(y, self._wires(pairs, top, y))

    def _loose_end(self, gpu: Gpu, top: float) -> float:
        if not gpu.outward_ports:
            return top
        x, is_faulty = self._x[gpu.index], self._fault_of(gpu) is not None
        where = "to a switch" if gpu.index in self._machine.on_switch else "lead elsewhere"
        where = "to a hidden GPU" if self._machine.unseen_partners(gpu) else where
        self.drawing.line(FAULTY if is_faulty else LINKED, (x, top), (x, top + _GAP))
        for row, text in enumerate((counted(len(gpu.outward_ports), "link"), where)):
            self.drawing.labels.append(Label(x, top + _GAP + 9 + 13 * row, text, 10))
        return top + _GAP + 28

    def _shared_bar(self, island: Sequence[Gpu], top: float, y: float, title: str) -> float:
        y += _GAP
        for gpu in island:
            x, is_bad = self._x[gpu.index], self._is_faulty(gpu, Part.LINKS, Part.PAIR)
            links = (self._machine.reading.between(gpu, peer) for peer in island)
            widest = max(links, key=lambda link: link.link_count or 0)
            self.drawing.line(FAULTY if is_bad else LINKED, (x, top), (x, y))
            if widest.switched:
                self.drawing.labels.append(
                    Label(x, top + 16, widest.label or "", 10, has_backing=True)
                )
        self._bar(island, y, LINKED._replace(width=1.5), title)
        return y + _ROW_HEIGHT

    def _wires(self, pairs: Sequence[tuple[Gpu, Gpu]], top: float, y: float) -> float:
        """Each link drops to the first lane that is free over its span, the shortest first."""
        peers = defaultdict(list)
        for a, b in pairs:
            peers[a.index].append(b.index)
            peers[b.index].append(a.index)

        def port(gpu: Gpu, peer: Gpu) -> float:
            # Nearer peers leave from further out, so that wires nest and do not cross.
            here = self._x[gpu.index]
            order = sorted(peers[gpu.index], key=lambda p: (self._x[p] > here, -self._x[p]))
            return here + _GPU_WIDTH * ((order.index(peer.index) + 1) / (len(order) + 1) - 0.5)

        spans = {(a, b): sorted((port(a, b), port(b, a))) for a, b in pairs}
        lanes: list[list[list[float]]] = []
        for (a, b), (left, right) in sorted(
            spans.items(), key=lambda item: item[1][1] - item[1][0]
        ):
            taken = [
                n for n, lane in enumerate(lanes) if any(x < right and left < z for x, z in lane)
            ]
            lane = max(taken, default=-1) + 1
            if lane == len(lanes):
                lanes.append([])
            lanes[lane].append([left, right])
            depth = y + _LANE * (lane + 0.7)
            is_bad = self._is_bad_wire(a, b)
            style = (FAULTY if is_bad else LINKED)._replace(width=2.2)
            self.drawing.line(style, (left, top), (left, depth), (right, depth), (right, top))
            label = f"{self._machine.reading.between(a, b).label}{' FAULT' if is_bad else ''}"
            self.drawing.labels.append(
                Label(
                    min((left + right) / 2, left + _COLUMN / 2), depth, label, 10, has_backing=True
                )
            )
        return y + _LANE * len(lanes)

    def _key(self, top: float) -> float:
        fabric = self._machine.words.link
        used = {line.style.stroke for line in self.drawing.lines}
        entries = ((PLAIN, "PCIe"), (LINKED, fabric), (FAULTY, "Fault"))
        for position, (style, text) in enumerate(e for e in entries if e[0].stroke in used):
            x = _MARGIN + 100 * position
            self.drawing.line(style, (x, top), (x + 28, top))
            self.drawing.labels.append(Label(x + 34, top, text, 10, is_centred=False))
        is_unknown = len(self._gpus) > 1 and self._machine.pairing(self._gpus) == Pairing.UNKNOWN
        notes = [
            self.drawing.description,
            f"The input does not show {fabric}, so none is drawn." if is_unknown else None,
            sample_notice(self._machine.reading.sample_name),
        ]
        for note in filter(None, notes):
            for text in textwrap.wrap(printable(note), int(self.drawing.width / _CHARACTER)):
                top += _LANE
                self.drawing.labels.append(Label(_MARGIN, top, text, 10, is_centred=False))
        return top + _MARGIN


def _cut(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"
