import jax
import jax.numpy as jnp
import numpy as np

from hs_jax.learning.model.ops import MASKED
from hs_jax.learning.sampler.step import categorical


def test_a_draw_is_that_of_jax_for_the_same_key():
    random = np.random.default_rng(0)
    logits = random.standard_normal((512, 300)) * random.uniform(0, 5, (512, 1))
    logprobs = jax.nn.log_softmax(jnp.where(jnp.arange(300) < 290, logits, MASKED))
    keys = jax.random.split(jax.random.key(0), len(logprobs))
    drawn = jax.jit(jax.vmap(categorical))(keys, logprobs)
    np.testing.assert_array_equal(drawn, jax.vmap(jax.random.categorical)(keys, logprobs))
    assert len(set(drawn.tolist())) > 200
