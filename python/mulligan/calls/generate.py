"""Makes the shim's wrappers and the proxy's dispatch from the call table, at build time."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mulligan.calls import generate_math, generate_refusals
from mulligan.calls.headers import Declaration, Parameter
from mulligan.calls.kinds import Query, Queued, Record, Table, is_layer, math_functions

_SHORT = {"u64": "uint64_t", "u32": "uint32_t", "i32": "int32_t"}
_WIDE = ("size_t", "long long int", "long long", "int64_t", "CUdeviceptr")
_STREAMS = ("cudaStream_t", "CUstream")
_OPAQUE = re.compile(
    r"cuda(Stream|Event|Graph|GraphExec|HostFn)_t|CU(stream|module|function)|ncclComm_t"
    r"|cublas\w*(Handle|Desc|Layout|Preference)_t"
)
_DOMAINS = {"cudaError_t": "RUNTIME", "CUresult": "DRIVER", "cublasStatus_t": "BLAS", "ncclResult_t": "NCCL"}
# The start of its soname, which ends in the number of the job's own version.
_LIBRARIES = {
    "cublasLt": "libcublasLt.so.",
    "cublas": "libcublas.so.",
    "cuda": "libcudart.so.",
    "cu": "libcuda.so.",
    "nccl": "libnccl.so.",
}
# The fields of a generated record that the proxy or the decoder looks something up by.
_INDICES = {
    "mg_blas blas": "a->blas.handle < MG_MAX_BLAS_HANDLES",
    "uint32_t comm": "a->comm < MG_MAX_COMMS",
    "int32_t peer": "a->peer >= 0",
    "mg_reduction op": "a->op.op >= -1 && a->op.op < ncclNumOps",
}
_DEVICES = ("dev", "device", "peerDevice", "dstDevice", "srcDevice")  # parameters that are device numbers
_EXPORT = '__attribute__((visibility("default")))'
_NEVER_IN_A_GRAPH = ("upload", "download", "fence", "graph_launch")


@dataclass(frozen=True)
class _Argument:
    """How one parameter crosses the log."""

    field: str  # its declaration in the record, if it has one
    pack: str  # shim: a statement that fills `a`
    unpack: str  # proxy: an expression


def _argument(call: Queued, parameter: Parameter) -> _Argument:
    kind, name = parameter.type.removeprefix("const "), parameter.name
    if kind in _STREAMS:
        return _Argument("", f"CHECK(find_stream({name}, &on));", "on")
    if kind == "cublasHandle_t":
        return _Argument("mg_blas blas", f"CHECK(pack_blas({name}, &a.blas, &on));", "handle")
    if kind == "ncclComm_t":
        return _Argument("uint32_t comm", f"CHECK(find_comm({name}, &a.comm));", "comm")
    if kind == "ncclRedOp_t":
        return _Argument("mg_reduction op", f"CHECK(pack_reduction({name}, &a.op));", "op")
    if call.scalar and name in ("alpha", "beta"):
        pack = f"CHECK(pack_scalar({name}, {call.scalar}, a.blas.pointer_mode, &a.{name}));"
        return _Argument(f"mg_scalar {name}", pack, f"unpack_scalar(&a->{name}, &(scalar_space){{0}})")
    if call.result and name == "result":
        return _Argument(
            "uint64_t result", "CHECK(pack_result(result, &a.blas, &a.result));", "(void *)a->result"
        )
    if call.host_info and name == "info":
        return _Argument("", "if (info) *info = 0;", "&(int){0}")
    if parameter.is_pointer:
        return _Argument(f"uint64_t {name}", f"a.{name} = (uint64_t){name};", f"(void *)a->{name}")
    width = "int64_t" if kind in _WIDE else "int32_t"
    return _Argument(f"{width} {name}", f"a.{name} = ({width}){name};", f"({kind})a->{name}")


def _for_vendor(parameter: Parameter, value: str, translate: str) -> str:
    """The proxy counts devices as the script does, and its driver may count them otherwise."""
    is_device = parameter.name in _DEVICES and parameter.type in ("int", "CUdevice")
    return f"{translate}({value})" if is_device else value


def _switch(function: str, cases: Iterable[str], default: str) -> str:
    """A C function that chooses by a record's operation."""
    lines = [f"bool {function} {{", "    switch (record->op) {", *cases]
    return "\n".join([*lines, f"    default: return {default};", "    }", "}"])


def _strings(name: str, texts: Iterable[str]) -> str:
    return f"const char *const {name}[] = {{" + ", ".join(f'"{text}"' for text in texts) + "};"


def _case(call: Queued | Query, statements: Iterable[str]) -> str:
    """They have the record as `a`."""
    head = f"    case MG_OP_{call.name}: {{", f"const mg_{call.name} *a = (const void *)record;"
    return "\n        ".join([*head, *statements]) + "\n    }"


def _shape(entry: Queued | Query | Record) -> str:
    handler = entry.handler if isinstance(entry, Record) else "query" if isinstance(entry, Query) else "c"
    if handler == "query":
        places = "MG_IN_MAILBOX"
    elif entry.name.startswith("nccl"):
        places = "MG_IN_GROUP"
    elif handler == "c" and entry.name not in _NEVER_IN_A_GRAPH:
        places = "MG_IN_LOG | MG_IN_GRAPH"
    else:
        places = "MG_IN_LOG"
    size = f"ROUND_UP(sizeof(mg_{entry.name}), 8)"
    has_pointer_arrays = "Batched" in entry.name and "Strided" not in entry.name  # as cuBLAS names them
    traits = handler == "c", handler == "python", has_pointer_arrays, is_layer(entry.name)
    return f"    {{{size}, {places}, {', '.join(f'{each:d}' for each in traits)}}},"


class Generator:
    def __init__(self, table: Table, declared: Mapping[str, Declaration]) -> None:
        self._table, self._declared = table, declared
        called = table.generated + table.shim_and_proxy + table.proxy_only
        named = (*called, *table.host_only, *table.probes, *math_functions(table.math))
        unknown = [name for name in named if name not in declared]
        if unknown:
            raise ValueError(f"not in the vendor's headers: {', '.join(unknown)}")
        self._called = [declared[name] for name in called]

    def files(self) -> dict[str, str]:
        return {
            "calls.h": self._calls_header(),
            "bindings.h": self._bindings_header(),
            "vendor_table.h": self._vendor_header(),
            "shim_calls.c": self._shim_calls(),
            "shim_math.c": generate_math.shim(self._table.math, self._declared),
            "proxy_math.c": generate_math.proxy(self._table.math, self._declared),
            "shim_refusals.c": self._shim_refusals(),
            "proxy_calls.c": self._proxy_calls(),
        }

    def _arguments(self, call: Queued) -> list[_Argument]:
        return [_argument(call, parameter) for parameter in self._declared[call.name].parameters]

    def _fields(self, entry: Queued | Query | Record) -> list[str]:
        if isinstance(entry, Record):
            fields = [field.strip() for field in entry.fields.split(",") if field]
            return [re.sub(r"^\w+", lambda kind: _SHORT.get(kind[0], kind[0]), field) for field in fields]
        if isinstance(entry, Query):
            parameters = self._declared[entry.name].parameters
            return [f"int64_t {parameter.name}" for parameter in parameters if not parameter.is_pointer]
        return [argument.field for argument in self._arguments(entry) if argument.field] + ["uint64_t bytes"]

    def _calls_header(self) -> str:
        lines = ["#pragma once", '#include "channel.h"', "typedef enum {"]
        lines += [f"    MG_OP_{entry.name}," for entry in self._table.operations]
        functions = "".join(f"MG_FN_{name}, " for name in math_functions(self._table.math))
        lines += ["    MG_OP_COUNT", "} mg_op;", f"enum {{ MG_FN_NONE, {functions}MG_FN_COUNT }};"]
        for entry in self._table.operations:
            body = " ".join(f"{field};" for field in self._fields(entry))
            lines.append(f"typedef struct {{ mg_record record; {body} }} mg_{entry.name};")
        return "\n".join(lines) + "\n"

    def _vendor_header(self) -> str:
        members = "".join(f"    __typeof__(&{call.name}) {call.name};\n" for call in self._called)
        return f'#pragma once\n#include "vendor.h"\nextern struct vendor {{\n{members}}} vendor;\n'

    def _binding(self, call: Declaration) -> str:
        """A vendor function as Python sees it: every pointer and handle is untyped."""

        def plain(parameter: Parameter) -> str:
            kind = parameter.type.removeprefix("const ")
            if parameter.is_pointer or _OPAQUE.fullmatch(kind):
                return "void *"
            return kind + " " if kind == "ncclUniqueId" else "int64_t "

        parameters = ", ".join(plain(parameter) + parameter.name for parameter in call.parameters)
        returns = "const char *" if "char" in call.returns else "int "
        return f"{returns}mg_call_{call.name}({parameters or 'void'})"

    def _bindings_header(self) -> str:
        return "#pragma once\n" + "".join(self._binding(call) + ";\n" for call in self._called)

    def _shim_calls(self) -> str:
        parts = ['#include "shim/shim.h"', '#include "math_libraries.h"']
        parts += [self._shim_queued(call) for call in self._table.queued]
        parts += [self._shim_query(call) for call in self._table.queries]
        titles = (each.title if isinstance(each, Record) else each.name for each in self._table.operations)
        parts += [
            _strings("call_names", titles),
            _strings("math_names", ["", *math_functions(self._table.math)]),
        ]
        # A wrapper that nobody wrote must fail the build, not fall through to the vendor's library.
        local = [name for name in self._table.hand_written if name in self._declared]
        parts.append("const void *const local_calls[] = {" + ", ".join(f"(void *){n}" for n in local) + "};")
        return "\n".join(parts) + "\n"

    def _shim_queued(self, call: Queued) -> str:
        declaration = self._declared[call.name]
        domain = _DOMAINS[declaration.returns]
        lines = [f"EXPORT {declaration.prototype} {{", f"    const domain_t domain = {domain};"]
        lines += [f"    mg_{call.name} a;", "    memset(&a, 0, sizeof a);", "    uint32_t on = 0;"]
        lines += [f"    {argument.pack}" for argument in self._arguments(call)]
        lines.append(f"    a.bytes = {call.bytes};")
        if domain == "NCCL":
            peer = next((p.name for p in declaration.parameters if p.name in ("peer", "root")), "0")
            lines.append(f"    CHECK(check_nccl_call(a.comm, {peer}, datatype));")
        log = "log_nccl" if domain == "NCCL" else "log_work"
        lines.append(f"    CHECK({log}(MG_OP_{call.name}, on, &a.record, sizeof a));")
        if domain != "NCCL":
            lines.append("    CHECK(end_launch(on));")
        if call.result:
            lines.append(f"    CHECK(fetch_result(result, a.result, {call.result}, on));")
        return "\n".join([*lines, "    return 0;", "}"])

    def _reply(self, call: Query) -> str:
        results = [p for p in self._declared[call.name].parameters if p.is_pointer]
        return "struct { " + " ".join(f"{p.type.removesuffix('*').strip()} {p.name};" for p in results) + " }"

    def _shim_query(self, call: Query) -> str:
        declaration = self._declared[call.name]
        parameters, domain = declaration.parameters, _DOMAINS[declaration.returns]
        ask = "ask_once" if call.cached else "ask"
        device = "use_device()" if call.context else "0"
        lines = [
            f"EXPORT {declaration.prototype} {{",
            f"const domain_t domain = {domain};",
            f"mg_{call.name} a = {{0}};",
            *(f"a.{p.name} = {p.name};" for p in parameters if not p.is_pointer),
            f"{self._reply(call)} reply;",
            f"CHECK({ask}(MG_OP_{call.name}, {device}, &a.record, sizeof a, &reply, sizeof reply));",
            *(f"if ({p.name}) *{p.name} = reply.{p.name};" for p in parameters if p.is_pointer),
        ]
        return "\n    ".join(lines) + "\n    return 0;\n}"

    def _shim_refusals(self) -> str:
        table, lines = self._table, [generate_refusals.PREAMBLE]
        known = {*table.generated, *table.hand_written, *table.host_only, *math_functions(table.math)}
        for name in (*self._declared, *table.undeclared):
            if name not in known:
                lines.append(generate_refusals.wrapper(name, self._declared.get(name), table))
        return "\n".join(lines) + "\n"

    def _proxy_calls(self) -> str:
        parts = ['#include "dispatch/internal.h"', '#include "bindings.h"', "struct vendor vendor;"]
        parts.append("const vendor_symbol vendor_symbols[] = {")
        for call in self._called:
            library = next(soname for prefix, soname in _LIBRARIES.items() if call.name.startswith(prefix))
            parts.append(f'    {{"{library}", "{call.name}", (void **)&vendor.{call.name}}},')
        parts.append("    {0}};")
        for call in self._called:
            names = ", ".join(_for_vendor(each, each.name, "mg_ordinal") for each in call.parameters)
            parts.append(f"{self._binding(call)} {{ return NEED({call.name})({names}); }}")
        queued, queries = self._table.queued, self._table.queries
        record, unknown = "const mg_record *record", "unknown_record()"
        parts += [
            _switch(f"execute_generated({record}, cudaStream_t on)", map(self._execute, queued), unknown),
            _switch(f"serve_generated({record})", map(self._serve, queries), unknown),
            _switch(f"has_sound_indices({record})", map(self._check_indices, queued), "true"),
        ]
        parts += ["const record_shape record_shapes[] = {", *map(_shape, self._table.operations), "};"]
        return "\n".join(parts) + "\n"

    def _check_indices(self, call: Queued) -> str:
        checks = [_INDICES[each.field] for each in self._arguments(call) if each.field in _INDICES]
        return _case(call, [f"return {' && '.join(checks)};"]) if checks else ""

    def _execute(self, call: Queued) -> str:
        declaration = self._declared[call.name]
        domain = _DOMAINS[declaration.returns]
        arguments = [argument.unpack for argument in self._arguments(call)]
        lines = []
        if "handle" in arguments:
            lines += ["cublasHandle_t handle;", "if (!blas_handle(&a->blas, on, &handle)) return false;"]
        if "comm" in arguments:
            peer = "a->peer" if call.balance else "0"
            lines.append(f"ncclComm_t comm = count_nccl_call(a->comm, {call.balance}, {peer});")
        if "op" in arguments:
            lines += ["ncclRedOp_t op;", "if (!reduction(&a->op, a->datatype, comm, &op)) return false;"]
        return _case(call, [*lines, f"return CALL({domain}, {call.name}, {', '.join(arguments)});"])

    def _serve(self, call: Query) -> str:
        declaration = self._declared[call.name]
        arguments = [
            f"&reply->{p.name}" if p.is_pointer else _for_vendor(p, f"a->{p.name}", "answering_ordinal")
            for p in declaration.parameters
        ]
        lines = ["(void)a;", f"{self._reply(call)} *reply = (void *)state.channel->reply;"]
        if call.context:
            lines.append("if (!mg_use_device(record->device)) return false;")
        lines.append(f"return CALL({_DOMAINS[declaration.returns]}, {call.name}, {', '.join(arguments)});")
        return _case(call, lines)
