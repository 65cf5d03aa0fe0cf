import pytest

from hs_jax.core.config import DEFAULTS
from hs_jax.core.effects import Effect
from hs_jax.core.settings import keys_with


@pytest.mark.parametrize("key", ["seed", "model.path", "rollout.temperature", "loss.kl", "engine.deterministic"])
def test_what_changes_the_result_is_not_free_on_resume(key):
    assert key in DEFAULTS and key not in keys_with(Effect.FREE_ON_RESUME)


def test_a_key_has_its_own_marks_and_those_of_its_section():
    marks = [effect for effect in Effect if "rollout.ray" in keys_with(effect)]
    assert marks == [Effect.FREE_ON_RESUME, Effect.EPISODES, Effect.CLUSTER]


def test_a_section_that_extends_another_does_not_mark_it():
    assert {"judge.model", "endpoint.model"}.intersection(keys_with(Effect.FREE_ON_RESUME)) == {"judge.model"}


def test_the_keys_that_open_the_host_are_marked():
    of_sandboxes = [f"sandbox.{key}" for key in ("mounts", "network", "pod", "registry")]
    assert sorted(keys_with(Effect.ACCESS)) == [*of_sandboxes, "tasks.variables", "tools.fetch"]
