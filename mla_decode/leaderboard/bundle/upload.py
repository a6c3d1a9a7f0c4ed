"""What the leaderboard's server accepts, by gpu-mode/kernelbot at 4bdd839."""

import base64
import json
import zlib

BANNED_WORD = "stream"  # in any case and anywhere, comments included

# The server packs the file and the task's harness as one JSON text, compresses that with zlib and
# encodes it in base64. The result is an input of a GitHub workflow, whose inputs may have 65,535
# characters in all.
_WORKFLOW_INPUT_CHARACTERS = 65_535
_HARNESS_CHARACTERS = 13_000  # it adds up to 12,840, and the other inputs about 150
MOST_PACKED_CHARACTERS = _WORKFLOW_INPUT_CHARACTERS - _HARNESS_CHARACTERS


def packed_size(source: str) -> int:
    """The characters that `source` takes when it is packed as the server packs a job."""
    return len(base64.b64encode(zlib.compress(json.dumps(source).encode())))


def check_upload(source: str) -> None:
    """Raises ValueError if the server could not run a file with this text."""
    if BANNED_WORD in source.lower():
        raise ValueError(f"the file would hold {BANNED_WORD!r}, which the leaderboard rejects")
    if (size := packed_size(source)) > MOST_PACKED_CHARACTERS:
        raise ValueError(
            f"compressed, the file would take {size:,} characters, and the leaderboard has room "
            f"for {MOST_PACKED_CHARACTERS:,}: leave kernels out with --format or --backend"
        )
