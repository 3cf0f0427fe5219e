import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from surefoot import _step

ROOT = Path(__file__).parents[2]


def torchrun(processes, *command, folder, seconds=400):
    """Run a command on several ranks over loopback, and return its output. Fails if it does, or hangs."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with subprocess.Popen(
        [*launcher, *command],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        finally:
            process.terminate()  # torchrun passes this on to its ranks, which a kill would leave running
    assert process.returncode == 0, output[-5000:]
    return output


def with_cpu_streams():
    for name in ("record_event", "wait_event"):  # FSDP2 calls these, and torch 2.6 has them for accelerators only
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, lambda *_: None)


def close_guards():
    """A guard that only waits to be collected would go on listening, and for longer on one rank than on another."""
    hooks = sys.modules.get("surefoot._guard.global_hooks")
    for listener in hooks.PATCHES.listeners() if hooks else ():
        listener.close()


def run_scenarios(scenarios):
    """On each rank, call each `(function, argument)` whose name holds the command's words, and write how it went."""
    results, _step.RAISES_ON_ILLEGAL_TRANSITION = {}, True
    for name, (function, argument) in scenarios.items():
        if all(word in name for word in sys.argv[1:]):
            try:
                function(argument)
                results[name] = "passed"
            except (Exception, pytest.fail.Exception):
                results[name] = traceback.format_exc()
            close_guards()
            Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
            dist.barrier()
    dist.destroy_process_group()


def launch_scenarios(processes, module, folder, *words):
    """Return each rank's results. One launch runs all scenarios, since starting ranks takes longer than they do."""
    torchrun(processes, "-m", module, *words, folder=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]


def assert_passed(results, name):
    for rank, result in enumerate(results):
        if result[name] != "passed":
            pytest.fail(f"on rank {rank}:\n{result[name]}", pytrace=False)
