// compute-sanitizer misreads two things that the kernels do. Its stages in .ci/gpu define
// SANITIZER, and get code that spells those out. docs/hopper.md says more.
#pragma once

enum Sanitizer { NO_SANITIZER, MEMCHECK, RACECHECK };
#ifndef SANITIZER
#define SANITIZER NO_SANITIZER
#endif

// Of a group of threads that have just met, one arrives at an mbarrier for all. racecheck cannot
// follow that order, so there each arrives for itself.
constexpr int arrivals_of(int group) { return SANITIZER == RACECHECK ? group : 1; }
constexpr bool arrives_for(int group, unsigned thread) {
  return SANITIZER == RACECHECK || thread % group == 0;
}
