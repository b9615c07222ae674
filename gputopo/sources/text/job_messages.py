"""The messages of a job that fails. The first row that fits a line counts.

Patterns are written as in `known_messages`. The group `host` is the writer's host, `peer` is
another host, `ranks` and `other` are ranks that the line names, and `nic` is the writer's NIC.
"""

import enum
from typing import NamedTuple

from gputopo.jobs import signs as s


class Is(enum.Flag):
    SURVIVABLE = 0  # unless PyTorch's prefix shows that nothing caught it
    FATAL = enum.auto()
    GENERAL = enum.auto()  # it says nothing of GPUs, unless there is the log of a GPU job
    RAISED = enum.auto()  # it counts only as the last line of a traceback
    CALL = enum.auto()  # it names a collective


class JobMessage(NamedTuple):
    sign: s.Sign
    word: str  # which every such line has; or several, between bars
    pattern: str
    example: str
    traits: Is = Is.SURVIVABLE


_M, _FATAL, _GENERAL, _ENDS = JobMessage, Is.FATAL, Is.GENERAL, Is.FATAL | Is.GENERAL
_EXCEPTION, _WAITS = Is.GENERAL | Is.RAISED, Is.FATAL | Is.CALL
_ERROR = "error|exception|stopiteration"
_NAME = r"[\w.-]{1,255}"
_PEER = r"(?P<peer>[\w.:%-]{1,255}?)(?:<[0-9]+>)?"
_COMPLETION = (
    rf"got completion (?:from peer {_PEER} )?with (?:error |status=)(?:ibv_wc_\w{{1,40}}\()?"
)
_GOT = "NET/IB: Got completion from peer 192.0.2.7<40123> with"
_ASYNC = r"net/ib ?: (?:(?P<nic>\w{1,64}):[0-9]{1,3} )?[\w\s-]{0,16}async [\w\s]{0,12}event"
_UNREACHABLE = r"(?:[0-9]+\()?(?:no route to host|network is unreachable|connection timed out)"
_CANCELLED = r"\*\*\* (?:job|step) \S{1,40} on \S{1,255} cancelled at \S{1,40}"
_SLURM = "slurmstepd: error: *** JOB 41 ON node7 CANCELLED AT 2026-01-05T10:00:00"
_EXITED = (
    r"(?:failed \(exitcode: |exits with return code = |terminated with signal sig|exitcode ?: )"
)
_RAISED = rf"(?:{_ERROR})\b(?:\(\w{{1,60}}\))?:"
_HTTP_CLIENTS = "requests|urllib3|botocore|aiohttp|httpx"
# A job's own server has an address or a local name, and a failed request to that is an echo.
_PUBLIC_HOST = rf"(?P<peer>{_NAME}\.(?!local|internal|svc)[a-z]{{2,24}})(?![\w.-])"

# fmt: off
JOB_MESSAGES = (
    # Slurm, Ray and the kernel
    _M(s.NODE_FAILURE, "failure", rf"error: node failure on (?P<peer>{_NAME})",
       "srun: error: Node failure on node7", _FATAL),
    _M(s.NODE_FAILURE, "failure", rf"{_CANCELLED} due to node failure",
       f"{_SLURM} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", _FATAL),
    _M(s.TIME_LIMIT, "cancelled", rf"{_CANCELLED} due to time limit",
       f"{_SLURM} DUE TO TIME LIMIT ***", _FATAL),
    _M(s.PREEMPTED, "cancelled", rf"{_CANCELLED} due to (?:preemption|job requeue)",
       f"{_SLURM} DUE TO PREEMPTION ***", _FATAL),
    _M(s.PREEMPTED, "this job", r"caught signal \w+ on \S+ this job is preempted",
       "submitit WARNING - Caught signal SIGUSR2 on node7: this job is preempted.", _FATAL),
    _M(s.TIME_LIMIT, "this job", r"caught signal \w+ on \S+ this job is timed-out",
       "submitit WARNING - Caught signal SIGUSR2 on node7: this job is timed-out.", _FATAL),
    _M(s.JOB_EXIT, "failure", rf"{_CANCELLED} due to task failure|\*\*\* step \S+ on \S+ failed",
       f"{_SLURM} DUE TO TASK FAILURE ***", _FATAL),
    _M(s.CANCELLED, "cancelled", _CANCELLED, f"{_SLURM} ***", _FATAL),
    _M(s.INTERRUPTED, "signal|interrupt",
       r"received (?:2|signals\.sigint) death signal|got signal: 2\b|keyboardinterrupt ?$",
       "Received 2 death signal, shutting down workers", _ENDS),
    _M(s.CANCELLED, "signal",
       r"received (?:signals\.)?\w{1,8} death signal|signalexception: process [0-9]+ got signal",
       "Received 15 death signal, shutting down workers", _FATAL),
    _M(s.HOST_MEMORY, "oom", "detected [0-9]+ oom[_-]kill event",
       "slurmstepd: error: Detected 1 oom_kill event in StepId=41.0.", _FATAL),
    _M(s.HOST_MEMORY, "memory", rf"srun: error: (?P<host>{_NAME}): tasks? \S+: out of memory",
       "srun: error: node7: task 1: Out Of Memory", _FATAL),
    _M(s.HOST_MEMORY, "memory",
       r"killed due to (?:memory pressure \(oom\)|the node running low on memory)"
       r"(?:.{0,300}\bip: (?P<host>[0-9a-f.:]{3,45}))?",
       "2 Workers (tasks / actors) killed due to memory pressure (OOM) at node (IP: 192.0.2.7)"),
    _M(s.HOST_MEMORY, "memory",
       r"out of memory: killed process [0-9]+ \((?:python|pt_|ray|vllm)|"
       "defaultcpuallocator: (?:can't allocate|not enough) memory",
       "Out of memory: Killed process 4200 (python3)", _GENERAL),
    _M(s.SHARED_MEMORY, "shared",
       r"workers are out of shared memory|insufficient shared memory \(shm\)",
       "It is possible that dataloader's workers are out of shared memory."),
    _M(s.WARNING, "nvml:", "slurmstepd: error: nvml:",
       "slurmstepd: error: NVML: Failed to get usage(3): Not Supported"),

    # InfiniBand, RoCE and EFA
    _M(s.NIC_FAULT, "async", rf"{_ASYNC}.{{0,40}}(?:port error|local catastrophic|device fatal)",
       "NET/IB : mlx5_1:1 Got async event : port error"),
    _M(s.PORT_UP, "async", rf"{_ASYNC}.{{0,40}}port active",
       "NET/IB : mlx5_1:1 Got async event : port active"),
    _M(s.GPUDIRECT_BLOCKED, "completion", rf"{_COMPLETION}4\b",
       f"{_GOT} error 4, opcode 0, len 0, vendor err 81", _FATAL),
    _M(s.REJECTED, "completion", rf"{_COMPLETION}9\b", f"{_GOT} status=9 opcode=0", _FATAL),
    _M(s.NO_ANSWER, "completion", rf"{_COMPLETION}12\b(?:.{{0,300}}\bhca (?P<nic>\w{{1,64}}))?",
       f"{_GOT} status=IBV_WC_RETRY_EXC_ERR(12) vendor_err=129 hca mlx5_0", _FATAL),
    _M(s.NO_ANSWER, "retry", r"transport retry count exceeded on (?P<nic>\w{1,64})",
       "ib_mlx5_log.c:171 Transport retry count exceeded on mlx5_0:1/IB", _FATAL),
    _M(s.ECHO, "completion", _COMPLETION + "[0-9]", f"{_GOT} status=5 opcode=0", _FATAL),
    _M(s.MEMLOCK, "ibv_",
       r"call to ibv_(?:reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w* failed"
       r"(?: ?$|.{0,20}(?:cannot allocate memory|resource temporarily unavailable))",
       "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"),
    _M(s.NO_RDMA_ROUTE, "ibv_", rf"ibv_modify_qp failed.{{0,30}}{_UNREACHABLE}",
       "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1"),
    _M(s.RDMA_SETUP, "ibv_", r"call to ibv_(?:modify_qp|reg_\w+|create_\w+) failed",
       "Call to ibv_modify_qp failed with error Invalid argument"),
    _M(s.RDMA_SETUP, "link", "attempted to connect incompatible devices|remote .{0,80} is "
       "incompatible with the local .{0,80}link",
       "NET/IB : Attempted to connect incompatible devices. Try selecting NICs of one link type"),
    _M(s.RDMA_SETUP, "net/ofi", "net/ofi unable to register memory",
       "NCCL WARN NET/OFI Unable to register memory (type = 2) for device 4. RC: -22"),
    _M(s.FABRIC_REQUEST, "net/ofi", r"net/ofi request \S{1,40} completed with error",
       "NET/OFI Request 0x7f00 completed with error. RC: 103. Error: 4126", _FATAL),

    # Sockets
    _M(s.NO_INTERFACE, "found",
       r"bootstrap ?: no socket interface found|net/socket ?: no interface found|"
       r"error: network \S{1,40} not found",
       "NCCL WARN Bootstrap : no socket interface found", _FATAL),
    _M(s.NO_INTERFACE, "unable", "unable to find (?:address|interface) for: ",
       "ifa != nullptr. Unable to find address for: eth9", _GENERAL),
    _M(s.PORT_TAKEN, "listen", "server socket has failed to listen.{0,300}address already in use",
       "The server socket has failed to listen on [::]:29500. Address already in use",
       _FATAL),
    _M(s.NO_ROUTE, "retrying",
       rf"connect (?:to {_PEER} )?returned {_UNREACHABLE}, retrying"
       r"(?: \((?P<try>[0-9]+)/(?P=try)\)| ?$)",
       "socketPollConnect: connect returned No route to host, retrying (34/34)"),
    _M(s.NO_ROUTE, "connect",
       rf"connect (?:to {_PEER} )?(?:failed ?:|returned) {_UNREACHABLE}(?!, retrying)",
       "NCCL WARN Connect to 192.0.2.7<40123> failed : No route to host"),
    _M(s.CANNOT_CONNECT, "connect",
       rf"connect (?:to {_PEER} )?(?:failed ?:|returned) software caused connection abort"
       "(?!, retrying)",
       "socketStartConnect: Connect to 192.0.2.7<40123> failed : Software caused connection abort"),
    _M(s.WRONG_INTERFACE, "gloo/", r"gloo/.{0,200}\[127\.0\.1\.1\]",
       "[gloo/transport/tcp/pair.cc:724] connect [127.0.1.1]:3210: Connection refused", _FATAL),
    _M(s.CANNOT_CONNECT, "connect",
       "gloo connectfullmesh failed|connecting to address .{0,100}is neither af_inet",
       "RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144]", _FATAL),
    _M(s.NEVER_JOINED, "timed out",
       "timed out after [0-9]+ seconds waiting for clients|client socket has timed out after|"
       "timed out initializing process group in store based barrier",
       "Timed out after 901 seconds waiting for clients. 3/4 clients joined.", _FATAL),

    # NCCL's and PyTorch's checks
    _M(s.DUPLICATE_GPU, "duplicate",
       "duplicate gpu detected ?: rank (?P<ranks>[0-9]{1,7}) and rank (?P<other>[0-9]{1,7})",
       "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 18000", _FATAL),
    _M(s.DUPLICATE_GPU, "multiple", "multiple ranks are using the same gpu",
       "Multiple Ranks are using the same GPU/Partition.", _FATAL),
    _M(s.MISMATCH, "mismatch",
       "detected mismatch between collectives on ranks"
       "(?:.{0,1000}, but rank (?P<other>[0-9]{1,7}) is running)?",
       "RuntimeError: Detected mismatch between collectives on ranks.", _WAITS),
    _M(s.MISMATCH, "mismatched|ddp",
       "mismatched collective detected|ddp expects same model across",
       "NCCL WARN Mismatched collective detected, please check your collective calls", _FATAL),
    _M(s.EXCEPTION, "reduction",
       "error: expected to have finished reduction",
       "RuntimeError: Expected to have finished reduction in the prior iteration", _FATAL),
    _M(s.MISMATCH, "truncated", "message truncated ?: receiv",
       "NCCL WARN Message truncated : received 8 bytes instead of 4", _FATAL),
    _M(s.MISMATCH, "mismatch",
       "net/ib ?:.{0,200}collective mismatch error",
       "NCCL WARN NET/IB : collective mismatch error, local size 4 remote size 8", _FATAL),
    _M(s.MISMATCH, "preamble", "op.preamble.length <= op.nbytes",
       "[enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 8 vs 4", _FATAL),
    _M(s.UNRESPONSIVE, "monitoredbarrier",
       "ranks? (?P<ranks>[0-9][0-9,\\s]{0,2000}) failed to pass monitoredbarrier",
       "[Rank 0]: Rank 3 failed to pass monitoredBarrier in 8000 ms", _FATAL),
    _M(s.UNRESPONSIVE, "managing",
       r"process [0-9]+ on node (?P<peer>[\w.:-]{1,255}) managing gpu",
       "Process 4200 on node 192.0.2.7 managing GPU 5"),
    # NCCL's RAS lists the largest communicator first, and only its ranks are those of the job.
    _M(s.UNRESPONSIVE, "missing",
       r"#0-0 \(\w+\) incomplete ?\n.{0,200}\n.{0,200}?"
       r"rank(?:s?:)? (?P<ranks>[0-9][0-9,\s]{0,200}?)"
       r"(?: ?$| --)",
       "#0-0 (5d1e) INCOMPLETE\n Missing communicator data from 1 rank\n The missing rank: 21"),

    # CUDA
    _M(s.GPU_MEMORY, "memory",
       r"(?:error: (?:cuda|hip)|(?:cuda|hip) (?:runtime )?(?:error|failure)[\s:0-9'()]{1,9})"
       " ?out of memory",
       "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."),
    _M(s.GPU_MEMORY, "alloc", "failed to cuda (?:calloc|malloc)|cublas_status_alloc_failed",
       "NCCL WARN Failed to CUDA calloc 10485760 bytes"),
    _M(s.DEVICE_ASSERT, "assert",
       r"(?:error|failure)[\s:0-9'()]{1,9}device-side assert triggered|"
       r"thread: \[[0-9,]+\] assertion `",
       "RuntimeError: CUDA error: device-side assert triggered", _FATAL),
    _M(s.PEER_MEMORY, "peer", "invalid access of peer gpu memory over nvlink",
       "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", _FATAL),
    _M(s.ILLEGAL_ACCESS, "illegal", r"an illegal memory access was encountered|"
       r"cuda_error_illegal_address\b",
       "RuntimeError: CUDA error: an illegal memory access was encountered", _FATAL),
    _M(s.OLD_DRIVER, "driver",
       "driver version is insufficient for cuda runtime|nvidia driver on your system is too old|"
       "system has unsupported display driver / cuda driver",
       "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
    _M(s.NO_SUCH_GPU, "ordinal", "[:'] ?invalid device ordinal",
       "RuntimeError: CUDA error: invalid device ordinal"),
    _M(s.WRONG_BUILD, "kernel", "no kernel image is available for execution",
       "CUDA error: no kernel image is available for execution on the device"),
    _M(s.WRONG_BUILD, "nccl", "undefined symbol: nccl|mismatched nccl version",
       "ImportError: libtorch_cuda.so: undefined symbol: ncclCommRegister"),
    _M(s.NO_PEER_ACCESS, "peer", "peer access is not supported between these two devices",
       "CUDA error: peer access is not supported between these two devices"),
    _M(s.GPU_TAKEN, "busy", "cuda-capable device.{0,12} busy or unavailable",
       "CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
    _M(s.GPU_TAKEN, "unbalanced", "the memory capacity is unbalanced",
       "ValueError: The memory capacity is unbalanced. Some GPUs may be occupied."),
    _M(s.TEST_LOST_PEER, "fail", "test nccl failure .{0,400}there was a network error",
       "Test NCCL failure common.cu:958 'remote process exited or there was a network error'",
       _FATAL),
    _M(s.CUDA_ERROR, "fail", "test (?:cuda|hip) failure",
       "Test CUDA failure common.cu:892 'unknown error'", _FATAL),
    _M(s.CUDA_ERROR, "fail", "nccl warn (?:cuda|hip) failure",
       "NCCL WARN Cuda failure 'unspecified launch failure'"),
    _M(s.CUDA_ERROR, "error|fail",
       r"(?<!\sa\s)(?:cuda|hip) (?:runtime )?error"
       r"(?:: [a-z]| at | \S+:[0-9]| \([0-9]+\))(?!o error)|"
       r"cuda unknown error|check failed: error == cudasuccess|cuda failure \S+:[0-9]+: '|"
       r"\bcuda_error_(?:unknown|launch_failed)\b|cudnn error: cudnn_status|error: no cuda gpus|"
       r"error: unexpected error from cudagetdevicecount",
       "RuntimeError: CUDA error: unspecified launch failure"),

    # Waiting
    _M(s.WATCHDOG_STUCK, "watchdog", "watchdog got stuck",
       "ProcessGroupNCCL's watchdog got stuck for 480 seconds", _FATAL),
    _M(s.TIMEOUT, "watchdog", "watchdog caught collective",
       "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)", _WAITS),
    _M(s.LAST_CALL, "enqueued", "last enqueued (?:nccl )?work: ",
       "Last enqueued NCCL work: 40, last completed NCCL work: 40.", Is.CALL),
    _M(s.TIMEOUT, "timeout|timed out",
       r"timed out waiting [0-9]+ms for \w+ operation|test timeout \(|"
       "dump signal due to a collective timeout",
       "Timed out waiting 20000ms for send operation to complete", _FATAL),
    _M(s.TIMEOUT, "reached", "successfully reached monitoredbarrier",
       "Rank 1 successfully reached monitoredBarrier, but received errors", _FATAL),
    _M(s.LOST_PEER, "peer", rf"connection closed by remote peer {_PEER}(?!\S)",
       "socketProgress: Connection closed by remote peer node7<40123>"),
    _M(s.LOST_PEER, "peer",
       r"(?:gloo/.{0,200}|call to recv .{0,200})connection (?:closed|reset) by peer",
       "[gloo/transport/tcp/pair.cc:553] Connection closed by peer [192.0.2.7]:14224"),

    # The end of a process
    _M(s.KILLED, "exit", _EXITED + r"(?:-9|kill)\b",
       "failed (exitcode: -9) local_rank: 0 (pid: 4200) of binary: python3", _FATAL),
    _M(s.KILLED, "kill|code -",
       r"(?:terminated with signal sigkill|is killed by signal: killed|on signal 9 \(killed\)|"
       r"terminated with code -9\b|line [0-9]+: [0-9]+ killed\s|tasks? [0-9,-]+: killed ?$|"
       "^killed ?$|died with <signals.sigkill)",
       "DataLoader worker (pid 4200) is killed by signal: Killed.", _ENDS),
    _M(s.BUS_ERROR, "exit|sigbus|bus error",
       _EXITED + r"(?:-7|bus)\b|signal 7 \(bus error|bus error \(core",
       "failed (exitcode: -7) local_rank: 0 (pid: 4200) of binary: python3", _ENDS),
    _M(s.SEGFAULT, "exit", _EXITED + r"(?:-11|segv)\b",
       "failed (exitcode: -11) local_rank: 0 (pid: 4200) of binary: python3", _FATAL),
    _M(s.SEGFAULT, "seg",
       r"segmentation fault(?= ?$|:| \(|\)|\s\s)|terminated with signal sigsegv",
       "Segmentation fault (core dumped)", _ENDS),
    _M(s.TERMINATED, "exitcode", r"exitcode ?: -15 \(pid", "exitcode  : -15 (pid: 4200)"),
    _M(s.WORKER_EXIT, "exitcode", r"failed \(exitcode: -?[0-9]+\) local_rank",
       "failed (exitcode: 1) local_rank: 0 (pid: 4200) of binary: python3", _FATAL),
    _M(s.JOB_EXIT, "exit", r"exitcode ?: -?[0-9]+ \(pid|exits with return code = ",
       "exitcode  : 1 (pid: 4200)", _FATAL),
    _M(s.JOB_EXIT, "childfailed", "childfailederror:",
       "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", _FATAL),
    _M(s.JOB_EXIT, "srun:", rf"srun: error: (?P<host>{_NAME}): task",
       "srun: error: node7: task 1: Aborted", _ENDS),
    _M(s.WARNING, "srun:", "srun: error",
       "srun: error: Unable to create step for job 41", _GENERAL),
    _M(s.JOB_EXIT, "non-zero|with code",
       "one or more processes exited with non-zero status|non-zero exit code. per user-direction|"
       "child process with pid [0-9]+ terminated with code",
       "mpirun detected that one or more processes exited with non-zero status", _ENDS),
    _M(s.ECHO, "dumped", "core dumped", "Aborted (core dumped)", _ENDS),
    _M(s.ECHO, "signal", r"(?:on|caught) signal [0-9]|signal [0-9]+ \(sig\w+\) received",
       "mpirun noticed that process rank 3 exited on signal 6", _ENDS),

    # Errors that only pass another on
    _M(s.ECHO, "fail", r"test failure \w+\.cu|test nccl failure|nccl failure \S+:[0-9]",
       "Test NCCL failure common.cu:958 'internal error'", _FATAL),
    _M(s.ECHO, "error",
       "nccl(?: error(?: in|:| [0-9])|(?:system|internal|unhandledcuda|remote|invalid[a-z]+)"
       "error:|invalidusage:|invalidargument:)|error while creating shared memory segment",
       "ncclSystemError: System call or external library call failed", _FATAL),
    _M(s.ECHO, "abort", "nccl communicator was aborted",
       "NCCL communicator was aborted on rank 3.", _FATAL),
    _M(s.ECHO, "nccluniqueid", "retrieving nccluniqueid from",
       "[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0]", _FATAL),

    # NCCL warns of each network that it tries and does not find, and as its communicators close.
    _M(s.WARNING, "warn",
       r"nccl warn (?! |failed to open libibverbs|net/ofi .{0,200}(?:initializ|provider)|"
       r"\[service thread\] (?:accept failed|could not receive type)|"
       r"\[proxy service [0-9]+\] failed to execute operation close|"
       "net/ib .{0,80}async .{0,40}client reregistration)",
       "NCCL WARN Could not find real path of /sys/class/pci_bus/0000:2a"),

    # Tracebacks
    _M(s.STORAGE, "errno|no space|quota|write failed",
       rf"{_RAISED}.{{0,300}}(?:\[errno (?:5|30|108|116)\]|\[errno 107\] [^:\n]{{0,60}}: ['\"]|"
       "no space left on device|disk quota exceeded|file write failed)",
       "OSError: [Errno 116] Stale file handle: 'model.pt'", _EXCEPTION),
    _M(s.WEB_SERVER, _HTTP_CLIENTS,
       rf"(?:{_HTTP_CLIENTS})\.[\w.]{{0,60}}(?:connect|timeout|retry)\w{{0,30}}: "
       rf".{{0,200}}?(?:host='|host\s|https?://){_PUBLIC_HOST}",
       "requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='example.com', port=443)",
       _EXCEPTION),
    _M(s.WEB_SERVER, "urlerror|chunkedencoding",
       r"urlerror: (?!.{0,60}connection refused)|chunkedencodingerror:",
       "urllib.error.URLError: <urlopen error [Errno 110] Connection timed out>", _EXCEPTION),
    _M(s.TIMEOUT, "timeout|timed out",
       rf"timeout{_RAISED}|{_RAISED}.{{0,300}}(?:\btimed out|(?:wait|socket|recv) timeout)",
       "TimeoutError: RPC call to execute_model timed out.", _EXCEPTION),
    _M(s.ECHO, _ERROR,
       r"(?:dist(?:backend|store|network)|rendezvous\w{0,20}|connection\w{0,8}|brokenpipe|eof|"
       r"enginedead|actor(?:died|unavailable)?|workercrashed|process(?:exited|raised)|calledprocess"
       rf"|cancelled|system){_RAISED}|{_RAISED}.{{0,300}}(?:connection (?:reset|closed|refused)|"
       r"broken pipe|initialization failed|failed to start|exited unexpectedly|died unexpectedly|"
       r"killed by signal|gloo/|\bnccl (?!\w*/)|processgroupnccl|\bcancelled|"
       "transport endpoint is not connected)",
       "RuntimeError: Engine core initialization failed. See root cause above.", _EXCEPTION),
    _M(s.EXCEPTION, "[rank",
       r"\[rank[0-9]+\]:\s(?:\w+\.){1,9}"
       r"(?!(?:py|cc|cpp|so):|\w*(?:error|exception|warning):)\w+: ",
       "[rank3]: torch._dynamo.exc.Unsupported: call_function", _FATAL),
    _M(s.EXCEPTION, _ERROR, rf"(?:{_ERROR})(?:\(\w{{1,60}}\))?(?::| ?$)",
       "KeyError: 'labels'", _EXCEPTION),

    _M(s.WARNING, "traceback", r"traceback \(most recent call last\):",
       "Traceback (most recent call last):", _GENERAL),
)
# fmt: on
