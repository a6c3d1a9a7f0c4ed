"""What test_offline.py runs in its child processes."""

import math
import re

import torch
import triton

from devtools.offline import (
    compile_for,
    compile_problem,
    example_cache,
    example_problem,
    on_target,
)
from mla_decode.api.writing import check_write
from mla_decode.formats.catalog import cache_parts, format_named
from mla_decode.kernels.cache_write.kernel import write_binary
from tests.support.cases import scatter_operands


def kernels_seen_by_a_hook(arch):
    """Triton gives a hook the compile-time arguments as JSON, which ours must survive."""
    names, runtime = [], triton.knobs.runtime
    with runtime.scope():
        runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name.rpartition(".")[2])
        compile_problem(example_problem(arch, "bf16", heads=3, backend="portable"))
    return names


def _alignment(tensor):
    strides = [
        tensor.itemsize * s
        for s, n in zip(tensor.stride()[:-1], tensor.shape, strict=False)
        if n > 1
    ]
    return math.gcd(16, tensor.data_ptr(), *strides)


def overreaching_loads(arch, seed):
    """Accesses to q, the cache or out that are wider than the operand's alignment.

    The PTX gives each access its line of source, which tells whose it is.
    """
    case = scatter_operands(seed)[1]
    options = case.options | {"backend": "portable"}
    problem = on_target(arch, case.q, case.cache, case.addressing, **options)
    ptx = compile_problem(problem)[0].asm["ptx"]
    data = case.cache.data
    if data.shape[-1] == 584:  # V4's rows are 576 bytes apart, whatever its shape says
        data = data.as_strided((*data.shape[:2], 576), (data.stride(0), 576, 1))
    scales = getattr(case.cache, "scales", data)
    allowed = {
        "products.py": min(map(_alignment, case.q if isinstance(case.q, tuple) else [case.q])),
        "loaders.py": max(_alignment(data), _alignment(scales)),
        "packed.py": _alignment(data),
        "output.py": max(_alignment(case.options.get("out", case.q)), 4),
    }
    files = dict(re.findall(r'\.file\s+(\d+) ".*/(\w+\.py)"', ptx))
    seen, overreaching, source = 0, [], None
    for line in ptx.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+)", line):
            source = files.get(place[1])
        access = re.search(r"(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bufs](\d+) ", line)
        copy = source == "loaders.py" and re.search(r"cp\.async\.c[ag]", line)
        if source in allowed and (access or copy):
            size = (
                int(access[1] or 1) * int(access[2]) // 8 if access else 16 if ".cg" in line else 4
            )
            seen += 1
            overreaching += [line] * (size > allowed[source])
    assert seen > 0
    return overreaching


def write_kernel_sizes(arch):
    sizes = []
    for name in "bf16", "fp8", "mxfp4", "v3.2", "v4", "v4.1-fp4":
        tokens, slots = torch.zeros(1, format_named(name).key_width), torch.zeros(1).long()
        variant, _ = check_write(cache_parts("cache", example_cache(name)), tokens, None, slots)
        sizes.append(len(compile_for(arch, write_binary(variant)).kernel))
    return sizes
