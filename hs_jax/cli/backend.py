"""For the launch scripts: exits 2 unless JAX starts on what `JAX_PLATFORMS` names, before anything else is started."""

import sys

from hs_jax.core.errors import UserError
from hs_jax.jobs.setup.devices import checked_backend

if __name__ == "__main__":
    try:
        checked_backend()
    except UserError as error:
        print(f"hs-jax: {error}", file=sys.stderr)
        sys.exit(2)
