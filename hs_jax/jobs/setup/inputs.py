"""A process reads each of the user's files once, since every episode asks for it. A new run must read them again."""

from hs_jax.acting.chat.template import load_template
from hs_jax.acting.harness.external.definition import load_definition
from hs_jax.acting.harness.factory import shared_harness
from hs_jax.acting.harness.tools.corpus import open_corpus
from hs_jax.acting.harness.wording import load_wording
from hs_jax.acting.plain.tools import declared_tools
from hs_jax.acting.sandbox.images import forget_images
from hs_jax.acting.sandbox.kubernetes.manifests import read_template
from hs_jax.acting.sandbox.kubernetes.parcels import parcel_of
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.plugins import forget_edited_files


def forget_inputs() -> None:
    """In a notebook, a run would otherwise use the tasks as they were before an edit, and pass their fingerprint."""
    forget_edited_files()
    forget_images()
    for cached in (
        open_catalog,
        load_wording,
        open_corpus,
        load_definition,
        declared_tools,
        shared_harness,
        load_template,
        read_template,
        parcel_of,
    ):
        cached.cache_clear()
