"""Loads, stores and the wait counts.

A load's destination, in registers or in LDS, is poisoned when the load is issued and gets its value
only when a wait demands it. So code that needs it either to be early or to be late goes wrong.
A store takes effect at once, and is counted like a load.
"""

import re

import numpy as np

from ..listing import Unsupported
from .operands import registers, scalar_source, signed, vector_source
from .wave import LANES, M0, POISON

_SIZES = {
    "ubyte": 1, "sbyte": 1, "byte": 1, "u8": 1, "i8": 1, "b8": 1,
    "ushort": 2, "sshort": 2, "short": 2, "u16": 2, "i16": 2, "b16": 2,
    "dword": 4, "b32": 4, "dwordx2": 8, "b64": 8, "dwordx3": 12, "b96": 12,
    "dwordx4": 16, "b128": 16, "dwordx8": 32, "dwordx16": 64,
}  # fmt: skip
_SIGNED = "sbyte", "i8", "sshort", "i16"
_SIZE = f"({'|'.join(_SIZES)})"
_SPACE = "(global|buffer|scratch)"
_CACHE_POLICIES = "sc0", "sc1", "nt"


def _nothing():
    pass


def _decode_wait(instruction):
    counts = {name: int(count) for name, count in re.findall(r"(\w+)\((\d+)\)", instruction.text)}
    if not counts:
        raise Unsupported("operand")

    def deliver(requests, allowed):
        while len(requests) > allowed:
            requests.popleft()()

    def run(wave):
        if "vmcnt" in counts:
            deliver(wave.vector_requests, counts["vmcnt"])
        if "lgkmcnt" in counts:
            deliver(wave.lds_requests, counts["lgkmcnt"])
            if counts["lgkmcnt"] == 0:  # scalar loads return in any order
                deliver(wave.scalar_requests, 0)

    return run


def _to_registers(wave, span, data, extend=False):
    """Poisons registers, and returns the function that delivers (lanes, bytes) of data to them."""
    if (size := data.shape[1]) < 4:
        data = data.view(f"{'i' if extend else 'u'}{size}").astype(np.uint32)
    target, words = wave.vgprs[span], data.view(np.uint32).T
    active = wave.all_active or wave.active
    np.copyto(target, POISON, where=active)
    return lambda: np.copyto(target, words, where=active)


def _to_lds(wave, offset, data):
    """Poisons LDS from the address in m0, and returns the function that puts the data there."""
    data, active = data[wave.active], LANES[wave.active]
    addresses = wave.sgprs[M0] + offset + active * data.shape[1]
    wave.lds.write(addresses, np.full_like(data, 0xFF))
    return lambda: wave.lds.write(addresses, data)


def _gather(memory, addresses, lanes, size):
    """(64, size) bytes, which are zero outside `lanes`."""
    if lanes.all():
        return memory.read(addresses, size)
    data = np.zeros((64, size), np.uint8)
    data[lanes] = memory.read(addresses[lanes], size)
    return data


def _bytes_in(wave, span, size, upper_half):
    return wave.vgprs[span].T.copy().view(np.uint8)[:, 2 * upper_half :][:, :size]


def _decode_scalar_load(instruction, size):
    instruction.allow("offset")
    target, base, offset = instruction.operands
    span, base, offset = registers(target).span, scalar_source(base), scalar_source(offset)
    fixed, size = instruction.modifiers.get("offset", 0), _SIZES[size]

    def run(wave):
        address = np.array([signed(base(wave) + signed(offset(wave)) + fixed, 64)])
        words = wave.memory.read(address, size).view(np.uint32)[0].tolist()
        wave.sgprs[span] = [POISON] * len(words)
        wave.scalar_requests.append(lambda: wave.sgprs.__setitem__(span, words))

    return run


def _addressing(space, texts, offset):
    """A function that gives the memory, each lane's address, and the lanes that access it."""
    lane_text, scalar_text = texts[0], texts[-1]
    wide = space == "global" and scalar_text == "off"
    per_lane = vector_source("0" if lane_text == "off" else lane_text, "i64" if wide else "u32")
    uniform = scalar_source("0" if scalar_text == "off" else scalar_text)

    def plain(wave):
        addresses = per_lane(wave).astype(np.int64) + signed(uniform(wave) + offset, 64)
        if space == "global":
            return wave.memory, addresses, wave.active
        scratch, bytes_per_lane = wave.scratch
        return scratch, addresses + LANES * bytes_per_lane, wave.active

    def buffer(wave):
        """A lane beyond the descriptor's size reads zeros and writes nothing."""
        descriptor = registers(texts[1]).first
        offsets = (per_lane(wave) + np.uint32(offset)).astype(np.int64) + uniform(wave)
        inside = offsets < wave.sgprs[descriptor + 2]
        return wave.memory, offsets + wave.pair(descriptor) % 2**48, wave.active & inside

    return buffer if space == "buffer" else plain


def _decode_vector_access(instruction, space, verb, size_name, upper_half=None):
    instruction.allow("offset", "offen", "lds", *_CACHE_POLICIES)
    texts, size = list(instruction.operands), _SIZES[size_name]
    offset = instruction.modifiers.get("offset", 0)
    direct = verb == "load_lds" or "lds" in instruction.modifiers
    if direct and size not in (4, 16):
        raise Unsupported("size of a load to LDS")
    if not direct:
        span = registers(texts.pop(verb == "store" and space != "buffer")).span
    locate = _addressing(space, texts, offset)

    def load(wave):
        data = _gather(*locate(wave), size)
        if direct:
            wave.vector_requests.append(_to_lds(wave, offset, data))
        else:
            wave.vector_requests.append(_to_registers(wave, span, data, size_name in _SIGNED))

    def store(wave):
        memory, addresses, lanes = locate(wave)
        memory.write(addresses[lanes], _bytes_in(wave, span, size, bool(upper_half))[lanes])
        wave.vector_requests.append(_nothing)

    return store if verb == "store" else load


def _lds_addresses(text, offset):
    read = vector_source(text, "u32")
    return lambda wave: (read(wave) + np.uint32(offset)).astype(np.int64)


def _decode_lds_access(instruction, verb, paired, size_name, upper_half=None):
    instruction.allow("offset", "offset0", "offset1")
    texts, modifiers, size = instruction.operands, instruction.modifiers, _SIZES[size_name]
    offsets = [modifiers.get("offset", 0)]
    if paired:
        unit = size * (64 if paired == "2st64" else 1)
        offsets = [unit * modifiers.get(name, 0) for name in ("offset0", "offset1")]
    places = [_lds_addresses(texts[verb == "read"], offset) for offset in offsets]
    spans = [registers(text).span for text in (texts[:1] if verb == "read" else texts[1:])]

    def read(wave):
        data = np.hstack([_gather(wave.lds, place(wave), wave.active, size) for place in places])
        wave.lds_requests.append(_to_registers(wave, spans[0], data, size_name in _SIGNED))

    def write(wave):
        for place, span in zip(places, spans, strict=True):
            data = _bytes_in(wave, span, size, bool(upper_half))
            wave.lds.write(place(wave)[wave.active], data[wave.active])
        wave.lds_requests.append(_nothing)

    return read if verb == "read" else write


def _decode_transposing_read(instruction, bits):
    """Each 16 lanes read a matrix of 16 columns, 8 bytes a lane, and each lane gets a column."""
    instruction.allow("offset")
    target, address = instruction.operands
    span, element = registers(target).span, f"u{int(bits) // 8}"
    place = _lds_addresses(address, instruction.modifiers.get("offset", 0))

    def run(wave):
        wave.require_all_active()
        matrices = wave.lds.read(place(wave), 8).view(element).reshape(4, -1, 16)
        data = matrices.transpose(0, 2, 1).copy().view(np.uint8).reshape(64, 8)
        wave.lds_requests.append(_to_registers(wave, span, data))

    return run


def _swizzle_origins(pattern):
    mode, *values = re.fullmatch(r"swizzle\((.*)\)", pattern)[1].split(",")
    if mode == "SWAP":
        return LANES ^ int(values[0])
    if mode == "REVERSE":
        return LANES ^ int(values[0]) - 1
    if mode == "BROADCAST":
        return LANES - LANES % int(values[0]) + int(values[1])
    raise Unsupported(f"swizzle {mode}")


def _decode_lane_exchange(instruction, name):
    """These pass through the LDS unit, so they are waited for, but they touch none of its bytes."""
    instruction.allow("offset")
    texts, offset = instruction.operands, instruction.modifiers.get("offset", 0)
    span, source = registers(texts[0]).span, registers(texts[-1]).first
    fixed = _swizzle_origins(offset) if name == "swizzle" else None
    place = _lds_addresses(texts[1], offset) if fixed is None else None

    def run(wave):
        origins = place(wave) // 4 % 64 if place else fixed
        data = (wave.vgprs[source] * wave.active)[origins].view(np.uint8).reshape(64, 4)
        wave.lds_requests.append(_to_registers(wave, span, data))

    return run


DECODERS = {
    re.compile("s_waitcnt"): _decode_wait,
    re.compile(f"s_load_{_SIZE}"): _decode_scalar_load,
    re.compile(f"{_SPACE}_(load|load_lds)_{_SIZE}"): _decode_vector_access,
    re.compile(f"{_SPACE}_(store)_{_SIZE}(_d16_hi)?"): _decode_vector_access,
    re.compile(f"ds_(read)(2|2st64)?_{_SIZE}"): _decode_lds_access,
    re.compile(f"ds_(write)(2|2st64)?_{_SIZE}(_d16_hi)?"): _decode_lds_access,
    re.compile("ds_read_b64_tr_b(8|16)"): _decode_transposing_read,
    re.compile("ds_(swizzle|bpermute)_b32"): _decode_lane_exchange,
}
