/* Chooses the device and the ranks, and starts them. */
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "bench/run/measure.h"
#include "bench/run/tune.h"
#include "team/launcher.h"
#include "tools/children.h"
#include "tools/run/spawn.h"

#ifdef OH_WITH_CUDA
#include "bench/cuda/nccl.h"
#endif

#define MOST_DEFAULT_CPU_RANKS 8
#define NO_RANK (-1) /* for a process that is not one rank of several */

/* The most hardware queues from a process to one GPU. Ranks that share a queue deadlock. */
#define QUEUES_PER_GPU 32

typedef struct {
    bench_options options;
    oh_launcher launcher;
    const bench_device *device;
    int gpus;
    char why_cpu[OH_MESSAGE_BYTES]; /* empty unless the CPU is only the second choice */
} job;

typedef struct {
    const job *job;
    onehop_comm *comm;
    pthread_t thread;
    onehop_status status;
    bool right;
    char error[OH_MESSAGE_BYTES];
} rank_thread;

__attribute__((format(printf, 2, 3))) static void say(int rank, const char *format, ...)
{
    char text[2 * OH_MESSAGE_BYTES];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (rank == NO_RANK)
        dprintf(STDERR_FILENO, "onehop-bench: %s\n", text);
    else
        dprintf(STDERR_FILENO, "onehop-bench: rank %d: %s\n", rank, text);
}

/* An error that the ranks have shared starts with whose it is: "rank 5: ". Only that rank prints
 * it; on the others the result is false. */
static bool say_error(int rank, const char *error)
{
    char *end = NULL;
    long owner = strncmp(error, "rank ", 5) ? 0 : strtol(error + 5, &end, 10);
    bool shared = end && *end == ':';

    if (shared && rank != NO_RANK && owner != rank)
        return false;
    say(shared ? NO_RANK : rank, "%s", error);
    return true;
}

static int own_rank(const job *self)
{
    return self->launcher.world_size > 1 ? self->launcher.rank : NO_RANK;
}

/* A launcher may end the job at the first exit, so a rank with nothing to say is not the first. */
static int fail(int rank)
{
    if (!say_error(rank, onehop_last_error()))
        sleep(1);
    return EXIT_FAILURE;
}

#ifdef OH_WITH_CUDA
static onehop_status ask_driver(void *count, int child)
{
    (void)child;
    OH_TRY(oh_cuda_open());
    OH_TRY(OH_CU(DeviceGetCount, count));
    return *(int *)count ? ONEHOP_OK : oh_fail(ONEHOP_ERR_CUDA, "the CUDA driver shows no GPU");
}

/* The driver starts threads, and a process that starts ranks must have none. So that one asks in a
 * child. */
static onehop_status count_gpus(job *self)
{
    int *count =
        mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (count == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    onehop_status status = self->launcher.world_size > 1 ? ask_driver(count, 0)
                                                         : oh_run_children(ask_driver, count, 1);
    self->gpus = status ? 0 : *count;
    munmap(count, sizeof *count);
    return status;
}
#endif

static onehop_status choose_device(job *self)
{
    self->device = &bench_device_cpu;
    if (self->options.device == BENCH_CPU)
        return ONEHOP_OK;
#ifdef OH_WITH_CUDA
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    onehop_status status = count_gpus(self);
    if (!status)
        self->device = &bench_device_cuda;
#else
    onehop_status status = oh_fail(ONEHOP_ERR_UNSUPPORTED, OH_WITHOUT_NVCC);
#endif
    if (status)
        snprintf(self->why_cpu, sizeof self->why_cpu, "%s", onehop_last_error());
    return self->options.device == BENCH_CUDA ? status : ONEHOP_OK;
}

static onehop_status choose_ranks(job *self)
{
    bench_options *options = &self->options;
    const oh_launcher *launcher = &self->launcher;

    if (launcher->world_size > 1) {
        if (options->ranks && options->ranks != launcher->world_size)
            return oh_fail(ONEHOP_ERR_ARGUMENT, "-n asks for %d ranks, but %s started %d",
                           options->ranks, launcher->name, launcher->world_size);
        if (options->one_process)
            return oh_fail(ONEHOP_ERR_ARGUMENT, "--one-process cannot run under %s, with %d ranks",
                           launcher->name, launcher->world_size);
    }
    if (launcher->name && !options->ranks)
        options->ranks = launcher->world_size;
    if (!options->ranks) {
        int units = self->gpus ? self->gpus : bench_count_cores();
        int most = self->gpus ? ONEHOP_MAX_RANKS : MOST_DEFAULT_CPU_RANKS;
        options->ranks = units < 2 ? 2 : units > most ? most : units;
    }
    return ONEHOP_OK;
}

/* The kernel would grant the memory, and kill a rank later. */
static onehop_status check_host_memory(const bench_options *options)
{
    size_t present = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    bench_row rows[BENCH_MAX_SIZES];

    for (int i = 0; i < options->collective_count; i++) {
        int count = bench_make_rows(options, options->collectives[i], options->ranks, rows);
        for (const bench_row *row = rows; row < rows + count; row++) {
            size_t call_bytes = bench_call_bytes(row, options->in_place);
            size_t needed =
                options->ranks * call_bytes * bench_device_cpu.batch_calls(options, call_bytes);
            if (needed > present / 4 * 3)
                return oh_fail(ONEHOP_ERR_ARGUMENT,
                               "%s of %zu bytes on %d ranks needs %zu MiB of memory, more than "
                               "three quarters of this machine's %zu MiB",
                               row->what->name, row->bytes, options->ranks, needed >> 20,
                               present >> 20);
        }
    }
    return ONEHOP_OK;
}

static onehop_status settle(job *self)
{
    oh_settings settings;

    OH_TRY(oh_settings_read(&settings));
    OH_TRY(choose_device(self));
    OH_TRY(choose_ranks(self));
    return self->gpus ? ONEHOP_OK : check_host_memory(&self->options);
}

static void *run_rank(void *argument)
{
    rank_thread *self = argument;

    self->status = bench_measure(&self->job->options, self->job->device, self->comm, &self->right);
    snprintf(self->error, sizeof self->error, "%s", onehop_last_error());
    onehop_comm_destroy(self->comm);
    return NULL;
}

/* Our column is always our own kernel, whatever the planner would pick. */
static onehop_config own_kernels(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;

    config.fallback = ONEHOP_FALLBACK_NEVER;
    return config;
}

static int run_as_one_rank(const job *self)
{
    const oh_launcher *launcher = &self->launcher;
    onehop_config config = own_kernels();
    rank_thread rank = {.job = self};

    config.device = !self->gpus                ? ONEHOP_DEVICE_CPU
                    : launcher->local_rank < 0 ? ONEHOP_DEVICE_LOCAL_RANK
                                               : launcher->local_rank % self->gpus;
    if (self->why_cpu[0] && launcher->rank == 0)
        say(NO_RANK, "using the CPU: %s", self->why_cpu);
    if (onehop_comm_create(&config, &rank.comm)) {
        /* Perhaps this rank alone found no GPU. */
        if (self->why_cpu[0] && launcher->rank != 0)
            say(launcher->rank, "using the CPU: %s", self->why_cpu);
        return fail(own_rank(self));
    }
    run_rank(&rank);
    if (!rank.status)
        return rank.right ? EXIT_SUCCESS : EXIT_FAILURE;
    oh_set_error("%s", rank.error);
    return fail(own_rank(self));
}

static int join_threads(rank_thread *ranks, int count)
{
    bool good = true;

    for (int rank = 0; rank < count; rank++) {
        pthread_join(ranks[rank].thread, NULL);
        if (ranks[rank].status)
            say_error(rank, ranks[rank].error);
        good &= !ranks[rank].status && ranks[rank].right;
    }
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_as_threads(const job *self)
{
    int count = self->options.ranks;
    const onehop_config config = own_kernels();
    int devices[ONEHOP_MAX_RANKS] = {0};
    onehop_comm *comms[ONEHOP_MAX_RANKS];
    rank_thread ranks[ONEHOP_MAX_RANKS] = {0};

    if (count > self->gpus * QUEUES_PER_GPU) {
        oh_set_error("%d ranks are too many: at most %d can share a GPU, and there are %d GPUs",
                     count, QUEUES_PER_GPU, self->gpus);
        return fail(NO_RANK);
    }
    for (int rank = 0; rank < count; rank++)
        devices[rank] = rank % self->gpus;
    if (onehop_comm_create_all(&config, count, devices, comms))
        return fail(NO_RANK);
    for (int rank = 0; rank < count; rank++) {
        ranks[rank] = (rank_thread){.job = self, .comm = comms[rank]};
        if (pthread_create(&ranks[rank].thread, NULL, run_rank, &ranks[rank])) {
            say(rank, "its thread could not be started");
            _exit(EXIT_FAILURE);
        }
    }
    return join_threads(ranks, count);
}

/* Each process runs this program again, and finds itself under a launcher. */
static int run_as_processes(const job *self, char **argv)
{
    static char program[PATH_MAX];
    int ranks = self->options.ranks;

    if (realpath("/proc/self/exe", program))
        argv[0] = program;
    return oh_spawn_ranks(ranks, self->gpus ? OH_BIND_NONE : OH_BIND_CORE, false, argv);
}

/* For a process that runs ranks itself, before it has threads. */
static void prepare_process(job *self)
{
    bench_options *options = &self->options;

    if (options->tuning_file)
        bench_tune_set_environment();
#ifdef OH_WITH_CUDA
    if (!self->gpus || options->no_nccl)
        return;
    bench_nccl_set_environment();
    /* With NCCL_DEBUG set, NCCL prints on the standard output. */
    if (options->json) {
        options->json_fd = dup(STDOUT_FILENO);
        dup2(STDERR_FILENO, STDOUT_FILENO);
    }
#endif
}

int main(int argc, char **argv)
{
    job self = {0};

    if (oh_launcher_detect(&self.launcher))
        return fail(NO_RANK);
    bench_parse_options(self.launcher.rank, argc, argv, &self.options);
    if (settle(&self))
        return fail(own_rank(&self));

    bool one_rank = self.options.ranks == self.launcher.world_size;
    bool threads = self.gpus && (self.options.one_process || self.gpus < self.options.ranks);
    if (!one_rank && !threads)
        return run_as_processes(&self, argv);
    prepare_process(&self);
    return one_rank ? run_as_one_rank(&self) : run_as_threads(&self);
}
