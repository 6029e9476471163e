"""HTTP, TLS, proxies, retries, width and slow replies. It knows nothing of GCS."""
