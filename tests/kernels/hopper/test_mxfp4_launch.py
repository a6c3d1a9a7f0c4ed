"""The host's side of the Gluon kernel for MXFP4, against stand-ins for the driver and Triton."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from devtools.offline import on_target
from mla_decode.api.decoding import flatten_call
from mla_decode.kernels.hopper.mxfp4 import green_context, launch
from tests.support.cases import make_case

PRIMARY, GREEN, NOT_SUPPORTED = 11, 22, 801


def _driver(monkeypatch, context=None, error=0, resource_error=0):
    def answering(value, status):
        def ask(stream, result):
            result._obj.value = value
            return status

        return ask

    def resource_with(sms):
        def ask(context, resource, kind):
            resource._obj.sms = sms * (context.value == GREEN)
            return resource_error

        return ask

    driver = SimpleNamespace(
        cuStreamGetCtx=answering(context, error),
        cuStreamGetGreenCtx=answering(GREEN, 0),
        cuCtxGetDevResource=resource_with(16),
        cuGreenCtxGetDevResource=resource_with(24),
    )
    monkeypatch.setattr(green_context, "_driver_and_primary_context", lambda _: (driver, PRIMARY))


@pytest.mark.parametrize(
    ("context", "error", "sms"),
    [(PRIMARY, 0, None), (None, 201, None), (GREEN, 0, 16), (None, NOT_SUPPORTED, 24)],
)
def test_the_sms_of_a_stream(monkeypatch, context, error, sms):
    _driver(monkeypatch, context, error)
    assert green_context.sms_of_stream(0, 5) == sms


def test_a_drivers_error_is_raised(monkeypatch):
    _driver(monkeypatch, GREEN, resource_error=1)
    with pytest.raises(RuntimeError, match="how many SMs"):
        green_context.sms_of_stream(0, 5)


@pytest.mark.parametrize(("context", "programs"), [(PRIMARY, 100), (GREEN, 16)])
def test_the_launch_has_no_more_programs_than_its_stream_has_sms(monkeypatch, context, programs):
    _driver(monkeypatch, context)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 5, raising=False)
    monkeypatch.setattr(launch.BinaryWithPolicy, "launcher", launcher := mock.Mock())
    case = make_case([300], "mxfp4")
    arguments = case.q, case.cache, case.addressing
    operands, _, factors = flatten_call(*arguments, **case.options)
    prepared = launch.CooperativeLaunch(on_target("sm_90", *arguments, **case.options), 100)
    prepared(operands, factors, case.q.new_empty(1, 16, 512), None)
    launcher.assert_called_once_with((programs, 1, 1))
    given, keywords = launcher.return_value.call_args
    assert len(given) == len(prepared.binaries[0].stand_ins) and keywords == {"stream": 5}
