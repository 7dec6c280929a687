"""Validates values with the jsonschema package. Usage: validate.py FILE, with a schema and a value on each line."""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator

faults = []
for line in Path(sys.argv[1]).read_text().split("\n"):
    record = json.loads(line)
    if not Draft202012Validator(record["schema"]).is_valid(json.loads(record["json"])):
        faults.append(line)
assert not faults, f"{len(faults)} values do not validate, such as:\n" + "\n".join(sorted(faults, key=len)[:5])
