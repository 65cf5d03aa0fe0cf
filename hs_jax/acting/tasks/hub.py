"""Data sets on the Hugging Face Hub, written `OWNER/NAME[@REVISION][/PATH]`. Each is fetched once, and then kept."""

import re
from pathlib import Path
from urllib.parse import quote

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import cache_folder, user_path

_ID = re.compile(r"(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<inside>.*))?", re.ASCII)
_COMPLETE = ".hs-jax-complete"
# OfficeQA's corpora also come as many gigabytes of PDF, which a parsed form stands in for.
_LEFT_OUT = ["treasury_bulletin_pdfs/*", "treasury_bulletins_parsed/jsons/*", "pdfs/*"]


def locate(location: str) -> tuple[Path, list[Path]]:
    """The local path of a path or a data set id, and for the latter the mark that spares a worker the download."""
    if (path := user_path(location)).exists():
        return path.resolve(), []
    match = _ID.fullmatch(location)
    if not match or user_path(match["owner"]).exists():
        raise UserError(f"The tasks at {location} do not exist.")
    folder = cache_folder() / "datasets" / quote(f"{match['id']}@{match['revision'] or 'main'}", safe="@")
    if not (folder / _COMPLETE).exists():
        _download(match["id"], match["revision"], folder)
    if not (path := folder / (match["inside"] or "")).exists():
        held = ", ".join(sorted(entry.name for entry in folder.glob("[!.]*")))
        raise UserError(f"The data set {match['id']} has no {match['inside']}. It holds: {held}")
    return path, [folder / _COMPLETE]


def _download(name: str, revision: str | None, folder: Path) -> None:
    from huggingface_hub import dataset_info, snapshot_download

    try:
        # Asked first, since without the Hub `snapshot_download` would pass off half a download as whole.
        commit = dataset_info(name, revision=revision).sha
        # Not into the Hub's own cache, whose links a sandbox could not follow.
        snapshot_download(name, repo_type="dataset", revision=commit, local_dir=folder, ignore_patterns=_LEFT_OUT)
        (folder / _COMPLETE).write_text(f"{commit}\n")
    except Exception as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise UserError(
            f"The tasks at {name} do not exist here, and could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the spelling, the network, and HF_TOKEN if the data set is gated."
        ) from error
