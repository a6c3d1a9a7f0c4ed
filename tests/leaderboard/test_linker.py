"""Linking and trimming, on small packages."""

import ast
import random
import runpy

import pytest

from mla_decode.leaderboard.bundle import trimming
from mla_decode.leaderboard.bundle.linker import Linker, check_names


@pytest.fixture
def link(tmp_path):
    """Links a package for `result = expression`. Gives the text, and that result."""

    def link(imports, expression, modules, first=(), replacements=()):
        for name, source in {"root": f"{imports}\nresult = {expression}", **modules}.items():
            (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
            path.write_text(source, encoding="utf-8")
        replaced = {tmp_path / f"{name}.py": source for name, source in replacements}
        linker = Linker(lambda path: path.read_text(encoding="utf-8"), replaced)
        head, sections = linker.link(tmp_path / "root.py", [tmp_path / f"{m}.py" for m in first])
        text = "\n".join([head, *(section.text for section in sections), f"result = {expression}"])
        check_names(text)
        (tmp_path / "linked.py").write_text(text, encoding="utf-8")
        return text, runpy.run_path(str(tmp_path / "linked.py"))["result"]

    return link


def test_it_follows_packages_and_leaves_what_is_not_reached(link):
    lower = "import json\ndef twice(x):\n    return 2 * x  # a reason\ndef unused():\n    json\n"
    text, result = link("from .lower import twice", "twice(4)", {"lower/__init__": lower})
    assert result == 8 and "# a reason" in text and "unused" not in text and "json" not in text


def test_it_keeps_statements_that_are_not_plain_definitions(link):
    source = "seen = [n for n in (1,)]\nseen.append(2)\nif seen:\n    last = seen[-1]\n"
    assert link("from .a import last", "last", {"a": source})[1] == 2


def test_private_names_may_repeat(link):
    source = "def _part():\n    return {}\ndef {}():\n    return _part() + len('_part')\n"
    modules = {"a": source.format(10, "first"), "b": source.format(20, "second")}
    imports = "from .a import first\nfrom .b import second"
    assert link(imports, "first(), second()", modules)[1] == (15, 25)


def test_a_private_name_is_renamed_inside_an_f_string(link):
    source = "_part = {}\ndef {}():\n    return 'é', f'_part={{_part}}, {{1:{{_part}}}}'\n"
    modules = {"a": source.format(1, "first"), "b": source.format(2, "second")}
    imports = "from .a import first\nfrom .b import second"
    assert link(imports, "first()[1], second()[1]", modules)[1] == ("_part=1, 1", "_part=2,  1")


@pytest.mark.parametrize(
    "use", ["{}", "def f():\n    return {}", "class C:\n    x = {}", "x = [{} for _ in 'a']"]
)
def test_a_comprehensions_names_are_defined_in_it_alone(use):
    """Python 3.12 began to run a comprehension in the scope around it."""
    start = "rows = [n for n in (1,)]\n"
    check_names(start + use.format("{n: [m + n for m in rows] for n in rows}"))
    with pytest.raises(ValueError, match=r"nothing defines \['n'\]"):
        check_names(start + use.format("n"))


def test_a_replaced_definition_brings_its_own_needs(link):
    modules = {"a": "from .b import big\nsize = big\ntwice = 2 * size", "b": "big = 9\nsmall = 1"}
    arguments = "from .a import twice", "twice", modules, ()
    text, result = link(*arguments, [("a", "from .b import small\nsize = small")])
    assert result == 2 and "big" not in text
    with pytest.raises(ValueError, match=r"no \['renamed'\] to replace"):
        link(*arguments, [("a", "renamed = 0")])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("def product():\n    return 1\nhelper = product\n", r"\['product'\] are each defined"),
        ("def helper():\n    return missing\n", r"nothing defines \['missing'\]"),
        ("from .third import name as helper\n", "cannot bundle `from .third import name as"),
    ],
)
def test_it_refuses_names_that_would_change_their_meaning(link, other, message):
    imports = "from itertools import product\nfrom .other import helper"
    with pytest.raises(ValueError, match=message):
        link(imports, "product, helper", {"other": other})


@pytest.mark.parametrize("seed", range(20))
def test_any_reading_order_runs(link, seed):
    """Module n adds up some earlier ones: when it is called, or in some way on import."""
    draw, modules, values = random.Random(seed), {}, []
    ways = [
        "def f{n}():\n    return {total}",
        "def f{n}(total={total}):\n    return total",
        "def add{n}():\n    return {total}\nT{n} = add{n}()\ndef f{n}():\n    return T{n}",
        "class C{n}:\n    total = {total}\ndef f{n}():\n    return C{n}.total",
    ]
    for n in range(8):
        used = draw.sample(range(n), min(n, 2))
        imports = "".join(f"from .m{m} import f{m}\n" for m in used)
        total = " + ".join([str(n), *(f"f{m}()" for m in used)])
        modules[f"m{n}"] = imports + draw.choice(ways).format(n=n, total=total)
        values.append(n + sum(values[m] for m in used))
    first = draw.sample(list(modules), 5)
    assert link("from .m7 import f7", "f7()", modules, first)[1] == values[7]


SOURCE = '''\
def kernel(
    first_long_parameter: tl.tensor, second_long_parameter: Rows, BLOCK: tl.constexpr,
    third_long_parameter: tuple = (1, 2), *, fourth_long_parameter: str = "a, b, c",
) -> None:  # fmt: skip
    """A summary.

    Details.
    """
    # A reason.
    return "# no comment"  # a shape  # noqa: B905


class Marker:
    """Its whole body."""


def upward():
    """It flows upstream."""
    return 1
'''


def test_trimming():
    short = trimming.with_short_prose(trimming.without_type_hints(SOURCE))
    assert max(map(len, short.splitlines())) <= 100
    assert ast.unparse(ast.parse(short).body[0].args) == (
        "first_long_parameter, second_long_parameter, BLOCK: tl.constexpr, "
        "third_long_parameter=(1, 2), *, fourth_long_parameter='a, b, c'"
    )
    assert '"""A summary."""\n    # A reason.\n    return "# no comment"  # a shape\n' in short
    assert "stream" not in short
    assert trimming.without_prose(short).endswith(
        '):\n    return "# no comment"\n\n\nclass Marker:\n    """Its whole body."""\n\n\n'
        "def upward():\n    return 1"
    )
