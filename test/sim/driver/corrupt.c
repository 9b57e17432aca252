/* A result is found by comparing, before and after a kernel, the first bytes at each address among
 * its parameters. */
#include "corrupt.h"

#include "base.h"
#include "engine.h"
#include "entry.h"
#include "space.h"

#include <stdlib.h>
#include <string.h>

/* A bit of the fourth byte: the top of the exponent of a float, or of a second 16-bit one. */
enum { SAMPLE_BYTES = 4, HIGH_BIT = 0x40 };

struct samples {
    char bytes[SAMPLE_BYTES]; /* one for each 8 bytes of the parameters */
};

CUresult cudasim_runtime_allocate(CUdeviceptr *address, size_t bytes)
{
    TRY(cuMemAlloc(address, bytes));
    driver_lock();
    space_find(*address)->of_runtime = true;
    driver_unlock();
    return CUDA_SUCCESS;
}

static size_t word_count(const struct operation *kernel)
{
    return kernel->work.payload_bytes / sizeof(CUdeviceptr);
}

/* NULL unless that word of the parameters points to the program's memory. */
static char *target_of(const struct operation *kernel, size_t word)
{
    CUdeviceptr address = ((const CUdeviceptr *)kernel->work.payload)[word];
    const struct mapping *mapping = space_find(address);
    if (!mapping || !mapping->of_runtime || address + SAMPLE_BYTES > mapping->base + mapping->bytes)
        return NULL;
    return memory_touch(mapping->memory, address - mapping->base, SAMPLE_BYTES, false);
}

void corrupt_prepare(struct operation *kernel)
{
    if (!has_planned_failures() || kernel->samples || is_pending(kernel->prerequisite))
        return;
    kernel->samples = allocate(word_count(kernel) * sizeof *kernel->samples);
    for (size_t word = 0; word < word_count(kernel); word++) {
        const char *target = target_of(kernel, word);
        if (target)
            memcpy(kernel->samples[word].bytes, target, SAMPLE_BYTES);
    }
}

static char *find_result(const struct operation *kernel)
{
    for (size_t word = 0; kernel->samples && word < word_count(kernel); word++) {
        char *target = target_of(kernel, word);
        if (target && memcmp(target, kernel->samples[word].bytes, SAMPLE_BYTES) != 0)
            return target + SAMPLE_BYTES - 1;
    }
    return NULL;
}

void corrupt_result(struct operation *kernel)
{
    char *changed = find_result(kernel);
    if (changed && planned_failure(KERNEL_RESULT) != CUDA_SUCCESS) {
        *changed ^= HIGH_BIT;
        say("a kernel's result was corrupted");
    }
    free(kernel->samples);
    kernel->samples = NULL;
}
