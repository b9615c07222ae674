"""Joins fragments into one Reading. Inputs that disagree are refused or reported, never mixed."""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from gputopo.errors import ParseError
from gputopo.hardware.catalogue import Form, model_of
from gputopo.prose import counted, named
from gputopo.reading import Reading, Source, limits
from gputopo.reading.devices import Gpu, Nic
from gputopo.reading.host import HostFacts
from gputopo.reading.links import Link
from gputopo.sources.text.combining import Remarks, combined, disagreement
from gputopo.sources.text.fragment import Fragment, without_repeats
from gputopo.sources.text.matching import match_each, match_log, renumbered
from gputopo.sources.text.placing import with_events

_NO_MATRIX = (
    "The input does not show which GPU is linked to which. Add the output of `nvidia-smi topo -m`."
)


def merge(fragments: Sequence[Fragment]) -> Reading:
    machine = _Merger()
    for fragment in _by_nvidia_smi(fragments):
        machine.add(fragment)
    machine.is_in_pci_order = bool(machine.gpus)
    described = sorted((f for f in fragments if f.is_by_address), key=lambda f: f.is_cut)
    logs = [f for f in fragments if f.numbered_by and not f.is_by_address]
    logs.sort(key=lambda f: (len(f.hosts) > 1, not f.is_matrix, -len(f.gpus)))
    # Addresses help to place a log in a matrix. Without one, the log says which GPUs are meant.
    for fragment in dict.fromkeys(described + logs if machine.gpus else logs + described):
        (machine.attach if fragment.is_by_address else machine.join)(fragment)
    for fragment in fragments:
        if fragment.nccl:
            machine.add(replace(fragment, gpus=(), is_cut=True) if machine.gpus else fragment)
    for fragment in fragments:
        if fragment.is_hint:
            machine.consider(fragment)
    if not machine.used:
        raise ParseError(
            "the input has no matrix of links, only the names of GPUs",
            "Add the output of `nvidia-smi topo -m`.",
            fragments[0].file if fragments else None,
        )
    return machine.reading()


def with_model(reading: Reading, name: str) -> Reading:
    """Names the GPUs that the input left unnamed."""
    model = model_of(name)
    problems = list(reading.problems)
    if others := [g.index for g in reading.gpus if g.name and model_of(g.name) != model]:
        problems.append(
            f"The input names another model than {name!r} for {named(others)}; "
            "its own name is used."
        )
    unnamed = {gpu.node for gpu in reading.gpus if gpu.name is None}
    if model.form == Form.PLAIN:
        unnamed -= (linked := {end for link in reading.links if link.linked for end in link.ends})
        if linked:
            problems.append(f"A {name} has no NVLink, so the linked GPUs are another model.")
    gpus = tuple(replace(gpu, name=name) if gpu.node in unnamed else gpu for gpu in reading.gpus)
    unmatched = tuple(with_model(part, name) for part in reading.unmatched)
    return replace(reading, gpus=gpus, problems=tuple(problems), unmatched=unmatched)


def _by_nvidia_smi(fragments: Sequence[Fragment]) -> list[Fragment]:
    """The fragments that share its indices, matrices first."""
    facts = [f for f in fragments if not (f.is_hint or f.numbered_by or f.is_by_address or f.nccl)]
    facts.sort(key=lambda fragment: not fragment.is_matrix)
    if any(f.output == "nvidia-smi topo -m" for f in facts):  # so `-mp` hides nothing
        facts = [replace(f, problems=()) if f.output == "nvidia-smi topo -mp" else f for f in facts]
    indices = _indices(facts[0]) if facts else set()
    for fragment in facts if facts and facts[0].is_matrix else ():
        if _indices(fragment) - indices or (fragment.is_matrix and _indices(fragment) != indices):
            raise disagreement(fragment, "which GPUs there are")
    return facts


class _Merger:
    def __init__(self) -> None:
        self.gpus: dict[int, Gpu] = {}
        self.used: list[Fragment] = []
        self.is_in_pci_order = False  # as nvidia-smi numbers GPUs
        self._nics: dict[str, Nic] = {}
        self._links: dict[frozenset[str], Link] = {}
        self._remarks = Remarks([], [])
        self._unmatched: list[Fragment] = []
        self._unjudged: list[str] = []
        self._hosts: tuple[str, ...] = ()

    def add(self, fragment: Fragment) -> None:
        """Takes in a fragment whose indices are this machine's."""
        remarks, nodes = self._remarks, {nic.name: nic.node for nic in self._nics.values()}
        for gpu in fragment.gpus:
            self.gpus[gpu.index] = combined(self.gpus.get(gpu.index), gpu, fragment, remarks)
        for nic in fragment.nics:
            node = nic.node if fragment.links else nodes.get(nic.name, nic.node)
            self._nics[node] = combined(
                self._nics.get(node), replace(nic, node=node), fragment, remarks
            )
        for link in fragment.links:
            ends = frozenset(link.ends)
            self._links[ends] = combined(self._links.get(ends), link, fragment, remarks)
        limits.check_device_count(len(self.gpus) + len(self._nics), fragment.file)
        remarks.conflicts.extend(fragment.conflicts)
        remarks.problems.extend(fragment.problems)
        self._unjudged += fragment.unjudged
        self._hosts = self._hosts or fragment.hosts
        self.used.append(fragment)

    def join(self, fragment: Fragment) -> None:
        """Takes in a log that numbers GPUs its own way, if they can be matched."""
        tool, problems = fragment.numbered_by, self._remarks.problems
        if not self.gpus or not fragment.gpus:
            if fragment.measurements and len(fragment.hosts) < 2:
                problems.append(
                    f"GPUs are numbered as in {tool}, which may not be as in nvidia-smi."
                )
            self.add(replace(fragment, hosts=()) if self.gpus else fragment)
        elif len(fragment.hosts) > 1:
            if (fragment.hosts, _indices(fragment)) == (self._hosts, set(self.gpus)):
                self.add(fragment)
            else:
                self._leave_out(fragment, f"A log of {tool} spans several hosts, and was left out.")
        elif self._hosts and fragment.hosts and self._hosts != fragment.hosts:
            self._join_another_hosts(fragment)
        elif match := match_log(fragment, self.gpus, self._links.values(), self.is_in_pci_order):
            is_part = len(fragment.gpus) < len(self.gpus)
            if not match.is_certain and fragment.measurements and (fragment.links or is_part):
                problems.append(
                    f"The GPUs of {tool} were matched in order, as all are alike. Its GPU numbers "
                    "may differ from nvidia-smi's."
                )
            self.add(renumbered(fragment, match))
            if not match.is_certain:  # all are alike, so it names the others too
                name = self.gpus[next(iter(match.indices.values()))].name
                self.gpus = {n: replace(g, name=g.name or name) for n, g in self.gpus.items()}
        elif all(gpu.pci for gpu in (*fragment.gpus, *self.gpus.values())):
            raise disagreement(fragment, "the PCI addresses of the GPUs")
        else:
            self._leave_out(
                fragment,
                f"The output of {tool} was left out: it numbers GPUs its own way, and they cannot "
                "be matched to the others by PCI address.",
            )

    def _join_another_hosts(self, fragment: Fragment) -> None:
        """A container has a new name at each start, so this may well be the same machine."""
        known = {(gpu.pci, gpu.name) for gpu in self.gpus.values()}
        if known.issuperset((gpu.pci, gpu.name) for gpu in fragment.gpus):
            self._remarks.problems.append(
                "The runs name different hosts with the same GPUs, and each was judged. To learn "
                "which host a finding is on, check each run alone."
            )
            self.join(replace(fragment, hosts=()))
        else:
            self._leave_out(fragment, f"A run of {fragment.numbered_by} is of another machine.")

    def _leave_out(self, fragment: Fragment, why: str) -> None:
        self._unjudged.append(f"{why} Check it alone.")
        self._unmatched.append(fragment)

    def attach(self, fragment: Fragment) -> None:
        """Takes in a description of GPUs. Those that cannot be matched are kept apart."""
        has_indices = not (fragment.numbered_by and fragment.is_cut)
        if not self.gpus:
            self.is_in_pci_order = has_indices
            note = f"GPUs are numbered in the order of {fragment.output}, not as in nvidia-smi."
            self._remarks.problems.extend([] if has_indices else [note])
            self.add(fragment)
            return
        match = match_each(fragment, self.gpus, self.is_in_pci_order)
        is_list = self.is_in_pci_order and all(f.is_cut for f in self.used if f.gpus)
        if is_list and has_indices and all(a == b for a, b in match.indices.items()):
            self.add(fragment)
            return
        self.add(replace(renumbered(fragment, match), is_cut=True))
        if others := tuple(gpu for gpu in fragment.gpus if gpu.index not in match.indices):
            names = {gpu.name for gpu in self.gpus.values()}
            name = names.pop() if len(names) == 1 else None
            others = tuple(replace(gpu, name=gpu.name or name) for gpu in others)
            self._unmatched.append(replace(fragment, gpus=others, events=(), is_cut=True))
            self._remarks.problems.append(
                f"{counted(len(others), 'GPU')} of {fragment.output} could not be matched to the "
                "rest of the input, and had only a check for faults."
            )

    def consider(self, hint: Fragment) -> None:
        """Takes in a table of peer access, a setting or a report's GPU names, where it fits."""
        if hint.variables:
            self.used += [hint] if self.used else []
        elif hint.throughputs:
            self.add(replace(hint, gpus=()) if self.gpus else hint)
        elif not self.gpus and (hint.links or hint.problems):
            self.add(hint)
        elif _indices(hint) == self.gpus.keys() and (self.is_in_pci_order or not hint.links):
            self.add(replace(hint, problems=(), is_cut=True))
        elif hint.links:
            self._remarks.problems.append(
                "A `topo -p2p` table was not used: its GPUs may be other ones."
            )

    def reading(self) -> Reading:
        nodes = {gpu.node: gpu for gpu in self.gpus.values()}
        for link in self._links.values():
            for gpu in (nodes[end] for end in link.ends if link.linked and end in nodes):
                if gpu.nvlinks and gpu.nvlinks.fully_read and not gpu.outward_ports:
                    raise disagreement(self.used[-1], f"whether {gpu} has an active NVLink")
        used, everything = self.used, [*self.used, *self._unmatched]
        lists = [fragment for fragment in used if fragment.gpus and not fragment.is_cut]
        shows_links = any(f.is_matrix or f.numbered_by or f.nccl or f.is_by_address for f in used)
        shows_links |= any(f.throughputs for f in used)
        problems = [*self._remarks.problems, *([] if shows_links or not nodes else [_NO_MATRIX])]
        variables = tuple(dict(pair for f in used for pair in f.variables).items())
        reading = Reading(
            host_facts=HostFacts(variables=variables) if variables else None,
            source=Source.TEXT,
            driver_version=next(filter(None, (f.driver_version for f in used)), None),
            cuda_driver_version=next(filter(None, (f.cuda_driver_version for f in used)), None),
            virtualized=max(
                (f.virtualized for f in used if f.virtualized is not None), default=None
            ),
            gpus=tuple(self.gpus[index] for index in sorted(self.gpus)),
            nics=tuple(self._nics.values()),
            links=tuple(self._links.values()),
            allocation=tuple(sorted(self.gpus)) if lists else None,
            is_only_what_ran=bool(lists) and all(f.measurements or f.nccl for f in lists),
            conflicts=tuple(dict.fromkeys(self._remarks.conflicts)),
            problems=tuple(dict.fromkeys(problems)),
            measurements=tuple(chain.from_iterable(f.measurements for f in used)),
            throughputs=tuple(dict.fromkeys(each for f in used for each in f.throughputs)),
            unjudged=tuple(dict.fromkeys(self._unjudged)),
            host_count=max(1, len(self._hosts)),
            inputs=tuple(dict.fromkeys(f.output for f in everything if f.output)),
            nccl=next((f.nccl for f in used if f.nccl), None),
            unmatched=tuple(merge([replace(f, events=())]) for f in self._unmatched),
        )
        events = without_repeats(chain.from_iterable(f.events for f in everything))
        is_by_index = self.is_in_pci_order or not any(f.numbered_by and f.gpus for f in used)
        return with_events(reading, events, is_by_index)


def _indices(fragment: Fragment) -> set[int]:
    return {gpu.index for gpu in fragment.gpus}
