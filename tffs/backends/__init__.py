"""Where bytes live: local disk, Google Cloud Storage, and other fsspec filesystems."""
