"""Objects in Google Cloud Storage. Passing failures are retried; lasting ones are a `UserError`."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from hs_jax.core.errors import UserError

RETRY_SECONDS = 300.0
_URL = re.compile(r"[a-zA-Z][\w+.-]*://|gs:/")  # pathlib turns gs://a into gs:/a.
_GCS_URL = re.compile(r"gs://([a-z0-9][a-z0-9._-]+[a-z0-9])((?:/(?!\.\.?(?:/|$))[^/*?#\[\]]+)*)/*")


class OvertakenError(UserError):
    """An object is no longer at the generation that a write or removal was meant for."""


def is_url(location: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(location)))


@dataclass(frozen=True)
class BucketPath:
    """An object, or a folder of them. Each write gives an object a new generation; 0 stands for no object."""

    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str | os.PathLike[str]) -> "BucketPath":
        if not (match := _GCS_URL.fullmatch(os.fspath(url))):
            raise UserError(f"Cannot use {url}. Name a local path, or gs://BUCKET/FOLDER without any of *?#[].")
        return cls(match[1], match[2].removeprefix("/"))

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.bucket, f"{self.key}/{name}".strip("/"))

    def for_orbax(self) -> Any:
        """As an `etils.epath.Path`, which Orbax and JAX's compile cache use."""
        import fsspec.config
        from etils import epath

        # gcsfs would keep listings for ever, and miss what tensorstore and other hosts write.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        return epath.Path(str(self))

    def listing(self, *, deep: bool = False) -> tuple[dict[str, int], list[str]]:
        """The generations of the objects in this folder, and unless `deep` its folders, by relative name."""
        prefix = f"{self.key}/" if self.key else ""
        with self._explained():
            found = _client().list_blobs(self.bucket, prefix=prefix, delimiter=None if deep else "/", retry=_retry())
            files = {blob.name.removeprefix(prefix): blob.generation for blob in found if not blob.name.endswith("/")}
        return files, sorted(name.removeprefix(prefix).removesuffix("/") for name in found.prefixes)

    def stat(self) -> Any:
        """None, or a blob with the object's `generation`, its `metadata`, and `updated` by the bucket's clock."""
        with self._explained():
            return _client().bucket(self.bucket).get_blob(self.key, retry=_retry())

    def read_bytes(self) -> bytes:
        with self._explained():
            return self._blob().download_as_bytes(retry=_retry())

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """As a local path's does."""
        if not self.stat():
            raise FileNotFoundError(str(self))
        return io.BytesIO(self.read_bytes())

    def write(self, data: bytes, writer: str, generation: int | None = None) -> Any:
        """With `generation`, replaces only that one, or else what `writer` wrote last. Returns the new `stat`."""
        blob = self._blob()
        blob.metadata = {"writer": writer}
        try:
            with self._explained():
                blob.upload_from_string(data, if_generation_match=generation, retry=_retry())
        except OvertakenError:
            # If the answer to a write is lost, the next try fails on the generation that it made itself.
            if (found := self.stat()) and writer_of(found) == writer:
                return self.write(data, writer, found.generation)
            raise
        return blob

    def remove(self, generation: int | None = None) -> None:
        from google.api_core.exceptions import NotFound

        with self._explained(), contextlib.suppress(NotFound):
            self._blob().delete(if_generation_match=generation, retry=_retry())

    def _blob(self) -> Any:
        return _client().bucket(self.bucket).blob(self.key)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from google.api_core import exceptions
        from google.auth.exceptions import GoogleAuthError

        try:
            yield
        except exceptions.PreconditionFailed as error:
            raise OvertakenError(f"Something else has changed {self}. Stop it, and run again to resume.") from error
        except exceptions.NotFound as error:
            raise UserError(f"Cannot find {self}. Check the name, and that the bucket {self.bucket} exists.") from error
        except (exceptions.Forbidden, exceptions.Unauthorized) as error:
            raise UserError(
                f"No permission for {self}. Give this account roles/storage.objectUser on the bucket, and a VM the "
                f"scope storage-rw.\n{error.message}"
            ) from error
        except GoogleAuthError as error:
            advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
            raise UserError(f"No credentials for {self}. {advice}\n{error}") from error
        except (exceptions.GoogleAPIError, OSError) as error:
            raise UserError(f"Cannot reach {self}. Check the network, and run again to resume.\n{error}") from error


def names_in(folder: Path | BucketPath) -> list[str]:
    """Of its files and folders, in order. None if it is no folder."""
    if isinstance(folder, Path):
        return sorted(path.name for path in folder.glob("*"))
    files, folders = folder.listing()
    return sorted([*files, *folders])


def writer_of(stat: Any) -> str:
    return (stat.metadata or {}).get("writer", "an unknown writer")


@functools.cache
def _client() -> Any:
    from google.cloud.storage import Client  # Slow to import, and most runs have no bucket.

    return Client(project=None)


def _retry() -> Any:
    from google.cloud.storage.retry import DEFAULT_RETRY

    return DEFAULT_RETRY.with_timeout(RETRY_SECONDS).with_delay(initial=0.25, maximum=10.0)
