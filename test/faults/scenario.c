#include "test/faults/scenario.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEADLINE_S 200
#define SMALL_BUFFER_BYTES ((size_t)128 << 10)

static int log_fd = -1;

static const char *log_text(void)
{
    static _Thread_local char text[1 << 16];
    ssize_t length = pread(log_fd, text, sizeof text - 1, 0);

    text[length < 0 ? 0 : length] = '\0';
    return text;
}

bool log_says(const char *words)
{
    return strstr(log_text(), words);
}

void log_print(void)
{
    fputs(log_text(), stderr);
}

static void start_log(void)
{
    if (log_fd >= 0)
        close(log_fd);
    log_fd = memfd_create("log", MFD_CLOEXEC);
    assert_return_code(fcntl(log_fd, F_SETFL, O_APPEND), 0);
}

long driver_holds(const char *kind)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(cudasim_live) *live = driver ? dlsym(driver, "cudasim_live") : NULL;

    return live ? live(kind) : -1;
}

void *find_in_nccl(const char *name)
{
    return dlsym(dlopen("libnccl.so.2", RTLD_NOW), name);
}

static int open_descriptors(const rank *self)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;

    CHECK(self, folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* Sets up the process, and gives the number of its descriptors. */
static int prepare(const rank *self, const scenario *given)
{
    dup2(log_fd, STDERR_FILENO);
    apply_variables("ONEHOP_LOG=info CUDASIM_LOG=1");
    apply_variables(given->settings);
    apply_variables(self->number < LENGTH(given->own) ? given->own[self->number] : NULL);
    if (driver_holds(NULL) < 0)
        rank_fail(self, "these tests need the simulated driver in LD_LIBRARY_PATH");
    /* The driver keeps descriptors of its own. If it does not start, the body will see. */
    oh_cuda_open();
    return open_descriptors(self);
}

/* A buffer that peers may still reach is freed by a later create or destroy, once the peers'
 * goodbyes have come. */
static void check_nothing_is_left(const rank *self, int descriptors)
{
    for (int tries = 0; tries < 100 && driver_holds(NULL); tries++) {
        onehop_comm *alone = NULL;
        sleep_ms(tries);
        onehop_comm_create_all(NULL, 1, NULL, &alone);
        onehop_comm_destroy(alone);
    }
    if (driver_holds(NULL))
        rank_fail(self, "%ld of the driver's objects have leaked", driver_holds(NULL));
    if (IN_NCCL(cudasim_nccl_live)("communicators"))
        rank_fail(self, "a communicator of NCCL's has leaked");
    if (open_descriptors(self) != descriptors)
        rank_fail(self, "%d descriptors have leaked", open_descriptors(self) - descriptors);
}

static void play(rank *self, const void *argument)
{
    const scenario *given = argument;
    bool owns_process = self->layout == LAYOUT_PROCESSES || self->number == 0;
    int descriptors = owns_process ? prepare(self, given) : 0;

    rank_meet(self);
    given->body(self, given);
    /* After a death nothing collective can follow, and such a body opens no device. */
    if (self->comm || self->stream) {
        rank_disconnect(self);
        device_close(self);
    }
    if (owns_process)
        check_nothing_is_left(self, descriptors);
}

void scenario_run(const scenario *given)
{
    const world_spec spec = {given->ranks, !given->on_cpu,     given->layout,
                             given->hosts, SMALL_BUFFER_BYTES, .deadline_s = DEADLINE_S};

    start_log();
    team_run_once(spec, play, given, sizeof *given);
}

onehop_config bare_config(const rank *self, int device)
{
    rank twin = rank_twin(self, false);
    onehop_config config = rank_config(&twin);

    config.device = device;
    return config;
}

void connect_as_expected(rank *self, const scenario *given, const onehop_config *config)
{
    const outcome *expected = &given->expected;
    onehop_status status = rank_try_connect(self, config);

    if (expected->status) {
        CHECK_STATUS(self, status, expected->status, expected->says[0], expected->says[1]);
        CHECK(self, !self->comm);
        return;
    }
    CHECK_OK(self, status);
    CHECK(self, rank_info(self).sharing == expected->sharing);
    CHECK(self, rank_info(self).multicast == expected->multicast);
    for (int i = 0; i < LENGTH(expected->says); i++)
        if (expected->says[i] && !log_says(expected->says[i]))
            rank_fail(self, "the log does not say \"%s\"", expected->says[i]);
}

void connect_with_fallback(rank *self, const scenario *given)
{
    onehop_config config = rank_config(self);

    config.fallback = ONEHOP_FALLBACK_DEFAULT;
    connect_as_expected(self, given, &config);
}

/* Reserved words go through the side words, which a failed mode may have left dirty. */
void check_calls(rank *self)
{
    call calls[] = {
        {ALL_GATHER, 9, ONEHOP_U32, .values = VALUES_RESERVED},
        {ALL_REDUCE, 1200, ONEHOP_BF16},
        {REDUCE_SCATTER, 40, ONEHOP_F32},
    };

    calls_run(self, calls, LENGTH(calls));
}

void connect_and_call(rank *self, const scenario *given)
{
    onehop_config config = rank_config(self);

    connect_as_expected(self, given, &config);
    if (self->comm)
        check_calls(self);
}
