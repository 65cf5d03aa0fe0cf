"""Reads the experts that a server chose. It sends int32 in base64: a row for each token but the last."""

import base64
from dataclasses import dataclass

import numpy as np

from hs_jax.core.trajectory.routes import UNROUTED, Routes

ROUTES_FLAG = "--enable-return-routed-experts"


@dataclass(frozen=True)
class Routing:
    layers: int
    experts: int
    per_token: int


def read_routes(encoded: str, routing: Routing, first: int, end: int) -> Routes:
    """Those of the tokens `first:end`. Raises `ValueError` unless they fit `routing`.

    A server that ignores `routed_experts_start_len` sends the earlier rows too.
    """
    sent, row_bytes = base64.b64decode(encoded, validate=True), 4 * routing.layers * routing.per_token
    if len(sent) not in ((end - first) * row_bytes, end * row_bytes):
        raise ValueError(
            f"they take {len(sent)} bytes, which is not {end - first} tokens of {routing.layers} layers with "
            f"{routing.per_token} experts each"
        )
    rows = np.frombuffer(sent, "<i4").reshape(-1, routing.layers, routing.per_token)
    routes = rows[len(rows) - (end - first) :]
    if (outside := routes[(routes < UNROUTED) | (routes >= routing.experts)]).size:
        raise ValueError(f"they name expert {outside[0]}, and the model has {routing.experts}")
    # A server's table starts as zeros. With one expert a token, those cannot be told from a choice.
    blank = ~routes.any(axis=2) & (routing.per_token > 1)
    unfilled = (blank | (routes == UNROUTED).any(axis=2)).any(axis=1)
    if (np.diff(np.sort(routes[~unfilled])) == 0).any():
        raise ValueError("they send a token to the same expert twice")
    return np.where(unfilled[:, None, None], UNROUTED, routes)
