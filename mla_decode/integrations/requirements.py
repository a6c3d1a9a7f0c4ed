"""What every adapter checks at start-up."""

import contextlib
import functools
import inspect
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

# Each model's (latent, rope) widths must be among those that `decode` takes.
_WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32), (128, 32))
# A build from a clone without tags calls itself "dev", "0.0.0.dev0" or "0.1.dev123".
_UNTAGGED = (0, 1)


def release_of(version: str) -> tuple[int, ...]:
    """(0, 33, 1) for "0.33.1.dev4+cu130"."""
    numbers = re.match(r"[\d.]*", version)
    return tuple(int(number) for number in numbers[0].split(".") if number) if numbers else ()


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


class Engine(NamedTuple):
    """A serving engine, and the oldest and newest of its releases that we test.

    Our backends subclass an engine's internals, which change without notice. What cannot work
    raises RuntimeError: an engine may drop the message of an ImportError.
    """

    name: str
    oldest: str
    newest: str  # "0.36" includes 0.36.1

    @property
    def tested(self) -> str:
        return f"{self.name} {self.oldest} to {self.newest}"

    @contextlib.contextmanager
    def loading_backend(self, version: str) -> Iterator[None]:
        """Check the installed `version`, and explain an import that it no longer satisfies."""
        release, newest = release_of(version), release_of(self.newest)
        if _UNTAGGED < release < release_of(self.oldest):
            raise RuntimeError(
                f"mla_decode's backend needs {self.name} {self.oldest} or later, and this is "
                f"{version}. Upgrade {self.name}, or select another attention backend."
            )
        if release <= _UNTAGGED or release[: len(newest)] > newest:
            _warn_once(f"mla_decode is tested with {self.tested}, and this is {version}.")
        try:
            yield
        except ImportError as error:
            raise self._misfit(f"an import failed: {error}") from error

    def require_overrides(self, *classes: type) -> None:
        """Check that the engine's base classes still have every name that ours define.

        Otherwise the engine would call a renamed method of its own, and pass ours by in silence.
        Each of our classes lists in `not_overrides` the names that it adds for its own use.
        """
        missing = []
        for cls in classes:
            ours = [base for base in cls.__mro__ if base.__module__.startswith(__package__)]
            defined = {name for base in ours for name in vars(base) if not name.startswith("__")}
            added = {name for base in ours for name in vars(base).get("not_overrides", ())}
            theirs = [base for base in cls.__mro__ if base not in ours]
            inherited = {
                name for base in theirs for name in (*vars(base), *inspect.get_annotations(base))
            }
            orphans = defined - added - inherited - {"not_overrides"}
            missing += [f"{cls.__name__}.{name}" for name in sorted(orphans)]
        if missing:
            raise self._misfit(f"there is nothing to override for {', '.join(missing)}")

    def require_names(self, owner: object, *names: str) -> None:
        """Check that a module, class or object of the engine's still has these attributes."""
        if missing := [name for name in names if not hasattr(owner, name)]:
            title = getattr(owner, "__name__", type(owner).__name__)
            raise self._misfit(f"{title} has no {', '.join(missing)}")

    def replace(self, owner: object, **replacements: object) -> None:
        """Set attributes that must exist. A new one would never be read."""
        self.require_names(owner, *replacements)
        for name, value in replacements.items():
            setattr(owner, name, value)

    def _misfit(self, cause: str) -> RuntimeError:
        return RuntimeError(
            f"mla_decode's backend does not fit this {self.name}, as {cause}. It is tested with "
            f"{self.tested}. Install one of those, or select another attention backend."
        )


def require_widths(latent: int, rope: int) -> None:
    if (latent, rope) not in _WIDTHS:
        known = ", ".join("+".join(map(str, pair)) for pair in _WIDTHS)
        raise ValueError(
            f"mla_decode takes kv_lora_rank + qk_rope_head_dim of {known}, "
            f"but this model has {latent}+{rope}"
        )
