"""A pass over the PTX of a kernel with several roles. Results are the same without it.

It tells ptxas that a warp's threads all take the same role, or each thread would compute every
product's descriptor. And it undoes LLVM's hoisting of all roles' addresses to the kernel's start,
from where they would be spilled. Beside this much shared memory, L1 is too small to hold spills.
"""

import re

TRITONS_WITH_ROLE_PASS = ((3, 6),)  # where it has run on a GPU

_KERNEL = re.compile(
    r"(?P<entry>.*?\$L__func_begin0:(?P<first>.*?))(?P<branch>@%p\d+ bra)(?P<between>\s.*?)"
    r"(?P<hoisted>\n\$L__BB0_1:.*?)\n\$L__BB0_\d+:.*?\.branchtargets(?P<roles>.*?);",
    re.DOTALL,
)
_PURE = re.compile(
    r"^\t(?:ld\.param|mov|and|or|xor|sh[lr]|bfe|add|sub|mul|mad|setp|selp|cvt|neg|max|min)\..*;$",
    re.M,
)


def separate_roles(ptx: str) -> str:
    if ".entry compute_bound_kernel" not in ptx:
        return ptx
    if (found := _KERNEL.match(ptx)) is None or "shfl.sync.idx" not in found["first"]:
        raise RuntimeError("this Triton's kernel does not begin with a branch on the warp's role")
    # Every register is written once, so repeating such instructions changes no value.
    again = "\n".join(_PURE.findall(found["first"] + found["hoisted"]))
    ptx = ptx[: found.end("branch")] + ".uni" + ptx[found.end("branch") :]
    for label in re.findall(r"\$L__BB0_\d+", found["roles"]):
        ptx = ptx.replace(f"\n{label}:", f"\n{label}:\n{again}\n", 1)
    return ptx
