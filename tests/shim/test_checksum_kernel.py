"""The checksum kernel's PTX, run by a small interpreter. The simulator computes the sums in its own way."""

import operator
import random
import re
import struct
from pathlib import Path

import pytest

import mulligan.proxy
from mulligan.proxy.checksums import host_checksum

_TABLE, _SUMS, _NAN, _DATA = 0, 64, 80, 96
_THREADS = 32
_OPERATIONS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")}
_OPERATIONS |= {"mad": lambda a, b, c: a * b + c, "and": operator.and_, "shr": operator.rshift}
_OPERATIONS |= {"min": min, "max": max, "mov": int, "cvt": int, "cvta": int, "ld": int}


def _parse():
    text = re.sub("//.*", "", Path(mulligan.proxy.__file__).with_name("device_kernels.ptx").read_text())
    body = text.partition("mulligan_checksum")[2].partition("{")[2].partition("\n}")[0]
    program, labels = [], {}
    for statement in body.split(";"):
        label, _, statement = statement.rpartition(":")
        labels[label.strip()] = len(program)
        if (words := re.findall(r"[^\s,{}\[\]]+", statement)) and words[0] != ".reg":
            guard = words.pop(0) if words[0][0] == "@" else None
            program.append((guard, words[0].split("."), words[1:]))
    return program, labels


def _thread(program, labels, memory, readable, registers):
    """Yields at each shuffle, and is sent the other lane's value."""

    def value(word):
        return sum(
            registers.get(each, 0xBAD) if not each[0].isdigit() else int(each, 0) for each in word.split("+")
        )

    at = 0
    while True:
        guard, (name, *kinds), operands = program[at]
        at += 1
        if guard and registers[guard.lstrip("@!")] == ("!" in guard):
            continue
        size = 8 if "wide" in kinds or any("64" in kind for kind in kinds[: 1 if name == "cvt" else 3]) else 4
        if name == "ret":
            return
        if name == "bra":
            at = labels[operands[0]]
        elif name == "setp":
            registers[operands[0]] = getattr(operator, kinds[0])(*map(value, operands[1:]))
        elif name == "ld" and kinds[0] == "global":
            targets, address = operands[:-1], value(operands[-1])
            end = address + size * len(targets)
            assert address % (end - address) == 0 and any(a <= address and end <= b for a, b in readable)
            words = struct.unpack_from("IQ"[size == 8] * len(targets), memory, address)
            registers.update(zip(targets, words, strict=True))
        elif name in ("st", "red"):
            address, word = map(value, operands)
            word += int.from_bytes(memory[address : address + size], "little") if name == "red" else 0
            memory[address : address + size] = (word % 256**size).to_bytes(size, "little")
        elif name == "shfl":
            registers[operands[0]] = yield value(operands[1]), value(operands[2])
        elif name == "mov" and len(operands) == 3 and operands[0] == "%low":
            registers[operands[1]], registers[operands[0]] = divmod(value(operands[2]), 2**32)
        elif name == "mov" and len(operands) == 3:
            registers[operands[0]] = value(operands[1]) + 2**32 * value(operands[2])
        else:
            registers[operands[0]] = _OPERATIONS[name](*map(value, operands[1:])) % 256**size


def _launch(memory, readable, pieces, rows):
    program, labels = _parse()
    constants = {"pieces": _TABLE, "sums": _SUMS, "nan": _NAN, "%ntid.x": _THREADS, "%nctaid.y": rows}
    for x in range(pieces):
        for y in range(rows):
            places = ({"%ctaid.x": x, "%ctaid.y": y, "%tid.x": lane} for lane in range(_THREADS))
            warp = [_thread(program, labels, memory, readable, constants | place) for place in places]
            offers = [next(thread) for thread in warp]
            while offers[0]:
                received = [offers[lane ^ distance][0] for lane, (_, distance) in enumerate(offers)]
                offers = list(map(_resume, warp, received))


def _resume(thread, word):
    try:
        return thread.send(word)
    except StopIteration:
        return None


@pytest.mark.parametrize(
    ("offset", "words", "rows", "nan_at"),
    [
        *((0, 0, 1, None), (4, 2, 1, 1), (8, 9, 2, 8), (12, 700, 1, None), (0, 1031, 2, 1027)),
        *((4, 1800, 2, 3 + 4 * 64 * vector + vector) for vector in range(4)),
    ],
)
def test_it_gives_the_hosts_sum_and_reads_nothing_else(offset, words, rows, nan_at):
    generator = random.Random(words)
    floats = [generator.uniform(-9, 9) if at != nan_at else -float("nan") for at in range(words)]
    data, start, first = struct.pack(f"{words}f", *floats), _DATA + offset, words * 2 // 3
    memory = bytearray(start) + data
    pieces = start, 4 * first, 0, 1, start + 4 * first, 4 * (words - first), first, 1
    struct.pack_into("8Q", memory, _TABLE, *pieces)
    _launch(memory, [(_TABLE, _SUMS), (start, len(memory))], 2, rows)
    assert struct.unpack_from("2QI", memory, _SUMS) == (0, host_checksum(data), nan_at is not None)
