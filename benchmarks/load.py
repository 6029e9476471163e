"""Loading a 1 GB bfloat16 safetensors model over each kind of network, beside the peers.

python -m benchmarks.load [cloud] [stragglers] [loopback] [tls] [busy]
"""

import json
import os
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import MIB, Clock, compare, endpoint_options, reading_server, verdict

KEY = "model.safetensors"
URL = f"gs://bucket/{KEY}"


def write_model(path: Path) -> int:
    """A transformer's tensors, 1.07 GB in all. Returns their checksum."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    shapes = {"embed": (32000, 2048), "head": (32000, 2048)}
    for layer in range(8):
        shapes |= {f"{layer}.attention.{name}": (2048, 2048) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}": (5504, 2048) for name in ("up", "gate", "down")}
        shapes |= {f"{layer}.norm.{name}": (2048,) for name in ("in", "out")}
    random = np.random.default_rng(0)
    bits = {name: random.integers(0, 1 << 14, shape, np.uint16) for name, shape in shapes.items()}
    save_file({name: it.view(ml_dtypes.bfloat16) for name, it in bits.items()}, path)
    return _checksum(bits.values())


def _checksum(buffers: Iterable[Any]) -> int:
    return sum(zlib.crc32(buffer) for buffer in buffers)


def _tensors_in(content: Any) -> Iterator[memoryview]:
    view = memoryview(content)
    start = 8 + int.from_bytes(view[:8], "little")
    for name, entry in json.loads(bytes(view[8:start])).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            yield view[start + first : start + last]


@contextmanager
def _beside(busy: bool) -> Iterator[None]:
    """With `busy`, a thread runs pure Python all the while, as a training loop does."""
    running = [busy]

    def spin() -> None:
        while running[0]:
            sum(range(100))

    threading.Thread(target=spin, daemon=True).start()
    yield
    running[0] = False


def with_tffs(clock: Clock, checksum: int, busy: bool = False) -> None:
    import numpy as np

    import tffs

    with _beside(busy), clock:
        tensors = tffs.load(URL)
    assert _checksum(it.view(np.uint16) for it in tensors.values()) == checksum


def with_runai(clock: Clock, checksum: int) -> None:
    import torch
    from runai_model_streamer import SafetensorsStreamer

    with ExitStack() as stack:
        with clock:
            streamer = stack.enter_context(SafetensorsStreamer())
            streamer.stream_file(URL)
            # Not cloned, which favours it: the tensors are views of its one buffer.
            tensors = dict(streamer.get_tensors())
        assert _checksum(it.view(torch.uint8).numpy() for it in tensors.values()) == checksum


def with_runai_tuned(clock: Clock, checksum: int) -> None:
    os.environ["RUNAI_STREAMER_OBJ_CONCURRENCY"] = "32"
    with_runai(clock, checksum)


def with_obstore_tuned(clock: Clock, checksum: int, busy: bool = False) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np
    from obstore.store import GCSStore

    options: Any = {"allow_http": True, "timeout": "600s"}
    with _beside(busy), clock:
        endpoint = os.environ["STORAGE_EMULATOR_HOST"]
        store = GCSStore("bucket", base_url=endpoint, skip_signature=True, client_options=options)
        content = np.empty(store.head(KEY)["size"], np.uint8)

        def fetch(start: int) -> None:
            part = content[start : start + 16 * MIB]
            part[:] = np.frombuffer(store.get_range(KEY, start=start, length=len(part)), np.uint8)

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(fetch, range(0, len(content), 16 * MIB)))
    assert _checksum(_tensors_in(content)) == checksum


def with_gcsfs(clock: Clock, checksum: int) -> None:
    import gcsfs

    with clock:
        fs = gcsfs.GCSFileSystem(**endpoint_options())
        content = fs.cat_file(URL)
    assert _checksum(_tensors_in(content)) == checksum


def _make_certificate(folder: Path) -> tuple[Path, dict[str, str]]:
    import trustme

    authority, served, trusted = trustme.CA(), folder / "server.pem", folder / "authority.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(served)
    authority.cert_pem.write_to_path(trusted)
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    return served, dict.fromkeys(names, str(trusted))


def main(rows: list[str]) -> None:
    everyone = {"tffs": with_tffs, "Run:ai": with_runai, "Run:ai tuned": with_runai_tuned}
    targets = {
        "cloud": {"Run:ai": 0.5, "Run:ai tuned": 0.9},
        "stragglers": {"Run:ai tuned": 0.6},
        "loopback": {"Run:ai": 0.9},
    }
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        (root / "bucket").mkdir(parents=True)
        checksum = write_model(root / "bucket" / KEY)
        os.sync()
        for profile in (row for row in rows if row in targets):
            peers = {name: everyone[name] for name in ("tffs", *targets[profile])}
            if profile == "cloud":
                peers |= {"obstore tuned": with_obstore_tuned, "gcsfs": with_gcsfs}
            with reading_server(root, profile) as url:
                found = compare(profile, peers, url, checksum=checksum)
            for peer, limit in targets[profile].items():
                verdict(f"tffs / {peer}", found["tffs"].seconds / found[peer].seconds, limit)
        certificate, trust = _make_certificate(Path(scratch))
        for row in (row for row in rows if row in ("tls", "busy")):
            title = "cloud with TLS" + ", beside a busy Python thread" * (row == "busy")
            peers = {"tffs": with_tffs, "obstore tuned": with_obstore_tuned}
            with reading_server(root, "cloud", certificate) as url:
                arguments = {"checksum": checksum, "busy": row == "busy"}
                found = compare(title, peers, url, environment=trust, **arguments)
            if row == "tls":
                ratio = found["tffs"].seconds / found["obstore tuned"].seconds
                verdict("tffs / obstore tuned", ratio, 1.0)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cloud", "stragglers", "loopback", "tls", "busy"])
