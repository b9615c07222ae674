"""A judged fleet as Slurm's topology.conf, and as metrics."""

import re
from collections import defaultdict
from collections.abc import Iterator

from gputopo.checks.baseline import DomainId
from gputopo.checks.findings import Verdict
from gputopo.errors import UsageError
from gputopo.fleet.hostlists import fold, is_plain
from gputopo.fleet.judging.verdict import Fleet, NodeStatus
from gputopo.integrations.exports import Exported
from gputopo.integrations.prometheus import MetricSample, exposition
from gputopo.prose import listed
from gputopo.render.text import printable

_HELP = {
    "fleet_verdict": "1 for the verdict on the fleet, 0 for the other two.",
    "fleet_nodes": "The hosts that have each status.",
    "fleet_node_status": "1 for the one status of each host.",
    "fleet_node_drain": "1 for each host that --failed-hosts lists, with the reason.",
    "fleet_finding": "1 for each finding, on each host that it names.",
    "fleet_suspect": "1 for each part of the network that is to blame.",
    "fleet_domain_gpus": "The sound and unsound GPUs of each multi-node NVLink domain.",
    "fleet_slowest_bytes_per_second": "A host's slowest measured figure of one test.",
    "fleet_slowest_to_typical_ratio": "That figure over what a healthy machine gives.",
}


def topology_conf(fleet: Fleet) -> Exported:
    """A failed host stays in its block, since it is wired there and will come back."""
    hosts: dict[DomainId, set[str]] = defaultdict(set)
    placed: set[str] = set()
    for node in fleet.nodes:
        own = [each for each in node.domains if each and each not in fleet.strays]
        if own and is_plain(node.host) and node.host not in placed:
            hosts[max(own, key=own.count)].add(node.host)
            placed.add(node.host)
    # A domain of one host is no rack, and would bring BlockSizes down to 1.
    hosts = {domain: names for domain, names in hosts.items() if len(names) > 1}
    placed = set().union(*hosts.values())
    if not hosts:
        raise UsageError(
            f"No snapshot in {fleet.directory} shows a multi-node NVLink domain, so there is no "
            "block to write.\nOnly racks such as the GB200 NVL72 have one. See `gputopo fleet`."
        )
    blocks = {_block_name(domain): sorted(hosts[domain]) for domain in sorted(hosts)}
    notes = []
    if left_out := sorted(fleet.statuses.keys() - placed):
        notes.append(
            "These hosts are in no block, because their rack is unknown or they have fallen out of "
            f"its domain, and Slurm will not place jobs by block on them: {listed(left_out)}."
        )
    size = min(map(len, blocks.values()))
    if size < max(map(len, blocks.values())):
        notes.append(
            f"Slurm refuses a block that is smaller than BlockSizes, so that is {size}, and a job "
            "of more nodes may span blocks. Export again when every rack is whole."
        )
    if any(node.is_sample for node in fleet.nodes):
        notes.append("Some of these are built-in samples, not real machines.")
    remarks = ["Written by gputopo. In slurm.conf, set TopologyPlugin=topology/block", *notes]
    lines = [f"# {printable(remark)}" for remark in remarks]
    lines += [f"BlockName={name} Nodes={fold(names)}" for name, names in blocks.items()]
    return Exported(
        text="\n".join([*lines, f"BlockSizes={size}", ""]),
        facts={"blocks": blocks, "block_size": size},
        notes=tuple(notes),
    )


def _block_name(domain: DomainId) -> str:
    """It stays the same when other racks come and go."""
    return f"nvlink-{re.sub('[^0-9a-z]', '', domain[0])}-{domain[1]}"


def metrics(fleet: Fleet) -> Exported:
    return exposition(_samples(fleet), _HELP)


def _samples(fleet: Fleet) -> Iterator[MetricSample]:
    report, statuses = fleet.report, list(fleet.statuses.values())
    for verdict in Verdict:
        yield MetricSample("fleet_verdict", verdict == report.verdict, {"verdict": verdict})
    for status in NodeStatus:
        yield MetricSample("fleet_nodes", statuses.count(status), {"status": status})
    for host, status in sorted(fleet.statuses.items()):
        yield MetricSample("fleet_node_status", 1, {"host": host, "status": status})
    for host in report.failed_hosts:
        yield MetricSample("fleet_node_drain", 1, {"host": host, "reason": report.reasons[host]})
    for finding in report.findings:
        for host in finding.hosts or ("",):
            labels = {"host": host, "code": finding.code, "severity": finding.severity}
            yield MetricSample("fleet_finding", 1, {**labels})
    for each in report.suspects:
        host = each.hosts[0] if each.part.is_of_one_host else ""
        yield MetricSample("fleet_suspect", 1, {"part": each.part, "name": each.name, "host": host})
    for domain in report.domains:
        name = {"cluster_uuid": domain.cluster_uuid, "clique_id": domain.clique_id}
        yield MetricSample("fleet_domain_gpus", domain.sound_gpus, name | {"state": "sound"})
        yield MetricSample("fleet_domain_gpus", domain.unsound_gpus, name | {"state": "unsound"})
    for node in fleet.nodes:
        for test, figure in node.slowest().items():
            where: dict[str, object] = {"host": node.host, "test": test}
            yield MetricSample(
                "fleet_slowest_bytes_per_second", round(1e9 * figure.gb_per_s), where
            )
            if figure.share is not None:
                yield MetricSample("fleet_slowest_to_typical_ratio", round(figure.share, 4), where)
