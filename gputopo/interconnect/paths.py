"""The links that a collective runs over, and their nominal rate for its pattern of traffic."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from operator import attrgetter
from typing import NamedTuple

from gputopo.hardware.catalogue import BOARD_SIZE, MOST_IN_A_RACK, Form
from gputopo.interconnect.gpudirect import FIRST_PCIE_WITH_GPUDIRECT
from gputopo.interconnect.islands import components
from gputopo.interconnect.pcie import slowest_pcie_limit
from gputopo.interconnect.rings import widest_tree
from gputopo.interconnect.routes import Routes
from gputopo.prose import counted
from gputopo.reading.devices import Gpu
from gputopo.reading.links import Link, LinkKind
from gputopo.reading.measurement import RING_TESTS, Test
from gputopo.reading.network import Network

FEWEST_GPUS_FOR_NVLS = 3
ASSUMED = ", assumed from the model"
PCIE_MEDIA = ("pcie", "staged", "islands")

_USUAL_GENERATION = 4  # of NVLink, for a model that is not in the catalogue
_GPUS_OF_A_SERVER = 8

Pairs = list[tuple[Gpu, Gpu]]


class Inside(NamedTuple):
    """The part of a path inside a host."""

    medium: str  # a table under [links] in speeds.toml
    gb_per_s: float
    description: str
    is_known_switch: bool = False
    has_nvls: bool = False
    at_worst: "Inside | None" = None  # where the facts allow a slower path than the likely one


class Between(NamedTuple):
    """The part of a path between hosts. Rates are for all of a host's GPUs in the job."""

    gb_per_s: float
    nic_gb_per_s: float
    pcie_gb_per_s: float  # of the slots that feed the NICs
    least_gb_per_s: float  # if each GPU may use only the NICs beside it
    has_gpudirect: bool
    description: str


class CollectivePath(NamedTuple):
    test: Test
    gpu_count: int  # on each host
    hosts: int
    inside: Inside
    between: Between | None = None

    @property
    def ranks(self) -> int:
        return self.gpu_count * self.hosts

    @property
    def is_range(self) -> bool:
        return bool(self.inside.at_worst or (self.between and not self.between.has_gpudirect))


def path_of(
    routes: Routes,
    test: Test,
    gpus: tuple[Gpu, ...],
    hosts: int = 1,
    network: Network | None = None,
    fills_racks: bool = True,
) -> CollectivePath | None:
    """For these GPUs on each of some similar hosts. None where the links or NICs are unknown."""
    if len(gpus) * hosts < 2:
        return None
    inside = _inside(routes, test, gpus) if len(gpus) > 1 else _alone(routes, gpus[0])
    if inside is None:
        return None
    if hosts == 1:
        return CollectivePath(test, len(gpus), 1, inside)
    trays = min(hosts, _trays_in_a_rack(routes, gpus, inside)) if fills_racks else 1
    if trays > 1:
        inside = inside._replace(description=f"{inside.description}, with {trays} hosts to a rack")
    if trays == hosts:
        return CollectivePath(test, len(gpus) * hosts, 1, inside)
    if network is None:
        return None
    racks = -(-hosts // trays)
    trays = -(-hosts // racks)
    return CollectivePath(
        test, len(gpus) * trays, racks, inside, _between(routes, gpus, network, trays)
    )


def can_use_nvls(routes: Routes, gpus: Sequence[Gpu]) -> bool:
    is_new = all(routes.model(gpu).has_fabric for gpu in gpus)
    return is_new and all(route.link.switched for route in routes.routes_among(gpus))


def _trays_in_a_rack(routes: Routes, gpus: Sequence[Gpu], inside: Inside) -> int:
    """NVLink joins the hosts of a rack of superchips, which then act as one host."""
    model = routes.model(gpus[0])
    is_rack = model.form == Form.SUPERCHIP and inside.is_known_switch
    return MOST_IN_A_RACK // max(len(gpus), len(routes.gpus), BOARD_SIZE) if is_rack else 1


def _inside(routes: Routes, test: Test, gpus: Sequence[Gpu]) -> Inside | None:
    indices = {gpu.index for gpu in gpus}
    links = routes.fast_links_among(indices)
    is_known = routes.is_settled(indices) or all(
        route.link.linked is not None for route in routes.routes_among(gpus)
    )
    kinds = {(link.gb_per_s, link.link_count) for link in links}
    if not is_known or not all(gb_per_s for gb_per_s, _ in kinds):
        return None
    if test in RING_TESTS:
        if rings := routes.rings(indices):
            per_link = min((gb_per_s or 0) / (count or 1) for gb_per_s, count in kinds)
            return _over_links(routes, gpus, links, rings * per_link, counted(rings, "ring"))
    else:
        pairs = _pairs_that_exchange(test, gpus)
        used = list(filter(None, (routes.fast_link(a.index, b.index) for a, b in pairs)))
        if len(used) == len(pairs):
            slowest = min(used, key=lambda link: link.gb_per_s or 0)
            # On a mesh, a GPU talks to all of its peers at once over separate links.
            is_to_all = not slowest.switched and test not in (Test.SENDRECV, Test.HYPERCUBE)
            peers = len(gpus) - 1 if is_to_all else 1
            count = counted(peers * (slowest.link_count or 1), "link")
            return _over_links(routes, gpus, links, peers * (slowest.gb_per_s or 0), count)
    return _with_a_gap(routes, test, gpus, links)


def _pairs_that_exchange(test: Test, gpus: Sequence[Gpu]) -> Pairs:
    if test == Test.SENDRECV:
        return list(zip(gpus, [*gpus[1:], gpus[0]], strict=True))
    numbered = combinations(enumerate(gpus), 2)
    return [
        (a, b) for (i, a), (j, b) in numbered if test != Test.HYPERCUBE or (i ^ j).bit_count() == 1
    ]


def _over_links(
    routes: Routes, gpus: Sequence[Gpu], links: Sequence[Link], gb_per_s: float, what: str
) -> Inside:
    is_assumed = routes.reading.assumed_links and any(r.assumed for r in routes.routes_among(gpus))
    assumed = ASSUMED if is_assumed else ""
    if links[0].kind == LinkKind.XGMI:
        return Inside("xgmi", gb_per_s, f"{what} over xGMI{assumed}")
    generation = routes.model(gpus[0]).nvlink
    is_switched = all(map(attrgetter("switched"), links))
    reaches_all = len(links) == comb(len(gpus), 2)
    return Inside(
        f"nvlink{generation or _USUAL_GENERATION}",
        gb_per_s,
        f"{what} over NVLink {generation or ''}".rstrip() + assumed,
        is_known_switch=is_switched and generation is not None,
        has_nvls=is_switched and reaches_all and all(routes.model(g).has_fabric for g in gpus),
    )


def _with_a_gap(
    routes: Routes, test: Test, gpus: Sequence[Gpu], links: Sequence[Link]
) -> Inside | None:
    """Some GPU must reach another to which it has no link."""
    islands = components((g.index for g in gpus), routes.fast_neighbours)
    is_bridged = test in RING_TESTS and all(len(island) > 1 for island in islands)
    link = routes.words.link
    gap = f"no {link} ring" if test in RING_TESTS else f"not every pair has {link}"
    pcie = _over_pcie(routes, gpus, is_bridged, f"{gap}, so PCIe sets the pace" if links else "")
    if pcie is None or len(islands) > 1 or routes.reading.is_amd:
        return pcie
    # NCCL can forward through a GPU in between, and falls back to PCIe where it does not.
    narrowest = widest_tree({link.ends: link.gb_per_s or 0 for link in links})
    forwarded = _over_links(routes, gpus, links, narrowest, f"{gap}, so traffic is forwarded")
    return forwarded._replace(is_known_switch=False, at_worst=pcie.at_worst)


def _over_pcie(routes: Routes, gpus: Sequence[Gpu], is_bridged: bool, why: str) -> Inside | None:
    if not (limit := slowest_pcie_limit(routes, gpus)):
        return None
    is_direct = routes.has_peer_access({gpu.index for gpu in gpus})
    is_staged = routes.is_likely_staged(gpus)
    if is_direct is not None:
        how = "" if is_direct else "staged through the host"
    elif is_staged:
        how = "staged through the host, as is usual for this model"
    else:
        how = "if there is peer access"
    likely = "islands" if is_bridged else "staged" if is_staged else "pcie"
    description = "; ".join(filter(None, [limit.description, why, how]))
    at_worst = Inside(likely if is_direct else "staged", limit.least_nominal, description)
    return Inside(likely, limit.nominal, description, at_worst=at_worst)


def _alone(routes: Routes, gpu: Gpu) -> Inside:
    """With one GPU on each host, the model still sets the fixed costs, and a rack's rate."""
    model = routes.model(gpu)
    medium = f"nvlink{model.nvlink}" if model.nvlink else "xgmi" if model.full_mesh else "pcie"
    if model.form == Form.SUPERCHIP and gpu.index in routes.on_switch:
        rate = (model.links or 0) * (model.link_gb_per_s or 0)
        return Inside(medium, rate, f"NVLink {model.nvlink}", is_known_switch=True, has_nvls=True)
    return Inside(medium, float("inf"), "one GPU on each host")


def _between(routes: Routes, gpus: Sequence[Gpu], network: Network, trays: int) -> Between:
    model, limit = routes.model(gpus[0]), slowest_pcie_limit(routes, gpus)

    def rate_if_shared_by(gpu_count: int) -> float:
        """NCCL gives each GPU the NICs that are closest to it."""
        nics = len(gpus) * max(1, network.nics / gpu_count)
        return trays * min(nics, network.nics) * network.nic_gb_per_s

    is_recent = (model.pcie or FIRST_PCIE_WITH_GPUDIRECT) >= FIRST_PCIE_WITH_GPUDIRECT
    return Between(
        gb_per_s=rate_if_shared_by(len(routes.gpus)),
        nic_gb_per_s=network.nic_gb_per_s,
        pcie_gb_per_s=trays * len(gpus) * limit.nominal if limit else float("inf"),
        least_gb_per_s=rate_if_shared_by(max(len(routes.gpus), _GPUS_OF_A_SERVER)),
        has_gpudirect=is_recent and model.form in (Form.SXM, Form.SUPERCHIP),
        description=f"{counted(network.nics, 'NIC')} of {network.gbit_per_s:g} Gbit/s on each host",
    )
