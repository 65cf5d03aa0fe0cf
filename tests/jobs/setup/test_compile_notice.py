import jax
import pytest

from hs_jax.jobs.setup.compile_notice import FIRST_SECONDS, PAUSE_SECONDS, REMIND_SECONDS, CompileWatch


@pytest.fixture
def compiling():
    """Really compiles, as a function of `module` would, while that many seconds pass on the watch."""
    watch, pending = CompileWatch(), []

    def pass_time(event, *_, **__):
        while event.endswith("backend_compile_duration") and pending:
            pending.pop()()

    def compile_in(module, seconds, pause=0):
        pending.extend([watch.tick] * seconds)
        eval("jax.jit(lambda x: x + 1).lower(1).compile()", {"__name__": module, "jax": jax})
        assert not pending
        for _ in range(pause):
            watch.tick()

    jax.monitoring.register_scalar_listener(watch.began)
    jax.monitoring.register_scalar_listener(pass_time)
    jax.monitoring.register_event_duration_secs_listener(watch.ended)
    yield compile_in
    jax.monitoring.unregister_scalar_listener(watch.began)
    jax.monitoring.unregister_scalar_listener(pass_time)
    jax.monitoring.unregister_event_duration_listener(watch.ended)


def test_a_long_compile_says_so_without_a_terminal_and_then_once_a_minute(compiling, capsys):
    compiling("hs_jax.learning.update.step", REMIND_SECONDS, pause=2 * REMIND_SECONDS)
    said = capsys.readouterr().err.splitlines()
    assert said == ["Compiling the update. This can take minutes.", "Still compiling the update, after 1 min."]


def test_many_quick_programs_add_up(compiling, capsys):
    for _ in range(FIRST_SECONDS + 1):
        compiling("hs_jax.learning.sampler.step", 1, pause=1)
    assert capsys.readouterr().err.count("Compiling the sampler") == 1


def test_short_compiles_far_apart_and_a_users_own_pass_in_silence(compiling, capsys):
    for _ in range(2):
        compiling("hs_jax.learning.sampler.step", FIRST_SECONDS - 1, pause=PAUSE_SECONDS)
    compiling("notebook", REMIND_SECONDS)
    assert not capsys.readouterr().err
