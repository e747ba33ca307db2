"""Streams of Responses and Messages, checked against the official clients' types and added up by hand."""

import json

import anthropic
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

_RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def events_in(text):
    """Each is named for its type. Comments are left out."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def post(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return events_in(response.text) if body.get("stream") else response.json()


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(item) for key, item in value.items() if key not in ("id", "call_id")}
    return [without_ids(item) for item in value] if isinstance(value, list) else value


def _text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def _response_from(events):
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=False)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, second, *middle, last = events
    response = last["response"]
    assert (first["type"], second["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{response['status']}"
    assert [event["output_index"] for event in middle] == sorted(event["output_index"] for event in middle)
    for index, item in enumerate(response["output"]):
        its = [event for event in middle if event["output_index"] == index]
        stages = list(dict.fromkeys(event["type"].partition(".")[2] for event in its))
        text = {"message": "output_text", "reasoning": "reasoning_text"}.get(item["type"])
        if text:
            inner = ["content_part.added", f"{text}.delta", f"{text}.done", "content_part.done"]
        else:
            text = "function_call_arguments" if item["type"] == "function_call" else "custom_tool_call_input"
            inner = [f"{text}.delta", f"{text}.done"]
        assert stages == ["output_item.added", *inner, "output_item.done"]
        assert {event["item_id"] for event in its[1:-1]} == {item["id"]}
        assert its[-1]["item"] == item
        assert "".join(event.get("delta", "") for event in its) == _text_of(item)
    return response


def respond(server, **body):
    """The whole response, once the stream has been seen to add up to the same."""
    whole = post(server, "/v1/responses", body)
    Response.model_validate(whole)
    streamed = _response_from(post(server, "/v1/responses", body | {"stream": True}))
    for field in ("output", "status", "incomplete_details"):
        assert without_ids(streamed[field]) == without_ids(whole[field])
    assert streamed["usage"]["output_tokens_details"] == whole["usage"]["output_tokens_details"]
    return whole


def _message_from(events):
    events = [event for event in events if event["type"] != "ping"]
    for event in events:
        _MESSAGE_EVENT.validate_python(event)
    start, *middle, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    message = start["message"] | ending["delta"] | {"usage": ending["usage"]}
    for index in range(middle[-1]["index"] + 1 if middle else 0):
        opening, *deltas, closing = (event for event in middle if event["index"] == index)
        assert (opening["type"], closing["type"]) == ("content_block_start", "content_block_stop")
        block = opening["content_block"]
        for event in deltas:
            ((field, text),) = ((key, value) for key, value in event["delta"].items() if key != "type")
            block[field] = block.get(field, "") + text
        if block["type"] == "tool_use":
            text = block.pop("partial_json")
            is_cut_off = message["stop_reason"] == "max_tokens"
            block["input"] = {"invalid_json": text} if is_cut_off else json.loads(text)
        message["content"].append(block)
    return message


def message(server, **body):
    """The whole message, once the stream has been seen to add up to the same."""
    body = {"model": "tiny", "max_tokens": 32000} | body
    whole = post(server, "/v1/messages", body)
    anthropic.types.Message.model_validate(whole)
    streamed = _message_from(post(server, "/v1/messages", body | {"stream": True}))
    for field in ("content", "stop_reason", "stop_sequence"):
        assert without_ids(streamed[field]) == without_ids(whole[field])
    return whole
