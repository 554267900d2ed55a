"""Reads function declarations out of the vendor's preprocessed headers."""

import re
from dataclasses import dataclass

_DECLARATION = re.compile(
    r"\b(cudaError_t|CUresult|cu\w+Status_t|cufftResult|ncclResult_t|nvmlReturn_t|size_t|const char ?\*)"
    r" ?((?:cu|nccl|nvml)\w+) ?\(([^;{}]*)\) ?;"
)
_ATTRIBUTE = re.compile(r'__attribute__ ?\(\((?:[^()"]|\((?:[^()"]|"[^"]*")*\))*\)\)')
_PARAMETER = re.compile(r"(.*?)(\w+) ?(\[\w*\])?")


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str

    @property
    def is_pointer(self) -> bool:
        return "*" in self.type


@dataclass(frozen=True)
class Declaration:
    returns: str
    name: str
    text: str

    @property
    def parameters(self) -> list[Parameter]:
        found = []
        for part in self.text.split(","):
            if part.strip() not in ("", "void"):
                match = _PARAMETER.fullmatch(part.strip())
                if match is None:
                    raise ValueError(f"cannot read the parameter {part!r} of {self.name}")
                found.append(Parameter(match[1].strip() + (" *" if match[3] else ""), match[2]))
        return found

    @property
    def prototype(self) -> str:
        return f"{self.returns} {self.name}({self.text})"


def declarations(preprocessed: str) -> dict[str, Declaration]:
    flat = " ".join(_ATTRIBUTE.sub(" ", preprocessed).split())
    return {match[2]: Declaration(match[1], match[2], match[3]) for match in _DECLARATION.finditer(flat)}
