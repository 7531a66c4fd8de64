"""Turn the row of a table back into the line that it was made from.

A table gives every dict of a column the keys of all the others, as nulls, and makes 1 a float if another row has 1.5.
Most of a line means the same with and without a null. Tools and their arguments do not, since a template prints them.
There the tool's own schema says what the table cannot, and what neither says is refused.
"""

from __future__ import annotations

from typing import Any

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.messages import decoded, function_of

Schema = dict[str, Any]

_TOOL_KEYS = ("tools", "functions")
_PRINTED_KEYS = (*_TOOL_KEYS, "documents", "arguments")
_AMBIGUOUS = (
    "Its '{key}' is null, and a table cannot tell that from a key that was left out. Read the data as JSON lines, or "
    "store '{column}' as a string of JSON."
)


def line_of(row: object, features: object) -> object:
    """`features` are those of `datasets`. A column of JSON has no features inside, and is left alone."""
    if not isinstance(row, dict) or not isinstance(features, dict):
        return row
    return _Restorer(_parameters_by_tool(row)).restored(row, features, column=None, schema=None)


def _parameters_by_tool(row: dict[str, Any]) -> dict[str, Schema]:
    parameters = {}
    for key in _TOOL_KEYS:
        try:
            tools = decoded(row.get(key), key)
        except BatchError:  # That is reported once the line's form is read.
            continue
        for function in map(function_of, tools if isinstance(tools, list) else ()):
            match function:
                case {"name": str(name), "parameters": dict(schema)}:
                    parameters[name] = schema
    return parameters


class _Restorer:
    def __init__(self, parameters_by_tool: dict[str, Schema]) -> None:
        self._parameters_by_tool = parameters_by_tool

    def restored(self, value: Any, feature: Any, column: str | None, schema: Schema | None) -> object:
        """`column` names the printed part that the value lies in, and `schema` is what its tool declares for it."""
        if isinstance(value, dict) and isinstance(feature, dict):
            return self._restored_dict(value, feature, column, schema)
        if isinstance(value, list) and value and isinstance(value[0], (dict, list, float)):
            of_members = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
            return [self.restored(member, of_members, column, _part(schema, "items")) for member in value]
        was_an_integer = _types_of(schema) - {"null"} == {"integer"} and _dtype_of(feature).startswith("float")
        if was_an_integer and isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    def _restored_dict(
        self, given: dict[str, Any], features: dict[str, Any], column: str | None, schema: Schema | None
    ) -> dict[str, object]:
        restored: dict[str, object] = {}
        for key, value in given.items():
            feature = features.get(key)
            if value is None:
                if column is not None and _is_a_real_null(key, feature, column, schema):
                    restored[key] = None
            elif column is None and key in _PRINTED_KEYS:
                parameters = self._parameters_by_tool.get(str(given.get("name"))) if key == "arguments" else None
                restored[key] = self.restored(value, feature, key, parameters)
            else:
                restored[key] = self.restored(value, feature, column, _declared(schema, key))
        return restored


def _is_a_real_null(key: str, feature: object, column: str, schema: Schema | None) -> bool:
    declared = _declared(schema, key)
    if schema is not None and key in (schema.get("required") or ()):
        return True
    if _part(schema, "properties") is not None and declared is None:  # It is another tool's argument.
        return False
    # A key that is null in every row is only in the table because some row did give it as null.
    if "null" in _types_of(declared) or _dtype_of(feature) == "null":
        raise BatchError(_AMBIGUOUS.format(key=key, column=column))
    return False


def _declared(schema: Schema | None, key: str) -> Schema | None:
    return _part(_part(schema, "properties"), key)


def _part(schema: Schema | None, key: str) -> Schema | None:
    part = None if schema is None else schema.get(key)
    return part if isinstance(part, dict) else None


def _types_of(schema: object) -> set[str]:
    """In each of the ways in which a JSON schema may list several."""
    if not isinstance(schema, dict):
        return set()
    given = schema.get("type") or []
    types = set(map(str, given if isinstance(given, list) else [given]))
    if schema.get("nullable"):
        types.add("null")
    for choice in schema.get("anyOf") or ():
        types |= _types_of(choice)
    return types


def _dtype_of(feature: object) -> str:
    return str(getattr(feature, "dtype", ""))
