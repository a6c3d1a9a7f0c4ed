"""Telling users, once, that a call passes over a kernel for a reason that they can mend."""

import warnings


class Missing(str):
    """A kernel's refusal whose cause is software that is absent, broken or too old.

    The dispatcher warns when it passes over a kernel that returns one. So check for it last, once
    all else shows that the kernel would run the call, and have it say what to install.
    """


WARNED_CAUSES: set[str] = set()


def warn_of_fallback(cause: str, wanted: str, taken: str) -> None:
    """Warn that kernel `taken` runs in place of `wanted`, once in a process for each cause."""
    if cause not in WARNED_CAUSES:
        WARNED_CAUSES.add(cause)
        speed = "is slow" if taken == "torch" else "may be slower"
        warnings.warn(
            f"mla_decode cannot use its {wanted!r} kernel: {cause}. "
            f"It takes the {taken!r} one, which {speed}.",
            stacklevel=2,
        )
