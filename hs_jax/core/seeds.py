"""All randomness derives from the run's seed and stable keys, never from the order of arrival."""

import hashlib
import json


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that depends only on `keys`, on every machine and in every process."""
    digest = hashlib.blake2b(json.dumps(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
