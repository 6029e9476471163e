"""Signed URLs, made by the official client."""

from datetime import timedelta
from typing import Any

from tffs import errors
from tffs.backends.gcs.api import Api
from tffs.core import paths


def sign(api: Api, url: str, seconds: float, **options: Any) -> str:
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    bucket, name = paths.split(url)
    client = storage.Client(project="-", credentials=AnonymousCredentials())
    blob = client.bucket(bucket).blob(name)
    settings = {"version": "v4", "api_access_endpoint": api.endpoint} | options

    def make(credentials: Any, request: Any) -> str:
        if "service_account_email" not in options:
            credentials = _signer(url, credentials, request)
        try:
            lifetime = timedelta(seconds=seconds)
            return str(blob.generate_signed_url(lifetime, credentials=credentials, **settings))
        except (TypeError, ValueError) as error:
            raise errors.InvalidArgumentError(url, str(error)) from error

    if api.options.token == "anon":
        return make(None, None)
    return api.retry.run(lambda: api.authorizer.use(url, make))


def _signer(url: str, credentials: Any, request: Any) -> Any:
    """Credentials that can sign. Those with no key, such as a machine's, have IAM do it."""
    from google.auth import iam
    from google.auth.credentials import Signing
    from google.oauth2 import service_account

    if isinstance(credentials, Signing):
        return credentials
    if getattr(credentials, "service_account_email", None) == "default":
        credentials.refresh(request)  # A machine learns its account's name with its first token.
    if not (email := getattr(credentials, "service_account_email", None)):
        raise errors.FailedPreconditionError(
            url, "signing needs a service account: its key, a machine's, or an impersonated one"
        )
    return service_account.Credentials(iam.Signer(request, credentials, email), email, "")
