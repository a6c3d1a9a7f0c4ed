"""`mla-decode bench --step`."""

import json

import pytest
import torch

from mla_decode import indexer
from mla_decode.tools import step_workload, workload
from mla_decode.tools.cli import main
from mla_decode.tools.models import INDEXERS, MODELS
from mla_decode.tools.step_workload import StepWorkload
from mla_decode.tools.workload import Case
from tests.support.cases import DEVICE

SMALL = "--heads 2 --index-heads 4 --topk 32"


def _run(flags):
    return main(["bench", "--step", *flags.split()])


def test_every_sparse_model_has_an_indexer():
    assert INDEXERS.keys() == {name for name, fields in MODELS.items() if "topk" in fields}


def test_the_step_is_divided_among_its_parts(capsys):
    assert _run("--model deepseek-v3.2 --tp 16 --topk 64 --shape 2x300 1x40 --json -") == 0
    printed = capsys.readouterr()
    saved = json.loads(printed.out)
    assert (saved["heads"], saved["indexer"]["heads"]) == (8, 64) and "torch.topk" in printed.err
    for row in saved["shapes"]:
        scores, selection, attention = row["parts"].values()
        assert sum(part["share"] for part in row["parts"].values()) == pytest.approx(1)
        assert 0 < scores["error"] < 1e-3 and selection["error"] < 1e-3
        assert attention["error"] == pytest.approx(max(row["errors"].values()))
        assert f"{scores['share']:.0%}" in printed.err
    read = saved["shapes"][0]["gb_per_s"] * saved["shapes"][0]["microseconds"] * 1e3
    assert read == pytest.approx(2 * (300 * 132 + 64 * 656))


@pytest.mark.parametrize("model", INDEXERS)
@pytest.mark.parametrize(
    "flags",
    ["--shape 3x200 2x1 --q-len 3 --ragged", "--shape 2x99 --page-size 16 --index-format bf16"],
)
def test_each_sparse_model(model, flags):
    assert _run(f"--model {model} {SMALL} {flags}" + " --extra-topk 8" * ("v4" in model)) == 0


@pytest.mark.parametrize(
    ("model", "counts"),
    [("glm-5", [32, 32]), ("glm-5.3-flash", [32 + 15, 32]), ("deepseek-v4-flash", [27, 28])],
)
def test_the_step_attends_to_what_its_model_would(model, counts):
    """Two query tokens, which see 111 and 112 tokens."""
    fields = MODELS[model] | {"heads": 2, "q_len": 2, "topk": 32}
    work = StepWorkload(Case(1, 112, **fields), DEVICE, INDEXERS[model])
    attended = work.keywords["extra"].addressing if "v4" in model else work.addressing
    assert (attended.indices >= 0).sum(2).tolist() == [counts]
    assert workload.relative_error(work.step(), work.expected) < workload.EXACT_LIMIT


def _first_repeated(picks):
    return torch.cat([picks[..., :1], picks[..., :-1]], 2)


FAULTS = {
    "scores": (indexer, "scores", lambda scores: scores * 1.01),
    "the next slots": (StepWorkload, "select", lambda picks: picks ^ 1),
    "another sequence's slots": (StepWorkload, "select", lambda picks: picks.flip(0)),
    "a repeated pick": (StepWorkload, "select", _first_repeated),
    "attention": (workload, "decode", lambda out: out * 1.01),
    "the whole step": (step_workload, "decode", lambda out: out * 1.01),
}


@pytest.mark.parametrize("model", ["glm-5", "glm-5.3-flash"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_part_fails(model, fault, monkeypatch, capsys):
    owner, name, spoil = FAULTS[fault]
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *call, **options: spoil(right(*call, **options)))
    assert _run(f"--model {model} {SMALL} --shape 2x205") == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step", "--step needs a --model with an indexer (deepseek-v3.2, "),
        ("--step --model kimi-k2 --topk 16", "kimi-k2 has none"),
        ("--step --model glm-5 --addressing paged", "not --addressing paged"),
        ("--step --model glm-5 --extra-format v3.2", "the step of glm-5 has none"),
        ("--step --model glm-5.3-flash --topk 24", "--topk must be a multiple of 16"),
        ("--model glm-5 --index-heads 8", "--index-heads is for --step"),
        ("--index-format bf16", "--index-format is for --step"),
    ],
)
def test_flags_that_describe_no_step(flags, message, capsys):
    assert main(["bench", "--shape", "1x99", *flags.split()]) == 2
    assert message in capsys.readouterr().err
