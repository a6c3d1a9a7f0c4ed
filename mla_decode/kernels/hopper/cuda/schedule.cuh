// Split-KV scheduling: who reads which tokens, worked out by every program for itself.
//
// The batch is laid end to end on a line of *steps*. A *work item* is one pass over a sequence, for
// `block_m * q_blocks` of its query rows. It takes a step for each tile, then some for its upkeep.
// Each *partition* takes an equal range of the line, which cuts the items there into *splits*, and
// has a program for each Q block. This is the schedule of the Triton kernels' scheduler.py.
//
// Every index is clamped as it is loaded, so no value can send a program outside its buffers.
#pragma once
#include "ptx.cuh"

// Sums of steps saturate here, far beyond any real batch, so wild lengths cannot overflow them.
constexpr int MOST_STEPS = (1 << 30) - 1;
constexpr int LARGEST_INT = 0x7FFFFFFF;
constexpr int SPLITS_PER_ROUND = 16;

// One warpgroup plans for the whole program. More would only compete with it for issue slots.
constexpr int PLANNERS = 128;
enum NamedBarrier {
  PLANNER_BARRIER = 1,
  PLAN_READY,
  PLAN_FREE,
  COMBINE_BARRIER,
  FIRST_KERNEL_BARRIER
};

struct Place {
  int partition, q_block;
};

DEVICE Place find_place(const Arguments& args) {
  const int partition = args.q_blocks.divide(blockIdx.x);
  return {partition, int(blockIdx.x) - partition * args.q_blocks.value};
}

DEVICE i64 load_index(const void* tensor, i64 at, IndexType type) {
  return type == INT64 ? static_cast<const i64*>(tensor)[at] : static_cast<const int*>(tensor)[at];
}

DEVICE int clamp_index(i64 index, IndexType type, int low, int high) {
  return type == INT64 ? min(max(index, i64(low)), i64(high)) : min(max(int(index), low), high);
}

DEVICE int count_tiles(int tokens) { return u32(tokens + V.block_n - 1) / V.block_n; }

// What the call's tensors say of one sequence, unchecked.
struct Bounds {
  i64 kv_start, kv_stop, extra_stop, total_len, q_start, q_stop;
};

DEVICE bool differ(const Bounds& a, const Bounds& b) {
  return (a.kv_start ^ b.kv_start | a.kv_stop ^ b.kv_stop | a.extra_stop ^ b.extra_stop |
          a.total_len ^ b.total_len | a.q_start ^ b.q_start | a.q_stop ^ b.q_stop) != 0;
}

// The bounds that a sequence has if all have `equal_length`, or if no tensor says otherwise.
DEVICE Bounds expected_bounds(const Arguments& args, int sequence) {
  Bounds b = {.q_start = sequence * args.q_len, .q_stop = (sequence + 1) * args.q_len};
  if constexpr (V.addressing == TOPK) {
    b.kv_stop = args.sources[0].capacity;
    b.extra_stop = V.has_extra ? args.sources[1].capacity : 0;
  } else if constexpr (V.addressing != PAGED) {
    b.kv_start = sequence * args.equal_length;
    b.kv_stop = (sequence + 1) * args.equal_length;
  }
  return b;
}

DEVICE Bounds load_bounds(const Arguments& args, int sequence) {
  const Source &kv = args.sources[0], &extra = args.sources[1];
  Bounds b = expected_bounds(args, sequence);
  if constexpr (V.addressing == PAGED) {
    b.kv_stop = load_index(kv.extents, sequence, V.kv_extents);
  } else if constexpr (V.addressing != TOPK) {
    b.kv_start = load_index(kv.extents, sequence, V.kv_extents);
    b.kv_stop = load_index(kv.extents, sequence + 1, V.kv_extents);
  } else if constexpr (V.kv_extents != ABSENT) {
    b.kv_stop = load_index(kv.extents, kv.entry_tokens.divide(sequence), V.kv_extents);
  }
  if constexpr (V.extra_extents != ABSENT) {
    b.extra_stop = load_index(extra.extents, extra.entry_tokens.divide(sequence), V.extra_extents);
  }
  if constexpr (V.total_lengths != ABSENT) {
    b.total_len = load_index(args.total_lengths, sequence, V.total_lengths);
  }
  if constexpr (V.qo_indptr != ABSENT) {
    b.q_start = load_index(args.qo_indptr, sequence, V.qo_indptr);
    b.q_stop = load_index(args.qo_indptr, sequence + 1, V.qo_indptr);
  }
  return b;
}

// One sequence. If it has no keys or no queries, it has no items.
struct Extent {
  int origin;     // its start in the cache or the indices, or its row in the table
  int kv_len;     // with a second cache, that one's positions follow from the next whole tile
  int first_len;  // in the first cache
  int total_len;  // in all shards
  int q_start, q_stop;
  int items, item_steps, steps;
};

DEVICE Extent measure(const Arguments& args, int sequence, const Bounds& b) {
  const int capacity = args.sources[0].capacity;
  const int kv_start = clamp_index(b.kv_start, V.kv_extents, 0, capacity);
  Extent e = {.origin = V.addressing == PAGED || V.addressing == TOPK ? sequence : kv_start};
  e.total_len = e.kv_len = e.first_len =
      clamp_index(b.kv_stop, V.kv_extents, kv_start, capacity) - kv_start;
  if constexpr (V.has_extra) {
    e.kv_len = count_tiles(e.first_len) * V.block_n +
               clamp_index(b.extra_stop, V.extra_extents, 0, args.sources[1].capacity);
  }
  if constexpr (V.total_lengths != ABSENT)
    e.total_len = clamp_index(b.total_len, V.total_lengths, 0, MOST_STEPS);
  e.q_start = clamp_index(b.q_start, V.qo_indptr, 0, args.total_q);
  e.q_stop = clamp_index(b.q_stop, V.qo_indptr, e.q_start, args.total_q);
  const int rows = (e.q_stop - e.q_start) * V.heads;
  e.items = e.kv_len > 0 ? args.item_rows.divide(rows + args.item_rows.value - 1) : 0;
  e.item_steps = count_tiles(e.kv_len) + args.upkeep_steps;
  e.steps = min(i64(e.items) * e.item_steps, i64(MOST_STEPS));
  return e;
}

// Where a partition's range begins on a line of this many steps. No product here can overflow.
DEVICE int range_start(const Arguments& args, int steps, int partition) {
  const int each = args.partitions.divide(steps), spare = steps - each * args.partitions.value;
  return partition * each + args.partitions.divide(partition * spare);
}

// Every range begins this much earlier. An item's first and last splits then pay for its upkeep
// alike, so that two partitions halve it evenly.
DEVICE int lead_steps(const Arguments& args) { return u32(args.upkeep_steps) / 2; }

DEVICE int partition_at(const Arguments& args, int steps, int step) {
  step += lead_steps(args);
  // The estimate is within one of the answer, and far cheaper than a division of 64 bits.
  int partition = (step + 1.f) * args.partitions.value * fast_reciprocal(steps) + 0.5f;
  while (range_start(args, steps, partition) > step) partition--;
  return partition;
}

// Only a partition's first and last splits can be shared with others. These are its two *ends*.
enum End { CONTINUED, OPENED, UNSHARED };

// One program's part of an item. If it has any rows, it has at least one tile.
struct alignas(16) Split {
  int start, stop;  // positions in the sequence
  int origin, first_len;
  int first_row, rows;  // a row is token * heads + head
  int diagonal;         // under a causal mask, query token t sees positions up to diagonal + t
  End end;
};

struct SharedItem {
  int first_row, rows;  // no rows if this end is not shared
  int first_step, last_step;
};

struct alignas(16) Tally {
  int steps, items;
  int busy_tokens;  // of q: those that some split will write
  int first_stale;  // the batch ends where qo_indptr first falls; what follows may name real rows
};

// The items that the plan holds at present. Few partitions need more than one round.
struct Round {
  int first, stop;
  int is_last;
};

// A program's schedule, in shared memory. Items are numbered along the line.
struct Plan {
  Split splits[SPLITS_PER_ROUND];
  SharedItem ends[2];
  Tally warp_tallies[PLANNERS / 32];
  Round round;
  int first_item, stop_item;  // of the whole partition
  int steps;                  // of the whole line
  int live;                   // sequences before the first stale one
  bool has_idle_rows;

  __device__ const Split& operator[](int item) const {
    return splits[u32(item) % SPLITS_PER_ROUND];
  }
};

DEVICE void sync_planners() { sync_named(PLANNER_BARRIER, PLANNERS); }

DEVICE int add_steps(int a, int b) { return min(a + b, MOST_STEPS); }

// From each planner's own tally, finds that of all planners before it and that of the whole batch.
DEVICE void scan_tallies(Plan& plan, u32 planner, Tally own, Tally& before, Tally& total) {
  const u32 lane = planner % 32, warp = planner / 32;
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int steps = __shfl_up_sync(ALL_LANES, own.steps, distance);
    const int items = __shfl_up_sync(ALL_LANES, own.items, distance);
    if (lane >= distance) {
      own.steps = add_steps(own.steps, steps);
      own.items = add_steps(own.items, items);
    }
  }
  if constexpr (V.qo_indptr != ABSENT)
    own.first_stale = __reduce_min_sync(ALL_LANES, own.first_stale);
  own.busy_tokens = __reduce_add_sync(ALL_LANES, own.busy_tokens);
  if (lane == 31) plan.warp_tallies[warp] = own;
  before.steps = __shfl_up_sync(ALL_LANES, own.steps, 1);
  before.items = __shfl_up_sync(ALL_LANES, own.items, 1);
  if (lane == 0) before = {};
  sync_planners();

  total = {.first_stale = LARGEST_INT};
  UNROLL
  for (int other = 0; other < PLANNERS / 32; other++) {
    const Tally theirs = plan.warp_tallies[other];
    if (other < warp) {
      before.steps = add_steps(before.steps, theirs.steps);
      before.items = add_steps(before.items, theirs.items);
    }
    total.steps = add_steps(total.steps, theirs.steps);
    total.busy_tokens += theirs.busy_tokens;
    total.first_stale = min(total.first_stale, theirs.first_stale);
  }
}

// A partition's range of the line.
struct Range {
  int start, stop;
};

// Enters in the plan those splits of one sequence that lie in the range, and whose items are
// `wanted`. `before` counts all that precedes the sequence.
DEVICE void enter_splits(const Arguments& args, Plan& plan, const Extent& e, Tally before,
                         Range range, Round wanted) {
  const bool is_whole = V.batch_invariant || args.whole_items;
  int pass = 0;
  if (e.items > 1) pass = max(range.start - before.steps, 0) / e.item_steps;
  NO_UNROLL
  for (; pass < e.items; pass++) {
    const int first_step = before.steps + pass * e.item_steps, item = before.items + pass;
    const int stop_step = first_step + count_tiles(e.kv_len);
    if (first_step >= range.stop || first_step + e.item_steps <= range.start) break;
    const bool began_earlier = first_step < range.start,
               ends_later = !is_whole && stop_step > range.stop;
    const bool is_ours = is_whole ? !began_earlier : stop_step > range.start;
    const int first_row =
        e.q_start * V.heads + pass * args.item_rows.value + find_place(args).q_block * V.block_m;
    const Split split = {
        .start = max(range.start - first_step, 0) * V.block_n,
        .stop = ends_later ? (range.stop - first_step) * V.block_n : e.kv_len,
        .origin = e.origin,
        .first_len = e.first_len,
        .first_row = first_row,
        .rows = is_ours ? max(min(e.q_stop * V.heads - first_row, V.block_m), 0) : 0,
        .diagonal = e.total_len - e.q_stop,
        .end = began_earlier ? CONTINUED
               : ends_later  ? OPENED
                             : UNSHARED,
    };
    if (item >= wanted.first && item < wanted.stop)
      plan.splits[u32(item) % SPLITS_PER_ROUND] = split;
    if (split.end != UNSHARED)
      plan.ends[split.end] = {first_row, split.rows, first_step, stop_step - 1};
    if (first_step <= range.start) plan.first_item = item;
    if (first_step + e.item_steps >= range.stop) plan.stop_item = item + 1;
  }
}

// Finds this partition's range, and notes in the plan what the whole batch's tally says.
DEVICE Range find_range(const Arguments& args, Plan& plan, u32 planner, const Tally& total,
                        int live) {
  // A range shorter than a split's upkeep would not pay its way, so such partitions stay empty.
  const int steps = max(total.steps, args.partitions.value * max(args.upkeep_steps, 1));
  const int partition = find_place(args).partition;
  if (planner == 0) {
    plan.steps = steps;
    plan.live = live;
    plan.has_idle_rows = total.busy_tokens != args.total_q;
  }
  const int start = max(range_start(args, steps, partition) - lead_steps(args), 0);
  const int stop = min(range_start(args, steps, partition + 1) - lead_steps(args), total.steps);
  return {start, start < stop ? stop : 0};
}

DEVICE void clear_plan(Plan& plan, u32 planner) {
  if (planner == 0) {
    plan.first_item = plan.stop_item = plan.ends[CONTINUED].rows = plan.ends[OPENED].rows = 0;
  }
  __syncwarp();  // before this warp's other lanes enter any splits
}

// One warp plans as if the host's expectation of equal lengths held, while the others check it.
// Returns whether it does hold, and the plan is complete.
DEVICE bool plan_equal_lengths(const Arguments& args, Plan& plan, u32 planner) {
  bool differs = false;
  if (warp_uniform(planner / 32) == 0) {
    // A partition's range begins in this sequence, or at the very end of the one before it.
    const int sequence =
        max(args.partitions.divide(find_place(args).partition * args.batch) - 1, 0) + planner;
    const Extent e = measure(args, sequence, expected_bounds(args, min(sequence, args.batch - 1)));
    const Tally before = {sequence * e.steps, sequence * e.items};
    const Tally total = {args.batch * e.steps, 0, args.batch * args.q_len};
    enter_splits(args, plan, e, before, find_range(args, plan, planner, total, args.batch),
                 {0, LARGEST_INT});
  } else {
    NO_UNROLL
    for (int first = planner - 32; first < args.batch; first += 3 * (PLANNERS - 32)) {
      UNROLL
      for (int i = 0; i < 3; i++) {
        const int sequence = min(first + i * (PLANNERS - 32), args.batch - 1);
        differs |= differ(load_bounds(args, sequence), expected_bounds(args, sequence));
      }
    }
  }
  __syncwarp();
  differs = any_at_barrier(PLANNER_BARRIER, PLANNERS, differs);
  return warp_uniform(!differs && plan.stop_item - plan.first_item <= SPLITS_PER_ROUND);
}

// Fills the plan with the partition's splits from item `first` on, or with as many as it can hold.
DEVICE Round plan_any_lengths(const Arguments& args, Plan& plan, u32 planner, int first) {
  // Each planner counts the steps of a few consecutive sequences: in most batches, of one or none.
  const int each = u32(args.batch + PLANNERS - 1) / PLANNERS, first_sequence = planner * each;
  int live = args.batch;
  Extent e = {};  // left unset, it would hold registers from one round to the next
  Tally own, before, total;
  while (true) {
    own = {.first_stale = LARGEST_INT};
    NO_UNROLL
    for (int s = first_sequence; s < min(first_sequence + each, live); s++) {
      const Bounds bounds = load_bounds(args, s);
      e = measure(args, s, bounds);
      own.steps = add_steps(own.steps, e.steps);
      own.items = add_steps(own.items, e.items);
      own.busy_tokens += e.items > 0 ? e.q_stop - e.q_start : 0;
      if (bounds.q_stop < bounds.q_start) own.first_stale = min(own.first_stale, s);
    }
    scan_tallies(plan, planner, own, before, total);
    if (V.qo_indptr == ABSENT || total.first_stale >= live) break;
    live = total.first_stale;
    sync_planners();
  }
  const Range range = find_range(args, plan, planner, total, live);

  // The first attempt enters every split. Only if they prove too many is there a second.
  Round wanted = {first, first > 0 ? first + SPLITS_PER_ROUND : LARGEST_INT};
  while (true) {
    if (before.steps < range.stop && before.steps + own.steps > range.start) {
      Tally at = before;
      NO_UNROLL
      for (int s = first_sequence; s < min(first_sequence + each, live); s++) {
        if (at.steps >= range.stop) break;
        if (each > 1) e = measure(args, s, load_bounds(args, s));
        enter_splits(args, plan, e, at, range, wanted);
        at.steps = add_steps(at.steps, e.steps);
        at.items = add_steps(at.items, e.items);
      }
    }
    sync_planners();
    const Round round = {max(wanted.first, plan.first_item), min(wanted.stop, plan.stop_item),
                         wanted.stop >= plan.stop_item};
    if (round.stop - round.first <= SPLITS_PER_ROUND) return round;
    wanted = {round.first, round.first + SPLITS_PER_ROUND};
    sync_planners();
  }
}

DEVICE Round warp_uniform(const Round& round) {
  return {warp_uniform(round.first), warp_uniform(round.stop), warp_uniform(round.is_last)};
}

// Each round, the planners call this and every other thread calls `await_round`. `last` is the
// round that they have finished: at first, an empty one.
DEVICE Round plan_round(const Arguments& args, Plan& plan, const Round& last) {
  const u32 planner = fresh_thread_index() % PLANNERS;
  Round round;
  bool is_planned = false;
  if (last.stop == 0) clear_plan(plan, planner);
  if (last.stop > 0) {
    sync_named(PLAN_FREE, THREADS);
  } else if ((V.addressing == CONTIGUOUS || V.addressing == TOPK) && args.equal_length > 0) {
    is_planned = plan_equal_lengths(args, plan, planner);
    round = {plan.first_item, plan.stop_item, true};
    if (!is_planned) {
      sync_planners();
      clear_plan(plan, planner);
    }
  }
  if (!is_planned) round = plan_any_lengths(args, plan, planner, last.stop);
  if (planner == 0) plan.round = round;
  round = warp_uniform(round);
  arrive_named(PLAN_READY, THREADS);
  return round;
}

DEVICE Round await_round(const Plan& plan, const Round& last) {
  if (last.stop > 0) arrive_named(PLAN_FREE, THREADS);
  sync_named(PLAN_READY, THREADS);
  return warp_uniform(plan.round);
}

// A place in a ring of stages, and the parity of the turns that have been made round it.
struct Ring {
  int stage = 0, phase = 0;

  DEVICE int previous() const { return stage == 0 ? V.stages - 1 : stage - 1; }
  DEVICE void advance() {
    if (++stage == V.stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// While the previous kernel runs, the planners can ask L2 for the lengths.
DEVICE void prefetch_lengths(const Arguments& args) {
  if constexpr (V.addressing != TOPK) {
    const u32 first = threadIdx.x % PLANNERS * 32, size = V.kv_extents == INT64 ? 8 : 4;
    prefetch_line_if(first < args.batch,
                     static_cast<const u8*>(args.sources[0].extents) + size * first);
  }
}
