// In a kernel's place, this writes each program's splits to the output, as test_schedule.py's
// Triton kernel does.
#include "combine.cuh"

constexpr int MOST_SPLITS = 64, FIELDS = 8;
using Shared = Plan;

DEVICE void describe(const Arguments& args, const Split& split, int* fields) {
  const auto slot_at = [&](int position) {
    const Span span = find_span(split, position / V.block_n * V.block_n);
    const int token = position % V.block_n;
    const Location at = locate(args, span, token, load_entry(args, span, token));
    return at.present ? int(at.page * args.sources[span.source].page_size.value + at.offset) : -1;
  };
  const int described[FIELDS] = {split.first_row,
                                 split.rows,
                                 split.start,
                                 split.stop,
                                 slot_at(split.start),
                                 slot_at(split.stop - 1),
                                 count_visible(args, split, 0),
                                 count_visible(args, split, split.rows - 1)};
  for (int i = 0; i < FIELDS; i++) fields[i] = described[i];
}

extern "C" __global__ void schedule_kernel(const __grid_constant__ Arguments args) {
  Plan& plan = dynamic_shared<Plan>();
  int* fields = reinterpret_cast<int*>(args.out.data) + blockIdx.x * MOST_SPLITS * FIELDS;
  Round round = {};
  do {
    round = threadIdx.x < PLANNERS ? plan_round(args, plan, round) : await_round(plan, round);
    for (int item = round.first; item < round.stop && threadIdx.x == THREADS - 1; item++) {
      if (plan[item].rows == 0) continue;
      describe(args, plan[item], fields);
      fields += FIELDS;
    }
  } while (!round.is_last);
}
