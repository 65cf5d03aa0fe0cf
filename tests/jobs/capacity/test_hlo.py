"""On programs compiled for the CPU, whose loops and branches are written as a GPU's are."""

import jax
import jax.numpy as jnp

from hs_jax.jobs.capacity.hlo import host_branches, host_loops, instructions


def compiled(function):
    return instructions(jax.jit(function).lower(jnp.ones(8), 3).compile().as_text())


def repeated(times, step, x):
    return jax.lax.fori_loop(0, times, lambda _, x: step(x), x)


def test_only_a_loop_whose_count_is_data_is_a_host_loop_also_inside_another():
    assert host_loops(compiled(lambda x, n: repeated(5, jnp.sin, x))) == []
    [loop] = host_loops(compiled(lambda x, n: repeated(5, lambda x: repeated(n, jnp.sin, x), x)))
    assert loop.repeats == 5


def test_a_branch_counts_once_for_each_iteration_around_it():
    def branch(x):
        return jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x)

    assert host_branches(compiled(lambda x, n: branch(repeated(5, lambda x: repeated(7, branch, x), x)))) == 5 * 7 + 1


def test_a_host_loop_is_found_inside_a_branch():
    program = compiled(lambda x, n: jax.lax.cond(x[0] > 0, lambda x: repeated(n, jnp.sin, x), jnp.sort, x))
    assert len(host_loops(program)) == 1
