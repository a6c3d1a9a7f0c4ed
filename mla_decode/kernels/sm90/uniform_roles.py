"""A pass over the PTX that tells ptxas that a warp's threads all take the same role.

With several consumers it does not see that by itself. It then computes every product's descriptor
in each thread, and not once for the warp. Results are the same without the pass.
"""

import re

TRITONS_WITH_UNIFORM_ROLES = ((3, 6),)  # where it has run on a GPU

_FIRST_BRANCH = re.compile(r"(@%p\d+ bra)(\s)")


def mark_roles_uniform(ptx: str) -> str:
    """The kernel's first branch sends each warp to its role."""
    if ".entry compute_bound_kernel" not in ptx:
        return ptx
    branch = _FIRST_BRANCH.search(ptx)
    if branch is None or "shfl.sync.idx" not in ptx[: branch.start()]:
        raise RuntimeError("this Triton's kernel does not begin with a branch on the warp's number")
    return _FIRST_BRANCH.sub(r"\1.uni\2", ptx, count=1)
