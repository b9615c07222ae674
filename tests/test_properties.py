"""What must always hold, on generated machines and on the simulator's."""

import random
from dataclasses import replace
from functools import cache
from itertools import combinations

import msgspec
import pytest

import gputopo
from gputopo.defects import Effect
from gputopo.reading.health import Health
from tests import fleets, generated, parity, sim
from tests.generated import PASTED_FAULTS, faulty, healthy, outputs, pasted, probed, with_fault
from tests.machines import found, indices
from tests.shell import needs_simulated_cuda, reading_of

BADNESS = {"pass": 0, "unknown": 1, "fail": 2}
NO_FIT, FAILING_SCORE = float("-inf"), -200
MACHINES_FOR_EACH_SEED = 30
NIC_CODES = ("nic-down", "nic-slow")
NO_FAULT = ("mig",)  # the owner chose it, so a set without links passes
SMI_COMMANDS = ("topo -m", "-L", "nvlink -s", "topo -p2p r", "topo -p2p n")
LINK_FAULTS = ("link-down:1", "link-degraded:1", "p2p-disabled:0-1", "fabric-down")
# A fault that needs some hardware gets the first of these that has it, if the drawn one does not.
MACHINES = ("dgx-h100", "b200-8", "gb200-4", "h100-nvl-pod-unpaired")
WIRINGS = ("h100-sxm-8", "gb200-4", "h100-nvl-8", "a100-pcie-4", "dgx1-v100", "v100-sxm-4")


@pytest.fixture(params=range(4))
def chances(request):
    return [random.Random(f"{request.param}/{n}") for n in range(MACHINES_FOR_EACH_SEED)]


def is_possible(machine, *faults):
    try:
        sim.machine(machine, faults)
    except sim.SimulatorError:
        return False
    return True


def simulated(*faults):
    cases = [(m, f) for m in WIRINGS for f in faults if is_possible(m, f)]
    return pytest.mark.parametrize(("machine", "fault"), cases)


def some_sets(chance, gpus, count=12):
    sizes = (min(len(gpus), chance.choice([1, 2, 2, 3, 4, 5])) for _ in range(count))
    return [list(gpus), *(sorted(chance.sample(gpus, size)) for size in sizes)] if gpus else []


def small_sets(topo):
    everyone = indices(topo.gpus)
    return [everyone, *(list(each) for n in (1, 2, 3) for each in combinations(everyone[:5], n))]


def errors(report):
    return [(f.code, list(f.gpus)) for f in report.findings if f.severity == "error"]


def score(topo, size, available):
    try:
        return gputopo.select(topo, size, available).score
    except gputopo.NoFitError:
        return NO_FIT


def assert_same_verdicts(topologies, sets):
    for gpus in sets:
        reports = [gputopo.check(topo, gpus) for topo in topologies]
        verdicts = [(report.verdict, errors(report)) for report in reports]
        assert verdicts == verdicts[:1] * len(verdicts), gpus


def assert_no_better(before, after, sets):
    for gpus in sets:
        verdicts = [gputopo.check(topo, gpus).verdict for topo in (before, after)]
        assert BADNESS[verdicts[1]] >= BADNESS[verdicts[0]], gpus
        for size in {1, min(2, len(gpus)), len(gpus)}:
            old, new = score(before, size, gpus), score(after, size, gpus)
            assert new <= old or (old == NO_FIT and new < FAILING_SCORE), (gpus, size)


def assert_requirement_agrees(topo, sets):
    for gpus in sets:
        report = gputopo.check(topo, gpus, require="paired")
        try:
            gputopo.select(topo, len(gpus), gpus, require="paired")
            refusal = None
        except gputopo.NoFitError as error:
            refusal = str(error)
        assert ("requirement-unmet" in dict(found(report))) != topo.is_paired(gpus), gpus
        if not topo.is_paired(gpus):
            assert refusal
        elif refusal:
            codes = [code for code, _ in errors(report)]
            assert "MIG" in refusal or any(code in refusal for code in codes), refusal


def assert_select_avoids_failures(topo, free, sizes):
    """A NIC does not matter to a job on one host."""
    fails = cache(lambda gpus: gputopo.check(topo, gpus, ignore=NIC_CODES).verdict == "fail")
    for size in sizes:
        try:
            choice = gputopo.select(topo, size, free)
        except gputopo.NoFitError:
            choice = None
        if choice is None or fails(tuple(indices(choice.gpus))):
            assert all(map(fails, combinations(free, size))), (free, size)
        if choice is not None:
            assert (choice.score < FAILING_SCORE) == fails(tuple(indices(choice.gpus)))


def assert_faults_are_refused(topo, sets):
    """Whatever `check` fails is not asserted, and whatever breaks a set keeps it from any job."""
    for gpus in sets:
        report = gputopo.check(topo, gpus, ignore="nvlink-unpaired")
        if report.verdict == "fail":
            with pytest.raises(AssertionError, match=errors(report)[0][0]):
                gputopo.assert_topology(topo, gpus=gpus, count=len(gpus))
        elif report:
            gputopo.assert_topology(topo, gpus=gpus, count=len(gpus))
        if any(finding.effect == Effect.BREAKS for finding in report.findings):
            assert score(topo, len(gpus), gpus) == NO_FIT, gpus


def test_the_same_facts_give_the_same_verdict(chances):
    for chance in chances:
        machine = faulty(chance, PASTED_FAULTS)
        if machine.name.startswith("AMD"):
            continue
        # A paste does not say whether its host is virtual.
        live = msgspec.structs.replace(probed(machine), virtualized=None)
        sources = [live, gputopo.parse(live.to_json()), pasted(outputs(machine))]
        assert_same_verdicts(sources, some_sets(chance, machine.gpus))


@pytest.mark.slow
@simulated(*LINK_FAULTS)
def test_every_source_of_a_simulated_machine_gives_the_same_verdict(on, machine, fault):
    shell = on(f"{machine} {fault}")
    live, by_smi = shell.topology(), shell.topology("gputopo.probe(source='smi')")
    paste = pasted({c: shell.run("nvidia-smi", *c.split()).stdout for c in SMI_COMMANDS})
    sources = [live, reading_of(f"{machine} {fault} vm"), by_smi, paste]
    if fault == "fabric-down":  # the paste lacks the fabric's state, which is the cause
        assert {gputopo.check(topo).verdict for topo in sources} == {"fail"}
    else:
        assert_same_verdicts(sources, small_sets(live))


def test_a_first_fault_improves_nothing(chances):
    for chance in chances:
        machine = healthy(chance)
        sets = some_sets(chance, machine.gpus, 6)
        assert_no_better(probed(machine), probed(with_fault(chance, machine)), sets)


def test_a_further_fault_improves_nothing(chances):
    """A fault that takes away an earlier one's evidence is left out.

    A card that loses its last bridge reads as one that never had any. Behind a switch, each GPU
    has links of its own, so there every fault counts.
    """
    for chance in chances:
        machine = faulty(chance)
        is_on_switch = sum(map(bool, machine.to_switch.values())) > 4
        faults = generated.FAULTS if is_on_switch else generated.FAULTS_THAT_HIDE_NOTHING
        worse = with_fault(chance, machine, faults)
        assert_no_better(probed(machine), probed(worse), some_sets(chance, machine.gpus, 6))


def draw(name):
    """A machine that can have this fault of the simulator, and a place for it."""
    chance = random.Random(name)
    for machine in (chance.choice(WIRINGS), *MACHINES):
        gpus = chance.sample(range(min(3, len(sim.machine(machine).gpus))), sim.FAULTS[name][-1])
        fault = ":".join(filter(None, [name, "-".join(map(str, gpus))]))
        setting = ["new-driver"] if name == "fabric-limited" else []
        if is_possible(machine, *setting, fault):
            return " ".join([machine, *setting]), fault
    raise AssertionError(f"no machine can have {name}")


@pytest.mark.slow
@needs_simulated_cuda
@pytest.mark.parametrize("name", sim.FAULTS)
def test_the_properties_hold_for_each_fault_of_the_simulator(name):
    machine, fault = draw(name)
    before = reading_of(machine)
    after = reading_of(f"{machine} {fault}", measure=name in parity.UNDER_LOAD - {"no-cupy"})
    sets = small_sets(after) if after.gpus else []
    assert_same_verdicts([after, gputopo.parse(after.to_json())], sets)
    if [gpu.uuid for gpu in before.gpus] == [gpu.uuid for gpu in after.gpus] or after.lost:
        assert_no_better(before, after, [] if name in NO_FAULT else small_sets(before))
    assert_evidence_is_missed(after, sets)
    assert_requirement_agrees(after, [s for s in sets if after.pairing(s) != "unknown"])
    assert_faults_are_refused(after, sets)
    whole = [gpu.index for gpu in after.gpus if not gpu.mig]
    assert_select_avoids_failures(after, whole, range(1, min(len(whole), 4) + 1))
    if indices(after.gpus) == list(range(len(after.gpus))) and not after.lost:
        order = indices(after.gpus)[::-1]
        mirrored = found(gputopo.check(fleets.renumbered(after, order, keep_addresses=True)))
        assert sorted((code, sorted(order[n] for n in gpus)) for code, gpus in mirrored) == sorted(
            found(gputopo.check(after))
        )


def assert_evidence_is_missed(topo, sets):
    """Without the measurements or the GPUs' health, a set passes only with a word on that."""
    replaced = msgspec.structs.replace
    unread = tuple(replaced(gpu, health=Health()) for gpu in topo.gpus)
    for less, subject in (
        (replaced(topo, measurements=()), "speed and data integrity"),
        (replaced(topo, gpus=unread), "clock slowdowns"),
    ):
        for gpus in sets:
            if (report := gputopo.check(less, gpus)) and not gputopo.check(topo, gpus):
                assert subject in " ".join(report.not_tested), gpus


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left_out", "is_named", "subject"),
    [
        (["nvlink -s"], True, "each NVLink"),
        (["nvlink -s"], False, "each NVLink"),
        (["topo -p2p r"], True, "peer access"),
    ],
)
def test_removed_evidence_is_listed_as_not_tested(chances, left_out, is_named, subject):
    for chance in chances:
        machine = faulty(chance, PASTED_FAULTS)
        if machine.name.startswith("AMD"):
            continue
        texts = outputs(machine)
        whole = pasted(texts)
        kept = {command: text for command, text in texts.items() if command not in left_out}
        less = pasted(kept, machine.name if is_named else None)
        for gpus in some_sets(chance, machine.gpus):
            report = gputopo.check(less, gpus)
            if report and gputopo.check(whole, gpus).verdict == "fail":
                assert subject in " ".join(report.not_tested), (machine, gpus)


@pytest.mark.parametrize(
    ("machine", "gpus", "subject"),
    [
        ("h100-sxm-8 link-worn:0", "0", "error counters"),
        ("rtx4090-8 pcie-narrow:0", "0", "PCIe runs at x4"),
    ],
)
def test_nvidia_smi_in_a_vm_shows_a_fault_or_lists_it_as_not_tested(machine, gpus, subject):
    assert not gputopo.check(reading_of(machine), gpus, strict=True)
    report = gputopo.check(reading_of(f"{machine} vm nvml-missing"), gpus)
    assert subject in " ".join([*report.not_tested, *(each.message for each in report.findings)])


def test_removed_measurements_are_listed_as_not_tested(chances):
    for chance in chances:
        machine = with_fault(chance, healthy(chance), [generated.corrupt_copy, generated.slow_copy])
        assert not gputopo.check(probed(machine))
        report = gputopo.check(probed(replace(machine, copies={})))
        assert report
        assert "speed and data integrity" in " ".join(report.not_tested)


def test_is_paired_check_and_select_agree(chances):
    for chance in chances:
        machine = faulty(chance)
        topo = probed(machine)
        assert_requirement_agrees(topo, some_sets(chance, machine.gpus))
        for ends in machine.refused:
            if machine.links(*ends) and machine.lost.isdisjoint(ends):
                assert not topo.is_paired(ends)
                assert topo.link(*ends).linked or machine.to_switch


def test_select_gives_no_set_that_fails_while_another_is_free(chances):
    for chance in chances:
        machine = faulty(chance)
        for free in some_sets(chance, machine.gpus, 2):
            assert_select_avoids_failures(probed(machine), free, range(1, len(free) + 1))


def test_nothing_says_yes_to_a_set_that_check_fails(chances):
    for chance in chances:
        machine = faulty(chance)
        assert_faults_are_refused(probed(machine), some_sets(chance, machine.gpus))


def test_renumbering_only_renumbers(chances):
    for chance in chances:
        machine = faulty(chance)
        new = chance.sample(range(machine.size), machine.size)
        topo, other = probed(machine), probed(generated.renumbered(machine, new))
        for gpus in some_sets(chance, machine.gpus, 6):
            moved = [new[gpu] for gpu in gpus]
            before, after = gputopo.check(topo, gpus), gputopo.check(other, moved)
            assert (before.verdict, before.pairing) == (after.verdict, after.pairing)
            assert [(c, sorted(new[n] for n in each)) for c, each in found(before)] == found(after)
            size = chance.randint(1, len(gpus))
            assert score(topo, size, gpus) == score(other, size, moved)
