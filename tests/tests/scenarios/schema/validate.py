"""Reads {"schema": ..., "fleets": [TOML, ...]}, and prints what is wrong with each fleet, or null."""

import json
import sys
import tomllib
from collections.abc import Iterable, Iterator

from jsonschema import Draft7Validator, ValidationError


def messages(errors: Iterable[ValidationError]) -> Iterator[str]:
    for error in errors:
        yield f"{error.json_path}: {error.message}"
        yield from messages(error.context)


given = json.load(sys.stdin)
Draft7Validator.check_schema(given["schema"])
validator = Draft7Validator(given["schema"])
found = [
    messages(validator.iter_errors(tomllib.loads(fleet))) for fleet in given["fleets"]
]
json.dump(["\n".join(lines) or None for lines in found], sys.stdout)
