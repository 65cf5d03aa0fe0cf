import dataclasses
import json
import shutil

import atif
import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.atif.load import load_atif
from hs_jax.core.trajectory.episode import Episode, Grade, Screen, Status
from hs_jax.core.trajectory.image_store import image_folder, images_of
from hs_jax.core.trajectory.messages import Message, Reply, join_parts
from hs_jax.core.trajectory.pruning import prune
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.core.trajectory.tree import Call
from tests.support.vision import picture
from tests.support.workdirs import write_config

SHOWN, SCREEN = picture(), picture(seed=1)


def call_on(image):
    content, images = join_parts(["Before", image, "after"])
    return Call(None, "main", (Message("user", content, images=images),), Reply(Message("assistant", "Seen.")))


EPISODE = Episode(
    **{"task": "s/t", "harness": "h", "step": 1, "rollout": 0, "seed": 0, "status": Status.COMPLETED},
    grade=Grade(1.0),
    messages=call_on(SHOWN).messages,
    calls=(call_on(SHOWN),),
    screens=(Screen(SCREEN, "click", (3, 4)),),
)


@pytest.fixture
def run(tmp_path):
    folder = write_config(tmp_path / "eval", "train", {})  # A name that a workdir also has inside.
    for name in ("episodes/step_000001.jsonl", "eval/step_000000/episodes/episodes.jsonl"):
        write_episodes(folder / name, [EPISODE, dataclasses.replace(EPISODE, rollout=1)])
    return folder


def test_each_image_is_stored_once_and_comes_back(run):
    assert sorted(run.rglob("*.png")) == sorted(run / "images" / image.name for image in (SHOWN, SCREEN))
    assert SHOWN.data not in (run / "episodes" / "step_000001.jsonl").read_text()
    for source in (run, run / "eval" / "step_000000"):
        episode, _ = hs_jax.read_episodes(source)
        assert episode == EPISODE and [image.data for image in images_of(episode)] == [SHOWN.data, SCREEN.data]
    (evaluation := run / "eval/before_change_1/step_000002").mkdir(parents=True)
    assert image_folder(evaluation / "episodes/episodes.jsonl") == run / "images"
    (evaluation / "config.json").touch()  # Then it is a workdir that is merely named so.
    assert image_folder(evaluation / "episodes/episodes.jsonl") == evaluation / "images"


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda run: shutil.rmtree(run / "images"), "Copy images with the episodes"),
        (lambda run: (run / "images" / SHOWN.name).write_bytes(SCREEN.read()), "damaged or edited"),
    ],
)
def test_a_missing_or_edited_image_is_told_of(run, spoil, said):
    spoil(run)
    with pytest.raises(UserError, match=said):
        list(hs_jax.read_episodes(run))
    assert main(["report", str(run)]) == 0


def test_a_stored_name_cannot_lead_out_of_the_folder(run):
    file = run / "episodes" / "step_000001.jsonl"
    file.write_text(file.read_text().replace(SHOWN.name, "../config.json"))
    with pytest.raises(UserError, match="no valid episode"):
        list(hs_jax.read_episodes(run))


def test_an_export_to_atif_is_valid_and_comes_back_whole(run, tmp_path):
    assert main(["episodes", str(run), f"--atif={tmp_path / 'out'}"]) == 0
    document = atif.Trajectory.model_validate(json.loads(min((tmp_path / "out").glob("*.json")).read_text()))
    assert (tmp_path / "out" / document.steps[0].message[1].source.path).read_bytes() == SHOWN.read()
    imported = load_atif(str(tmp_path / "out"))
    assert imported.episodes[0] == EPISODE and not imported.warnings
    assert imported.episodes[0].calls[0].messages[0].images[0].data == SHOWN.data


def test_the_same_words_about_another_image_are_no_retry():
    assert [call.dead for call in prune([call_on(SHOWN), call_on(SCREEN), call_on(SCREEN)])] == [False, True, False]
