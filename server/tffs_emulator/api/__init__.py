"""GCS's JSON and XML calls: each handler turns a `Request` into a `Reply`."""
