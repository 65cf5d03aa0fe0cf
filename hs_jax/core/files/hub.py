"""A model's files from the Hugging Face Hub, asked for by name: some mirrors serve files and list nothing.

A model that lacks its template or its stop ids may still load. So a file is absent only if the Hub answers 404, and
`config.json` is fetched last, so that half a download is no model.
"""

import functools
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

_CONFIG = "config.json"
_SIDE_BY_SIDE = 8
_log = logging.getLogger(__name__)


def fetch_description(model_id: str, names: Sequence[str]) -> Path:
    """The folder that holds those of `names` that the model has. Without the Hub, it is the one that was cached."""
    try:
        commit = get_hf_file_metadata(hf_hub_url(model_id, _CONFIG), timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    except Exception:
        if not isinstance(cached := try_to_load_from_cache(model_id, _CONFIG), str):
            raise
        # Other programs share the cache, and may have wanted less.
        if unknown := [name for name in names if try_to_load_from_cache(model_id, name) is None]:
            _log.warning(
                f"The Hugging Face Hub is not available, so the cached {model_id} is used. It is taken to have no "
                f"{', '.join(unknown)}."
            )
        return Path(cached).parent
    for name in names:
        if name != _CONFIG:
            _fetch_if_there(model_id, name, commit)
    folder = Path(hf_hub_download(model_id, _CONFIG, revision=commit)).parent
    hf_hub_download(model_id, _CONFIG)  # This notes the commit as the latest, for a run without the Hub.
    return folder


def fetch_into(folder: Path, model_id: str, names: Iterable[str]) -> None:
    """Adds files that must exist. The folder's name is their commit."""
    with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        list(pool.map(functools.partial(hf_hub_download, model_id, revision=folder.name), names))


def _fetch_if_there(model_id: str, name: str, commit: str | None) -> None:
    try:
        hf_hub_download(model_id, name, revision=commit)
    except RemoteEntryNotFoundError:
        pass
    except LocalEntryNotFoundError as error:  # Also for a mirror's 404, which lacks the Hub's own error code.
        cause = error.__cause__
        if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND):
            raise
