"""Turn the row of a table back into the line that it was made from.

A table gives every dict of a column the keys of all the others, as nulls, and makes 1 a float if another row has 1.5.
Most of a line means the same with and without a null. Tools and their arguments do not, since a template prints them.
There the tool's own schema says what the table cannot, and what neither says is refused.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.messages import decoded, function_of

Schema = dict[str, Any]

_TOOL_KEYS = ("tools", "functions")
_PRINTED_KEYS = (*_TOOL_KEYS, "documents", "arguments")
_INTEGERS = {"integer", "int"}
_AMBIGUOUS = (
    "Its '{key}' is null, and a table cannot tell that from a key that was left out. Read the lines that the table was "
    "made from, or give '{part}' as a string of JSON, with or without the null."
)


def line_of(row: object, features: object) -> object:
    """`features` are those of `datasets`. A column of JSON has no features inside, and is left alone."""
    if not isinstance(row, dict):
        return row
    return _without_nulls(row, features, _parameters_by_tool(row))


def _parameters_by_tool(row: dict[str, Any]) -> dict[str, Schema]:
    parameters = {}
    for key in _TOOL_KEYS:
        try:
            tools = decoded(row.get(key), key)
            for function in filter(None, map(function_of, tools if isinstance(tools, list) else ())):
                parameters[str(function.get("name"))] = _as_schema(decoded(function.get("parameters"), key))
        except BatchError:  # A string that is no JSON declares nothing.
            continue
    return parameters


def _without_nulls(value: Any, feature: Any, parameters_by_tool: dict[str, Schema]) -> object:
    if isinstance(value, list) and any(isinstance(member, (dict, list)) for member in value[:1]):
        return [_without_nulls(member, _of_members(feature), parameters_by_tool) for member in value]
    if not isinstance(value, dict) or not isinstance(feature, dict):
        return value
    kept = {}
    for key, member in value.items():
        if member is None:
            continue
        if key in _PRINTED_KEYS:
            schema = parameters_by_tool.get(str(value.get("name")), {}) if key == "arguments" else {}
            kept[key] = _PrintedPart(key, schema).restored(member, feature.get(key), schema)
        else:
            kept[key] = _without_nulls(member, feature.get(key), parameters_by_tool)
    return kept


@dataclass(frozen=True)
class _PrintedPart:
    """A part of a line that templates print as it is. `root` is its schema, which is empty if none is declared."""

    name: str
    root: Schema

    def restored(self, value: Any, feature: Any, schema: Schema) -> object:
        if isinstance(value, dict) and isinstance(feature, dict):
            return self._restored_dict(value, feature, schema)
        if isinstance(value, list):
            of_items = _as_schema(self._declared(schema, "items"))
            return [self.restored(member, _of_members(feature), of_items) for member in value]
        is_a_whole_float = _dtype_of(feature).startswith("float") and value is not None and value.is_integer()
        types = self._types_of(schema) - {"null"}
        return int(value) if is_a_whole_float and types and types <= _INTEGERS else value

    def _restored_dict(self, given: dict[str, Any], features: dict[str, Any], schema: Schema) -> dict[str, object]:
        properties = _as_schema(self._declared(schema, "properties"))
        required = self._declared(schema, "required")
        restored = {}
        for key, value in given.items():
            declared = _as_schema(properties.get(key))
            is_another_tools = bool(properties) and not declared
            # A key that is null in every row is only in the table because some row did give it as null.
            is_null_somewhere = _dtype_of(features.get(key)) == "null" and not is_another_tools
            may_be_null = is_null_somewhere or "null" in self._types_of(declared)
            if value is not None:
                restored[key] = self.restored(value, features.get(key), declared)
            elif may_be_null and isinstance(required, list) and key in required:
                restored[key] = None
            elif may_be_null:
                raise BatchError(_AMBIGUOUS.format(key=key, part=self.name))
        return restored

    def _declared(self, schema: Schema, keyword: str) -> object:
        return next((choice[keyword] for choice in self._choices(schema) if choice.get(keyword)), None)

    def _types_of(self, schema: Schema) -> set[str]:
        types = set()
        for choice in self._choices(schema):
            given = choice.get("type") or []
            types |= set(map(str, given if isinstance(given, list) else [given]))
            types |= {"null"} if choice.get("nullable") else set()
        return types

    def _choices(self, schema: Schema) -> list[Schema]:
        """The schema and its alternatives, each with the definition that it refers to."""
        choices = [schema]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                choices += map(_as_schema, schema[keyword])
        definitions = _as_schema(self.root.get("$defs") or self.root.get("definitions"))
        referred_names = [str(choice.get("$ref")).rpartition("/")[2] for choice in choices]
        return choices + [_as_schema(definitions.get(name)) for name in referred_names]


def _as_schema(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _of_members(feature: object) -> object:
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _dtype_of(feature: object) -> str:
    return str(getattr(feature, "dtype", ""))
