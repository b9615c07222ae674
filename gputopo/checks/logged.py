"""Quotes the errors in a log that no defect explains."""

from collections import defaultdict

from gputopo.checks.rule import COLLECT, CheckRequest, Note, Outcomes
from gputopo.defects import Undecided
from gputopo.defects.logged import quoted
from gputopo.interconnect.events import is_harmless
from gputopo.reading.events import EventKind

_UNEXPLAINED = {
    EventKind.LINK_DOWN: "A link is down, which is normal for a card without a bridge",
    EventKind.LINK_UNREAD: "A link shows no speed. A web page may have dropped its `<inactive>`",
    EventKind.MANAGER_FAILED: "The fabric manager has failed, and only an NVSwitch needs it",
    EventKind.MANAGER_STOPPED: "The fabric manager does not run, and only an NVSwitch needs it",
    EventKind.IOMMU_FAULT: "The IOMMU blocked a device's transfer",
    EventKind.INIT_FAILED: "The driver failed to start a GPU",
}
_HEADLINES = {
    EventKind.IOMMU_FAULT: "The IOMMU blocked a transfer. For a GPU, `iommu=pt` often mends that.",
    EventKind.MANAGER_FAILED: "The fabric manager has failed, which matters only with an NVSwitch.",
    EventKind.MANAGER_STOPPED: "The fabric manager is off, which matters only with an NVSwitch.",
}
UNEXPLAINED_ERROR = "The log has an error, and does not show its cause."
_MOST_QUOTED = 3


def unexplained(request: CheckRequest) -> Outcomes:
    """An error that no rule explains stands in the way of a pass."""
    groups = defaultdict(list)
    for event in request.machine.unexplained:
        is_open = all(map(request.holds, event.gpus)) and not is_harmless(request.machine, event)
        text = event.text if event.kind == EventKind.OTHER else None
        groups[event.kind, is_open, text].append(event)
    count = 0
    for (kind, is_open, _), events in groups.items():
        text = f"{_UNEXPLAINED.get(kind, 'A tool reports an error')}. {quoted(events)}"
        if not is_open:
            yield Note(text)
        elif count < _MOST_QUOTED:
            count += 1
            yield Undecided(text, COLLECT, _HEADLINES.get(kind, UNEXPLAINED_ERROR))
