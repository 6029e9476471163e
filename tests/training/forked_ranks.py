"""Real gloo ranks, forked from one process so that torch is imported once.

A test calls `drive`, which runs one of its module's functions in a fresh interpreter. That
function calls `launch`.
"""

import itertools
import os
import signal
import sys
import tempfile
import traceback
from datetime import timedelta

from tests.checkpoints.helpers import PROJECT
from tests.support import run_python


def drive(function, *arguments):
    module, name = f"tests.training.{function.__module__.rpartition('.')[2]}", function.__name__
    script = f"import sys, {module} as module; module.{name}(*sys.argv[1:])"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run_python(script, *arguments, cwd=PROJECT, env=environment)


def launch(size, job, *arguments, may_fail=False):
    """Each rank's exit status. With `may_fail`, a rank that raises is silent."""
    import torch._dynamo  # noqa: F401  # DTensors and optimizers would import it on every rank.
    import torch.distributed as dist

    with tempfile.TemporaryDirectory() as meeting:
        children = []
        for rank in range(size):
            if child := os.fork():
                children.append(child)
                continue
            try:
                signal.alarm(150)  # No rank outlives a test that hangs.
                os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{size}")
                options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=100)}
                dist.init_process_group("gloo", f"file://{meeting}/store", **options)
                job(rank, *arguments)
                dist.barrier()
                os._exit(0)
            except BaseException:
                if not may_fail:
                    traceback.print_exc()
                os._exit(1)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert -signal.SIGALRM not in statuses and (may_fail or not any(statuses)), statuses
    return statuses


def die_before_operation(count):
    """Kill this process at its `count`-th request, or change to the disk."""
    from tffs.backends.gcs.api import Api

    events, send = itertools.count(), Api.send
    Api.send = lambda *arguments, **options: sys.audit("request") or send(*arguments, **options)

    def hook(event, _):
        is_operation = event in ("request", "os.rename", "os.link", "os.remove", "fcntl.flock")
        if is_operation and next(events) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def whole_tensors(seed=0):
    import torch

    torch.manual_seed(seed)
    return {
        "rows": torch.randn(301, 64),
        "columns": torch.randn(64, 50).bfloat16(),
        "short": torch.randn(1, 4),
        "norm": torch.randn(7),
    }


def spread(tensors):
    """As DTensors over every rank."""
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    placements = {"columns": Shard(1), "norm": Replicate()}
    return {
        name: distribute_tensor(tensor, mesh, [placements.get(name, Shard(0))])
        for name, tensor in tensors.items()
    }


def assert_equal(found, expected):
    """Two dicts of tensors, sharded or not."""
    import torch

    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    for name, tensor in expected.items():
        assert torch.equal(whole(found[name]), whole(tensor)), name
