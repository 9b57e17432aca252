#include "team/launcher.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"
#include "team/ancestry.h"

enum { RANK, WORLD_SIZE, FIRST_JOB_VARIABLE };

typedef struct {
    const char *name;
    /* The rank, the world size, and then whatever tells one job from another. */
    const char *variables[8];
    const char *local_rank, *local_size;
    bool (*is_present)(void); /* besides the rank; may be NULL */
    /* Its variables can be the same in two jobs, so the launcher's process tells them apart. */
    bool job_is_process;
} launcher_kind;

static bool is_set(const char *name)
{
    return oh_environment(name) != NULL;
}

static bool is_torchrun(void)
{
    return is_set("TORCHELASTIC_RUN_ID");
}

static bool is_deepspeed(void)
{
    return !is_torchrun() && is_set("LOCAL_SIZE") && is_set("CROSS_RANK");
}

/* RANK alone is too common a name to mean anything. */
static bool is_like_torchrun(void)
{
    return !is_torchrun() && !is_deepspeed() && is_set("WORLD_SIZE");
}

/* A batch script has a rank too, but no step; salloc's shell has a step with a reserved number. */
static bool is_srun(void)
{
    const char *step = oh_environment("SLURM_STEP_ID");
    uint64_t number;

    return step && oh_parse_whole(oh_trim(step), 0xffffffefU, &number);
}

/* srun --mpi=pmi2 sets PMI_RANK as well. */
static bool is_hydra(void)
{
    return is_set("MPI_LOCALRANKID") || !is_srun();
}

/* Where the processes do not show which launcher is innermost, it is the first of these. */
static const launcher_kind kinds[] = {
    {"onehop-run",
     {"ONEHOP_RANK", "ONEHOP_WORLD_SIZE", "ONEHOP_JOB"},
     "ONEHOP_RANK",
     "ONEHOP_WORLD_SIZE",
     NULL,
     false},
    {"torchrun",
     {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
      "TORCHELASTIC_RESTART_COUNT"},
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     is_torchrun,
     false},
    {"deepspeed",
     {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
     "LOCAL_RANK",
     "LOCAL_SIZE",
     is_deepspeed,
     true},
    {"torchrun-style",
     {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     is_like_torchrun,
     false},
    {"Open MPI",
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid",
      "OMPI_MCA_orte_hnp_uri", "PMIX_SERVER_URI2"},
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     NULL,
     false},
    {"MPICH", {"PMI_RANK", "PMI_SIZE"}, "MPI_LOCALRANKID", "MPI_LOCALNRANKS", is_hydra, true},
    {"srun",
     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"},
     "SLURM_LOCALID",
     NULL,
     is_srun,
     false},
};

#define KIND_COUNT (sizeof kinds / sizeof *kinds)

static bool is_present(const launcher_kind *kind)
{
    return is_set(kind->variables[RANK]) && (!kind->is_present || kind->is_present());
}

static bool names_its_job(const launcher_kind *kind)
{
    for (int i = FIRST_JOB_VARIABLE; kind->variables[i]; i++)
        if (is_set(kind->variables[i]))
            return true;
    return false;
}

/* A script that only copies its launcher's rank into RANK has not launched anything. */
static int distance(const launcher_kind *kind)
{
    if (kind->is_present == is_like_torchrun && !names_its_job(kind))
        return INT_MAX;
    return oh_find_origin(kind->variables).generations;
}

static const launcher_kind *find_innermost(void)
{
    const launcher_kind *best = NULL;

    for (const launcher_kind *kind = kinds; kind < kinds + KIND_COUNT; kind++)
        if (is_present(kind) && (!best || distance(kind) < distance(best)))
            best = kind;
    return best;
}

/* -1 if the variable is unset. */
static onehop_status read_number(const char *name, int *number)
{
    const char *raw = name ? oh_environment(name) : NULL;
    uint64_t value;

    *number = -1;
    if (!raw)
        return ONEHOP_OK;
    oh_span text = oh_trim(raw);
    if (!oh_parse_whole(text, INT_MAX, &value))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is \"%.*s\"; it must be a whole number", name,
                       text.length < 100 ? text.length : 100, text.start);
    *number = (int)value;
    return ONEHOP_OK;
}

/* The list reads "4(x2),3": four tasks on each of two nodes, then three on one. */
static onehop_status read_slurm_local_size(int *local_size)
{
    const char *raw = oh_environment("SLURM_STEP_TASKS_PER_NODE");
    oh_span list = oh_trim(raw ? raw : "");
    oh_span item;
    int node;

    OH_TRY(read_number("SLURM_NODEID", &node));
    for (long before = node; before >= 0 && oh_next_item(&list, &item);) {
        char *end;
        long tasks = strtol(item.start, &end, 10);
        long repeats = strncmp(end, "(x", 2) ? 1 : strtol(end + 2, NULL, 10);

        if (tasks < 1 || tasks > INT_MAX || repeats < 1)
            return oh_fail(ONEHOP_ERR_ARGUMENT,
                           "SLURM_STEP_TASKS_PER_NODE is \"%.100s\"; it must be like 4(x2),3", raw);
        if (before < repeats)
            *local_size = (int)tasks;
        before -= repeats;
    }
    return ONEHOP_OK;
}

static void name_job(const launcher_kind *kind, oh_launcher *launcher)
{
    oh_digest digest = oh_hash(kind->name, strlen(kind->name));
    char hex[OH_HEX_BYTES];

    for (int i = FIRST_JOB_VARIABLE; kind->variables[i]; i++) {
        const char *raw = oh_environment(kind->variables[i]);
        oh_span value = oh_trim(raw ? raw : "");
        digest = oh_sign(&digest, kind->variables[i], value.start, value.length);
    }
    launcher->job_is_parent = !kind->job_is_process && !names_its_job(kind);
    if (kind->job_is_process || launcher->job_is_parent) {
        pid_t origin = oh_find_origin(kind->variables).pid;
        digest = oh_sign(&digest, "process", &origin, sizeof origin);
    }
    oh_digest_hex(&digest, hex);
    snprintf(launcher->job, sizeof launcher->job, "%s", hex);
}

onehop_status oh_launcher_detect(oh_launcher *launcher)
{
    const launcher_kind *kind = find_innermost();

    *launcher = (oh_launcher){.world_size = 1, .local_rank = -1, .local_size = -1};
    if (!kind)
        return ONEHOP_OK;
    const char *rank = kind->variables[RANK];
    const char *world_size = kind->variables[WORLD_SIZE];
    if (kind->is_present == is_srun && !is_set(world_size))
        world_size = "SLURM_NTASKS";

    OH_TRY(read_number(rank, &launcher->rank));
    OH_TRY(read_number(world_size, &launcher->world_size));
    OH_TRY(read_number(kind->local_rank, &launcher->local_rank));
    OH_TRY(read_number(kind->local_size, &launcher->local_size));
    if (kind->is_present == is_srun)
        OH_TRY(read_slurm_local_size(&launcher->local_size));
    if (launcher->world_size < 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is set, but %s is not", rank, world_size);
    if (launcher->rank >= launcher->world_size)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is %d, which is out of range since %s is %d", rank,
                       launcher->rank, world_size, launcher->world_size);
    launcher->name = kind->name;
    name_job(kind, launcher);
    return ONEHOP_OK;
}
