"""Small files from the real torch and TensorFlow, kept so that most tests need neither library.

`python -m tests.checkpoints.samples` writes them again.
"""

import argparse
import contextlib
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

FOLDER = Path(__file__).with_name("sample_files")

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
WORDS = np.array([[b"ab", b""], [b"\xff\x00", b"xyz" * 50]], object)
TORCH = {
    "model.weight": GRID,
    "model.tied": GRID,
    "model.transposed": GRID.T,
    "model.stepped": GRID[1:, ::2],
    "model.expanded": np.broadcast_to(GRID[2], (3, 6)),
    "model.half": GRID.astype(ml_dtypes.bfloat16),
    "model.empty": np.zeros((0, 3), np.float32),
    "optimizer.state.0.step": np.array(7),
    "history.0": np.array([True, False]),
}
DISTRIBUTED = {"model.weight": GRID, "model.half": GRID.astype(ml_dtypes.bfloat16)}
TENSORFLOW = {"grid": GRID, "parts": GRID, "count": np.array(-3), "words": WORDS}

EXPECTED = {
    "torch/zip.pt": TORCH,
    "torch/legacy.pt": TORCH,
    "distributed": DISTRIBUTED,
    "bundle/model": TENSORFLOW,
    "v1/model": TENSORFLOW,
}


def write_gguf(path, tensors, describe=None, **options):
    """A tensor is an array, or its blocks and their type. `describe` adds metadata."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    if describe:
        describe(writer)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_torch():
    import torch
    import torch.distributed.checkpoint as dcp

    grid = torch.from_numpy(GRID.copy())
    model = {
        "weight": torch.nn.Parameter(grid),
        "tied": grid,
        "transposed": grid.T,
        "stepped": grid[1:, ::2],
        "expanded": grid[2].expand(3, 6),
        "half": grid.bfloat16(),
        "empty": torch.zeros(0, 3),
    }
    state = {
        "model": model,
        "optimizer": {"state": {0: {"step": torch.tensor(7)}}, "betas": (0.9, 0.999)},
        "history": [torch.tensor([True, False])],
        "epoch": 3,
        "arguments": argparse.Namespace(rate=0.1),
    }
    Path("torch").mkdir()
    torch.save(state, "torch/zip.pt")
    torch.save(state, "torch/legacy.pt", _use_new_zipfile_serialization=False)
    odd = {
        "module": torch.nn.BatchNorm1d(2),
        "quantized": torch.quantize_per_tensor(grid, 0.5, 3, torch.qint8),
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
        "negative": torch.ones(2, dtype=torch.complex64).conj().imag,
        "buffer": torch.nn.Buffer(torch.ones(2, dtype=torch.uint16)),
        (1, "key"): [torch.Size([2]), 10**5000, b"bytes", {1.5}],
    }
    torch.save(odd, "torch/odd.pt")
    state = {"model": {"weight": grid, "half": model["half"]}, "epoch": 3}
    dcp.save(state, checkpoint_id="distributed", no_dist=True)


def write_torch_contents():
    import torch

    layer = torch.nn.Linear(2, 2)
    adam = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    adam.step()
    contents = {
        "adam": adam,
        torch.nn.Linear: {"best": np.float32(0.5), "mean": GRID.T},
        "pairs": torch.arange(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).reshape(2, 4).T,
    }
    torch.save(contents, "torch/contents.pt")
    torch.jit.freeze(torch.jit.script(layer.eval())).save("torch/frozen.pt")
    # The code and its debug records hold this machine's paths, and tffs reads neither.
    with zipfile.ZipFile("torch/frozen.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist() if "/code/" not in name}
    with zipfile.ZipFile("torch/frozen.pt", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_tensorflow():
    import tensorflow as tf

    names = ["grid", "parts", "parts", "parts", "count", "words"]
    specs = ["", "4 6 0,1:-", "4 6 1,3:0,2", "4 6 1,3:2,4", "", ""]
    values = [GRID, GRID[:1], GRID[1:, :2], GRID[1:, 2:], TENSORFLOW["count"], WORDS]
    values = [tf.constant(value) for value in values]
    Path("v1").mkdir()
    tf.raw_ops.SaveV2(
        prefix="bundle/model", tensor_names=names, shape_and_slices=specs, tensors=values
    )
    tf.raw_ops.SaveSlices(
        filename="v1/model", tensor_names=names, shapes_and_slices=specs, data=values
    )


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with contextlib.chdir(FOLDER):  # A distributed checkpoint records the path it was given.
        write_torch()
        write_torch_contents()
        write_tensorflow()
