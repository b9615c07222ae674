"""Reads the debug log of NCCL and RCCL, and takes its lines out of the text around it.

A large job writes millions of lines that say a few things, so they are summed up as they pass.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from gputopo.reading.devices import Gpu, Vendor, pci_address
from gputopo.reading.nccl import Connections, Lack, LoggedGpu, LoggedRank, NcclJob, Transport
from gputopo.sources.text.fragment import Fragment
from gputopo.sources.text.tables import lines_of_each_shape

_MOST_RANK_PAIRS = 256
_MOST_NAMES = 256  # of settings, NICs or ways to connect, which damage could make without end
_MOST_USED_NICS = 1 << 15  # over all hosts
_FIRST_BUS_ID = 0x20
# Patterns are compiled on first use, since most inputs have no such log.
_NO_WARNING, _WARNING = r"ccl[ \t]+(?:info|attn|trace|version)", r"[nr]ccl[ \t]+warn"
_MARKER = r"[NR]CCL[ \t]+(?:(INFO|ATTN(?!\S))|(WARN)|TRACE|(?=version[ :]+[0-9]))"
_PROCESS = r"(?<![\w.-])([\w.-]{1,255}):[0-9]+:[0-9]+\s+\[-?[0-9]+\]"
# nccl-tests prints a row in three pieces, and a debug line can follow any of them.
_PIECE_OF_A_ROW = r"[0-9]\s+(?:u?int[0-9]|half|float|double|bfloat|f8|fp8|[0-9]+\.[0-9]{2}\s)"
_CHANNEL = (
    r"(?:Channel|Ring|CollNet)\s+[0-9/]+\s*:\s*([0-9]{1,7})(?:\[([0-9a-f]{1,12})\])?\s*->\s*"
    r"([0-9]{1,7})(?:\[([0-9a-f]{1,12})\])?\s+(?:\[\w+\]\s+)?via\s+(.{3,80})"
)
_VIA = r"P2P(?:/(?:direct pointer|\w+))*|SHM(?:/\w+)*|direct shared memory|(?:COLL)?NET/[\w .+-]+/"
_RING = r"(?:Channel|Ring) [0-9/]+ ?:((?: [0-9]{1,7})+)$"
_RANK = (
    r"\brank ([0-9]{1,7}) nranks ([0-9]{1,7}) cudaDev [0-9]+ "
    r"(?:nvmlDev ([0-9]{1,4})\b ?)?(?:busId ([0-9a-f]{1,12})\b)?"
)
_LAYOUT = r"\bnRanks ([0-9]{1,7}) nNodes ([0-9]{1,7}) localRanks ([0-9]{1,4})(?:.* MNNVL (1))?"
_SETTING = r"([NR]CCL_\w{1,40}) set by environment to (\S{1,200}?)\.?(?: |$)"
_LACKS = {
    Lack.VERBS_LIBRARY: r"Failed to open libibverbs",
    Lack.RDMA_DEVICE: r"NET/IB ?: No device found",
    Lack.PLUGIN: r"NET/Plugin ?:.*(?:No plugin found|Could not find|Plugin load .* returned)",
    Lack.PLUGIN_DEVICE: (
        r"NET/OFI.*(?:initialization failed|No eligible prov|"
        r"find any optimal prov)"
    ),
    Lack.RDMA_PROVIDER: r"NET/OFI Selected provider is (?:tcp|sockets)",
}
_LACK_SIGN = re.compile("libibverbs|no device|net/plugin|net/ofi")  # far quicker than all of them
# The first four letters of the other messages that tell something.
_TELLING = {"chan", "ring", "comm", "nccl", "rccl", "[ran", "vers"}
_TELLING |= {"net/", "fail", "nvls", "usin", "p2p "}

_Ends = tuple[str | None, str | None]  # what stands in the brackets after each rank


class DebugLog:
    def __init__(self) -> None:
        self.line_count = 0
        self._library = "NCCL"
        self._version: str | None = None
        self._rank_count = self._local_ranks = 0
        self._node_count: int | None = None
        self._fewest_hosts = 1
        self._ranks: dict[tuple[str | None, LoggedGpu], tuple[int, int]] = {}  # of how many, number
        self._channels: Counter[tuple[str, str | None, _Ends]] = Counter()  # by via and host
        self._rank_pairs: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._vias: dict[str, tuple[str, int | None]] = {}
        # By host and number, so that a NIC is left out of every way to connect or of none.
        self._vias_of_nics: dict[tuple[str | None, int], set[str]] = {}
        self._settings: dict[str, str] = {}
        self._settings_of_run: set[str] = set()
        self._networks: dict[str, None] = {}
        self._nics: dict[str, None] = {}
        self._infiniband_ports: set[str] = set()
        self._lacks: set[Lack] = set()
        self._nvls: set[bool] = set()
        self._is_nvls_forced = self._is_mnnvl = False

    def take(self, block: str) -> str:
        """Returns the block with empty lines in place of those that no other reader needs."""
        lowered = lines_of_each_shape(block)
        has_lacks = _LACK_SIGN.search(lowered) is not None  # all that a warning can say here
        if not (has_lacks or re.search(_NO_WARNING, lowered)):
            self.line_count += len(re.findall(_WARNING, lowered))
            return block
        find_marker, find_piece, find_process, match_channel = (
            re.compile(_MARKER, re.I).search,
            re.compile(_PIECE_OF_A_ROW, re.I).search,
            re.compile(_PROCESS).search,
            re.compile(_CHANNEL, re.I).match,
        )
        lines = block.split("\n")
        for number, line in enumerate(lines):
            if not (marker := find_marker(line)):
                if "nThread" in line:  # nccl-tests begins another run
                    self._settings_of_run.clear()
                continue
            prefix, message = line[: marker.start()], line[marker.end() :].lstrip()
            if marker.lastindex is not None:
                self.line_count += 1
            if marker[2] and not has_lacks:
                continue
            is_in_row = prefix.count(" ") > 3 and find_piece(prefix) is not None
            is_needed = marker[2] is not None
            channel = match_channel(message)
            if channel or message[:4].lower() in _TELLING:
                # The row's last figure runs into the host's name.
                process = None if is_in_row else find_process(prefix)
                host = process[1] if process else None
                if channel:
                    self._read_channel(channel, host)
                else:
                    is_needed |= self._read_message(
                        " ".join(message[:2000].partition(r'\n"')[0].split()), host
                    )
                    self._library = "RCCL" if marker[0][0] in "Rr" else self._library
            if not is_needed:
                lines[number] = prefix if is_in_row else ""
        return "\n".join(lines)

    def _read_channel(self, channel: re.Match[str], host: str | None) -> None:
        source, a, target, b, words = channel.groups()
        if (way := self._vias.get(words)) is None:
            way = _via_and_nic(words)
            self._is_mnnvl |= (way[0] or "").upper().startswith("P2P/MNNVL")
            if len(self._vias) < _MOST_NAMES:
                self._vias[words] = way
        via, nic = way
        if via and (via in self._rank_pairs or len(self._rank_pairs) < _MOST_NAMES):
            self._channels[via, host, (a, b)] += 1
            if len(pairs := self._rank_pairs[via]) < _MOST_RANK_PAIRS:
                pairs.add((source, target))
            if nic is None:
                return
            if vias := self._vias_of_nics.get((host, nic)):
                vias.add(via)
            elif len(self._vias_of_nics) < _MOST_USED_NICS:
                self._vias_of_nics[host, nic] = {via}

    def _read_message(self, message: str, host: str | None) -> bool:
        """Returns whether another reader needs the line."""

        def find(pattern: str) -> re.Match[str] | None:
            return re.search(pattern, message, re.I)

        opening = message[:4].lower()
        if opening in ("chan", "ring"):
            ring = find(_RING)
            self._rank_count = max(self._rank_count, len(set(ring[1].split())) if ring else 0)
        elif opening in ("net/", "fail"):
            if _LACK_SIGN.search(message.lower()):
                self._lacks |= {lack for lack, pattern in _LACKS.items() if find(pattern)}
            if find(r"^NET/(?:IB|Socket) ?: Using") and len(self._nics) < _MOST_NAMES:
                self._nics |= dict.fromkeys(re.findall(r"\[[0-9]+\]([\w.-]{1,64})", message))
                self._infiniband_ports.update(re.findall(r"\]([\w.-]{1,64}:[0-9])/IB\b", message))
            return message.lower().startswith("failed to bind nvlink sharp")
        elif opening == "nvls":
            if support := find(r"^NVLS multicast support is (not )?available"):
                self._nvls.add(not support[1])
            elif heads := find(r"^NVLS Head [0-9]+:((?: [0-9]+)+)$"):  # one rank on each host
                self._fewest_hosts = max(self._fewest_hosts, len(heads[1].split()))
        elif opening == "usin":
            if (network := find(r"^Using network ([\w .+-]{1,40})$")) and len(self._networks) < 8:
                self._networks[network[1]] = None
        elif opening == "p2p ":
            return find("disabled between") is not None
        elif rank := find(_RANK):
            device = LoggedGpu(index=int(rank[3]) if rank[3] else None, pci=_address(rank[4]))
            place = (int(rank[2]), int(rank[1]))
            self._rank_count = max(self._rank_count, place[0])
            self._ranks[host, device] = max(self._ranks.get((host, device), place), place)
        elif layout := find(_LAYOUT):
            self._rank_count = max(self._rank_count, int(layout[1]))
            self._node_count = max(self._node_count or 1, int(layout[2]))
            self._local_ranks = max(self._local_ranks, int(layout[3]))
            self._is_mnnvl |= bool(layout[4])
        elif version := find(r"^(?:([NR])CCL )?version[ :]+([0-9]{1,3}(?:\.[0-9]{1,3}){2})"):
            self._version = version[2]
            self._library = "RCCL" if version[1] in ("R", "r") else self._library
        elif (setting := find(_SETTING)) and len(self._settings) < _MOST_NAMES:
            self._settings[setting[1].upper()] = setting[2]
            if setting[1].upper() == "NCCL_NVLS_ENABLE":
                self._is_nvls_forced |= setting[2] not in ("0", "2")
            is_new = setting[0] not in self._settings_of_run
            self._settings_of_run.add(setting[0])
            return is_new
        return False

    def fragments(self) -> Iterator[Fragment]:
        if not self.line_count:
            return
        ranks = self._distinct_ranks()
        hosts = {rank.host for rank in ranks} or {host for _, host, _ in self._channels}
        numbers = (int(n) for pairs in self._rank_pairs.values() for pair in pairs for n in pair)
        # NCCL counts the hosts of one NVLink domain as one node.
        node_count = None if self._is_mnnvl else self._node_count
        # Where NVLS is forced, NCCL calls it available without asking the GPU.
        nvls = self._nvls - {True} if self._is_nvls_forced else self._nvls
        job = NcclJob(
            library=self._library,
            version=self._version,
            rank_count=self._rank_count or max(numbers, default=-1) + 1,
            host_count=node_count or max(self._fewest_hosts, len(hosts - {None})),
            ranks=tuple(ranks),
            connections=tuple(self._connections(ranks)),
            settings=tuple(sorted(self._settings.items())),
            networks=tuple(self._networks),
            nics=tuple(self._nics),
            infiniband_ports=len(self._infiniband_ports),
            lacks=tuple(lack for lack in Lack if lack in self._lacks),
            has_nvls=all(nvls) if nvls else None,
            has_nvlink_between_hosts=self._is_mnnvl,
        )
        gpus = _gpus_of_first_host(job)
        yield Fragment(
            output=f"{job.library}'s debug log",
            nccl=job,
            gpus=gpus,
            is_cut=job.host_count > 1 or len(gpus) != (self._local_ranks or job.rank_count),
        )

    def _distinct_ranks(self) -> list[LoggedRank]:
        """Each GPU once, with its number in the largest communicator."""
        ranks: dict[object, LoggedRank] = {}
        # The line at the end of a job lacks the index that the one at its start has.
        for (host, device), (_, number) in sorted(
            self._ranks.items(), key=lambda each: each[0][1].index is None
        ):
            if device != LoggedGpu():
                rank = LoggedRank(number=number, host=host, device=device)
                ranks.setdefault((host, device.pci or device.index), rank)
        named = [rank for rank in ranks.values() if rank.host]
        return sorted(named or ranks.values(), key=lambda rank: rank.number)

    def _connections(self, ranks: list[LoggedRank]) -> Iterator[Connections]:
        known = {(rank.host, rank.device.pci): rank.device for rank in ranks}
        by_index = defaultdict(list)
        for rank in ranks:
            by_index[rank.host, rank.device.index].append(rank.device)

        def device(host: str | None, label: str | None) -> LoggedGpu:
            """The brackets held the bus id up to NCCL 2.17, and hold the index since."""
            if label and len(label) <= 2 and label.isdecimal() and int(label, 16) < _FIRST_BUS_ID:
                found = by_index.get((host, int(label)), ())
                return found[0] if len(found) == 1 else LoggedGpu(index=int(label))
            return known.get((host, _address(label))) or LoggedGpu(pci=_address(label))

        for via, pairs in self._rank_pairs.items():
            channels = {key[1:]: count for key, count in self._channels.items() if key[0] == via}
            ends = ((device(host, a), device(host, b)) for host, (a, b) in channels)
            yield Connections(
                via=via,
                transport=_transport(via, is_libfabric_tcp=Lack.RDMA_PROVIDER in self._lacks),
                count=sum(channels.values()),
                hosts=tuple(dict.fromkeys(host for host, _ in channels if host)),
                ranks=tuple(sorted((int(a), int(b)) for a, b in pairs)),
                devices=tuple(dict.fromkeys(ends)),
                nics=tuple(nic for nic, vias in self._vias_of_nics.items() if via in vias),
            )


def _via_and_nic(words: str) -> tuple[str, int | None]:
    """Leaves out the rank that relays, and whatever another process wrote onto the line."""
    found = re.match(rf"({_VIA})([0-9]{{1,4}})?", " ".join(words.split()), re.I)
    if found is None or not found[1].endswith("/"):
        return found[1] if found else "", None
    via = found[1] + "GDRDMA" if "/GDRDMA" in words.upper() else found[1][:-1]
    return via, int(found[2]) if found[2] else None


def _transport(via: str, is_libfabric_tcp: bool) -> Transport:
    kind, _, network = via.upper().partition("/")
    if not kind.endswith("NET"):
        return Transport.P2P if kind == "P2P" else Transport.SHARED_MEMORY
    if network.startswith(("SOCKET", "FASTSOCKET")) or is_libfabric_tcp:
        return Transport.SOCKET
    return Transport.INFINIBAND if network.startswith("IB") else Transport.PLUGIN


def _address(bus_id: str | None) -> str | None:
    """NCCL prints the digits of 0000:46:00.0 as one number, 46000."""
    digits = (bus_id or "").zfill(9)
    return pci_address(f"{digits[:-5]}:{digits[-5:-3]}:{digits[-3:-1]}.0") if bus_id else None


def _gpus_of_first_host(job: NcclJob) -> tuple[Gpu, ...]:
    devices = [rank.device for rank in job.ranks if rank.host == job.ranks[0].host]
    devices.sort(key=lambda device: device.pci or "")
    indices = [device.index for device in devices if device.index is not None]
    vendor = Vendor.AMD if job.library == "RCCL" else Vendor.NVIDIA
    numbers = indices if len(set(indices)) == len(devices) else range(len(devices))
    return tuple(
        Gpu(index=index, vendor=vendor, pci=device.pci)
        for index, device in zip(numbers, devices, strict=True)
    )
