"""The real `openai` client against a real server process, whose model says back the user's message."""

import asyncio
import json
import math
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.parrot import say
from tests.support.serving import server_process

# The client marks text completions as deprecated.
pytestmark = [pytest.mark.pinned, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

TEXT = "one two three, one two four"
# The toy's logits are 8 for its choice, 0 for 257 others, and next to nothing for the end token.
LOGPROB = -math.log1p(257 * math.exp(-8))
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALL = '<tool_call>\n{"name": "%s", "arguments": {"city": "Köln"}}\n</tool_call>'


@pytest.fixture(scope="module")
def client():
    with server_process("-m", "tests.support.serving", 0, 5) as (process, url):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            yield client
        assert "Traceback" not in process.read_log()


@pytest.fixture
def chat(client):
    return lambda text, **options: client.chat.completions.create(
        model="parrot", messages=say(text), **options
    )


@pytest.fixture
def complete(client):
    return lambda prompt, **options: client.completions.create(model="parrot", prompt=prompt, **options)


def strictly(response):
    """The client does not check what it receives unless it is asked to."""
    return type(response).model_validate(response.to_dict())


def test_models(client):
    (model,) = client.models.list().data
    assert strictly(model).id == client.models.retrieve("parrot").id == "parrot"
    with pytest.raises(openai.NotFoundError, match="use `parrot`") as caught:
        client.chat.completions.create(model="other", messages=say("x"))
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_an_answer_and_its_usage(chat):
    response = strictly(chat(TEXT, extra_body={"return_token_ids": True}))
    (choice,), usage = response.choices, response.usage
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", TEXT, "stop")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(TEXT) + 19, len(TEXT) + 1)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.completion_tokens_details.accepted_prediction_tokens == sum(choice.drafted) > 0
    assert usage.completion_tokens_details.rejected_prediction_tokens > 0

    plain = chat(TEXT, extra_body={"speculate": False, "return_token_ids": True})
    assert plain.choices[0].token_ids == choice.token_ids
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0
    assert plain.usage.prompt_tokens_details.cached_tokens == 32
    assert chat(TEXT, extra_body={"cache_salt": "b"}).usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("speculate", [True, False])
def test_a_stream_has_whole_characters_and_ends_with_usage(chat, speculate):
    text = "é猫🙂\u2028" * 3
    stream = chat(
        text, stream=True, stream_options={"include_usage": True}, extra_body={"speculate": speculate}
    )
    *chunks, last = map(strictly, stream)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], len(text.encode()) + 1)
    assert {chunk.id for chunk in chunks} == {last.id}


def test_stops_limits_and_content_parts(chat):
    assert "".join(c.choices[0].delta.content or "" for c in chat(TEXT, stop="o th", stream=True)) == "one tw"
    (choice,) = chat(TEXT, max_completion_tokens=5).choices
    assert (choice.message.content, choice.finish_reason) == ("one t", "length")
    assert chat([{"type": "text", "text": part} for part in "ab"]).choices[0].message.content == "a\nb"


def test_seeded_samples_stream_as_they_are_returned_whole(chat):
    options = {"n": 3, "seed": 7, "temperature": 1.5, "max_tokens": 20}
    whole = [choice.message.content for choice in chat(TEXT, **options).choices]
    streamed = [""] * 3
    for chunk in chat(TEXT, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == whole
    assert len(set(whole)) == 3


def test_chat_logprobs_spell_the_text(chat):
    content = strictly(chat("aé aé aé", logprobs=True, top_logprobs=2)).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == "aé aé aé"
    for entry in content:
        assert entry.logprob == pytest.approx(LOGPROB, abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx([LOGPROB, LOGPROB - 8], abs=1e-4)
    choices = [chunk.choices[0] for chunk in chat("aé aé aé", logprobs=True, top_logprobs=2, stream=True)]
    assert [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content] == content


def test_text_completions(complete):
    (choice,) = strictly(complete("abc", max_tokens=4, logprobs=1)).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(choice.text), [0, 1, 2, 3])
    assert choice.logprobs.token_logprobs == pytest.approx([LOGPROB] * 4, abs=1e-4)
    assert complete([67, 68, 69], max_tokens=4, echo=True).choices[0].text == "abc" + choice.text

    several = complete(["xy", "abc"], max_tokens=4, n=2)
    assert [(c.index, c.text == choice.text) for c in several.choices] == list(enumerate([0, 0, 1, 1]))
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (5, 16)
    streamed = [""] * 4
    for chunk in complete(["xy", "abc"], max_tokens=4, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [c.text for c in several.choices]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"logit_bias": {"92": 100}, "max_tokens": 3}, "zzz"),
        ({"temperature": 50, "top_k": 1}, "abab"),
        ({"temperature": 50, "top_p": 0.001}, "abab"),
        ({"temperature": 50, "min_p": 0.99}, "abab"),
        ({"stop_token_ids": [68]}, "a"),
        ({"end_tokens": ["b"]}, "a"),
        ({"no_repeat_ngram_size": 2, "ban_unk_token": True, "logit_bias": {"92": 1}}, "abaz"),
        ({"min_tokens": 6, "max_tokens": 6, "logit_bias": {"92": 1}}, "ababzz"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"chat_template": "<|im_start|>user\nmine<|im_end|><|im_start|>assistant\n\n"}, "mine"),
    ],
    ids=lambda value: next(iter(value)),
)
def test_options_reach_the_engine(chat, options, pattern):
    assert re.fullmatch(pattern, chat("abab", extra_body=options).choices[0].message.content)


def test_searches_return_ranked_scores(chat):
    for options in [{"beam_width": 3}, {"best_of": 4, "temperature": 1.5, "seed": 1}]:
        first, second = chat("abc", n=2, max_tokens=5, extra_body=options).choices
        assert first.score > second.score
        chunks = chat("abc", n=2, max_tokens=5, extra_body=options, stream=True)
        assert [chunk.choices[0].score for chunk in chunks] == [first.score, second.score]


def test_response_formats(client, chat):
    class Verdict(pydantic.BaseModel):
        ok: Literal["yes"]

    parsed = client.chat.completions.parse(model="parrot", messages=say("null"), response_format=Verdict)
    assert parsed.choices[0].message.parsed == Verdict(ok="yes")
    answer = chat('x"a": 1}', response_format={"type": "json_object"}).choices[0].message.content
    assert json.loads(answer) == {"a": 1}


def test_a_tool_call_and_its_result(client, chat):
    (choice,) = strictly(chat(CALL % "weather", tools=TOOLS)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Köln"})

    messages = [*say("x"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    reply = client.chat.completions.create(model="parrot", messages=messages, tools=TOOLS)
    assert "rain" in reply.choices[0].message.content


def test_streamed_tool_calls_add_up(client):
    messages = say(f"Wait.\n{CALL % 'weather'}\n{CALL % 'time'}")
    with client.chat.completions.stream(model="parrot", messages=messages, tools=TOOLS) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Wait."
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        (name, '{"city": "Köln"}') for name in ("weather", "time")
    ]
    assert len(pieces) > 2


def test_a_named_tool_is_called_whatever_the_model_wants(chat):
    choice = {"type": "function", "function": {"name": "time"}}
    (call,) = chat("no", tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
    assert call.function.name == "time"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Köln")


def test_with_tools_and_a_format_the_answer_is_a_call_or_fits_the_format(chat):
    options = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}},
    }
    assert chat(CALL % "time", **options).choices[0].finish_reason == "tool_calls"
    assert json.loads(chat('{"city": "Oxlo"}', **options).choices[0].message.content) == {"city": "Oslo"}


def test_errors_are_the_clients_own(chat):
    with pytest.raises(openai.BadRequestError, match="from 0 to 1") as caught:
        chat("x", top_p=2, stream=True)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", "top_p")
    with pytest.raises(openai.APIError, match="no token can be drawn"):
        list(chat("aaa", stream=True, extra_body={"regex": "a{3}", "no_repeat_ngram_size": 1}))


def test_concurrent_clients_get_their_own_answers(client):
    async def ask_all(texts):
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as concurrent:

            async def ask(text):
                stream = await concurrent.chat.completions.create(
                    model="parrot", messages=say(text), stream=True
                )
                return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

            return await asyncio.gather(*map(ask, texts))

    texts = [f"client {index} " * 3 for index in range(16)]
    assert asyncio.run(ask_all(texts)) == texts
