"""The server's rules for a file."""

import random

import pytest

from mla_decode.leaderboard.bundle.upload import check_upload


def test_the_limit_is_on_the_compressed_size():
    check_upload("x = 1\n" * 100_000)
    noise = random.Random(0).randbytes(40_000).hex()  # no compression takes it below 40,000 bytes
    check_upload(noise[:60_000])
    with pytest.raises(ValueError, match="has room for 52,535"):
        check_upload(noise)
