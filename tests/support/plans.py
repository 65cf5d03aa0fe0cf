"""What the planner's tests plan."""

import hs_jax
from hs_jax.core.config import settings_of
from hs_jax.jobs.capacity.hardware import parse_topology
from hs_jax.jobs.capacity.workload import workload_of


def work_of(config, topology, overrides=None):
    return workload_of(settings_of(hs_jax.load_config(config, overrides)), parse_topology(topology))
