"""The text of a record: which field holds it, and how a chat's turns become one document."""

import ast
import json
import re
from collections.abc import Collection

CHAT_FIELDS = ("messages", "conversations")
# Without --field, a record's text is in the first of these fields that is not empty.
DEFAULT_FIELDS = ("text", *CHAT_FIELDS)
# A turn's text is the first of its reasoning keys that it has, and then the first content key.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CONTENT_KEYS, TOOL_KEYS = ("content", "value", "text"), ("tool_calls", "function_call")
KNOWN_KEYS = {*REASONING_KEYS, *CONTENT_KEYS, "role", "from", "type", "name"}
ARRAY = re.compile(r'\[\s*[{"\]]')  # a table's cell may hold a chat as JSON


class BadRecord(ValueError):
    """The message continues a sentence that begins with the file and the record's number."""


def text_fields(names: Collection[str], field: str | None, required: bool = True) -> list[str]:
    """The names that may hold the text. If none matches exactly, case and spaces are ignored."""
    wanted = (field,) if field else DEFAULT_FIELDS
    matches = [name for name in wanted if name in names] or [
        name for key in wanted for name in names if name.strip().lower() == key.lower()
    ]
    if required and not matches:
        listed = ", ".join(map(repr, names))[:300] or "none"
        raise BadRecord(f"has no field {wanted[0]!r} (it has {listed}); name one with --field")
    return matches


def parse(text: str) -> object:
    """Parse JSON, or a chat in Python's syntax, as pandas writes one into a CSV."""
    try:
        return ast.literal_eval(text) if text.startswith("[{'") else json.loads(text)
    except (ValueError, SyntaxError, RecursionError) as error:
        raise BadRecord(f"is not JSON ({error}); save the records as JSON Lines") from None


def text_of(record: object, field: str | None, fields: set[str], unread: set[str]) -> str:
    """Add the field that was used to `fields`, and the keys of turns that were not to `unread`."""
    if not isinstance(record, dict):
        if field and isinstance(record, list):
            raise BadRecord(f"is an array, which has no field {field!r}")
        return _joined(record, unread)
    for name in text_fields(record, field):
        if (value := record[name]) not in (None, ""):
            fields.add(name)
            is_cell = isinstance(value, str) and name.lower() in CHAT_FIELDS and ARRAY.match(value)
            return _joined(parse(value) if is_cell else value, unread)
    return ""


def _joined(value: object, unread: set[str]) -> str:
    """A chat's text is its turns, joined by newlines. A missing value is an empty document."""
    if isinstance(value, list):
        return "\n".join(_joined(_parts_of(turn, unread), unread) for turn in value)
    if value is not None and not isinstance(value, str):
        raise BadRecord(f"must hold text or a chat's turns, got {type(value).__name__}")
    return (value or "").encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _parts_of(turn: object, unread: set[str]) -> object:
    if isinstance(turn, str) and turn.startswith('{"role"'):  # pandas loses Arrow's JSON type
        turn = parse(turn)
    if not isinstance(turn, dict):
        return turn
    reasoning = next((x for x in map(turn.get, REASONING_KEYS) if x and isinstance(x, str)), None)
    content = next((turn[key] for key in CONTENT_KEYS if turn.get(key) is not None), None)
    is_known = reasoning or not turn.keys().isdisjoint((*CONTENT_KEYS, *TOOL_KEYS))
    if not is_known and turn.get("type", "text") == "text":  # another type may be an image
        raise BadRecord(f"has a turn with no 'content' (it has {', '.join(map(repr, turn))})")
    unread.update(filter(turn.get, turn.keys() - KNOWN_KEYS))
    return "\n".join(filter(None, [reasoning, _joined(content, unread)]))
