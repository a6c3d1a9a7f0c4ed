"""What Triton cannot be told about this kernel, as a pass between it and ptxas."""

import collections
import itertools
import re

TRITONS_WITH_PASS = ((3, 6),)  # where it has run on a GPU

_REGISTER = re.compile(r"%(?:rd|rs|r|p)\d+\b")
_DECLARATION = re.compile(r"(%(?:rd|rs|r|p))<\d+>")
_FIRST_OPERAND = re.compile(r"(?<![\w.%@])[a-z][\w.:]*[ \t]+(\{[^}]*\}|%[\w|%]+)")
_CHEAP = re.compile(
    r"^\t(?:ld\.param|mov|and|or|xor|not|sh[lr]|bfe|add|sub|mul|mad|setp|selp|cvt|neg|max|min)"
    r"\.[\w.]+ \t(?P<target>%\w+), (?P<sources>.*);\n",
    re.M,
)
_STATEMENT = re.compile(r"\t// begin inline asm.*?// end inline asm\n|[^\n]*\n?", re.DOTALL)
_HALF = re.compile(r"(%r\d+), thread, 0, 31, -1; // half")
_FIRST_COPY = 100_000  # the number of the first new register


def _replace(ptx: str, pattern: str, replacement: str, count: int = 0) -> str:
    ptx, found = re.subn(pattern, replacement, ptx, count=count, flags=re.DOTALL)
    if not found:
        raise RuntimeError(f"this Triton's PTX has no {pattern!r}; backend='portable' needs none")
    return ptx


def _share_consumer_code(ptx: str) -> str:
    """Send the last warpgroup into the code of the one before it, with a barrier of its own.

    Triton would give each a copy, and two overflow the instruction cache.
    """
    roles = r"(st\.shared\.v2\.b32 \t\[global_smem\+\d+\])"  # a byte for each warp
    ptx = _replace(ptx, roles + rf", \{{0, {0x01010101}\}}", r"\1, {0, 0}")
    barrier, marked = r"bar\.sync \t2, 128;", r"(?=(?:(?!bar\.sync|asm).)*asm\n[^\n]*// wanted)"
    ptx = _replace(ptx, barrier + marked, "bar.sync \town_barrier, 128;")
    ptx = _replace(ptx, barrier, "")
    # A branch that is marked uniform lets the products' descriptors stay in uniform registers.
    return _replace(
        ptx,
        r"(shfl\.sync\.idx\.b32 \t(%r\d+),[^\n]*\n)(.*?@%p\d+ bra)",
        r"\1\t.reg .b32 own_barrier;\n\tshr.u32 own_barrier, \2, 2;\n"
        r"\tadd.u32 own_barrier, own_barrier, 1;\n\3.uni",
        count=1,
    )


def _fix_shared_base(ptx: str) -> str:
    """Shared memory begins after the 1 KiB that CUDA reserves. Known, it folds into descriptors."""
    ptx = _replace(ptx, r"(mov\.b32 \t%r\d+), global_smem;", r"\1, 1024;")
    declaration = r"\g<0>\n\t.reg .b32 shared_base;\n\tmov.b32 shared_base, 1024;"
    return _replace(ptx.replace("[global_smem", "[shared_base"), r"// %bb\.0:", declaration)


def _find_constants(ptx: str) -> dict[str, str]:
    """The registers that follow cheaply from the thread's number, its half and the arguments."""
    writes = collections.Counter(_REGISTER.findall(" ".join(_FIRST_OPERAND.findall(ptx))))
    candidates = [found for found in _CHEAP.finditer(ptx) if writes[found["target"]] == 1]
    constants: dict[str, str] = {}
    halves = _HALF.findall(ptx)
    known = -1
    while known < len(constants):
        known = len(constants)
        for found in candidates:
            if all(
                name in constants or name in halves for name in _REGISTER.findall(found["sources"])
            ):
                constants[found["target"]] = found[0]
    return constants


def _recompute_constants(ptx: str) -> str:
    """In each block that uses them. LLVM hoists them to the start, from where they would spill.

    Beside this much shared memory, L1 is too small to hold spills.
    """
    constants, numbers = _find_constants(ptx), itertools.count(_FIRST_COPY)
    copies: dict[str, str] = {}
    lines: list[str] = []

    def copy_of(register: re.Match[str]) -> str:
        name = register[0]
        if name in constants and name not in copies:
            copies[name] = name.rstrip("0123456789") + str(next(numbers))
            lines.append(_REGISTER.sub(copy_of, constants[name]))
        return copies.get(name, name)

    definitions = set(constants.values())
    for statement in _STATEMENT.findall(ptx):
        if statement.startswith(("$L__BB", "// %bb")):
            copies.clear()
        if statement not in definitions:
            lines.append(_REGISTER.sub(copy_of, statement))
    return _DECLARATION.sub(rf"\1<{next(numbers)}>", "".join(lines))


def finish_ptx(ptx: str) -> str:
    if ".entry compute_bound_kernel" not in ptx:
        return ptx
    return _recompute_constants(_fix_shared_base(_share_consumer_code(ptx)))
