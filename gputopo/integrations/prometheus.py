"""Metrics for node_exporter's textfile collector."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gputopo.checks.findings import CheckResult, Verdict
from gputopo.checks.order import read_order
from gputopo.checks.verdict import check_machine
from gputopo.integrations.exports import Exported
from gputopo.interconnect import Interconnect
from gputopo.interconnect.expected import expectation_for
from gputopo.reading import Reading, moment_of
from gputopo.reading.health import ErrorCounts
from gputopo.reading.links import LinkKind
from gputopo.render.text import printable

_HELP = {
    "verdict": "1 for the verdict of the check, 0 for the other two.",
    "finding": "1 for each finding, on each GPU that it names.",
    "gpus": "GPUs that the driver can reach.",
    "gpus_lost": "GPUs that the driver counts and cannot reach.",
    "gpu_info": "A GPU's identity.",
    "gpu_active_links": "Active NVLink or xGMI links that could reach another GPU.",
    "gpu_memory_bytes": "The size of a GPU's memory.",
    "gpu_needs_reset": "1 if the driver asks for a reset, a reboot or a drain.",
    "gpu_uncorrectable_memory_errors": "Since the driver was loaded.",
    "gpu_remap_pending": "1 if bad memory is waiting to be remapped.",
    "gpu_remap_failed": "1 if remapping a memory row has failed.",
    "gpu_throttled": "1 if a hardware, thermal or power-brake slowdown is active.",
    "gpu_fabric_ready": "1 if the GPU has joined its NVSwitch fabric.",
    "gpu_fabric_degraded": "1 if its fabric reports a fault.",
    "gpu_active_c2c_links": "Active links to its Grace CPU.",
    "gpu_link_errors": "NVLink errors of one kind since the last reset, over all its links.",
    "nic_up": "1 if the NIC has an active port.",
    "nic_bytes_per_second": "The rate of a NIC that is up.",
    "nic_pcie_lanes": "The present width of a NIC's PCIe link.",
    "link_nominal_bytes_per_second": "The nominal one-way rate between two GPUs.",
    "measured_bytes_per_second": "A measured figure that verdicts rest on.",
    "expected_low_bytes_per_second": "The rate under which that figure is low.",
    "probe_timestamp_seconds": "When the machine was read.",
}


class MetricSample(NamedTuple):
    metric: str
    value: float
    labels: dict[str, object]


def metrics(reading: Reading, expect: str | None = None, **check_options: Any) -> Exported:
    origin = {"sample": reading.sample_name} if reading.sample_name else {}
    machine = Interconnect(reading)
    samples = _samples(machine, check_machine(machine, order=read_order(expect), **check_options))
    return exposition((each._replace(labels=each.labels | origin) for each in samples), _HELP)


def exposition(samples: Iterable[MetricSample], help_texts: Mapping[str, str]) -> Exported:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry, gauges = CollectorRegistry(), {}
    for metric, value, own_labels in samples:
        labels = {name: printable(str(text)) for name, text in own_labels.items()}
        if metric not in gauges:
            gauges[metric] = Gauge(
                f"gputopo_{metric}", help_texts[metric], list(labels), registry=registry
            )
        (gauges[metric].labels(**labels) if labels else gauges[metric]).set(value)
    return Exported(text=generate_latest(registry).decode(), facts={})


def _samples(machine: Interconnect, report: CheckResult) -> Iterator[MetricSample]:
    """What is unknown has no sample."""
    reading = machine.reading
    for verdict in Verdict:
        yield MetricSample("verdict", verdict == report.verdict, {"verdict": verdict})
    for finding in report.findings:
        for gpu in finding.gpus or ("",):
            yield MetricSample(
                "finding", 1, {"code": finding.code, "severity": finding.severity, "gpu": gpu}
            )
    if reading.gpus or reading.allocation is not None:
        yield MetricSample("gpus", len(reading.gpus), {})
        yield MetricSample("gpus_lost", len(reading.lost), {})
    yield from _hardware(reading)
    yield from _health(reading)
    yield from _speeds(machine)
    if moment := moment_of(reading.taken_at):
        yield MetricSample("probe_timestamp_seconds", moment.timestamp(), {})


def _hardware(reading: Reading) -> Iterator[MetricSample]:
    for gpu in reading.gpus:
        identity = {"model": gpu.name or "", "uuid": gpu.uuid or "", "pci": gpu.pci or ""}
        yield MetricSample("gpu_info", 1, {"gpu": gpu.index, **identity})
        if gpu.nvlinks and gpu.nvlinks.fully_read:
            yield MetricSample("gpu_active_links", len(gpu.outward_ports), {"gpu": gpu.index})
        for peer in reading.gpus:
            link = reading.between(gpu, peer)
            if link.gb_per_s and gpu.index < peer.index:
                labels = {"gpu": gpu.index, "peer": peer.index, "kind": link.kind}
                yield MetricSample("link_nominal_bytes_per_second", 1e9 * link.gb_per_s, {**labels})


def _health(reading: Reading) -> Iterator[MetricSample]:
    def known(labels: dict[str, object], **values: float | None) -> Iterator[MetricSample]:
        return (
            MetricSample(name, value, labels) for name, value in values.items() if value is not None
        )

    for gpu in reading.gpus:
        health, fabric, link = gpu.health, gpu.fabric, gpu.host_link
        yield from known(
            {"gpu": gpu.index},
            gpu_memory_bytes=gpu.memory_bytes,
            gpu_needs_reset=None if health.recovery is None else health.needs_reset,
            gpu_uncorrectable_memory_errors=health.uncorrectable_errors,
            gpu_remap_pending=health.remap_pending,
            gpu_remap_failed=health.remap_failed,
            gpu_throttled=None if health.slowdowns is None else bool(health.slowdowns),
            gpu_fabric_ready=fabric.ready if fabric else None,
            gpu_fabric_degraded=bool(fabric.faults)
            if fabric and fabric.faults is not None
            else None,
            gpu_active_c2c_links=link.link_count if link and link.kind == LinkKind.C2C else None,
        )
        if gpu.nvlinks and gpu.nvlinks.errors is not None:
            for kind in ErrorCounts.__struct_fields__:
                count = sum(getattr(each.total, kind) for each in gpu.nvlinks.errors)
                yield MetricSample("gpu_link_errors", count, {"gpu": gpu.index, "kind": kind})
    for lost in (each for each in reading.lost if each.needs_reset):
        yield MetricSample("gpu_needs_reset", 1, {"gpu": lost.index})
    for nic in reading.nics:
        yield from known(
            {"nic": str(nic)},
            nic_up=nic.active,
            nic_bytes_per_second=1e9 * nic.gb_per_s if nic.active and nic.gb_per_s else None,
            nic_pcie_lanes=nic.pcie_width,
        )


def _speeds(machine: Interconnect) -> Iterator[MetricSample]:
    for m in sorted(machine.reading.measurements, key=lambda m: m.size_bytes or 0):
        if m.saturates_link:
            labels: dict[str, object] = {"test": m.test, "gpus": ",".join(map(str, m.gpus))}
            yield MetricSample("measured_bytes_per_second", 1e9 * (m.gb_per_s or 0), labels)
            if expected := expectation_for(machine, m):
                yield MetricSample(
                    "expected_low_bytes_per_second", round(1e9 * expected.low), labels
                )
