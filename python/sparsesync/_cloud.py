"""s3://, gs:// and az://, through obstore."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import obstore
from obstore import exceptions

from sparsesync import _core
from sparsesync._cloud_retries import is_passing, persist
from sparsesync._errors import StoreError, UnsupportedError
from sparsesync._store import Backend

# obstore's own 30 s cover a whole request, which a bucket on a thin link never meets.
_CLIENT = {"timeout": "10 minutes", "connect_timeout": "10 seconds"}
_SILENCE_SECONDS = 30
# The answer to an upload comes only after its last byte, so its first try allows for this speed.
_SLOW_BYTES_A_SECOND = 128 << 10
_CLIENT_OPTIONS = {"allow_http", "connect_timeout", "proxy_url", "read_timeout", "timeout"}
# Only for faults that pass at once. persist() waits for the others.
_RETRIES = {
    "max_retries": 3,
    "backoff": {"max_backoff": timedelta(seconds=1)},
    "retry_timeout": timedelta(seconds=10),
}
_VARIABLE_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_SECRET_NAME = re.compile("key|secret|token|password|sas", re.IGNORECASE)
_ENDPOINT_NAME = re.compile("(aws_|azure_|azure_storage_)?endpoint(_url|_url_s3)?")
_METADATA_PATH = re.compile("/latest/api/token|/computeMetadata/|/identity/oauth2/")
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")


def open_backend(url: str, options: dict[str, str]) -> Backend:
    return _CloudBackend(url, options)


class _CloudBackend:
    def __init__(self, url: str, options: dict[str, str]) -> None:
        self.name = _core.hide_secrets(url)
        scheme, _, place = url.partition("://")
        if self.name != url or not place.partition("/")[0]:
            raise ValueError(
                f"the store's URL must be like {scheme}://BUCKET/PREFIX. Give credentials in the "
                "environment, or as options"
            )
        variables = {
            name.lower(): value
            for name, value in os.environ.items()
            if name.startswith(_VARIABLE_PREFIXES[scheme])
        }
        self._secrets = [
            value
            for name, value in (*variables.items(), *options.items())
            if _SECRET_NAME.search(name) and len(value) >= 4
        ]
        try:
            self._url, self._settings = url, _settings(scheme, options, variables)
            self._stores: dict[int, Any] = {}
            self._store(0)
        except (ModuleNotFoundError, UnsupportedError):
            raise
        except Exception as error:
            raise ValueError(f"cannot open {self.name!r}: {self._explain(error)}") from None

    def get(self, key: str, offset: int, length: int) -> bytes | memoryview | None:
        with self._reporting("get", key), self._allowing_absence():
            try:
                span = (offset, offset + max(length, 1))
                answer = persist(
                    lambda _: obstore.get(self._store(0), key, options={"range": span}).bytes()
                )
                return memoryview(answer)[:length]
            except exceptions.GenericError as error:
                # A range that starts at or past the end is refused.
                is_about_range = "range" in _first_line(error).lower()
                if is_about_range and obstore.head(self._store(0), key)["size"] <= offset:
                    return b""
                raise
        return None

    def put(self, key: str, content: bytes) -> None:
        with self._reporting("put", key):
            self._upload(key, content, "overwrite")

    def create(self, key: str, content: bytes) -> bool:
        with self._reporting("create", key):
            try:
                self._upload(key, content, "create")
            except exceptions.AlreadyExistsError as error:
                if is_passing(error):
                    raise
                return False
        return True

    def list(self, folder: str) -> list[tuple[str, int]]:
        with self._reporting("list", folder):
            objects = persist(lambda _: obstore.list_with_delimiter(self._store(0), folder))[
                "objects"
            ]
        return [(entry["path"], entry["size"]) for entry in objects if entry["path"] != folder]

    def remove(self, key: str) -> None:
        with self._reporting("remove", key), self._allowing_absence():
            persist(lambda _: obstore.delete(self._store(0), key))

    def _upload(self, key: str, content: bytes, mode: Any) -> None:
        doublings = (len(content) // (_SILENCE_SECONDS * _SLOW_BYTES_A_SECOND // 2)).bit_length()
        persist(
            lambda silences: obstore.put(
                self._store(doublings + silences), key, content, mode=mode, use_multipart=False
            )
        )

    def _store(self, doublings: int) -> Any:
        """One that bears silence for longer, the more often its time is doubled."""
        if doublings not in self._stores:
            silence = {"read_timeout": f"{_SILENCE_SECONDS << doublings}s"}
            settings = self._settings | {
                "client_options": silence | self._settings["client_options"]
            }
            self._stores[doublings] = obstore.store.from_url(self._url, **settings)
        return self._stores[doublings]

    @staticmethod
    @contextlib.contextmanager
    def _allowing_absence() -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            if _NO_BUCKET.search(str(error)):
                raise

    @contextlib.contextmanager
    def _reporting(self, verb: str, key: str) -> Iterator[None]:
        if _process_with_the_threads() != os.getpid():
            raise UnsupportedError(
                f"{self.name!r} cannot be used after a fork, which obstore's threads do not "
                "survive. Start processes with multiprocessing's 'spawn'."
            )
        try:
            yield
        except Exception as error:
            message = f"cannot {verb} {key} in {self.name!r}: {self._explain(error)}."
            if _NO_BUCKET.search(str(error)):
                raise StoreError(f"{message} Create the bucket, or check its name.") from None
            if _METADATA_PATH.search(message):
                raise StoreError(f"{message} No credentials were found: set some.") from None
            if isinstance(
                error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
            ):
                also = ", and that they allow s3:ListBucket" if self.name.startswith("s3:") else ""
                raise StoreError(f"{message} Check the credentials{also}.") from None
            if region := re.search(
                r"<Region>([\w-]+)<|<Endpoint>[\w.-]*s3[.-](\w+-[\w-]+)\.", str(error)
            ):
                raise StoreError(f"{message} Set AWS_REGION={region[1] or region[2]}.") from None
            raise StoreError(message) from None

    def _explain(self, error: Exception) -> str:
        # An error page may repeat the signed request, session token and all.
        text = re.split(r"<\?xml|<Error|<html|<!", _first_line(error), flags=re.IGNORECASE)[0]
        if code := re.search(r"<Code>(\w+)</Code>", str(error)):
            text += code[1]
        elif cause := re.search(r'message: "(Connection [\w ]+)"', str(error)):
            text += f" ({cause[1]})"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _core.hide_secrets(text)[:500].rstrip(" :.\ufeff")


@functools.cache
def _process_with_the_threads() -> int:
    return os.getpid()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _settings(scheme: str, options: dict[str, str], variables: dict[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = dict(options)
    client: dict[str, Any] = dict(_CLIENT)
    client |= {name: settings.pop(name) for name in _CLIENT_OPTIONS & settings.keys()}
    if "ca_file" in settings:
        with open(settings.pop("ca_file"), "rb") as file:
            client["root_certificate"] = file.read()
    if scheme == "s3":
        _add_aws_profile(settings, variables)
    # Whoever names a plain endpoint means it.
    given = (*settings.items(), *variables.items())
    if any(_ENDPOINT_NAME.fullmatch(name) and value.startswith("http://") for name, value in given):
        client.setdefault("allow_http", True)
    return settings | {"client_options": client, "retry_config": _RETRIES}


def _add_aws_profile(settings: dict[str, Any], variables: dict[str, str]) -> None:
    def is_given(part: str) -> bool:
        return any(part in name for name in (*settings, *variables))

    profile = settings.pop("profile", None)
    files = (
        variables.get("aws_shared_credentials_file", "~/.aws/credentials"),
        variables.get("aws_config_file", "~/.aws/config"),
    )
    has_profiles = is_given("profile") or any(os.path.exists(os.path.expanduser(f)) for f in files)
    if profile is None and (is_given("access_key") or is_given("skip_sig") or not has_profiles):
        return
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(profile_name=profile)
    # boto3 hands out credentials that last at least ten minutes more.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    if is_given("region"):
        provider.config.pop("region", None)
    settings["credential_provider"] = provider
    if not any(map(_ENDPOINT_NAME.fullmatch, (*settings, *variables))):
        endpoint = session.client("s3").meta.endpoint_url
        if not endpoint.endswith(".amazonaws.com"):
            settings["endpoint"] = endpoint
