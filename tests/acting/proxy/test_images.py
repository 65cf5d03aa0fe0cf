"""Images from the official clients: in a prompt, and in a tool's result."""

import anthropic
import openai
import pytest
from google import genai

import hs_jax
from hs_jax.core.trajectory.messages import NOT_TEXT
from tests.support.proxy import LOOK, SCHEMA, served
from tests.support.scripted import ScriptedEngine, call, xml_call
from tests.support.vision import picture

ASKED, FOUND = picture(seed=1), picture(16, 16, kind="JPEG")


async def chat_completions(url, image):
    def part(image):
        return {"type": "image_url", "image_url": {"url": image.url}}

    history = [{"role": "user", "content": [{"type": "text", "text": "A"}, part(image), {"type": "text", "text": "B"}]}]
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        request = {"model": "m", "tools": [{"type": "function", "function": LOOK | {"parameters": SCHEMA}}]}
        reply = (await client.chat.completions.create(**request, messages=history)).choices[0].message
        result = [{"type": "text", "text": "C"}, part(FOUND)]
        history += [reply.to_dict(), {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}]
        await client.chat.completions.create(**request, messages=history)


async def responses(url, image):
    def parts(*given):
        return [
            {"type": "input_text", "text": p} if isinstance(p, str) else {"type": "input_image", "image_url": p.url}
            for p in given
        ]

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        request = {"model": "m", "tools": [LOOK | {"type": "function", "parameters": SCHEMA}]}
        first = await client.responses.create(**request, input=[{"role": "user", "content": parts("A", image, "B")}])
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": parts("C", FOUND)}
        await client.responses.create(**request, input=[result], previous_response_id=first.id)


async def messages(url, image):
    def parts(*given):
        return [
            {"type": "text", "text": p}
            if isinstance(p, str)
            else {"type": "image", "source": {"type": "base64", "media_type": p.media_type, "data": p.data}}
            for p in given
        ]

    history = [{"role": "user", "content": parts("A", image, "B")}]
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key", max_retries=0) as client:
        request = {"model": "m", "tools": [LOOK | {"input_schema": SCHEMA}], "max_tokens": 9}
        first = await client.messages.create(**request, messages=history)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": parts("C", FOUND)}
        history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        await client.messages.create(**request, messages=history)


async def gemini(url, image):
    config = {"tools": [{"function_declarations": [LOOK | {"parameters": SCHEMA}]}]}
    async with genai.Client(api_key="key", vertexai=False, http_options={"base_url": url}).aio as client:
        chat = client.chats.create(model="m", config=config)
        first = await chat.send_message(
            ["A", genai.types.Part.from_bytes(data=image.read(), mime_type="image/png"), "B"]
        )
        shown = [{"inline_data": {"data": FOUND.read(), "mime_type": FOUND.media_type}}]
        result = {"id": first.function_calls[0].id, "name": "look", "response": {"output": "C"}, "parts": shown}
        await chat.send_message(genai.types.Part(function_response=result))


CLIENTS = [chat_completions, responses, messages, gemini]


class Watched(ScriptedEngine):
    async def generate(self, request):
        self.last = request
        return await super().generate(request)


@pytest.mark.parametrize("client", CLIENTS)
async def test_the_engine_gets_each_image_in_its_place_and_the_store_keeps_it(seeing_model, tmp_path, client):
    engine = Watched(seeing_model, ["</think>" + xml_call("look", path="a"), "</think>Seen."])
    async with served(seeing_model, engine, tmp_path) as (url, recorder):
        await client(url, ASKED)
        recorder.store_the_rest()
    text, spans = engine.decode(engine.last.prompt), engine.last.images
    first, second = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (20, 4))
    assert f"A{first}B" in text and f"C{second}\n</tool_response>" in text
    assert [(span.image.data, span.stop - span.start, span.columns) for span in spans] == [
        (ASKED.data, 20, 5),
        (FOUND.data, 4, 2),
    ]
    assert {engine.decode(engine.last.prompt[span.start - 1 : span.stop + 1]) for span in spans} == {first, second}
    (episode,) = hs_jax.read_episodes(tmp_path)
    assert episode.calls[1].parent == 0 and episode.messages[0].content == "A\n\nB"
    assert [image.data for message in episode.messages for image in message.images] == [ASKED.data, FOUND.data]


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_model_without_vision_gets_a_line_and_the_server_says_so(tiny_model, tmp_path, capsys, client):
    engine = Watched(tiny_model, [call("look", path="a"), "Seen."])
    async with served(tiny_model, engine, tmp_path) as (url, recorder):
        await client(url, ASKED)
        recorder.store_the_rest()
    text = engine.decode(engine.last.prompt)
    assert f"A\n\n{NOT_TEXT}\n\nB" in text and f"C\n\n{NOT_TEXT}" in text and not engine.last.images
    assert "in place of an image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "image", "said"),
    [
        ({"rollout.max_image_pixels": 1199}, ASKED, "40 x 30 pixels, and rollout.max_image_pixels is 1199"),
        ({"rollout.max_images": 1}, ASKED, "2 images, and rollout.max_images is 1"),
        ({}, picture(201, 1), "of this shape"),
    ],
)
async def test_a_limit_is_refused_by_name(seeing_model, tmp_path, overrides, image, said):
    engine = ScriptedEngine(seeing_model, ["</think>" + xml_call("look", path="a")])
    async with served(seeing_model, engine, tmp_path, overrides) as (url, _):
        with pytest.raises(anthropic.BadRequestError, match=said):
            await messages(url, image)
