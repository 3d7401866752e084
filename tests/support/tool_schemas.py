"""A tool, and a JSON schema with few enough values to list."""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
VALID = [{"city": "Oslo"}, {"city": "Köln"}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}
