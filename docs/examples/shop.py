"""An environment with state, a customer who reacts, and a reward that reads the state."""

from pathlib import Path

from ml_collections import ConfigDict

import hs_jax


class Shop:
    def __init__(self, orders: list[str]) -> None:  # A column of shop.jsonl.
        self.open_orders = orders

    def cancel_order(self, order: str) -> str:
        """Cancel an open order."""
        if order not in self.open_orders:
            raise hs_jax.ToolError("There is no such order.")
        self.open_orders.remove(order)
        return "Cancelled."


def customer(completion: str, state: Shop, unwanted: str) -> str | None:
    if unwanted not in state.open_orders:
        return None  # The conversation is over.
    return f"It is order {unwanted}." if "?" in completion else "My order is still there."


def reward(state: Shop, orders: list[str], unwanted: str) -> float:
    return float(state.open_orders == [order for order in orders if order != unwanted])


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    config.tasks.train = config.eval.tasks = str(Path(__file__).with_suffix(".jsonl"))
    config.tools.extra = f"{__file__}:Shop"
    config.tasks.user = f"{__file__}:customer"
    config.tasks.grader = f"{__file__}:reward"
    return config
