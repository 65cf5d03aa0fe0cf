"""The keys that do not go together in training. This reads no file, so the launchers can ask too."""

from hs_jax.acting.sglang.sizing import chips_to_launch
from hs_jax.core.config import DEFAULTS, values_of
from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.settings import Settings, keys_with
from hs_jax.jobs.setup.credentials import refuse_credentials


def check_rules(command: str, settings: Settings) -> None:
    refuse_credentials(settings)
    if settings.endpoint.url:
        raise UserError("endpoint.url is for evaluation. Training needs the model's weights and token ids.")
    (_check_rl if command == "train" else _check_sft)(settings)
    if settings.eval.every and not settings.eval.tasks:
        raise UserError("eval.every is set, but eval.tasks is not. Add --config.eval.tasks=...")
    if settings.eval.tasks and settings.eval.behaviours and not settings.judge.url:
        raise UserError("eval.behaviours needs a judge. Set judge.url and judge.model.")
    if settings.checkpoint.best and not settings.eval.every:
        raise UserError("checkpoint.best chooses among the evaluated steps. Set eval.tasks and eval.every.")


def _check_rl(settings: Settings) -> None:
    if chips_to_launch(settings):
        raise UserError(
            f"This config samples on SGLang (sglang.chips={settings.sglang.chips}), but no server is named. Start it "
            "with launch/tpu.sh or launch/gpu_node.sh, which start the servers. Or run your own, and add "
            "--config.sglang.servers=URL,URL. Or use the embedded engine: --config.sglang.chips=0."
        )
    if settings.train.minibatches > settings.train.tasks_per_step:
        raise UserError(
            f"train.minibatches={settings.train.minibatches} is more than the {settings.train.tasks_per_step} groups "
            "of a step, and a group is never divided. Lower it, or raise train.tasks_per_step."
        )
    embedded = not (settings.engine.plugin or settings.sglang.servers)
    if settings.train.staleness and embedded and settings.engine_devices > 1:
        raise UserError(
            "With train.staleness, the embedded engine and the trainer would run collectives on the same devices at "
            "once, which can deadlock. Set engine.tensor=1, or sample with sglang.servers."
        )


def _check_sft(settings: Settings) -> None:
    for key in keys_with(Effect.RL):
        if values_of(settings)[key] != DEFAULTS[key]:
            hint = " Passes over the data are sft.epochs." if key == "train.epochs" else ""
            raise UserError(f"{key} has no meaning in SFT. Set it to {DEFAULTS[key]:g}.{hint}")
