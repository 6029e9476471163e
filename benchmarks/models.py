"""From a bucket to a model, beside `tffs.load` and a download: python -m benchmarks.models [ROW]

Importing transformers takes longer than any run, so each run is a fork of a process that has
imported everything and read nothing.
"""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gcsfs
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM

import tffs.checkpoints.load
from benchmarks.harness import (
    RUNS,
    Clock,
    client_environment,
    endpoint_options,
    reading_server,
    run_rows,
    served,
    touch_free_memory,
    verdict,
)
from tffs.integrations.transformers import from_pretrained

URL = "gs://bucket/model"
SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
DENSE = SIZES | {"intermediate_size": 8192, "num_hidden_layers": 16}
EXPERTS = SIZES | {"intermediate_size": 1024, "num_hidden_layers": 16, "num_local_experts": 8}

transformers.logging.disable_progress_bar()


def forked(function: Callable[[], Any]) -> Any:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(function()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


def fingerprint(model: Any) -> tuple[int, float]:
    tensors = list(model.parameters())
    return sum(it.nbytes for it in tensors), sum(it.flatten()[::999].sum().item() for it in tensors)


def write_model(scratch: Path, cls: Any, settings: dict[str, int], dtype: torch.dtype) -> None:
    with torch.device("meta"):
        model = cls(cls.config_class(**settings)).to(dtype)
    noise = torch.randn(1 << 26).to(dtype)
    for at, parameter in enumerate(model.to_empty(device="cpu").parameters()):
        parameter.data.copy_(noise[at : at + parameter.numel()].view_as(parameter))
    model.save_pretrained(scratch / "bucket/model", max_shard_size="600MB")


def by_download(**kwargs: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        gcsfs.GCSFileSystem(**endpoint_options()).get(f"{URL}/*", f"{folder}/")
        return AutoModelForCausalLM.from_pretrained(folder, **kwargs)


def timed(work: Callable[[], Any]) -> tuple[float, int, Any]:
    clock = Clock()
    with clock:
        result = work()
    return clock.seconds, clock.growth, fingerprint(result) if hasattr(result, "config") else None


def race(title: str, scratch: Path, **kwargs: Any) -> None:
    local = partial(AutoModelForCausalLM.from_pretrained, scratch / "bucket/model", **kwargs)
    expected = forked(lambda: fingerprint(local()))
    contenders = {
        "from_pretrained": partial(from_pretrained, AutoModelForCausalLM, URL, **kwargs),
        "tffs.load": partial(tffs.load, URL, "torch", **kwargs),
        "gcsfs, then transformers": partial(by_download, **kwargs),
    }
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    os.sync()
    with reading_server(scratch, "cloud") as url:
        os.environ.update(client_environment(url))
        forked(partial(timed, contenders["tffs.load"]))  # The server takes its checksums.
        for run in range(RUNS):
            for name in list(contenders)[: 2 if run else 3]:
                touch_free_memory()
                results[name].append(forked(partial(timed, contenders[name])))
                assert results[name][-1][2] in (expected, None)
    print(f"\n{title}, {expected[0] / 1e6:,.0f} MB, on cloud")
    seconds, peaks = {}, {}
    for name, found in results.items():
        seconds[name] = statistics.median(it[0] for it in found)
        peaks[name] = statistics.median(it[1] for it in found) / expected[0]
        print(f"  {name:30} {seconds[name]:7.3f} s  peak {peaks[name]:.2f} of the model")
    verdict("from_pretrained / tffs.load", seconds["from_pretrained"] / seconds["tffs.load"], 1.15)
    verdict("peak / model", peaks["from_pretrained"], 1.2)


def dense(scratch: Path) -> None:
    forked(partial(write_model, scratch, LlamaForCausalLM, DENSE, torch.bfloat16))
    race("Llama", scratch)


def experts(scratch: Path) -> None:
    forked(partial(write_model, scratch, MixtralForCausalLM, EXPERTS, torch.bfloat16))
    race("Mixtral, whose experts are fused", scratch)


def cast(scratch: Path) -> None:
    settings = DENSE | {"num_hidden_layers": 8}
    forked(partial(write_model, scratch, LlamaForCausalLM, settings, torch.float32))
    race("Llama, from float32 to bfloat16", scratch, dtype=torch.bfloat16)


def thin(scratch: Path) -> None:
    (scratch / "bucket").mkdir()
    tensors = {f"layer.{number:03}": torch.ones(500_000) for number in range(100)}
    forked(partial(tffs.save, scratch / "bucket/m.safetensors", tensors))

    def first_tensor() -> tuple[float, int]:
        clock = Clock()
        with clock, tffs.open_checkpoint("gs://bucket/m.safetensors") as checkpoint:
            stream = checkpoint.stream()
            assert next(stream)[1].sum() == 500_000
            pulled = served(url)["bytes"]
        return clock.seconds, pulled

    with reading_server(scratch, "thin") as url:
        os.environ.update(client_environment(url))
        seconds, pulled = forked(first_tensor)
    print(f"\nstream() on thin: the first 2 MB tensor came after {seconds:.2f} s")
    verdict("MB pulled by then", pulled / 1e6, 10)


if __name__ == "__main__":
    run_rows(dense, experts, cast, thin)
