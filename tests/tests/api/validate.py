"""Reads {"document": OPENAPI, "cases": [[NAME, SCHEMA, VALUE], ...]}, and prints what does not fit."""

import json
import sys

from jsonschema import Draft202012Validator


def close(schema: object) -> None:
    """Makes a field that the document does not name an error."""
    if isinstance(schema, dict):
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            close(part)


given = json.load(sys.stdin)
components = given["document"]["components"]
for schema in components["schemas"].values():
    Draft202012Validator.check_schema(schema)
close(components)
for name, schema, value in given["cases"]:
    for error in Draft202012Validator(
        {"allOf": [schema], "components": components}
    ).iter_errors(value):
        print(f"{name}: {error.json_path}: {error.message}")
