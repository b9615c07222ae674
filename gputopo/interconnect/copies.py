"""The rates of large copies, as shares of their link's nominal rate."""

from typing import NamedTuple

from gputopo.hardware.catalogue import model_of
from gputopo.hardware.rates import nvlink_rate
from gputopo.hardware.speeds import Band, speeds
from gputopo.interconnect.paths import ASSUMED
from gputopo.interconnect.pcie import pcie_limit, slowest_pcie_limit
from gputopo.interconnect.routes import Routes
from gputopo.prose import counted
from gputopo.reading.devices import Gpu
from gputopo.reading.links import Link, LinkKind
from gputopo.reading.measurement import Test


class Peak(NamedTuple):
    """For transfers so large that their fixed cost vanishes."""

    rates: Band
    nominal: float
    basis: str
    is_range: bool = False


def host_copy(routes: Routes, gpu: Gpu, test: Test) -> Peak | None:
    link, bands = gpu.host_link, speeds().copies
    if routes.model(gpu).shares_memory:
        return None
    if link is None or link.kind == LinkKind.PCIE:
        limit = pcie_limit(routes, gpu)
        if limit is None:
            return None
        band = bands.pcie_host[limit.generation]
        peak = _peak(limit.nominal, band, limit.description, limit.least_nominal)
    elif link.gb_per_s is None:
        return None
    elif link.kind != LinkKind.C2C:
        peak = _peak(link.gb_per_s, bands.nvlink_to_cpu, f"{link.kind} to the CPU")
    elif test == Test.HOST_BIDIR:
        return _peak(2 * link.gb_per_s, bands.c2c_duplex, "C2C, both ways")
    else:
        peak = _peak(link.gb_per_s, bands.c2c_h2d if test == Test.H2D else bands.c2c_d2h, "C2C")
    return _both_ways(peak, bands.duplex) if test == Test.HOST_BIDIR else peak


def peer_copy(routes: Routes, a: Gpu, b: Gpu, test: Test, peer_access: bool | None) -> Peak | None:
    link, _, _, is_assumed = routes.route(a, b)
    bands = speeds().copies
    is_direct = routes.peer_access(a.index, b.index) if peer_access is None else peer_access
    if is_direct is False or link.linked is False or b.index in routes.refused[a.index]:
        peak = _over_pcie(routes, a, b, link, is_direct)
    elif link.linked and link.gb_per_s:
        band = bands.xgmi if link.kind == LinkKind.XGMI else _nvlink_band(a)
        peak = _peak(link.gb_per_s, band, _describe(link, a) + (ASSUMED if is_assumed else ""))
    else:
        return None
    if peak is None or test == Test.P2P:
        return peak
    return _both_ways(peak, bands.staged_duplex if is_direct is False else bands.duplex)


def typical_if_linked(gpu: Gpu, link_count: int | None) -> float | None:
    """The peer copy that this GPU would typically reach over NVLink."""
    link_count, per_link = link_count or model_of(gpu.name).links, nvlink_rate(gpu)
    return link_count * per_link * _nvlink_band(gpu).typical if link_count and per_link else None


def _nvlink_band(gpu: Gpu) -> Band:
    bands = speeds().copies
    return bands.nvlink.get(model_of(gpu.name).nvlink or 0, bands.other_nvlink)


def _describe(link: Link, gpu: Gpu) -> str:
    generation = model_of(gpu.name).nvlink
    kind = f"NVLink {generation}" if generation else str(link.kind)
    return f"{counted(link.link_count, 'link')} of {kind}" if link.link_count else kind


def _over_pcie(routes: Routes, a: Gpu, b: Gpu, link: Link, is_direct: bool | None) -> Peak | None:
    if not (limit := slowest_pcie_limit(routes, (a, b))):
        return None
    level = link.pcie_level if link.linked else link.kind
    staged, route = speeds().copies.staged, level or "any route"
    direct = speeds().copies.pcie_peer.get(level or LinkKind.SYS, staged)
    if is_direct is None:
        band, how = direct._replace(low=staged.low), f"{route}, if there is peer access"
    elif is_direct:
        band, how = direct, route
    else:
        band, how = staged, "staged through the host"
    peak = _peak(limit.nominal, band, f"{limit.description}; {how}", limit.least_nominal)
    return peak._replace(is_range=True)


def _peak(nominal: float, band: Band, basis: str, least: float | None = None) -> Peak:
    rates = Band(band.low * (least or nominal), band.typical * nominal, band.high * nominal)
    return Peak(rates, nominal, basis)


def _both_ways(peak: Peak, band: Band) -> Peak:
    rates = Band(*(2 * rate * share for rate, share in zip(peak.rates, band, strict=True)))
    return peak._replace(rates=rates, nominal=2 * peak.nominal, basis=f"{peak.basis}, both ways")
