// What the stand-in has been asked to do so far. stand_in/__init__.py has the same fields.
#pragma once
#include <atomic>
#include <cstdlib>

struct Counts {
    std::atomic<long> launches, waits, collectives, collective_bytes;
};

extern "C" Counts stand_in_counts;

inline long from_environment(const char* name, long otherwise) {
    const char* value = getenv(name);
    return value ? atol(value) : otherwise;
}
