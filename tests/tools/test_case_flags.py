"""Each flag that describes a call changes it, or is named in a message."""

import itertools

import pytest
import torch

from mla_decode.tools import cli
from mla_decode.tools.case_flags import cases_of
from mla_decode.tools.workload import Case, Workload

CPU = torch.device("cpu")


def _case(*flags):
    options = cli._parser().parse_args(["bench", *flags])
    (case,) = cases_of(options, options.shape or [(3, 70)], CPU)
    return case


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((text, (4, 1024)) for text in ("4x1024", "4/1k", "4X1K", "4*1k", "4,1k", " 4 / 1,024 ")),
        ("4\N{MULTIPLICATION SIGN}1_024", (4, 1024)),
        ("2,900", (2, 900)),
        ("1k/1.5k", (1024, 1536)),
        ("1x0.25M", (1, 2**18)),
    ],
)
def test_shapes_as_users_type_them(typed, meant):
    assert cli._parser().parse_args(["bench", "--shape", typed]).shape == [meant]


def test_other_values_as_users_type_them():
    typed = "--model", "deepseek-ai/DeepSeek-V3.2", "--addressing", "Top-K", "--topk", "1k"
    assert _case(*typed) == Case(3, 70, "v3.2", 128, addressing="topk", topk=1024)


def test_a_model_keeps_its_width_in_another_format():
    assert Workload(_case("--model", "glm-5.3-flash", "--format", "bf16"), CPU).width == 512


def _sizes(case):
    """Of the tensors that the call gets, which each flag below should change."""
    work = Workload(case, CPU)
    extra = work.keywords.get("extra")
    parts = work.cache, work.addressing, *((extra.cache, extra.addressing) if extra else ())
    held = [work.q, *(value for part in parts for value in vars(part).values())]
    return [value.shape for value in held if torch.is_tensor(value)]


@pytest.mark.parametrize(
    ("context", "flag"),
    [
        *itertools.product(
            [f"--addressing {kind}" for kind in ("contiguous", "indices", "paged", "topk")],
            ["--topk 16", "--page-size 16", "--table-width 9", "--extra-topk 16"],
        ),
        ("--model deepseek-v3.2 --heads 2", "--table-width 9"),
        ("--model deepseek-v4-flash --heads 2", "--extra-topk 16"),
        ("--model kimi-k2", "--tp 8"),
        ("--model kimi-k2 --heads 2", "--tp 5"),
    ],
)
def test_a_flag_changes_the_call_or_is_named(capsys, context, flag):
    without = _case(*context.split())
    assert capsys.readouterr().err == ""
    given = _case(*context.split(), *flag.split())
    if said := capsys.readouterr().err:
        assert f"Ignoring {flag.split()[0]}:" in said and given == without
    else:
        assert _sizes(given) != _sizes(without)
