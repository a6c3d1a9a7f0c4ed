"""GPU MODE's `amd-mixed-mla` leaderboard.

On an MI355X, a call of `custom_kernel` goes this way:

1. `task.py` picks a cache from the task's `data`, and makes a decode call of it.
2. `runtime/dispatch.py` chooses the kernel, once for each shape: aiter, or else `kernels/gfx950/`.
3. `kernels/aiter/launch.py` quantizes Q, finds the plan, and runs aiter's first stage and reducer.

`bundle/` writes that same code into the one file that the leaderboard takes.
"""
