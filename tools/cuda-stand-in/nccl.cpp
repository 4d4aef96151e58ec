// A stand-in for NCCL. The ranks map one file, which has a slot for each, and a collective returns when it is done.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "counts.h"

namespace {

constexpr size_t HEADER_BYTES = 4096, SLOT_BYTES = size_t(1) << 31;
enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4 };
enum { FLOAT32 = 7, FLOAT64 = 8, SUM = 0 };
constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // by ncclDataType_t

// STAND_IN_FAULT plays two faults of real nodes.
bool has_fault(const char* name) {
    const char* fault = getenv("STAND_IN_FAULT");
    return fault && !strcmp(fault, name);
}

struct UniqueId {
    char path[128];
};

struct Communicator {
    int size, rank;
    char* shared;
    long meetings = 0;

    char* slot(int owner) { return shared + HEADER_BYTES + owner * SLOT_BYTES; }

    void meet() {
        auto& arrivals = *reinterpret_cast<std::atomic<long>*>(shared);
        arrivals++, meetings++;
        while (arrivals < meetings * size) usleep(100);
    }

    // Every rank shows its data, `read` looks at all of them, and no slot changes before all have looked.
    template <class Read>
    int exchange(const void* own, size_t bytes, Read read) {
        stand_in_counts.collectives++, stand_in_counts.collective_bytes += bytes;
        memcpy(slot(rank), own, bytes);
        meet();
        read();
        meet();
        return SUCCESS;
    }

    template <class Number>
    void add_up(void* result, size_t start, size_t count) {
        for (size_t i = 0; i < count; i++) {
            Number sum = 0;
            for (int owner = 0; owner < size; owner++) sum += reinterpret_cast<Number*>(slot(owner))[start + i];
            static_cast<Number*>(result)[i] = sum;
        }
    }

    int reduce(const void* own, size_t total, void* result, size_t start, size_t count, int type, int operation) {
        if (operation != SUM || (type != FLOAT32 && type != FLOAT64)) return INVALID_ARGUMENT;
        return exchange(own, total * WIDTHS[type], [&] {
            type == FLOAT32 ? add_up<float>(result, start, count) : add_up<double>(result, start, count);
        });
    }
};

}  // namespace

extern "C" {

int ncclGetVersion(int* version) { return *version = 22705, SUCCESS; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = SUCCESS; }
const char* ncclGetErrorString(int) { return "the stand-in cannot do this"; }
const char* ncclGetLastError(Communicator*) { return ""; }

int ncclGetUniqueId(UniqueId* id) {
    strcpy(id->path, "/tmp/stand-in-nccl-XXXXXX");
    return close(mkstemp(id->path)) ? SYSTEM_ERROR : SUCCESS;
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank) {
    size_t bytes = HEADER_BYTES + size * SLOT_BYTES;
    int file = open(id.path, O_RDWR);
    if (file < 0 || ftruncate(file, bytes)) return SYSTEM_ERROR;
    void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    *made = new Communicator{size, rank, static_cast<char*>(shared)};
    (*made)->meet();
    unlink(id.path);
    return SUCCESS;
}

int ncclAllReduce(void* own, void* result, size_t count, int type, int operation, Communicator* ranks) {
    if (has_fault("p2p") && !getenv("NCCL_P2P_DISABLE")) return SYSTEM_ERROR;
    return ranks->reduce(own, count, result, 0, count, type, operation);
}

int ncclReduceScatter(void* own, void* result, size_t count, int type, int operation, Communicator* ranks) {
    return ranks->reduce(own, count * ranks->size, result, count * ranks->rank, count, type, operation);
}

int ncclAllGather(void* own, char* result, size_t count, int type, Communicator* ranks) {
    size_t bytes = count * WIDTHS[type];
    return ranks->exchange(own, bytes, [&] {
        for (int owner = 0; owner < ranks->size; owner++) memcpy(result + owner * bytes, ranks->slot(owner), bytes);
    });
}

int ncclBroadcast(void* own, void* result, size_t count, int type, int root, Communicator* ranks) {
    while (has_fault("spin")) continue;
    size_t bytes = count * WIDTHS[type];
    return ranks->exchange(own, bytes, [&] { memcpy(result, ranks->slot(root), bytes); });
}

int ncclBcast(void* data, size_t count, int type, int root, Communicator* ranks) {
    return ncclBroadcast(data, data, count, type, root, ranks);
}
}
