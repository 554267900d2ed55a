"""Records as the JSON that checkpoints store. A missing field takes its default, so fields can be added.

msgspec checks the types. The text is left to `json`, because msgspec refuses the surrogates by which Python
keeps paths and environment variables that are not UTF-8.
"""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mulligan.errors import Damaged

Record = TypeVar("Record")


def dumps(record: object) -> str:
    fields = msgspec.to_builtins(record, builtin_types=(bytes,), str_keys=True, enc_hook=os.fspath)
    return json.dumps(fields, default=bytes.hex)


def encode(record: object) -> Any:
    """As `json.loads` would return it."""
    return json.loads(dumps(record))


def decode(kind: type[Record], fields: object, source: object = "the checkpoint") -> Record:
    """The caller turns hexadecimal text back into bytes, where msgspec would expect base64."""
    try:
        return msgspec.convert(
            fields, kind, builtin_types=(bytes,), str_keys=True, dec_hook=lambda _, path: Path(path)
        )
    except msgspec.ValidationError as error:
        raise Damaged(f"{source} has an invalid {kind.__name__} record: {error}") from None
