"""Starting engines as processes, and ending them."""

import contextlib
import dataclasses
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

import mla_decode

PATIENCE = 900  # seconds, for an engine to compile, start and finish


@dataclasses.dataclass
class Scenario:
    """One engine's settings, for `vllm_generate.py`."""

    model: str
    options: dict  # of vllm.LLM
    work: str = "conversations"
    scale_factor: float = 1.0  # any other plants a fault in our backend
    weight_factor: float = 1.0  # and here, one in our indexer's scores
    hides_deep_gemm: bool = False
    environment: dict = dataclasses.field(default_factory=dict)


def free_port():
    """Below the ports that the system hands out, one of which another engine could take first."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def python_process(arguments, environment, log):
    """It is ended with all its children when the block is left."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_announced(log):
    """One line says that our GPU kernels serve. Returns it."""
    version = re.escape(mla_decode.__version__)
    [line] = re.findall(rf"mla_decode {version} decodes with kernels: .* Warm-up took .*", log)
    print(line)
    assert "torch" not in line
    return line


def _rank_environment(rank, ranks, port):
    """As torchrun's. NCCL lets two ranks share a GPU only if it takes them for two hosts."""
    return dict(
        RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_RANK=str(rank % torch.cuda.device_count()),
        LOCAL_WORLD_SIZE=str(min(ranks, torch.cuda.device_count())),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        NCCL_HOSTID=f"rank{rank}",
        NCCL_IB_DISABLE="1",
        VLLM_ALLREDUCE_USE_SYMM_MEM="0",
    )


def run_scenario(scenario, checkpoint, folder):
    """The first rank's results, and its log. Fails as soon as any rank does."""
    ranks, port = scenario.options.get("tensor_parallel_size", 1), free_port()
    command = [
        Path(__file__).with_name("vllm_generate.py"),
        checkpoint.folder,
        json.dumps(vars(scenario)),
    ]
    logs = [folder / f"rank{rank}.log" for rank in range(ranks)]
    results = [log.with_suffix(".json") for log in logs]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **scenario.environment}
            if ranks > 1:
                environment |= _rank_environment(rank, ranks, port)
            process = python_process([*command, results[rank]], environment, logs[rank])
            processes.append(stack.enter_context(process))
        deadline = time.monotonic() + PATIENCE
        while True:
            ended = [process.poll() is not None for process in processes]
            waiting = [rank for rank in range(ranks) if not results[rank].exists()]
            if not waiting:
                return json.loads(results[0].read_text()) | {"log": logs[0].read_text()}
            for rank in waiting:
                if ended[rank] or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"no result; see {logs[rank]}\n{logs[rank].read_text()[-3000:]}"
                    )
            time.sleep(0.2)
