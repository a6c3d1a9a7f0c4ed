// One variant of a kernel as a library for the host. KERNEL_FILE and KERNEL_NAME say which.
#include KERNEL_FILE

static const char* run_grid(void (*kernel)(Arguments), const Arguments& args, dim3 grid,
                            int threads, bool cooperative, std::mt19937& random) {
  emulator::kernel = [&] { kernel(args); };
  gridDim = grid;
  std::vector<dim3> programs;
  for (u32 i = 0; i < grid.x * grid.y * grid.z; i++) {
    programs.push_back({i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y});
  }
  std::shuffle(programs.begin(), programs.end(), random);
  if (cooperative) {
    emulator::run_programs(programs, threads, sizeof(Shared), random);
  } else {  // one at a time, as if a single SM were free
    for (dim3 program : programs)
      emulator::run_programs({program}, threads, sizeof(Shared), random);
  }
  return emulator::fault.c_str();
}

// Returns what went wrong, or an empty string. `combine_grid` is zeros if there is no second
// launch.
extern "C" const char* launch(const Arguments* args, int argument_bytes, u32 programs,
                              const dim3* combine_grid, const std::array<const u8*, 2>* tensors,
                              int tensor_count, int seed) {
  if (argument_bytes != sizeof(Arguments)) return "the arguments have the wrong size";
  emulator::fault.clear();
  global_memory.assign(tensors, tensors + tensor_count);
  global_memory.push_back(
      {reinterpret_cast<u8*>(zeros), reinterpret_cast<u8*>(zeros) + sizeof(zeros)});
  std::mt19937 random(seed);
  run_grid(KERNEL_NAME, *args, {programs, 1, 1}, THREADS, V.grid_barrier, random);
  return run_grid(combine_kernel, *args, *combine_grid, 32 * COMBINE_WARPS, false, random);
}
