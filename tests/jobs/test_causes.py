"""The cause of a job's failure and its culprit, and that nothing else is blamed."""

import json
import os
import random
from pathlib import Path

import pytest

import gputopo
from gputopo.sources.text.job_messages import JOB_MESSAGES
from tests.fixtures import posts
from tests.fixtures.jobs import (
    AGENT,
    CLOSED,
    WAITED,
    completion,
    dump_signal,
    hosts_logs,
    raised,
    start,
    steps,
    summary,
    victims,
    watchdog,
    worker_exit,
)
from tests.fixtures.posts import warning
from tests.machines import matrix

BOARD = matrix(8, default="NV18")
RUNNING = start() + steps(1, 5)
PORT_ERROR = warning("NET/IB : mlx5_1:1 Got async event : port error", "box1")
LAUNCH_FAILURE = raised(3, "RuntimeError: CUDA error: unspecified launch failure")
FELL_OFF = "NVRM: Xid (PCI:0000:28:00): 79, pid=7, GPU has fallen off the bus.\n"
NO_DOWNLOAD = "requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='{}'): Read timed out."
PEER_MEMORY = (
    "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware"
)
KILL = "slurmstepd: error: *** JOB 7 ON box0 CANCELLED AT 2031-01-02T03:04:05 {}***\n"
TIME_LIMIT = KILL.format("DUE TO TIME LIMIT ")
OTHERS_WAIT = "".join(watchdog(rank) for rank in (0, 1, 2, 3, 5))
RAS_MISMATCH = (
    "#0-0 (5d1e) MISMATCH\n  Communicator ranks have different collective operation counts\n"
    "  5 ranks have launched up to operation 90\n"
    "  Rank 3 has launched up to operation 89 -- GPU 1 managed by process 43 on node 192.0.2.2\n"
)
RAS_DEAD = (
    "DEAD\n  1 job process is considered dead (unreachable via the RAS network)\n"
    "  Process 43 on node 192.0.2.2 managing GPU 1\n\n"
    "#0-0 (5d1e) INCOMPLETE\n  Missing communicator data from 1 rank\n  The missing rank: 3\n"
)
NOBODY = ((), ())
RANK_3, BOX_1 = ((3,), ("box1",)), ((), ("box1",))

# What follows a healthy start; then the verdict, the cause, and the culprits.
ENDINGS = {
    "an exception after its victims'": (
        victims(0) + raised(3, "KeyError: 'x'"), "unknown", "program", RANK_3),
    "an exception while a timeout is handled": (
        raised(3, WAITED) + "[rank3]: During handling of the above exception, another exception\n"
        + raised(3, "AttributeError: no handle"), "unknown", "unknown", NOBODY),
    "an exception and its peers' network errors": (
        completion(0, 1) + completion(2, 1) + raised(3, "KeyError: 'x'"),
        "unknown", "program", RANK_3),
    "a kill for memory": (
        summary(3, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n",
        "unknown", "program", RANK_3),
    "a kill by the launcher": (
        f"{AGENT} Unable to shutdown process 43 via 15\n{summary(3, -9)}",
        "unknown", "unknown", NOBODY),
    "a port error": (completion(0, 1) + PORT_ERROR, "fail", "network", BOX_1),
    "no answer from one peer": (completion(0, 1) + completion(2, 1), "fail", "network", BOX_1),
    "no answer on one connection": (completion(0, 1) + completion(1, 0), "fail", "network", NOBODY),
    "no answer from a peer that had exited": (
        summary(3) + completion(0, 1) + completion(2, 1), "unknown", "unknown", NOBODY),
    "no answer after a cancellation": (
        KILL.format("") + completion(0, 1), "unknown", "scheduler", NOBODY),
    "no answer, and a thread's exception": (
        completion(0, 1) + "Exception in thread Thread-2:\n" + raised(None, "OSError: gone"),
        "fail", "network", NOBODY),
    "a flap, and then the time limit": (PORT_ERROR + TIME_LIMIT, "unknown", "scheduler", NOBODY),
    "a script's last words": (
        raised(3, "KeyError: 'x'") + summary(3) + "Training finished\n",
        "unknown", "program", RANK_3),
    "an exception after a requeue": (
        "srun: error: Node failure on box0\n" + steps(4, 9) + raised(3, "lib.exc.Unsupported: x"),
        "unknown", "program", RANK_3),
    "a flushed request": (completion(0, 1, 5), "unknown", "unknown", NOBODY),
    "ACS": (completion(1, 0, 4) + completion(0, 1), "fail", "setup", BOX_1),
    "a closed connection": (raised(0, CLOSED), "unknown", "unknown", NOBODY),
    "a NIC that ibstat shows down": (
        completion(0, 1) + posts.ibstat(0, 400), "fail", "network", NOBODY),
    "a CUDA error": (LAUNCH_FAILURE, "unknown", "unknown", RANK_3),
    "a CUDA error and Xid 79": (LAUNCH_FAILURE + posts.xid(79), "fail", "machine", RANK_3),
    "a CUDA error and Xid 31": (LAUNCH_FAILURE + posts.xid(31), "unknown", "program", RANK_3),
    "a CUDA error and an Xid of another host": (
        f"box0 kernel: {FELL_OFF}{LAUNCH_FAILURE}", "fail", "unknown", RANK_3),
    "a CUDA error and an Xid under its host's full name": (
        f"box1.example.com kernel: {FELL_OFF}{LAUNCH_FAILURE}", "fail", "machine", RANK_3),
    "a kill, with the host's full name": (
        summary(3, -9).replace("box1", "box1.example.com"), "unknown", "program", RANK_3),
    "a file system that fails": (
        raised(3, "OSError: [Errno 5] Input/output error: 'a.pt'") + victims(0),
        "unknown", "setup", RANK_3),
    "a web server that does not answer": (
        raised(3, NO_DOWNLOAD.format("example.com")) + victims(0), "unknown", "program", RANK_3),
    "a download before the ranks have their prefix": (
        raised(None, NO_DOWNLOAD.format("example.com")) + summary(3), "unknown", "program", RANK_3),
    "a download with urllib": (
        raised(3, "urllib.error.URLError: <urlopen error [Errno 110] Connection timed out>")
        + victims(0), "unknown", "program", RANK_3),
    "a request to a host of the job": (
        raised(0, NO_DOWNLOAD.format("box1.example.com")), "unknown", "unknown", NOBODY),
    "a request that a kill cut short": (
        raised(0, "requests.exceptions.ChunkedEncodingError: broken") + summary(3, -9),
        "unknown", "program", RANK_3),
    "a socket whose peer was killed": (
        raised(0, "OSError: [Errno 107] Transport endpoint is not connected") + summary(3, -9),
        "unknown", "program", RANK_3),
    "a mount that has gone": (
        raised(3, "OSError: [Errno 107] Transport endpoint is not connected: '/data/a'"),
        "unknown", "setup", RANK_3),
    "an eviction by Lustre": (
        raised(3, "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown"),
        "unknown", "setup", RANK_3),
    "a full disk, and a peer that misses the file": (
        raised(0, "FileNotFoundError: [Errno 2] No such file or directory: 'a.pt'")
        + raised(3, "RuntimeError: PytorchStreamWriter failed writing file a: file write failed"),
        "unknown", "setup", RANK_3),
    "an Xid of a host outside the job": (
        f"box77 kernel: {FELL_OFF}{TIME_LIMIT}", "fail", "scheduler", NOBODY),
    "an Xid of a node whose pods have other names": (
        f"node-77 kernel: {FELL_OFF}{TIME_LIMIT}", "fail", "machine", ((), ("node-77",))),
    "a CUDA error and an Xid across NVLink": (
        "box1:42:90 [0] NCCL INFO Channel 00/0 : 2[0] -> 1[1] via P2P/MNNVL\n"
        f"box0 kernel: {FELL_OFF}{LAUNCH_FAILURE}", "fail", "machine", ((), ("box0",))),
    "an exception, another program, and a script's last words": (
        raised(3, "KeyError: 'x'") + start() + "training finished\n", "unknown", "program", RANK_3),
    "the job's own server that has gone": (
        raised(3, "requests.exceptions.ConnectionError: HTTPConnectionPool(host='127.0.0.1')"),
        "unknown", "unknown", NOBODY),
    "an exception and an old Xid": (
        posts.xid(79) + raised(3, "KeyError: 'x'"), "fail", "program", RANK_3),
    "an ECC error": (
        raised(3, "RuntimeError: CUDA error: uncorrectable ECC error encountered") + victims(0),
        "fail", "machine", RANK_3),
    "peer memory on one host": (raised(3, PEER_MEMORY), "fail", "machine", RANK_3),
    "peer memory on two hosts": (
        raised(3, PEER_MEMORY) + raised(0, PEER_MEMORY),
        "unknown", "unknown", ((0, 3), ("box0", "box1"))),
    "a node failure": (
        KILL.format("DUE TO NODE FAILURE ") + "srun: error: Node failure on box1\n",
        "fail", "machine", BOX_1),
    "a time limit, and what it breaks": (
        TIME_LIMIT + completion(0, 1) + summary(3, -9), "unknown", "scheduler", NOBODY),
    "a hang until the time limit": (watchdog(0) + TIME_LIMIT, "unknown", "unknown", NOBODY),
    "a cancellation after a crash": (summary(3) + KILL.format(""), "unknown", "unknown", NOBODY),
    "Ctrl-C": (f"{AGENT} Received 2 death signal\n", "unknown", "unknown", NOBODY),
    "a timeout on every rank": (OTHERS_WAIT + watchdog(4), "unknown", "unknown", NOBODY),
    "a timeout on all but one": (OTHERS_WAIT, "unknown", "unknown", ((4,), ("box2",))),
    "lines that Ray left out": (
        OTHERS_WAIT + "(Worker pid=4) waiting [repeated 2x across cluster]\n",
        "unknown", "unknown", NOBODY),
    "a rank that lags": (
        OTHERS_WAIT + dump_signal(4, 40, 40), "unknown", "program", ((4,), ("box2",))),
    "a rank that waits in another group": (
        OTHERS_WAIT + dump_signal(4, 40, 40) + watchdog(4, 7, group="3"),
        "unknown", "unknown", NOBODY),
    "another operation": (
        watchdog(0) + watchdog(1) + watchdog(3, operation="BROADCAST"),
        "unknown", "program", RANK_3),
    "another operation in another group": (
        watchdog(0) + watchdog(1) + watchdog(3, operation="BROADCAST", group="3"),
        "unknown", "unknown", NOBODY),
    "other sizes in an all-to-all": (
        "".join(watchdog(n, operation="ALLTOALL_BASE", size=n) for n in range(3)),
        "unknown", "unknown", NOBODY),
    "a dead process in a RAS report": (RAS_DEAD, "unknown", "unknown", RANK_3),
    "the same RAS mismatch twice": (RAS_MISMATCH * 2, "unknown", "program", RANK_3),
}  # fmt: skip


def check(text):
    return gputopo.check(gputopo.parse(text))


def culprits(report):
    return report.job.ranks, report.job.hosts


@pytest.mark.parametrize("ending", ENDINGS)
def test_cause_and_culprit(ending):
    text, verdict, cause, expected = ENDINGS[ending]
    report = check(RUNNING + text)
    assert (report.verdict, report.job.cause, culprits(report)) == (verdict, cause, expected)
    assert report.job.evidence
    assert gputopo.check(gputopo.parse(gputopo.parse(RUNNING + text).to_json())) == report


@pytest.mark.parametrize("message", JOB_MESSAGES, ids=lambda message: message.example[:50])
def test_each_message_has_its_sign(message):
    text = f'{posts.debug_log(2)}  File "train.py", line 9, in main\n{message.example}\n'
    topo = gputopo.parse(text)
    assert [clue.sign for clue in topo.job_log.clues] == [message.sign.code]
    assert str(gputopo.check(topo)).count("$") == 0


@pytest.mark.parametrize(
    "text",
    [
        raised(None, "OSError: the cache is busy") + steps(6, 7),
        raised(3, "KeyError: 'x'") + victims(0).partition(AGENT)[0] + worker_exit(3) + steps(1, 9),
        summary(3) + steps(1, 9) + "training finished\n",
        raised(3, "KeyError: 'x'") + start() + steps(6, 9),
        "training finished\n" + warning("[Service thread] Accept failed Resource unavailable"),
        RAS_MISMATCH + RAS_MISMATCH.replace("90", "190").replace("89", "189"),
    ],
    ids=[
        "caught",
        "restarted",
        "requeued",
        "run again",
        "shutting down",
        "ranks apart for a moment",
    ],
)
def test_a_job_that_went_on_has_not_failed(text):
    report = check(RUNNING + text)
    assert (report.verdict, report.job.cause, culprits(report)) == ("pass", None, NOBODY)


def test_a_warning_that_has_the_word_error_is_no_pass():
    assert not check(RUNNING + warning("Something odd. RC: -22, Error: Invalid argument"))


def test_a_port_error_that_the_job_survived_is_still_no_pass():
    report = check(RUNNING + PORT_ERROR + steps(6, 9) + "training finished\n")
    assert (report.verdict, report.job.outcome) == ("unknown", "finished")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (start().replace("- Init COMPLETE", "- Init START"), "unknown"),
        (start().replace("- Init COMPLETE", "- Init START") + TIME_LIMIT, "unknown"),
        ("INFO pynccl.py:70] vLLM is using nccl==2.26.2\n" + start(1), "setup"),
        ("[TP0] Init torch distributed begin.\n" + start(1), "setup"),
    ],
    ids=["NCCL", "until the time limit", "vLLM", "SGLang"],
)
def test_a_log_that_stops_in_start_up_is_no_pass(text, cause):
    report = check(text)
    assert (report.verdict, report.job.outcome, report.job.cause) == ("unknown", "hung", cause)


def test_an_engine_that_started_passes():
    assert check(f"vLLM is using nccl==2.26.2\n{start(1)}Starting to load model x\n")


def test_a_failed_job_never_passes_whatever_is_ignored():
    report = gputopo.check(gputopo.parse(RUNNING + PORT_ERROR), ignore=["nccl-network-error"])
    assert (report.verdict, report.job.cause) == ("unknown", "network")


def test_a_hole_that_a_network_file_system_left_changes_nothing():
    log = hosts_logs([victims(0), raised(3, "KeyError: 'x'")])
    assert check("\0\0".join(log)).job == check("".join(log)).job


def test_an_input_without_a_job_has_none():
    assert check(BOARD).job is None


def test_a_failed_job_keeps_a_topology_from_being_asserted():
    with pytest.raises(AssertionError, match="KeyError"):
        gputopo.assert_topology(gputopo.parse(BOARD + raised(3, "KeyError: 'x'")), count=8)


JOBS = {
    "exception": ([victims(0), raised(3, "KeyError: 'x'") + summary(3), victims(2)], RANK_3),
    "segmentation fault": ([victims(0), raised(2, CLOSED) + summary(3, -11), victims(2)], RANK_3),
    "hang": ([victims(0, WAITED), raised(2, WAITED) + summary(2), victims(2, WAITED)], RANK_3),
    "dead host": ([victims(0), "", victims(2)], ((2, 3), ("box1",))),
    "bad cable": ([completion(0, 1), PORT_ERROR, completion(2, 1)], BOX_1),
}


def interleaved(logs, chance, labels):
    queues = [
        [label + x for x in log.splitlines(True)] for log, label in zip(logs, labels, strict=True)
    ]
    turns = [n for n, queue in enumerate(queues) for _ in queue]
    chance.shuffle(turns)
    return "".join(queues[n].pop(0) for n in turns)


@pytest.mark.parametrize("name", JOBS)
def test_the_order_of_files_and_of_hosts_lines_changes_nothing(name, tmp_path):
    (endings, expected), chance = JOBS[name], random.Random(0)
    logs, reports = hosts_logs(endings), []
    files = [tmp_path / f"{n}.log" for n in range(3)]
    for file, log in zip(files, logs, strict=True):
        file.write_text(log)
    for _ in range(8):
        reports.append(gputopo.check(gputopo.load(*chance.sample(files, 3))))
        reports.append(check("".join(chance.sample(logs, 3))))
        for labels in (["0: ", "1: ", "2: "], ["box0: ", "box1: ", "box2: "]):
            reports.append(check(interleaved(logs, chance, labels)))
    assert {(each.job.cause, culprits(each)) for each in reports} == {
        (reports[0].job.cause, expected)
    }


@pytest.mark.skipif("GPUTOPO_CORPUS" not in os.environ, reason="there is no corpus")
def test_real_jobs_with_planted_faults():
    folder = Path(os.environ["GPUTOPO_CORPUS"], "torchrun")
    for case in json.loads((folder / "index.json").read_text()):
        job = gputopo.check(gputopo.load(*(folder / path for path in case["paths"]))).job
        assert (job.cause or "none") in case["causes"], case["name"]
        if job.cause:
            assert [list(job.ranks), list(job.hosts)] == [case["ranks"], case["hosts"]]


def test_the_report_names_both_ends_and_a_port_error_that_was_not_the_cause():
    assert (
        "between box0 and box1"
        in gputopo.check(gputopo.parse(RUNNING + completion(0, 1))).job.next_step
    )
    report = gputopo.check(gputopo.parse(RUNNING + PORT_ERROR + raised(3, "KeyError: 'x'")))
    assert report.job.cause == "program"
    assert "port error" in " ".join(report.problems)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["dmesg.txt"], "machine"),
        (["box1.dmesg"], "machine"),
        (["dmesg-box0.txt"], "unknown"),
        (["dmesg_box77.txt"], "unknown"),
        (["box0.dmesg", "box1.dmesg"], "machine"),
    ],
)
def test_a_file_s_name_says_whose_dmesg_it_is(files, cause, tmp_path):
    (tmp_path / "job.log").write_text(RUNNING + LAUNCH_FAILURE)
    for name in files:
        (tmp_path / name).write_text(FELL_OFF)
    report = gputopo.check(gputopo.load(tmp_path))
    assert (report.verdict, report.job.cause, culprits(report)) == ("fail", cause, RANK_3)


def test_an_xid_is_only_the_likely_cause_unless_an_error_bears_it_out():
    xid = f"box1 kernel: {FELL_OFF}"
    assert "is the likely cause" in check(RUNNING + xid + TIME_LIMIT).job.headline
    assert "is the cause" in check(RUNNING + xid + LAUNCH_FAILURE).job.headline
