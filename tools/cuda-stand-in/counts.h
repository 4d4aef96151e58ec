// What the stand-in has been asked to do so far. stand_in/__init__.py has the same fields.
#pragma once
#include <atomic>

struct Counts {
    std::atomic<long> launches, waits, collectives, collective_bytes;
};

extern "C" Counts stand_in_counts;
