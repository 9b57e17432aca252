/* Which launcher started this process, by its variables and by which ancestor set them. */
#include "team/launcher.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/digest.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"

/* Ancestors */

typedef struct {
    int generations; /* 1 for the parent */
    pid_t pid;
    pid_t child; /* the one that leads to us */
} ancestor;

static FILE *open_proc(pid_t pid, const char *file)
{
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    return fopen(path, "re");
}

pid_t oh_parent_of(pid_t pid)
{
    FILE *file = open_proc(pid, "stat");
    char line[256] = "";

    if (!file)
        return 0;
    size_t length = fread(line, 1, sizeof line - 1, file);
    fclose(file);
    /* "pid (name) S parent", where the name may hold anything. */
    const char *name_end = memrchr(line, ')', length);
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static bool is_ours(const char *variable, const char *name)
{
    size_t length = strlen(name);

    if (strncmp(variable, name, length) || variable[length] != '=')
        return false;
    const char *value = oh_environment(name);
    return value && !strcmp(variable + length + 1, value);
}

static bool shares_values(pid_t pid, const char *const *names)
{
    FILE *file = open_proc(pid, "environ");
    char *variable = NULL;
    size_t capacity = 0;
    int unmatched = 0;

    if (!file)
        return false;
    for (int i = 0; names[i]; i++)
        unmatched += oh_environment(names[i]) != NULL;
    while (unmatched > 0 && getdelim(&variable, &capacity, '\0', file) > 0)
        for (int i = 0; names[i]; i++)
            unmatched -= is_ours(variable, names[i]);
    free(variable);
    fclose(file);
    return unmatched <= 0;
}

/* The nearest ancestor that was not itself started with our values of these variables, or whose
 * environment cannot be read. */
static ancestor find_origin(const char *const *names)
{
    ancestor found = {1, getppid(), getpid()};

    while (found.pid > 0 && shares_values(found.pid, names))
        found = (ancestor){found.generations + 1, oh_parent_of(found.pid), found.pid};
    return found;
}

/* Containers repeat process ids, so the namespace is part of the result. */
static oh_digest identify_origin(const char *const *names)
{
    struct stat space = {0};

    stat("/proc/self/ns/pid", &space);
    const uint64_t process[] = {space.st_ino, find_origin(names).pid};
    return oh_hash(process, sizeof process);
}

/* Orphans of all jobs get one parent. A process that starts a rank leaves it in its own process
 * group, or in one that a child of its own leads. */
static bool has_lost_origin(const char *const *names)
{
    const ancestor origin = find_origin(names);
    const pid_t group = getpgid(origin.child);

    return origin.pid > 0 && group != origin.child && group != getpgid(origin.pid) &&
           oh_parent_of(group) != origin.pid;
}

/* Launchers */

enum { RANK, WORLD_SIZE, FIRST_JOB_VARIABLE };

typedef struct {
    const char *name;
    /* The rank, the world size, and then whatever tells one job from another. */
    const char *variables[8];
    const char *local_rank, *local_size;
    bool (*is_present)(void); /* besides the rank; may be NULL */
    /* How many of the job's variables, from the first, name it on all of its hosts. */
    int global_variables;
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
static bool is_script(void)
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
     .global_variables = 1},
    {"torchrun",
     {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
      "TORCHELASTIC_RESTART_COUNT"},
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     .is_present = is_torchrun},
    {"deepspeed",
     {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
     "LOCAL_RANK",
     "LOCAL_SIZE",
     is_deepspeed,
     .job_is_process = true},
    {"torchrun-style",
     {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     .is_present = is_script},
    {"Open MPI",
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid",
      "OMPI_MCA_orte_hnp_uri", "PMIX_SERVER_URI2"},
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     .global_variables = 2},
    {"MPICH",
     {"PMI_RANK", "PMI_SIZE"},
     "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS",
     is_hydra,
     .job_is_process = true},
    {"srun",
     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"},
     "SLURM_LOCALID",
     NULL,
     is_srun,
     .global_variables = 2},
};

#define KIND_COUNT (sizeof kinds / sizeof *kinds)

/* Other launchers number their ranks with these. Taking such a rank for a world of one would give
 * wrong sums in silence. */
static const char *const unknown_ranks[] = {
    "PMI_ID", /* MPICH's -pmi-port, which tells the world size only over its socket */
    "PMIX_RANK",      "PALS_RANKID",        "ALPS_APP_PE",
    "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK", "MV2_COMM_WORLD_RANK",
    "MPIRUN_RANK",    "MP_CHILD",           "HOROVOD_RANK",
};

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
    if (kind->is_present == is_script && !names_its_job(kind))
        return INT_MAX;
    return find_origin(kind->variables).generations;
}

static const launcher_kind *find_innermost(const launcher_kind *except)
{
    const launcher_kind *best = NULL;

    for (const launcher_kind *kind = kinds; kind < kinds + KIND_COUNT; kind++)
        if (kind != except && is_present(kind) && (!best || distance(kind) < distance(best)))
            best = kind;
    return best;
}

static onehop_status fail_unknown(const char *variable)
{
    return oh_fail(ONEHOP_ERR_ARGUMENT,
                   "%s is set by a launcher that onehop cannot read: set ONEHOP_RANK and "
                   "ONEHOP_WORLD_SIZE, or the config's rank, world size and address",
                   variable);
}

/* `known` is the innermost of the known launchers, or NULL. */
static onehop_status refuse_unknown(const launcher_kind *known)
{
    for (size_t i = 0; i < sizeof unknown_ranks / sizeof *unknown_ranks; i++) {
        const char *const names[] = {unknown_ranks[i], NULL};

        if (is_set(*names) &&
            (!known || find_origin(names).generations < find_origin(known->variables).generations))
            return fail_unknown(*names);
    }
    if (known)
        return ONEHOP_OK;
    for (const launcher_kind *kind = kinds; kind < kinds + KIND_COUNT; kind++) {
        const char *size = oh_environment(kind->variables[WORLD_SIZE]);

        /* salloc's shell has a step of its own. */
        if (size && !oh_is_one_of(oh_trim(size), "1") && kind->is_present != is_srun)
            return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is set, but %s is not",
                           kind->variables[WORLD_SIZE], kind->variables[RANK]);
    }
    return is_set("RANK") && is_set("LOCAL_RANK") ? fail_unknown("RANK") : ONEHOP_OK;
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

static oh_digest hash_job_variables(const launcher_kind *kind, int count)
{
    const char *const *names = kind->variables + FIRST_JOB_VARIABLE;
    oh_digest digest = oh_hash(kind->name, strlen(kind->name));

    for (int i = 0; i < count && names[i]; i++) {
        oh_span value = oh_trim(oh_environment(names[i]) ?: "");
        digest = oh_sign(&digest, names[i], value.start, value.length);
    }
    return digest;
}

/* A killed torchrun leaves its ranks behind, and the next has the same variables, but for the
 * folder in this one's FOLDER/RANK/error.json. */
static oh_digest add_torchrun_folder(oh_digest digest)
{
    const char *path = oh_environment("TORCHELASTIC_ERROR_FILE") ?: "";
    size_t length = strlen(path);

    for (int slashes = 0; length && slashes < 2;)
        slashes += path[--length] == '/';
    return oh_sign(&digest, "folder", path, length);
}

static void name_job(const launcher_kind *kind, oh_launcher *launcher)
{
    oh_digest digest = hash_job_variables(kind, INT_MAX);

    if (kind->is_present == is_torchrun)
        digest = add_torchrun_folder(digest);
    if (kind->global_variables && names_its_job(kind))
        launcher->id = oh_digest_number(hash_job_variables(kind, kind->global_variables));
    else if (kind->is_present == is_torchrun && launcher->local_size == launcher->world_size)
        launcher->id = oh_digest_number(digest);

    if (kind->job_is_process || kind->is_present == is_script || !names_its_job(kind)) {
        const oh_digest origin = identify_origin(kind->variables);

        launcher->parents[0] = oh_digest_number(origin);
        if (kind->job_is_process || !names_its_job(kind))
            digest = oh_sign(&digest, "process", &origin, sizeof origin);
    }
    oh_digest_hex(&digest, launcher->job);
}

static onehop_status read_launcher(const launcher_kind *kind, oh_launcher *launcher)
{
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

/* A wrapper that copies its launcher's rank into RANK is a parent of one rank only. */
static void look_past_wrapper(const launcher_kind *script, oh_launcher *launcher)
{
    const launcher_kind *outer = find_innermost(script);
    oh_launcher around = {0};

    if (outer && !read_launcher(outer, &around) && around.rank == launcher->rank &&
        around.world_size == launcher->world_size)
        launcher->parents[1] = oh_digest_number(identify_origin(outer->variables));
}

onehop_status oh_launcher_detect(oh_launcher *launcher)
{
    const launcher_kind *kind = find_innermost(NULL);

    *launcher = (oh_launcher){.world_size = 1, .local_rank = -1, .local_size = -1};
    OH_TRY(refuse_unknown(kind));
    if (!kind)
        return ONEHOP_OK;
    OH_TRY(read_launcher(kind, launcher));
    if (kind->is_present == is_script) {
        look_past_wrapper(kind, launcher);
        launcher->is_orphan = has_lost_origin(kind->variables);
    }
    return ONEHOP_OK;
}
