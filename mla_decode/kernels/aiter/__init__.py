"""AMD's assembly kernels, through its aiter library. They round Q and the weights to fp8."""

from collections.abc import Iterator

from ...problem.describe import Problem
from ..common.split_kv import triton_refusal
from ..interface import Config, Kernel, Launch
from .library import import_aiter
from .plan import AITER_HEADS, default_splits


class AiterKernel(Kernel):
    """Tells the dispatcher which calls aiter can run, and with how many splits."""

    name = "aiter"
    accepts = frozenset({"fp8 cache", "fp8_fnuz cache", "width 576", "contiguous addressing"})

    def __init__(self, dynamic: bool) -> None:
        """If `dynamic`, each call's Q is scaled into fp8's range."""
        self.dynamic, self.backends = dynamic, ("aiter-dynamic" if dynamic else "aiter",)

    def refusal(self, problem: Problem) -> str | None:
        """Why aiter cannot run this call here, if it cannot."""
        if refusal := self.call_refusal(problem):
            return refusal
        aiter, device = import_aiter(), problem.variant.torch_device
        return aiter if isinstance(aiter, str) else triton_refusal(device, True)

    def call_refusal(self, problem: Problem) -> str | None:
        """The causes that lie in the call. Left to find them, aiter would abort or give garbage."""
        shape, variant, device = problem.shape, problem.variant, problem.variant.device
        cache = variant.kv
        if device.arch not in ("gfx950", "gfx942"):
            return f"it needs a gfx950 or gfx942 GPU, not {device.arch}"
        if cache.format.dtypes[0] != device.fp8_dtype:
            return f"it needs a cache in {device.fp8_dtype}, not {shape.kv_format}"
        if refusal := super().refusal(problem):
            return refusal
        if shape.heads != AITER_HEADS:
            return f"it needs {AITER_HEADS} heads, not {shape.heads}"
        if problem.total_q != shape.batch:
            return "it needs one query token for each sequence"
        if not problem.options.equal_length:
            return "it needs contiguous sequences, none empty, that are known to have equal lengths"
        if cache.strides != (cache.page_size * 576, 576) or variant.dtypes.kv_scale is None:
            return "it needs a contiguous cache, and its scale in a tensor"
        if problem.out_strides not in ((0, 512), (AITER_HEADS * 512, 512)):
            return "it needs a contiguous out"
        if shape.batch * shape.kv_len * 576 >= 2**32:
            return "its offsets wrap at 4 GiB of cache"
        if problem.options.max_sms is not None:
            return "it takes no max_sms"
        return None

    def is_default(self, problem: Problem) -> bool:
        """Only the leaderboard's task takes aiter unasked, as it is not exact."""
        return problem.options.prefer_aiter and problem.variant.device.arch == "gfx950"

    def is_exact(self, config: Config) -> bool:
        return False

    def default_config(self, problem: Problem) -> Config:
        """The split count for a shape that no table lists."""
        splits = default_splits(
            problem.shape.batch, problem.shape.kv_len, problem.variant.device.sms
        )
        return Config(self.name, None, splits)

    def candidates(self, problem: Problem) -> Iterator[Config]:
        most = -(-problem.variant.device.sms // problem.shape.batch)  # more gives the same plan
        counts = {min(most, count) for count in (1, 2, 4, 8, 16, 24, 32, 64)}
        for splits in sorted(counts | {self.default_config(problem).partitions}):
            yield Config(self.name, None, splits)

    def prepare(self, problem: Problem, config: Config) -> Launch:
        """What runs every call of this shape."""
        from .launch import AiterLaunch

        # More splits than CUs give the same plan, and could overflow the planner's 32 bits.
        splits = min(config.partitions, problem.variant.device.sms)
        return AiterLaunch(problem, splits, self.dynamic)
