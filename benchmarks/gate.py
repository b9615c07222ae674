"""Times one peer copy with and without the gate, on a simulated host that takes 1 ms to queue.

Targets: gated timing within 2% of the link's rate, and ungated timing under 90% of it.
"""

import json
import statistics
import sys

from simulated import json_and_usage

from tests import sim

MACHINE, SIZE = "h100-sxm-8", 256 * 2**20


def time_both_ways() -> None:
    from gputopo.bandwidth.engine.bench import PeerAccess
    from gputopo.bandwidth.engine.copies import Transfer
    from gputopo.bandwidth.engine.device import CudaDevice
    from gputopo.bandwidth.engine.timer import Timer
    from gputopo.bandwidth.protocol import Target
    from gputopo.reading.measurement import Method

    a, b = (CudaDevice(Target(index=n, uuid=""), n, SIZE) for n in (0, 1))
    PeerAccess().enable(a, b)
    lane, timer = Transfer(a, b, a, a.stream, Method.ENGINE, SIZE).lane, Timer()
    spans = (timer.time([lane], 4, gated)[0] for gated in (True, False))
    print(json.dumps([SIZE / statistics.median(seconds) / 1e9 for seconds in spans]))


def main() -> int:
    rates, _ = json_and_usage(MACHINE, ["slow-enqueue"], [sys.executable, __file__, "inside"])
    gated, ungated = (rate / sim.machine(MACHINE).peer_gb_per_s(0, 1) for rate in rates)
    print(f"Share of the simulated link's rate: gated {gated:.3f}, ungated {ungated:.3f}")
    return not (gated >= 0.98 and ungated < 0.9)


if __name__ == "__main__":
    sys.exit(time_both_ways() if sys.argv[1:] == ["inside"] else main())
