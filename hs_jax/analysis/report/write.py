"""The ways into a report."""

from collections.abc import Sequence
from pathlib import Path

from hs_jax.analysis.report.findings import gather
from hs_jax.analysis.report.page import render_page
from hs_jax.analysis.report.sheet import render_csv
from hs_jax.analysis.report.text import render_comparison
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.logs import write_whole
from hs_jax.core.files.text import user_path
from hs_jax.core.terminal import say, warn
from hs_jax.workdir.layout import REPORT
from hs_jax.workdir.writer import Workdir

_FORMATS = {".html": render_page, ".htm": render_page, ".csv": render_csv}


def write_report(workdirs: Sequence[str], out: str | None = None, *, aloud: bool = False) -> Path:
    """Without `out`, into the workdir if there is one and it is local, and otherwise into the current folder.

    With `aloud`, it also prints how several runs compare.
    """
    home = workdirs[0] if len(workdirs) == 1 and not is_url(workdirs[0]) and user_path(workdirs[0]).is_dir() else "."
    path = user_path(home) / REPORT if out is None else user_path(out)
    if is_url(out or "") or path.suffix.lower() not in _FORMATS:
        raise UserError(f"--out={out} must name a local file that ends in .html or .csv.")
    findings = gather(workdirs)
    text = _FORMATS[path.suffix.lower()](findings)
    try:
        write_whole(path, [text.encode(errors="replace").decode()])  # JSON can hold half of a surrogate pair.
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    if aloud and len(findings.runs) > 1:
        print(render_comparison(findings), end="\n\n")
    return path


def leave_report(workdir: Workdir) -> None:
    """At the end of a run, whose results are all stored by now: whatever goes wrong here is only a warning."""
    try:
        workdir.sync()  # A bucket's mirror keeps no old episodes, so the report reads the bucket.
        write_report([str(workdir)], str(workdir.path / REPORT))
    except Exception as error:
        warn(f"The report was not written: {error}\nNothing else is lost. `hs-jax report {workdir}` tries again.")
    else:
        say(f"Report: {workdir}/{REPORT}")
