"""The scores in plain PyTorch, for any device. It reads the lengths, so on a GPU it waits."""

import torch

from ...formats.decoding import TORCH_DTYPES, decode_scales
from ...formats.layout import byte_views, locate_rows
from ...problem.scoring import ScoreOperands, ScoreProblem

# Their product is 16 MiB in fp32.
_KEYS_AT_ONCE = 4096
_HEADS_AT_ONCE = 1024  # over all query tokens


def _seen_positions(
    problem: ScoreProblem, operands: ScoreOperands, by_slot: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each (sequences, q_len): where a token's positions start and stop, and its first column's."""
    stops = operands.ends.clamp(0, problem.capacity).long().reshape(problem.sequences, -1)
    if problem.causal:
        stops = stops - torch.arange(problem.q_len, device=stops.device).flip(0)
    starts = torch.zeros_like(stops)
    if operands.starts is not None:
        starts = operands.starts.clamp(0, problem.capacity).long()[None]
    origins = starts * (not by_slot)
    return starts, stops.minimum(origins + problem.width), origins


def _gather_keys(
    problem: ScoreProblem, operands: ScoreOperands, sequence: int, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The (positions, 128) codes in fp32, their scales, and which of them lie in the cache."""
    layout = problem.layout
    pages, offsets = positions // layout.page_size, positions % layout.page_size
    if operands.table is not None:
        pages = operands.table[sequence, pages].long()
    present = (pages >= 0) & (pages < problem.pages)
    rows, scale_rows = byte_views(layout, operands.keys, operands.scales)
    where = pages * present, offsets
    section, (view, index) = layout.format.sections[0], locate_rows(layout, rows, *where)
    codes = view[index].flatten(1).view(TORCH_DTYPES[section.encoding]).float()
    scales = codes.new_ones(1) if scale_rows is None else decode_scales(section, scale_rows[where])
    return codes, scales.flatten(), present


def score_in_torch(problem: ScoreProblem, by_slot: bool, operands: ScoreOperands) -> None:
    """It writes only the columns that a token sees."""
    all_starts, all_stops, all_origins = _seen_positions(problem, operands, by_slot)
    step = max(_HEADS_AT_ONCE // problem.heads, 1)
    for sequence in range(problem.sequences):
        for token in range(0, problem.q_len, step):
            starts, stops, origins = (
                part[sequence, token : token + step, None]
                for part in (all_starts, all_stops, all_origins)
            )
            first_row = sequence * problem.q_len + token
            rows = slice(first_row, first_row + len(stops))
            q, weights = operands.q[rows].detach().float(), operands.weights[rows].detach().float()
            last = int(stops.max())
            for first in range(int(starts.min()), last, _KEYS_AT_ONCE):
                positions = torch.arange(first, min(first + _KEYS_AT_ONCE, last), device=q.device)
                codes, scales, present = _gather_keys(problem, operands, sequence, positions)
                with torch.autocast(q.device.type, enabled=False):
                    scores = (weights[:, None] @ (q @ codes.T).relu_())[:, 0] * scales
                scores.masked_fill_(~present, -torch.inf)
                seen, places = ((positions >= starts) & (positions < stops)).nonzero().T
                columns = positions[places] - origins[seen, 0]
                operands.out.detach()[first_row + seen, columns] = scores[seen, places]
