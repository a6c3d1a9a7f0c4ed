"""The engines' start-up checks, on a made-up engine."""

import pytest

from mla_decode.integrations.requirements import Engine

ENGINE = Engine("Engine", oldest="0.5.23", newest="1.2")


def load(version):
    with ENGINE.loading_backend(version):
        pass


@pytest.mark.parametrize("version", ["0.5.23", "0.10.0", "1.0.1+rocm7", "1.2.0rc1", "1.2.7.post1"])
def test_a_release_in_the_range_loads_in_silence(version, caplog):
    load(version)
    assert not caplog.messages


@pytest.mark.parametrize("version", ["0.5.22.post1", "0.5.3", "0.4.30"])
def test_an_older_release_is_refused(version):
    with pytest.raises(RuntimeError, match=r"needs Engine 0\.5\.23 or later"):
        load(version)


@pytest.mark.parametrize("version", ["1.3.0", "1.10", "2.0.dev3", "dev", "0.0.0.dev0", "0.1.dev9"])
def test_a_newer_or_untagged_build_warns_once(version, caplog):
    load(version), load(version)
    assert caplog.messages == [
        f"mla_decode is tested with Engine 0.5.23 to 1.2, and this is {version}."
    ]


def test_a_failed_import_keeps_its_message():
    message = r"does not fit this Engine.*a_moved_module"
    with pytest.raises(RuntimeError, match=message), ENGINE.loading_backend("1.0"):
        import a_moved_module  # noqa: F401


def test_each_name_of_ours_overrides_one_or_is_declared():
    def ours(name, bases, **members):
        return type(name, bases, {"__module__": "mla_decode.integrations.engine", **members})

    theirs = type("Theirs", (), {"forward": None, "threshold": 1})
    mixin = ours("Mixin", (), forward=None, helper=None, not_overrides=("helper",))
    backend = ours("Backend", (mixin, theirs), threshold=8, helper=None)
    ENGINE.require_overrides(backend)

    del theirs.forward, theirs.threshold
    with pytest.raises(RuntimeError, match=r"override for Backend\.forward, Backend\.threshold\."):
        ENGINE.require_overrides(backend)
