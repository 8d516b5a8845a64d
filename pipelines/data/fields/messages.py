"""A conversation in the form that chat templates read, from the forms in which it is published."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .tokenizer import TextError

Message = dict[str, Any]  # a role, a content, and perhaps `tool_calls` or a `weight` of 0
Messages = Sequence[Message]
Options = Mapping[str, Any]  # what else a template is given, such as `tools`

# What a request in MLflow's chat interface may hold, beside numbers.
CHAT_FIELDS = "messages", "tools", "chat_template_kwargs", "stop"

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool_response", "function_response", "function"), "tool"),
}
_CALLING_ROLES = "function_call", "tool_call"  # whose content is the call, as JSON
# Each of these says whether an answer is learnt.
_WEIGHTS = "weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training"


def lower_case_keys(record: object) -> dict[str, Any]:
    """Returns an object's fields that are not null, by their names in lower case."""
    fields = record.items() if isinstance(record, Mapping) else ()
    return {str(name).strip().lower(): x for name, x in fields if x is not None}


def as_messages(given: object) -> list[Message]:
    """Reads a list of messages in the form of OpenAI or of ShareGPT."""
    listed = _from_json(given)
    if not (isinstance(listed, list | tuple) and listed):
        raise TextError("must have its messages as a list of objects")
    messages: list[Message] = []
    for each, message in zip(listed, map(_message, listed), strict=True):
        is_call = any(lower_case_keys(each).get(x) in _CALLING_ROLES for x in ("role", "from"))
        if is_call and messages and messages[-1]["role"] == "assistant":  # of the same turn
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            messages[-1] |= {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def as_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a row's `tools`, `documents` and `chat_template_kwargs`, which may be JSON in texts."""
    options: dict[str, Any] = {}
    for name, kind in ("tools", list), ("documents", list), ("chat_template_kwargs", dict):
        if not (value := _from_json(fields.get(name))):
            continue
        if not isinstance(value, kind):
            raise TextError(f'must have "{name}" as {"a list" if kind is list else "an object"}')
        options |= value if isinstance(value, dict) else {name: value}
    return options


def is_learnt(message: Message) -> bool:
    """Returns whether a message is an answer that counts in the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def system_of(messages: Messages) -> str | None:
    """Returns the system message with which a conversation begins, if it has one."""
    return messages[0]["content"] if messages and messages[0]["role"] == "system" else None


def _message(given: object) -> Message:
    fields = lower_case_keys(given)
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("value", None)
    content, calls = fields.pop("content", content), fields.pop("tool_calls", None)
    calls = calls or fields.pop("function_call", None)
    if isinstance(role, str) and (role := role.strip().lower()) in _CALLING_ROLES:
        role, content, calls = "assistant", None, content
    if not isinstance(role, str) or (content is None and not calls):
        raise TextError('has a message without the texts "role" and "content"')
    message: Message = {"role": _ROLES.get(role, role), "content": _text(content)}
    if calls:
        calls = _from_json(calls)
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    for name in (x for x in _WEIGHTS if x in fields):
        if (weight := fields.pop(name)) not in (0, 1):
            raise TextError(f'gives a message the "{name}" {weight!r}, which can only be 0 or 1')
        message |= {} if weight else {"weight": 0}
    return message | fields


def _text(content: object) -> str | None:
    if content is None or isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise TextError(f"has {json.dumps(content, default=str)[:40]} in place of a text")
    parts = [{"text": x} if isinstance(x, str) else lower_case_keys(x) for x in content]
    for part in (x for x in parts if not isinstance(x.get("text"), str)):
        raise TextError(f"has a part of the type {part.get('type')}, and the model reads only text")
    return "".join(part["text"] for part in parts)


def _call(given: object) -> dict[str, Any]:
    """Returns a tool call with its arguments as an object. OpenAI's form has them as a text."""
    outer = lower_case_keys(given)
    function = lower_case_keys(outer["function"]) if "function" in outer else outer
    arguments = _from_json(function.get("arguments") or function.get("parameters") or {})
    if not (isinstance(function.get("name"), str) and isinstance(arguments, dict)):
        raise TextError('has a tool call without a "name", or whose "arguments" are no JSON object')
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return outer | call if "function" in outer else call


def _from_json(value: object) -> object:
    """Returns what a text holds as JSON. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
