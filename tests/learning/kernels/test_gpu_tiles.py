"""The table of tiles, under XLA's real GPU compiler. It refuses a kernel that overflows shared memory."""

import pytest

from tests.jobs.capacity.test_gpu_compiler import ATTENTION, EXPERTS, with_cuda  # noqa: F401


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "small"])
def test_every_kernel_compiles_with_the_tiles_that_a_gpu_gets(with_cuda, gpu):  # noqa: F811
    programs = with_cuda("-m", "tests.learning.kernels.compile_tiles", gpu)
    assert set(map(frozenset, programs)) == {frozenset(ATTENTION), frozenset(EXPERTS)}
