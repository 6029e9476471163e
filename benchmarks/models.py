"""From a bucket to a transformers model, beside `tffs.load` and a download.

python -m benchmarks.models [dense] [experts] [cast]
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import gcsfs
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM

import tffs
from benchmarks.harness import Clock, compare, endpoint_options, reading_server, run_rows, verdict
from tffs.integrations.transformers import from_pretrained

URL = "gs://bucket/model"
SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
DENSE = SIZES | {"intermediate_size": 8192, "num_hidden_layers": 16}
EXPERTS = SIZES | {"intermediate_size": 1024, "num_hidden_layers": 16, "num_local_experts": 8}

transformers.logging.disable_progress_bar()


def fingerprint(model: Any) -> list[float]:
    tensors = list(model.parameters())
    samples = (it.flatten()[::999].double().sum().item() for it in tensors)
    return [sum(it.nbytes for it in tensors), round(sum(samples), 3)]


def write_model(scratch: Path, cls: Any, settings: dict[str, int], dtype: torch.dtype) -> None:
    with torch.device("meta"):
        model = cls(cls.config_class(**settings)).to(dtype)
    noise = torch.randn(1 << 26).to(dtype)
    for at, parameter in enumerate(model.to_empty(device="cpu").parameters()):
        parameter.data.copy_(noise[at : at + parameter.numel()].view_as(parameter))
    model.save_pretrained(scratch / "bucket/model", max_shard_size="600MB")


def as_a_model(clock: Clock, expected: list[float], **kwargs: Any) -> None:
    with clock:
        model = from_pretrained(AutoModelForCausalLM, URL, **kwargs)
    assert fingerprint(model) == expected


def as_tensors(clock: Clock, expected: list[float], **kwargs: Any) -> None:
    with clock:
        tensors = tffs.load(URL, "torch", **kwargs)
    assert sum(it.nbytes for it in tensors.values()) == expected[0]


def by_download(clock: Clock, expected: list[float], **kwargs: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with clock:
            gcsfs.GCSFileSystem(**endpoint_options()).get(f"{URL}/*", f"{folder}/")
            model = AutoModelForCausalLM.from_pretrained(folder, **kwargs)
        assert fingerprint(model) == expected


def race(title: str, scratch: Path, **kwargs: Any) -> None:
    expected = fingerprint(AutoModelForCausalLM.from_pretrained(scratch / "bucket/model", **kwargs))
    contenders = {
        "from_pretrained": as_a_model,
        "tffs.load": as_tensors,
        "gcsfs, then transformers": by_download,
    }
    os.sync()
    with reading_server(scratch, "cloud") as url:
        title = f"{title}, {expected[0] / 1e6:,.0f} MB, on cloud"
        model, tensors, _ = compare(title, contenders, url, expected=expected, **kwargs).values()
    verdict("from_pretrained / tffs.load", model.seconds / tensors.seconds, 1.15)
    verdict("peak / model", model.growth / expected[0], 1.2)


def dense(scratch: Path) -> None:
    write_model(scratch, LlamaForCausalLM, DENSE, torch.bfloat16)
    race("Llama", scratch)


def experts(scratch: Path) -> None:
    write_model(scratch, MixtralForCausalLM, EXPERTS, torch.bfloat16)
    race("Mixtral, whose experts are fused", scratch)


def cast(scratch: Path) -> None:
    write_model(scratch, LlamaForCausalLM, DENSE | {"num_hidden_layers": 8}, torch.float32)
    race("Llama, from float32 to bfloat16", scratch, dtype="bfloat16")


if __name__ == "__main__":
    run_rows(dense, experts, cast)
