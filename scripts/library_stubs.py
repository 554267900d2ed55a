"""Makes the simulator's entry points for the math libraries from the vendor's own prototypes.

Each hands its arguments to `library_call`, with the names and types that the header gives them. They are
weak, so a function that `simulator/` defines itself takes precedence.
"""

import json
import re
from collections.abc import Iterator

_FUNCTION = re.compile(
    r"(?<=[;}]) ?([\w *]+?) ?\b((?:cudnn|cufft|cusolverDn|cusparse|cublas[SDCZ][a-z])\w+)"
    r" ?\(([^()]*)\) ?(?=;)"
)
_ATTRIBUTE = re.compile(r"__attribute__ ?\(\((?:[^()]|\([^()]*\))*\)\)")
_ENUMERATION = re.compile(r"typedef enum ?\w* ?\{([^}]*)\} ?(\w+) ?;")
_OPAQUE = re.compile(r"typedef struct \w+ ?(?:const)? ?\* ?(\w+) ?;")
_OURS = re.compile(r"cudnn|cufft|cusolver|cusparse|cublas(?!Lt)|cudaDataType|\w+Info_t")
_FAILURES = {
    "cudnnStatus_t": "CUDNN_STATUS_INTERNAL_ERROR",
    "cufftResult": "CUFFT_INTERNAL_ERROR",
    "cusolverStatus_t": "CUSOLVER_STATUS_INTERNAL_ERROR",
    "cusparseStatus_t": "CUSPARSE_STATUS_INTERNAL_ERROR",
    "cublasStatus_t": "CUBLAS_STATUS_INTERNAL_ERROR",
    "char*": '(intptr_t)"internal error"',
}


def generate(preprocessed: str) -> str:
    """C source, from the preprocessor's output for `simulator/libraries.h`."""
    text = " ".join(re.sub(r'"[^"]*"|^#.*', "", preprocessed, flags=re.MULTILINE).split())
    text = _ATTRIBUTE.sub("", text)
    known: dict[str, int] = {}
    types = {
        "enumerations": {
            name: dict(_members(body, known))
            for body, name in _ENUMERATION.findall(text)
            if _OURS.match(name)
        },
        # cuBLAS keeps its own handles.
        "opaque": [name for name in _OPAQUE.findall(text) if _OURS.match(name) and "cublas" not in name],
    }
    stubs = {
        name: _stub(result.strip(), name, parameters)
        for result, name, parameters in _FUNCTION.findall(text)
        if not name.endswith("_64") and not re.search(r"\b(static|typedef)\b", result)
    }
    table = f"const char library_types[] = {json.dumps(json.dumps(types))};"
    return "\n".join(['#include "libraries.h"', table, *stubs.values(), ""])


def _members(body: str, known: dict[str, int]) -> Iterator[tuple[str, int]]:
    value = -1
    for member in filter(str.strip, body.split(",")):
        name, _, given = (part.strip(" ()") for part in member.partition("="))
        value = known[given] if given in known else int(given.rstrip("U"), 0) if given else value + 1
        known[name] = value
        yield name, value


def _plain(declared: str) -> str:
    return re.sub(r"\b(const|extern)\b|\s", "", declared)


def _stub(result: str, name: str, parameters: str) -> str:
    described, values = [], []
    for parameter in parameters.split(",") if parameters.strip() not in ("", "void") else []:
        found = re.fullmatch(r"(.*?)(\w+) ?(\[\w*\])?", parameter.strip())
        assert found, f"cannot read {parameter!r} of {name}"
        kind, label = _plain(found[1]) + ("*" if found[3] else ""), found[2]
        described.append(f"{label}:{kind}")
        if kind in ("cuComplex", "cuDoubleComplex"):
            values.append(f"sizeof {label}")  # no call that is simulated takes one
        else:
            values.append(f"real_bits({label})" if kind in ("float", "double") else f"(uintptr_t){label}")
    signature = " ".join([name, _plain(result), *described])
    arguments = f"(uint64_t[]){{{', '.join(values or ['0'])}}}"
    call = f'library_call("{signature}", {arguments}, {len(values)}, {_FAILURES.get(_plain(result), 0)})'
    body = call if result == "void" else f"return ({result}){call}"
    return f"__attribute__((weak)) {result} {name}({parameters}) {{ {body}; }}"
