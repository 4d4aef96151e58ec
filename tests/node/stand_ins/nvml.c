/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load. It plays what STAND_IN_NVML describes:
 * a line for the driver, then a line for each GPU or MIG instance. test_gpu_check.py writes them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HANG = -1, SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6 };
enum { MAX_DEVICES = 16, MIG_SLOTS = 4, UNCORRECTED = 1, VOLATILE = 0 };

typedef struct {
    int parent; /* the index of an instance's GPU, or -1 */
    int slot, handle_error, query_error, mig_mode, compute_mode, remap_pending, remap_failed;
    long long ecc; /* -1 with ECC off, as mig_mode is on a card without MIG */
    unsigned long long total, free;
    char uuid[96], name[96];
} Device;

static Device devices[MAX_DEVICES];
static int device_count, cuda_version, is_open;
static char driver_version[80];

#define NEEDS_INIT if (!is_open) return UNINITIALIZED
#define NEEDS_ANSWER NEEDS_INIT; if (d->query_error) return d->query_error

int nvmlInitWithFlags(unsigned flags) {
    const char *text = getenv("STAND_IN_NVML");
    int error, length;
    if (sscanf(text, "%d %79s %d%n", &error, driver_version, &cuda_version, &length) != 3) abort();
    while (error == HANG) pause();
    for (device_count = 0; *(text += length); device_count++) {
        Device *d = &devices[device_count];
        if (sscanf(text, "%d %d %d %d %d %d %d %d %lld %llu %llu %95s %95[^\n]%n", &d->parent, &d->slot,
                   &d->handle_error, &d->query_error, &d->mig_mode, &d->compute_mode, &d->remap_pending,
                   &d->remap_failed, &d->ecc, &d->total, &d->free, d->uuid, d->name, &length) != 13) abort();
    }
    is_open = !error;
    return error;
}

int nvmlShutdown(void) { NEEDS_INIT; is_open = 0; return SUCCESS; }
int nvmlSystemGetCudaDriverVersion(int *version) { NEEDS_INIT; *version = cuda_version; return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    NEEDS_INIT;
    snprintf(version, size, "%s", driver_version);
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    NEEDS_INIT;
    *count = 0;
    for (int i = 0; i < device_count; i++) *count += devices[i].parent < 0;
    return SUCCESS;
}

/* Whole GPUs are listed before any instance. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **d) {
    NEEDS_INIT;
    if (index >= (unsigned)device_count || devices[index].parent >= 0) return INVALID_ARGUMENT;
    *d = &devices[index];
    return devices[index].handle_error;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **d) {
    NEEDS_INIT;
    for (*d = devices; *d < devices + device_count; ++*d)
        if (!strcmp((*d)->uuid, uuid)) return (*d)->handle_error;
    return NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Device *d, unsigned rates[2]) {
    NEEDS_ANSWER;
    if (d->parent >= 0) return NOT_SUPPORTED;
    rates[0] = 80, rates[1] = 30; /* of kernels, of memory */
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device *d, char *uuid, unsigned size) {
    NEEDS_ANSWER;
    snprintf(uuid, size, "%s", d->uuid);
    return SUCCESS;
}

int nvmlDeviceGetName(Device *d, char *name, unsigned size) {
    NEEDS_ANSWER;
    snprintf(name, size, "%s", d->name);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long memory[3]) {
    NEEDS_ANSWER;
    if (d->mig_mode == 1) return NO_PERMISSION;
    memory[0] = d->total, memory[1] = d->free, memory[2] = d->total - d->free;
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(Device *d, int *mode) { NEEDS_ANSWER; *mode = d->compute_mode; return SUCCESS; }

int nvmlDeviceGetTotalEccErrors(Device *d, int type, int counter, unsigned long long *count) {
    NEEDS_ANSWER;
    if (d->ecc < 0) return NOT_SUPPORTED;
    /* Corrected errors and those of a card's whole life are common, and harmless. */
    *count = type == UNCORRECTED && counter == VOLATILE ? d->ecc : 7;
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(Device *d, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    NEEDS_ANSWER;
    if (d->mig_mode == 1 || d->parent >= 0) return NOT_SUPPORTED;
    *corrected = 3, *uncorrected = 1, *pending = d->remap_pending, *failed = d->remap_failed;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    NEEDS_ANSWER;
    if (d->mig_mode < 0) return NOT_SUPPORTED;
    *current = *pending = d->mig_mode;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { NEEDS_ANSWER; *count = MIG_SLOTS; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *id) { NEEDS_ANSWER; *id = d->slot + 1; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *id) { NEEDS_ANSWER; *id = 0; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned slot, Device **instance) {
    NEEDS_ANSWER;
    for (int i = 0; i < device_count; i++)
        if (devices[i].parent == d - devices && devices[i].slot == (int)slot) {
            *instance = &devices[i];
            return devices[i].handle_error;
        }
    return NOT_FOUND;
}
