"""Paths in Google Cloud Storage and S3.

These use the clients behind `etils.epath` directly, since its listings are cached, which would hide one job's steps
from another, and give no times on S3.
"""

import contextlib
import dataclasses
import importlib
import json
import logging
import os
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from optaxext.checkpoint._places import Child, Place, in_parallel

SCHEMES = ("gs", "s3")

_LOG = logging.getLogger("optaxext.checkpoint")
_FRESH = {"use_listings_cache": False, "skip_instance_cache": True}
# About 30 seconds in all. TensorStore's own default would hide a failure for a quarter of an hour.
_RETRIES = {"max_retries": 8, "initial_delay": "0.25s", "max_delay": "8s"}


@dataclasses.dataclass(frozen=True)
class BucketPlace(Place):
    """`path` starts with the bucket. A folder is only a prefix, and an object is whole and durable once written."""

    scheme: str
    client: Any = dataclasses.field(compare=False)
    parallel_batches: ClassVar[int] = 16  # one upload uses little of a network

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def resolved(self) -> Self:
        return self

    def children(self) -> dict[str, Child]:
        with contextlib.suppress(FileNotFoundError):
            return {
                posixpath.basename(name): Child(info["type"] == "directory", modified=_modified(info))
                for info in self._call(self.client.ls, detail=True)
                if (name := info["name"].rstrip("/")) != self.path
            }
        return {}

    def files(self) -> list[Self]:
        inside = (name for name in self._call(self.client.find) if name.startswith(f"{self.path}/"))
        return [dataclasses.replace(self, path=name) for name in inside]

    def blocks(self) -> Iterator[bytes]:
        yield self._call(self.client.cat_file)

    def write(self, data: bytes) -> None:
        self._call(self.client.pipe_file, data)

    def publish(self, data: bytes, draft: str) -> None:
        self.write(data)

    def copy_to(self, target: Self) -> None:
        self._call(self.client.cp_file, target.path)

    def delete_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(self.client.rm_file)

    def delete_folder(self) -> None:
        in_parallel(BucketPlace.delete_file, self.files())
        self.delete_if_empty()

    def flush(self) -> None:
        pass

    make_folder = delete_if_empty = flush

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._as_os_errors():
            return method(self.path, *arguments, **options)

    @contextlib.contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self} or its bucket does not exist") from error
        except Exception as error:  # each client has error types of its own
            raise (PermissionError if _is_refusal(error) else OSError)(f"{self}: {error}") from error


class _GcsPlace(BucketPlace):
    def delete_if_empty(self) -> None:
        """A bucket with a hierarchical namespace keeps a folder after its last object. No other lists one then."""
        with contextlib.suppress(OSError):
            if self in self._folders(starting_with=self.path) and not self.files():
                self._delete_empty_tree()

    def kvstore(self) -> dict[str, Any]:
        bucket, _, path = f"{self.path}/".partition("/")
        return {"driver": "gcs", "gcs_request_retries": _RETRIES, "bucket": bucket, "path": path}

    def _delete_empty_tree(self) -> None:
        """The service refuses to delete a folder that has gained an object meanwhile."""
        in_parallel(_GcsPlace._delete_empty_tree, set(self._folders(starting_with=f"{self.path}/")) - {self})
        with self._as_os_errors():
            self.client.call("DELETE", "b/{}/folders/{}", *f"{self.path}/".split("/", 1))

    def _folders(self, starting_with: str) -> Iterator[Self]:
        bucket, _, prefix = starting_with.partition("/")
        query = {"prefix": prefix, "delimiter": "/", "includeFoldersAsPrefixes": "true"}
        while True:
            with self._as_os_errors():
                page = self.client.call("GET", "b/{}/o", bucket, json_out=True, **query)
            names = (f"{bucket}/{name.rstrip('/')}" for name in page.get("prefixes", ()))
            yield from (dataclasses.replace(self, path=name) for name in names)
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]


@dataclasses.dataclass(frozen=True)
class _S3Place(BucketPlace):
    address: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)  # shared, and found on first use

    def kvstore(self) -> dict[str, Any]:
        if not self.address:
            self.address.update(self._address_of_bucket())
        spec = {"driver": "s3", "s3_request_retries": _RETRIES, "path": f"{self.path}/".partition("/")[2]}
        if self.client.anon or "AWS_ACCESS_KEY_ID" in os.environ:  # TensorStore's search would log each file it lacks
            spec["aws_credentials"] = {"type": "anonymous" if self.client.anon else "environment"}
        return spec | self.address

    def _address_of_bucket(self) -> dict[str, str]:
        """Where a request of s3fs ends up, after its partition, its addressing style and any redirect to a region.

        Left to itself, TensorStore would ask the commercial partition, once and unsigned.
        """
        bucket, _, prefix = f"{self.path}/".partition("/")
        sent, event = [], "before-send.s3.ListObjectsV2"

        def record(request: Any, **_: Any) -> None:
            sent.append(request)

        with self._as_os_errors(), contextlib.ExitStack() as cleanup:
            settings = self.client.connect().meta
            settings.events.register(event, record)
            cleanup.callback(settings.events.unregister, event, record)
            self.client.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        signed = re.search(r"/\d{8}/([^/]+)/s3/", str(sent[-1].headers.get("Authorization")))
        region = signed[1] if signed else settings.region_name or "us-east-1"
        url = sent[-1].url.partition("?")[0].rstrip("/")
        is_path_style = urllib.parse.urlsplit(url).path.endswith(f"/{bucket}")
        # With no bucket, TensorStore takes the endpoint for a virtual host.
        own = {"endpoint": url.removesuffix(f"/{bucket}"), "bucket": bucket} if is_path_style else {"endpoint": url}
        return own | {"aws_region": region}


def in_bucket(scheme: str, path: str) -> BucketPlace:
    """Points both the client and TensorStore at the endpoint that the environment names, if it names one."""
    if scheme == "gs":
        return _GcsPlace(path, scheme, _gcs_client())
    # s3fs reads a large object in concurrent parts, and retries none of them.
    client = _client_module("s3fs", extra="s3").S3FileSystem(**_FRESH, max_concurrency=1, cache_regions=False)
    return _S3Place(path, scheme, client)


def _gcs_client() -> Any:
    # The subclass that gcsfs exports would ask Google's gRPC service about each bucket.
    file_system = _client_module("gcsfs", extra="gcs").core.GCSFileSystem
    _check_google_credentials()
    is_emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
    client = file_system(**_FRESH, **({"token": "anon"} if is_emulated else {}))
    if is_emulated:  # TensorStore has no setting for it but this variable
        os.environ["TENSORSTORE_GCS_HTTP_URL"] = client.base.removesuffix("/storage/v1/")
    return client


def _check_google_credentials() -> None:
    """gcsfs would list and lease with credentials that TensorStore cannot read, and the first upload would fail."""
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud"))
    file = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or gcloud / "application_default_credentials.json")
    try:
        kind = json.loads(file.read_bytes())["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return  # there are none, or the clients say what is wrong with them
    if kind not in ("service_account", "authorized_user"):
        problem = f'{file} holds credentials of type "{kind}", which TensorStore cannot use to move the arrays.'
        if not _is_google_machine():
            raise ValueError(
                f"{problem} Set GOOGLE_APPLICATION_CREDENTIALS to a service account's key or a user's own login, "
                "or mount the bucket and pass that folder."
            )
        _LOG.warning("%s It uses this machine's service account instead, which needs the same rights.", problem)


def _is_google_machine() -> bool:
    with contextlib.suppress(OSError):
        return Path("/sys/class/dmi/id/product_name").read_bytes().startswith(b"Google")
    return False


def _is_refusal(error: Exception) -> bool:
    """gcsfs raises a plain OSError for a 403, and an error of its own for a 401."""
    is_forbidden = type(error) is OSError and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_forbidden or getattr(error, "code", None) == 401


def _client_module(name: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'This bucket needs {name}, which is in the extra optaxext[{extra}]. Run pip install ".[{extra}]" in your '
            "copy of optaxext."
        ) from error


def _modified(info: dict[str, Any]) -> float:
    moment = info.get("mtime") or info.get("LastModified")
    return moment.timestamp() if moment else 0.0
