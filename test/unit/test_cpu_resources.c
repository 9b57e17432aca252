/* What a CPU rank takes from the machine: memory, pages, and processor time while it waits. */
#include <sys/resource.h>

#include "test/unit/cpu_world.h"

#define MIB (1 << 20)
#define LATE_US 1000000

static struct rusage usage(void)
{
    struct rusage used;

    assert_int_equal(getrusage(RUSAGE_SELF, &used), 0);
    return used;
}

/* In place, on inputs of rank + 1 in every byte. */
static void check_large_calls(char *const buffers[2], size_t bytes)
{
    const struct {
        oh_collective collective;
        char ends[2]; /* the first byte on rank 0, and the last on rank 1, afterwards */
    } steps[] = {{OH_ALL_GATHER, {1, 2}}, {OH_ALL_REDUCE, {2, 4}}, {OH_REDUCE_SCATTER, {4, 8}}};

    for (int rank = 0; rank < 2; rank++)
        memset(buffers[rank], rank + 1, bytes);
    for (int i = 0; i < 3; i++) {
        const oh_collective collective = steps[i].collective;
        for (int rank = 0; rank < 2; rank++) {
            char *own = buffers[rank] + rank * bytes / 2;
            world[rank].shape = (oh_shape){collective == OH_ALL_REDUCE ? bytes : bytes / 2,
                                           collective, ONEHOP_U8, .op = ONEHOP_SUM};
            world[rank].send = collective == OH_ALL_GATHER ? own : buffers[rank];
            world[rank].recv = collective == OH_REDUCE_SCATTER ? own : buffers[rank];
        }
        on_every_rank(call, ONEHOP_OK);
        assert_int_equal(buffers[0][0], steps[i].ends[0]);
        assert_int_equal(buffers[1][bytes - 1], steps[i].ends[1]);
    }
}

/* The peak also shows memory that a call takes and gives back. */
static void peak_memory_is_the_same_for_640_mib_as_for_64(void **state)
{
#ifdef __SANITIZE_THREAD__
    skip(); /* TSan's own memory would be counted */
#endif
    char *const buffers[] = {malloc(640 * MIB), malloc(640 * MIB)};

    (void)state;
    for (int rank = 0; rank < 2; rank++) {
        assert_non_null(buffers[rank]);
        memset(buffers[rank], 1, 640 * MIB);
    }
    const long before_kib = usage().ru_maxrss;
    create(2, 0, ONEHOP_OK);
    check_large_calls(buffers, 64 * MIB);
    const long small_kib = usage().ru_maxrss - before_kib;
    check_large_calls(buffers, 640 * MIB);
    const long large_kib = usage().ru_maxrss - before_kib;
    free(buffers[0]);
    free(buffers[1]);
    assert_in_range(small_kib, 0, 8192);
    assert_in_range(large_kib, 0, small_kib + 512);
}

/* Each rank has its own mapping, whose page tables show what that rank has touched. */
static void a_new_rank_has_touched_its_own_region_and_no_other(void **state)
{
    const size_t page = sysconf(_SC_PAGESIZE);
    FILE *map = fopen("/proc/self/pagemap", "re");

    (void)state;
    if (!map)
        skip();
    create(3, 0, ONEHOP_OK);
    for (int rank = 0; rank < world_size; rank++) {
        const oh_shm *shm = shm_of(rank);
        for (size_t offset = 0; offset < world_size * shm->region_bytes; offset += page) {
            uint64_t entry;
            const off_t place = (uintptr_t)(shm->memory + offset) / page * sizeof entry;
            assert_int_equal(pread(fileno(map), &entry, sizeof entry, place), sizeof entry);
            assert_int_equal(entry >> 63, offset / shm->region_bytes == (size_t)rank);
        }
    }
    fclose(map);
}

static void come_late(member *self)
{
    if (self->config.rank == 1)
        usleep(LATE_US);
    self->status = onehop_all_reduce(NULL, NULL, 0, ONEHOP_F32, ONEHOP_SUM, self->comm, NULL);
}

static long busy_us(void)
{
    const struct rusage used = usage();

    return (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000 + used.ru_utime.tv_usec +
           used.ru_stime.tv_usec;
}

/* Processor time, of every thread, which a busy machine does not stretch. */
static void a_long_wait_takes_under_1_percent_of_a_cpu(void **state)
{
    (void)state;
    create(2, 0, ONEHOP_OK);
    const long before = busy_us();
    on_every_rank(come_late, ONEHOP_OK);
    const long spent = busy_us() - before;
    print_message("a wait of %d us took %ld us of processor time\n", LATE_US, spent);
    assert_in_range(spent, 0, LATE_US / 100);
}

static void a_long_wait_warns_once_and_names_the_late_rank(void **state)
{
    const char *const warning = "a call has waited over 0.05 s for rank 1, and waits on";
    const int terminal = dup(STDERR_FILENO);
    FILE *log = tmpfile();
    char text[1024] = "";

    (void)state;
    setenv("ONEHOP_WARN_AFTER", "50ms", 1);
    create(2, 0, ONEHOP_OK);
    dup2(fileno(log), STDERR_FILENO);
    on_every_rank(come_late, ONEHOP_OK);
    dup2(terminal, STDERR_FILENO);
    close(terminal);
    assert_true(pread(fileno(log), text, sizeof text - 1, 0) > 0);
    fclose(log);
    const char *first = strstr(text, warning);
    assert_non_null(first);
    assert_null(strstr(first + 1, warning));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(peak_memory_is_the_same_for_640_mib_as_for_64),
        TEST(a_new_rank_has_touched_its_own_region_and_no_other),
        TEST(a_long_wait_takes_under_1_percent_of_a_cpu),
        TEST(a_long_wait_warns_once_and_names_the_late_rank),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
