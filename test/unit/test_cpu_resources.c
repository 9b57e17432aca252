/* What a CPU rank takes from the machine: memory, pages, and processor time while it waits. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "test/unit/cpu_ranks.h"

#define MIB ((size_t)1 << 20)
#define LATE_MS 1000

static struct rusage usage(void)
{
    struct rusage used;

    getrusage(RUSAGE_SELF, &used);
    return used;
}

/* The peak after calls in place on `bytes`, in KiB. */
static long peak_after_calls(rank *self, size_t bytes)
{
    call calls[] = {{ALL_GATHER, bytes / 2, ONEHOP_U8, .in_place = true},
                    {ALL_REDUCE, bytes, ONEHOP_U8, .in_place = true},
                    {REDUCE_SCATTER, bytes / 2, ONEHOP_U8, .in_place = true}};

    for (int i = 0; i < LENGTH(calls); i++)
        calls_run(self, &calls[i], 1);
    return usage().ru_maxrss;
}

/* The peak also shows memory that a call takes and gives back. */
ON_RANKS(peak_memory_is_the_same_for_640_mib_as_for_64, 2)
{
#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
    rank_skip(self, "the sanitizer's own memory would be counted");
#endif
    memset(device_reserve(self, 641 * MIB), 1, 641 * MIB);
    const long before = usage().ru_maxrss;
    rank_connect(self);
    const long small = peak_after_calls(self, 64 * MIB) - before;
    const long large = peak_after_calls(self, 640 * MIB) - before;
    if (small > 4096 || large > small + 512)
        rank_fail(self, "the peak grew by %ld KiB, and then by %ld KiB", small, large - small);
}

/* A rank's page tables show what it has touched. */
ON_RANKS(a_new_rank_has_touched_its_own_region_and_no_other, 3)
{
    const size_t page = sysconf(_SC_PAGESIZE);
    const int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);

    if (map < 0)
        rank_skip(self, "/proc/self/pagemap cannot be read");
    rank_connect(self);
    const oh_shm *shm = shm_of(self);
    for (size_t offset = 0; offset < self->world_size * shm->region_bytes; offset += page) {
        uint64_t entry;
        const off_t place = (uintptr_t)(shm->memory + offset) / page * sizeof entry;
        CHECK(self, pread(map, &entry, sizeof entry, place) == sizeof entry);
        CHECK(self, entry >> 63 == (offset / shm->region_bytes == (size_t)self->number));
    }
    close(map);
}

static void wait_for_rank_1(const rank *self)
{
    const call nothing = {ALL_REDUCE, 0, ONEHOP_F32, .delay_ms = self->number == 1 ? LATE_MS : 0};

    CHECK_OK(self, call_start(self, &nothing));
}

static long busy_us(void)
{
    const struct rusage used = usage();

    return (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000 + used.ru_utime.tv_usec +
           used.ru_stime.tv_usec;
}

/* Processor time, of every thread, which a busy machine does not stretch. */
ON_RANKS(a_long_wait_takes_under_1_percent_of_a_cpu, 2)
{
    rank_connect(self);
    const long before = busy_us();
    wait_for_rank_1(self);
    const long spent = busy_us() - before;
    if (self->number == 0)
        printf("a wait of %d ms took %ld us of processor time\n", LATE_MS, spent);
    CHECK(self, spent <= LATE_MS * 1000 / 100);
}

ON_RANKS(a_long_wait_warns_once_and_names_the_late_rank, 2)
{
    const char *const warning = "a call has waited over 0.05 s for rank 1, and waits on";
    const int log = memfd_create("log", MFD_CLOEXEC);
    char text[1024] = "";

    rank_setenv(self, "ONEHOP_WARN_AFTER", "50ms");
    rank_connect(self);
    CHECK(self, dup2(log, STDERR_FILENO) >= 0);
    wait_for_rank_1(self);
    CHECK(self, pread(log, text, sizeof text - 1, 0) >= 0);
    const char *first = strstr(text, warning);
    CHECK(self, self->number == 0 ? first && !strstr(first + 1, warning) : !first);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(peak_memory_is_the_same_for_640_mib_as_for_64),
        cmocka_unit_test(a_new_rank_has_touched_its_own_region_and_no_other),
        cmocka_unit_test(a_long_wait_takes_under_1_percent_of_a_cpu),
        cmocka_unit_test(a_long_wait_warns_once_and_names_the_late_rank),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
