/* The world that a seed gives: its ranks, machine and settings. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "core/comm.h"
#include "plan/plan.h"
#include "plan/tuning.h"
#include "test/soak/soak.h"

typedef struct {
    const char *name;
    int gpus, hosts;
    onehop_sharing best;
    bool multicast;
} machine;

static __attribute__((format(printf, 2, 3))) void set(program *made, const char *format, ...)
{
    size_t length = strlen(made->settings);
    va_list arguments;

    if (length)
        made->settings[length++] = ' ';
    va_start(arguments, format);
    vsnprintf(made->settings + length, sizeof made->settings - length, format, arguments);
    va_end(arguments);
}

/* Past 8 ranks a wait takes several batches, and past 32 a mask takes several words. */
static int draw_ranks(random_source *rng)
{
    static const int usual[] = {1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 6, 7, 8, 8};
    static const int large[] = {9, 12, 16, 17};
    static const int huge[] = {33, 36, 72};

    return one_in(rng, 150)  ? PICK(rng, huge)
           : one_in(rng, 14) ? PICK(rng, large)
                             : PICK(rng, usual);
}

static void draw_cpu(program *made, random_source *rng)
{
    const char *sets[] = {"auto", "auto", "auto", "scalar"};

#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        sets[0] = "avx2";
#endif
    made->cpus = (int)below(rng, 3);
    made->world.layout = one_in(rng, 3) ? LAYOUT_THREADS : LAYOUT_PROCESSES;
    if (one_in(rng, 2))
        made->world.max_buffer_bytes = 8 * KIB + made->world.ranks * (KIB << below(rng, 7));
    set(made, "ONEHOP_CPU_ISA=%s", PICK(rng, sets));
}

static machine draw_machine(random_source *rng, int ranks)
{
    static const machine machines[] = {
        {"h100x8", 8, 1, ONEHOP_SHARING_VMM, true},    {"h100x8", 8, 1, ONEHOP_SHARING_VMM, true},
        {"h100x8", 8, 1, ONEHOP_SHARING_VMM, true},    {"nvl16", 4, 4, ONEHOP_SHARING_FABRIC, true},
        {"nvl72", 4, 18, ONEHOP_SHARING_FABRIC, true}, {"h100x1", 1, 1, ONEHOP_SHARING_VMM},
        {"pcie-p2p", 4, 1, ONEHOP_SHARING_VMM},        {"nvlink-pairs", 4, 1, ONEHOP_SHARING_VMM},
        {"pcie-nop2p", 4, 1, ONEHOP_SHARING_HOST},
    };

    /* The first five have multicast, and the fifth a GPU for every rank. */
    return machines[ranks > 32
                        ? 4
                        : below(rng, one_in(rng, 2) ? 5 : sizeof machines / sizeof *machines)];
}

/* The fewest hosts of equal size that give each rank a GPU, if the machine has them; else 1. */
static int hosts_for(const machine *gpus, int ranks)
{
    for (int hosts = 2; hosts <= gpus->hosts; hosts++)
        if (ranks % hosts == 0 && ranks / hosts <= gpus->gpus)
            return hosts;
    return 1;
}

static void draw_fallback(program *made, random_source *rng)
{
    static const onehop_fallback modes[] = {ONEHOP_FALLBACK_NCCL, ONEHOP_FALLBACK_NCCL,
                                            ONEHOP_FALLBACK_DECLINE, ONEHOP_FALLBACK_NEVER};

    made->small_limits = true;
    made->fallback = PICK(rng, modes);
}

static void draw_gpus(program *made, random_source *rng)
{
    static const char *const modes[] = {"", "fabric", "vmm", "ipc", "host"};
    world_spec *world = &made->world;
    const machine gpus = draw_machine(rng, world->ranks);

    if (world->ranks > gpus.gpus || one_in(rng, 2))
        world->hosts = hosts_for(&gpus, world->ranks);
    made->sharing = gpus.best;
    if (world->hosts == 1) {
        world->layout = below(rng, LAYOUT_ONE_THREAD + 1);
        if (one_in(rng, 3))
            made->sharing += below(rng, ONEHOP_SHARING_HOST - gpus.best + 1);
    }
    const int sharers = howmany(world->ranks / world->hosts, gpus.gpus);
    const bool wants_multicast = !one_in(rng, 6);
    made->multicast = wants_multicast && gpus.multicast && made->sharing <= ONEHOP_SHARING_VMM &&
                      world->ranks > 2 && sharers == 1;

    set(made, "CUDASIM_MACHINE=%s CUDASIM_SEED=%zu CUDASIM_LEAKS=fail", gpus.name,
        1 + below(rng, 1000000));
    set(made, "ONEHOP_SHARING=%s", modes[made->sharing]);
    set(made, "ONEHOP_MULTICAST=%d ONEHOP_DEPENDENT_LAUNCH=%d", wants_multicast, !one_in(rng, 6));
    /* Few SMs give few lanes, and a small buffer short rounds. */
    if (one_in(rng, 2))
        set(made, "CUDASIM_SMS=%d", 2 * sharers << below(rng, 3));
    if (world->ranks > 8 || !one_in(rng, 10))
        world->max_buffer_bytes = world->ranks * (KIB << below(rng, 8));
    if (sharers == 1 && world->ranks > 1 && one_in(rng, 3))
        draw_fallback(made, rng);
}

program program_draw(uint64_t seed, bool cuda)
{
    static const char *const algorithms[] = {"auto", "one-shot", "two-shot"};
    random_source rng = {2 * seed + cuda};
    program made = {.world = {draw_ranks(&rng), cuda, .hosts = 1, .seed = seed},
                    .fallback = ONEHOP_FALLBACK_NEVER};

    (cuda ? draw_gpus : draw_cpu)(&made, &rng);
    if (!made.small_limits)
        set(&made, "ONEHOP_ALGORITHM=%s", PICK(&rng, algorithms));
    /* Short calls follow each other closely, and long ones take many rounds. */
    static const size_t cpu_kib[] = {4, 4, 16, 64, 256, 1024, 4096, 32768};
    static const size_t gpu_kib[] = {8, 32, 128, 128, 128, 128, 512, 4096};
    made.most_bytes = KIB * (cuda ? PICK(&rng, gpu_kib) : PICK(&rng, cpu_kib));
    made.wrapping = one_in(&rng, 3);
    if (made.wrapping) {
        uint64_t wrap = UINT64_C(1) << (31 + below(&rng, 2));
        set(&made, "ONEHOP_FIRST_EPOCH=%" PRIu64, wrap - 1 - below(&rng, 12));
    }
    return made;
}

static void connect_in_mode(rank *self, const program *given)
{
    onehop_config config = rank_config(self);

    config.fallback = given->fallback;
    CHECK_OK(self, rank_try_connect(self, &config));
    CHECK(self, rank_info(self).sharing == given->sharing);
    CHECK(self, !rank_info(self).multicast == !given->multicast);
}

/* Rank 0 writes the file, and the others find it by its process. */
static void connect_with_small_limits(rank *self, const program *given, random_source *rng)
{
    oh_tuning_entry entry = {self->comm->world.machine, {(size_t)16 << below(rng, 10)}};
    char path[64];

    for (int kind = 0; kind < OH_LIMITS; kind++)
        entry.limits.fallback_bytes[kind] = KIB << below(rng, 6);
    snprintf(path, sizeof path, P_tmpdir "/onehop-soak-%d", (int)rank_share(self, 0, getpid()));
    if (self->number == 0)
        CHECK_OK(self, oh_tuning_save(path, &entry));
    rank_setenv(self, "ONEHOP_TUNING", path);
    connect_in_mode(self, given);
    if (self->number == 0)
        unlink(path);
    CHECK(self, self->comm->world.routes.limits.one_shot_bytes == entry.limits.one_shot_bytes);
}

void program_connect(rank *self, const program *given, random_source *rng)
{
    connect_in_mode(self, given);
    if (given->small_limits)
        connect_with_small_limits(self, given, rng);
}
