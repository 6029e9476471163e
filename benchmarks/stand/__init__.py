"""A server that costs almost no CPU, so that a benchmark times the client.

    python -m benchmarks.stand ROOT [--profile cloud] [--tls CERT_AND_KEY.pem]

The folders in ROOT are buckets, and their files go out by `sendfile`. An upload is paced,
checksummed and thrown away: only its description is kept. `GET /_stats` gives the requests and
body bytes since it was last asked. For a server that behaves as GCS does, use the emulator.
"""
