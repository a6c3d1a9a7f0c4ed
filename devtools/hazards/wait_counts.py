"""Finds a register that is used while its load may still be under way.

`s_waitcnt` waits until at most so many requests are outstanding. Requests to memory return in
order, and so do those to LDS. So a load has arrived after a wait that allows no more requests than
have followed it. A load from memory to LDS counts in `vmcnt` alone.
"""

import re
from collections.abc import Iterator

from .flow import Hazard, Node

# For each unit: its counter, and the most requests that it lets be outstanding.
_COUNTERS = {"memory": ("vmcnt", 63), "lds": ("lgkmcnt", 15), "scalar load": ("lgkmcnt", 15)}


def _first_early_use(flow: list[Node], load: Node, waits: dict[int, int]) -> Node | None:
    """`waits` gives, by place, the requests that each wait on this load's counter allows."""
    _, most = _COUNTERS[load.unit]
    in_order = load.unit != "scalar load"
    paths = [(at, 0) for at in load.successors]
    fewest: dict[int, int] = {}  # the requests since the load, on any path to each place
    while paths:
        at, since = paths.pop()
        if since >= fewest.get(at, most) or since >= waits.get(at, most):
            continue
        fewest[at], node = since, flow[at]
        queued = in_order and node.unit == load.unit  # then it also writes after the load does
        if load.writes & (node.reads if queued else node.reads | node.writes):
            return node
        paths += [(following, since + queued) for following in node.successors]
    return None


def find_early_uses(flow: list[Node]) -> Iterator[Hazard]:
    waits: dict[str, dict[int, int]] = {"vmcnt": {}, "lgkmcnt": {}, "expcnt": {}}
    for at, node in enumerate(flow):
        if node.instruction.opcode == "s_waitcnt":
            for counter, allowed in re.findall(r"(\w+)\((\d+)\)", node.instruction.text):
                waits[counter][at] = int(allowed)
    for load in flow:
        if load.unit in _COUNTERS and load.writes:
            counter, _ = _COUNTERS[load.unit]
            if use := _first_early_use(flow, load, waits[counter]):
                problem = f"no {counter} wait covers a load"
                yield Hazard(problem, load.instruction.text, use.instruction.text)
