"""Signed URLs, made by the official client."""

from datetime import timedelta
from typing import Any

from tffs import errors
from tffs.backends.gcs.api import Api
from tffs.core import paths


def sign(api: Api, url: str, seconds: float, **options: Any) -> str:
    from google.auth.credentials import AnonymousCredentials, Signing
    from google.cloud import storage

    credentials = None
    if api.options.token != "anon":
        credentials = api.retry.run(lambda: api.authorizer.credentials(url))
    if not isinstance(credentials, Signing) and "service_account_email" not in options:
        raise errors.FailedPreconditionError(
            url, "signing needs a service account's key or impersonated credentials as token="
        )
    bucket, name = paths.split_gcs(url)
    client = storage.Client(project="-", credentials=AnonymousCredentials())
    settings = {"version": "v4", "api_access_endpoint": api.endpoint} | options
    try:
        return str(
            client.bucket(bucket)
            .blob(name)
            .generate_signed_url(timedelta(seconds=seconds), credentials=credentials, **settings)
        )
    except (TypeError, ValueError) as error:
        raise errors.InvalidArgumentError(url, str(error)) from error
