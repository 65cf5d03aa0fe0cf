"""The experts that the sampler chose for each token, as text that an episode can hold.

It is a NumPy file, compressed with zlib and written in base64. Up to 256 experts, a choice takes at most one byte.
"""

import base64
import io
import zlib

import numpy as np
from jaxtyping import Int

Routes = Int[np.ndarray, "tokens layers per_token"]
UNROUTED = -1  # In place of a choice that was not recorded.


def pack_routes(routes: Routes) -> str:
    fits_a_byte = routes.min(initial=0) >= 0 and routes.max(initial=0) < 256
    np.save(file := io.BytesIO(), np.ascontiguousarray(routes, np.uint8 if fits_a_byte else np.int16))
    return base64.b64encode(zlib.compress(file.getvalue(), level=1)).decode()


def unpack_routes(text: str) -> Routes:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text)))).astype(np.int16)
