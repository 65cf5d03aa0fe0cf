"""Images from tools and data sets, and on their way to endpoints and servers."""

import dataclasses
import io
import json

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.chat.chat_files import read_chat
from hs_jax.acting.chat.endpoint import OpenAIEndpoint
from hs_jax.acting.chat.recording import RecordingChat
from hs_jax.acting.chat.template import load_template
from hs_jax.acting.chat.tokenise import Deviation, Tokeniser
from hs_jax.acting.plain.tools import as_tool
from hs_jax.acting.proxy.mcp import answer_mcp
from hs_jax.acting.rollout.proxied import make_toolbox
from hs_jax.acting.sglang.client import SglangClient
from hs_jax.acting.sglang.gateway import serve_engine
from hs_jax.acting.sglang.wire import Generated, has_stray_placeholder, reply_body, request_body
from hs_jax.core.errors import UserError
from hs_jax.core.image_processor import load_processor
from hs_jax.core.protocols import ReplyRequest, Sample, SampleRequest
from hs_jax.core.settings import EndpointSettings, RolloutSettings, SftSettings
from hs_jax.core.trajectory.images import Image, ImageSpan
from hs_jax.core.trajectory.messages import NOT_TEXT, Message, ToolCall, join_parts, parts_of, without_images
from hs_jax.core.trajectory.tree import image_spans, token_ids
from hs_jax.jobs.training.examples import read_examples
from tests.support import endpoint
from tests.support.scripted import ScriptedEngine
from tests.support.vision import Reference, opened, picture, write_idefics

ONE, TWO = picture(), picture(16, 24, seed=1)
PAD = "<|image_pad|>"


def message(role, *parts, **more):
    content, images = join_parts(parts)
    return Message(role, content, images=images, **more)


@given(st.lists(st.sampled_from(["a", "b\nc", ONE, TWO]), max_size=6))
def test_parts_keep_their_order_and_a_blind_model_reads_them_as_lines(parts):
    written = message("user", *parts)
    assert without_images(written).content == "\n\n".join(p if isinstance(p, str) else NOT_TEXT for p in parts)
    assert [p.name for p in parts_of(written) if isinstance(p, Image)] == [
        p.name for p in parts if isinstance(p, Image)
    ]


def test_files_as_cameras_and_editors_save_them(seeing_model):
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    photo, processor = picture(40, 24, kind="JPEG", exif=turned), load_template(seeing_model).processor
    assert (photo.width, photo.height, photo.media_type) == (24, 40, "image/jpeg")
    others = [
        picture(kind="GIF"),
        picture(kind="WEBP"),
        *(Image.of(opened(ONE).convert(m)) for m in ("RGBA", "L", "1")),
    ]
    for image in [photo, *others]:
        assert processor.patches(image).values.shape == (1, 4 * processor.text_for(image).count(PAD), 96)


def test_half_a_file_is_no_image_and_a_huge_one_is_not_decoded(monkeypatch):
    opened(ONE).save(bitmap := io.BytesIO(), "BMP")
    for content in (ONE.read()[:-200], b"", bitmap.getvalue()):
        with pytest.raises(UserError, match="no whole PNG"):
            Image.of(content)
    PIL.Image.new("1", (5000, 5000)).save(huge := io.BytesIO(), "PNG")
    assert Image.of(huge.getvalue()[:100]).width == 5000


async def test_only_the_template_and_never_a_text_or_a_sample_makes_a_place_for_an_image(seeing_model):
    engine, template = ScriptedEngine(seeing_model, [PAD * 3, "Fine.", "Again."]), load_template(seeing_model)
    chat = RecordingChat(engine, template, TokenBudget(RolloutSettings(), 999), 0)
    first = message("user", PAD, ONE)
    reply, second = (await chat.complete([first])).message, message("user", TWO, PAD)
    await chat.complete([first, reply, second])
    await chat.complete([Message("user", "The first image is left out."), reply, second])
    for index, expected in [(1, [(ONE.name, 20), (TWO.name, 6)]), (2, [(TWO.name, 6)])]:
        ids, spans = token_ids(chat.calls, index), image_spans(chat.calls, index)
        assert [(span.image.name, span.stop - span.start) for span in spans] == expected
        assert all(template.decode(ids[span.start - 1 : span.start + 1]) == f"<|vision_start|>{PAD}" for span in spans)


def test_a_template_without_tools_shows_the_images_of_merged_results(tmp_path):
    template, calls = load_template(write_idefics(tmp_path)), (ToolCall("a", "look", {}), ToolCall("b", "look", {}))
    results = [message("tool", "one", ONE, tool_call_id="a"), message("tool", "two", tool_call_id="b")]
    text = template.render(
        [Message("user", "Go"), Message("assistant", "", tool_calls=calls), *results], [{"name": "x"}]
    )
    tiles = template.processor.text_for(ONE)
    assert (
        f"user:<tool_response>\none{tiles}\n</tool_response>\n\n<tool_response>\ntwo\n</tool_response><|im_end|>"
        in text
    )


async def test_a_function_may_return_an_image_and_an_agent_gets_it_over_mcp():
    from mcp.types import CallToolResult

    def plot(width: int):
        """Draws."""
        return PIL.Image.new("RGB", (width, 2))

    request = {"id": 1, "method": "tools/call", "params": {"name": "plot", "arguments": {"width": 3}}}
    answer = await answer_mcp(request, make_toolbox([as_tool(plot)], None, 200), structured=True)
    assert CallToolResult.model_validate(answer["result"]).content[1].data == Image.of(plot(3)).data


async def test_a_function_may_return_text_and_several_images():
    def plots() -> list:
        """Draws."""
        return ["Two plots", opened(ONE), TWO]

    result = await as_tool(plots)({}, None)
    assert result.text == "Two plots" and [image.width for image in result.images] == [40, 16]


@pytest.mark.parametrize("size", [0, 16, 24, 25, 31])
def test_tiles_are_counted_as_they_are_cut(tmp_path, size):
    processor = load_processor(write_idefics(tmp_path), size)
    for image in (picture(128, 72), picture(16, 21), picture(3, 1), picture(1, 90), picture(50, 50)):
        assert processor.text_for(image).count("<image>") == 4 * len(processor.patches(image).values)


def said(first, second):
    turns = [first, "A cat.", second, "A dog."]
    return {"messages": [{"role": ["user", "assistant"][at % 2], "content": turn} for at, turn in enumerate(turns)]}


def text(words):
    return {"type": "text", "text": words}


BARE = said([text("What is "), {"type": "image"}, text("?")], [{"type": "image"}])
WAYS = [
    said(
        [text("What is "), {"type": "image_url", "image_url": {"url": ONE.url}}, text("?")],
        [{"type": "image", "image": "b.png"}],
    ),
    BARE | {"images": ["a.png", {"bytes": TWO.data, "path": None}]},
    said("What is <image>?", "<image>") | {"images": ["a.png", "b.png"]},
]


@pytest.mark.parametrize("row", WAYS)
def test_a_data_sets_images_get_the_ids_of_transformers(seeing_model, tiny_model, tmp_path, row):
    (tmp_path / "a.png").write_bytes(ONE.read())
    (tmp_path / "b.png").write_bytes(TWO.read())
    chat, seeing = read_chat(row, "here", (), tmp_path), Tokeniser(load_template(seeing_model))
    calls = seeing.chat(chat)
    expected = Reference(seeing_model).ids(BARE["messages"][:3], [ONE, TWO])[:-2]  # Up to the thought's tag.
    assert token_ids(calls, 1)[: len(expected)] == expected and not chat.unused_keys and not seeing.deviations
    assert [span.image.data for span in image_spans(calls, 1)] == [ONE.data, TWO.data]
    (blind := Tokeniser(load_template(tiny_model))).chat(chat)
    assert blind.deviations == {Deviation.IMAGE}


@pytest.mark.parametrize(
    ("images", "complaint"),
    [
        ([ONE.url], "more places"),
        ([ONE.url] * 3, "lists more"),
        (["gone.png"] * 2, "gone.png"),
        (["https://a.test/a.png"] * 2, "Nothing is downloaded"),
    ],
)
def test_a_data_sets_mistake_names_its_row(images, complaint):
    with pytest.raises(UserError, match=f"line 7.*{complaint}"):
        read_chat(BARE | {"images": images}, "line 7", ())


def test_a_missing_file_stops_only_a_model_that_would_see_it(seeing_model, tiny_model, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps(said("<image>", "And?") | {"image": "gone.png"}))
    examples = read_examples(SftSettings(data=str(tmp_path / "chats.jsonl")))
    examples.check_images(load_template(tiny_model), RolloutSettings())
    with pytest.raises(UserError, match=r"line 1.*gone\.png"):
        examples.check_images(load_template(seeing_model), RolloutSettings())


async def test_an_endpoint_gets_images_from_the_user_and_one_without_vision_gets_lines(capsys):
    history = [message("user", "A", ONE), Message("assistant", "", tool_calls=(ToolCall("a", "look", {}),))]
    request = ReplyRequest((*history, message("tool", "B", TWO, tool_call_id="a")), (), 9, 1.0, 0)
    with endpoint.serving(lambda body: endpoint.completion("Yes.")) as (url, requests):
        await OpenAIEndpoint(EndpointSettings(url, "m")).reply(request)
    asked, _, result, moved = requests[0]["messages"]
    assert asked["content"] == [text("A"), {"type": "image_url", "image_url": {"url": ONE.url}}]
    assert result["content"] == "B" and moved["role"] == "user" and moved["content"][1]["image_url"]["url"] == TWO.url

    def blind(body):
        return (
            endpoint.error(400, "m is not a multimodal model")
            if "image_url" in json.dumps(body)
            else endpoint.completion("No.")
        )

    with endpoint.serving(blind) as (url, requests):
        server = OpenAIEndpoint(EndpointSettings(url, "m"))
        assert [(await server.reply(request)).message.content for _ in range(2)] == ["No."] * 2
    assert requests[-1]["messages"][-1]["content"] == f"B\n\n{NOT_TEXT}"
    assert ["image_url" in json.dumps(body) for body in requests] == [True, False] * 2, (
        "One refusal blinds one request."
    )
    assert capsys.readouterr().err.count("takes no images") == 1


async def test_sglang_gets_one_placeholder_for_each_image_and_must_count_as_we_do():
    spans = ImageSpan(ONE, 1, 5, 2), ImageSpan(TWO, 6, 9)
    request, sample = (
        SampleRequest((1, 9, 9, 9, 9, 2, 9, 7, 9, 3), 1, frozenset(), 1.0, 0, images=spans),
        Sample((4,), (-1.0,), 0),
    )
    body = request_body(request, "", range(0), False)
    assert (body["input_ids"], body["image_data"]) == ([1, 9, 2, 9, 3], [ONE.url, TWO.url])
    assert has_stray_placeholder(dataclasses.replace(request, prompt=(*request.prompt, 9)))
    assert not has_stray_placeholder(request)
    with pytest.raises(ValueError, match="read 9 tokens for a prompt of 10"):
        Generated.model_validate(reply_body(sample, dataclasses.replace(request, prompt=(0,) * 9))).sample(request)

    class Engine:
        async def generate(self, given):
            assert given == request and given.images[1].image.data == TWO.data
            return sample

    with serve_engine(Engine()) as url:
        assert await SglangClient(url).generate(request) == sample
