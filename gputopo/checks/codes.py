"""Every finding code, with its entry in the manual."""

import difflib
import inspect
from collections.abc import Iterator
from typing import NamedTuple

from gputopo.checks import allocation, baseline, environment, islands, nccl, order, peer_access
from gputopo.checks.rule import Rule
from gputopo.defects import (
    Kind,
    fabric,
    gpus,
    host_links,
    jobs,
    links,
    logged,
    network,
    pairing,
    transfers,
    transports,
)
from gputopo.errors import UsageError, shown

# Among equally grave findings, a report keeps this order, so a cause stands before its symptoms.
_DEFECTS = (gpus, pairing, links, fabric, host_links, transfers, network, transports, logged, jobs)
_RULES = (order, islands, peer_access, environment, nccl, baseline, allocation)

RULES = [each for module in _RULES for each in vars(module).values() if isinstance(each, Rule)]


class DocumentedCode(NamedTuple):
    kind: Kind
    documentation: str


def _entries() -> Iterator[DocumentedCode]:
    for module in _DEFECTS:
        for each in vars(module).values():
            if inspect.isclass(each) and isinstance(kind := vars(each).get("kind"), Kind):
                yield DocumentedCode(kind, inspect.cleandoc(each.__doc__ or ""))
    yield from (DocumentedCode(rule.kind, inspect.getdoc(rule.judge) or "") for rule in RULES)


def _first_of_each_code() -> dict[str, DocumentedCode]:
    """Later classes with one code are variants of the first, which has the manual's entry."""
    firsts: dict[str, DocumentedCode] = {}
    for entry in _entries():
        firsts.setdefault(entry.kind.code, entry)
    return firsts


CODES = _first_of_each_code()


def known_code(code: str) -> str:
    if code in CODES:
        return code
    close = difflib.get_close_matches(shown(code, str), CODES, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The codes are: {', '.join(sorted(CODES))}."
    raise UsageError(f"There is no finding code {shown(code)}. {hint}")
