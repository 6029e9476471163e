"""torch.distributed.checkpoint, with real gloo processes."""

import json
import pickle

import pytest

import tffs
from tests.checkpoints import samples
from tests.checkpoints.helpers import copy_tree, files_in, flip, get, put, python, remove

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

RANK = """
import json, sys
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from tests.training.test_distributed import whole_tensors
from tffs.integrations.torch_distributed import TffsReader
from tffs.storage import get_storage

action, url, meeting, rank, size = sys.argv[1:]
dist.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=int(size))
mesh, whole = init_device_mesh("cpu", (int(size),)), whole_tensors()
placements = {"columns": Shard(1), "norm": Replicate()}

def spread(make):
    return {
        name: distribute_tensor(make(tensor), mesh, [placements.get(name, Shard(0))])
        for name, tensor in whole.items()
    }

if action == "save":
    dcp.save(spread(torch.clone) | {"epoch": 3}, storage_writer=FsspecWriter(url))
else:
    state = spread(torch.zeros_like) | {"epoch": 0}
    dcp.load(state, storage_reader=TffsReader(url))
    assert state.pop("epoch") == 3
    assert all(torch.equal(state[name].full_tensor(), whole[name]) for name in whole)
print(json.dumps(get_storage().stats()))
dist.barrier()
dist.destroy_process_group()
"""


def whole_tensors():
    import torch

    torch.manual_seed(0)
    return {f"rows{n}": torch.randn(1501, 1024) for n in range(4)} | {
        "columns": torch.randn(64, 50).bfloat16(),
        "short": torch.randn(1, 4),
        "norm": torch.randn(7),
    }


def run_ranks(action, url, tmp_path, size):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        python(RANK, action, url, tmp_path / action, rank, size, env=environment)
        for rank in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * size
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_saved_on_two_ranks_and_loaded_on_three(gcs, tmp_path):
    import torch

    run_ranks("save", "tffs://bucket/run", tmp_path, 2)
    assert files_in("gs://bucket/run") == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    whole = whole_tensors()
    share = sum(tensor.nbytes for tensor in whole.values()) / 3
    for counters in run_ranks("load", "gs://bucket/run", tmp_path, 3):
        assert 0.95 * share < counters["bytes_read"] < 1.1 * share

    with tffs.open_checkpoint("gs://bucket/run", "torch") as checkpoint:
        assert list(checkpoint.skipped) == ["epoch"]
        assert torch.equal(checkpoint["columns"][3:9, 20:30], whole["columns"][3:9, 20:30])
        loaded = dict(checkpoint.stream())
    assert loaded.keys() == whole.keys()
    assert all(torch.equal(loaded[name], whole[name]) for name in whole)


def load_sample(url, dtype="float32"):
    import torch
    import torch.distributed.checkpoint as dcp

    from tffs.integrations.torch_distributed import TffsReader

    state = {"model": {"weight": torch.zeros(4, 6, dtype=getattr(torch, dtype))}, "epoch": 0}
    dcp.load(state, storage_reader=TffsReader(url), no_dist=True)
    return state["model"]["weight"].tolist(), state["epoch"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_process_loads_and_casts(root, dtype):
    url = copy_tree(samples.FOLDER / "distributed", root)
    assert load_sample(url, dtype) == (samples.GRID.tolist(), 3)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda url: remove(url), "distcp: this shard is missing"),
        (lambda url: put(url, get(url)[:500]), "distcp: tensor 'epoch'.*truncated"),
        (lambda url: flip(url, get(url).index(samples.GRID.tobytes())), "checksum mismatch"),
        (
            lambda url: put(url[:-12] + ".metadata", pickle.dumps(print)),
            "would run 'builtins.print'",
        ),
    ],
)
def test_a_damaged_checkpoint_is_explained(tmp_path, damage, cause):
    from torch.distributed.checkpoint import CheckpointException

    damage(copy_tree(samples.FOLDER / "distributed", str(tmp_path)) + "/__0_0.distcp")
    with pytest.raises((CheckpointException, OSError), match=cause):
        load_sample(tmp_path)
