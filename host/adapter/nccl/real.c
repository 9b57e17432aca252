/* NCCL is found as the library that defines ncclGetVersion. No copy of the drop-in does, under any
 * name, so it cannot find itself. */
#include "adapter/nccl/real.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "base/log.h"

#define SONAME "libnccl.so.2"

oh_real_table oh_real, oh_second;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *version_in(const char *library, int flags)
{
    void *handle = dlopen(library, RTLD_LAZY | flags);
    void *function = handle ? dlsym(handle, "ncclGetVersion") : NULL;

    if (handle && !function)
        dlclose(handle);
    return function;
}

typedef struct {
    int skip;
    char name[PATH_MAX];
} cursor;

static int copy_name(struct dl_phdr_info *object, size_t size, void *argument)
{
    cursor *at = argument;

    (void)size;
    if (at->skip-- > 0)
        return 0;
    snprintf(at->name, sizeof at->name, "%s", object->dlpi_name);
    return 1;
}

/* For an NCCL that a package has renamed. dlopen must not be called from inside the walk. */
static void *version_in_any(void)
{
    void *function = NULL;
    cursor at;

    for (int index = 0; !function && (at.skip = index, dl_iterate_phdr(copy_name, &at)); index++)
        function = version_in(at.name, RTLD_NOLOAD);
    return function;
}

/* In the order in which the application's other calls bind; only then is an NCCL loaded. */
static void *find_version(void)
{
    void *function = dlsym(RTLD_DEFAULT, "ncclGetVersion");

    function = function ? function : version_in(SONAME, RTLD_NOLOAD);
    function = function ? function : version_in_any();
    return function ? function : version_in(SONAME, 0);
}

static int find_extent(struct dl_phdr_info *object, size_t size, void *argument)
{
    oh_real_table *table = argument;
    const uintptr_t function = (uintptr_t)table->GetVersion;
    uintptr_t start = UINTPTR_MAX;
    uintptr_t end = 0;

    (void)size;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
         part++) {
        if (part->p_type != PT_LOAD)
            continue;
        start = MIN(start, object->dlpi_addr + part->p_vaddr);
        end = MAX(end, object->dlpi_addr + part->p_vaddr + part->p_memsz);
    }
    if (function < start || function >= end)
        return 0;
    table->extent = (oh_extent){start, end - start};
    return 1;
}

/* A handle also answers for its dependencies, of which we may be one. */
static void *symbol(void *library, const char *name)
{
    void *function = oh_next_dlsym()(library, name);
    Dl_info its;
    Dl_info ours;

    if (function && dladdr(function, &its) && dladdr(&oh_real, &ours) &&
        its.dli_fbase == ours.dli_fbase)
        return NULL;
    return function;
}

/* Gives whether this call filled `kept`. */
static bool keep(oh_real_table *kept, void *function)
{
    oh_real_table table = {0};
    Dl_info place;

    if (!function || !dladdr(function, &place))
        return false;
    void *library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    if (!library)
        return false;
#define FIND(result, name, ...) *(void **)&table.name = symbol(library, "nccl" #name);
    OH_WRAPPED(FIND)
    OH_UNWRAPPED(FIND)
    if (!table.GetVersion)
        return false;
    table.GetVersion(&table.version);
    dl_iterate_phdr(find_extent, &table);

    /* Not held around the loader's calls: a library's constructor may call NCCL. */
    pthread_mutex_lock(&lock);
    const bool is_first = !kept->found;
    if (is_first) {
#define KEEP(result, name, ...) kept->name = table.name;
        OH_WRAPPED(KEEP)
        OH_UNWRAPPED(KEEP)
        kept->version = table.version;
        kept->extent = table.extent;
        kept->found = true;
    }
    pthread_mutex_unlock(&lock);
    return is_first;
}

bool oh_real_search(void)
{
    keep(&oh_real, find_version());
    return oh_real.found;
}

bool oh_second_keep(void *function)
{
    return !oh_second.found && keep(&oh_second, function);
}

/* A global NCCL serves every caller, whatever that is linked to. */
int oh_real_check_caller(const void *caller)
{
    Dl_info place;
    void *library = dlsym(RTLD_DEFAULT, "ncclGetVersion") || !dladdr(caller, &place)
                        ? NULL
                        : dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);

    if (!library)
        return OH_NCCL_SUCCESS;
    const void *its = dlsym(library, "ncclGetVersion");
    dlclose(library);
    if (!its || its == (void *)oh_real.GetVersion)
        return OH_NCCL_SUCCESS;
    oh_set_error("%s is linked to a second NCCL, and the drop-in can stand in front of only one. "
                 "Run without it, or put one NCCL in LD_PRELOAD",
                 place.dli_fname);
    oh_log(OH_LOG_ERROR, -1, "%s", onehop_last_error());
    return oh_report(ONEHOP_ERR_SYSTEM);
}

int oh_real_lacks(const char *name)
{
    if (oh_real.found)
        oh_set_error("the application's NCCL, of version %d, has no nccl%s", oh_real.version, name);
    else
        oh_set_error("nccl%s needs the application's NCCL, and no " SONAME " was found", name);
    oh_log(OH_LOG_ERROR, -1, "%s", onehop_last_error());
    oh_report(ONEHOP_ERR_SYSTEM);
    return oh_real.found ? OH_NCCL_INVALID_USAGE : OH_NCCL_SYSTEM_ERROR;
}

/* NCCL keeps one last error for the whole process, and frameworks read it from any thread. onehop's
 * stands in for it until NCCL's text changes. */

static pthread_mutex_t error_lock = PTHREAD_MUTEX_INITIALIZER;
static char our_error[OH_MESSAGE_BYTES + sizeof "onehop: "];
static char their_error_then[1024];

static const char *their_error(oh_nccl_comm comm)
{
    const char *text = oh_real.found && oh_real.GetLastError ? oh_real.GetLastError(comm) : NULL;
    return text ? text : "";
}

int oh_report(onehop_status status)
{
    pthread_mutex_lock(&error_lock);
    snprintf(our_error, sizeof our_error, "onehop: %s", onehop_last_error());
    snprintf(their_error_then, sizeof their_error_then, "%s", their_error(NULL));
    pthread_mutex_unlock(&error_lock);

    switch (status) {
    case ONEHOP_ERR_ARGUMENT:
        return OH_NCCL_INVALID_ARGUMENT;
    case ONEHOP_ERR_CUDA:
        return OH_NCCL_CUDA_ERROR;
    case ONEHOP_ERR_MISMATCH:
    case ONEHOP_ERR_SUSPENDED:
        return OH_NCCL_INVALID_USAGE;
    case ONEHOP_ERR_TIMEOUT:
    case ONEHOP_ERR_PEER_LOST:
    case ONEHOP_ERR_ABORTED:
        return OH_NCCL_REMOTE_ERROR;
    default:
        return OH_NCCL_SYSTEM_ERROR;
    }
}

const char *ncclGetLastError(oh_nccl_comm comm)
{
    oh_real_found();
    const char *text = their_error(comm);

    pthread_mutex_lock(&error_lock);
    if (*our_error && !strncmp(text, their_error_then, sizeof their_error_then - 1))
        text = our_error;
    pthread_mutex_unlock(&error_lock);
    return text;
}
