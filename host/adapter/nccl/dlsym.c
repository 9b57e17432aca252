/* A program that opens NCCL itself, by name or by path, asks that handle for its functions, which
 * skips a preloaded library. So the drop-in stands in for dlsym too, and gives it the wrappers.
 *
 * What RTLD_NEXT and RTLD_DEFAULT find depends on who calls, so every other lookup must go on as a
 * tail call. Sanitizers look things up before they have started. rules.mk sets the flags for both.
 */
#include <dlfcn.h>
#include <string.h>

#include "adapter/nccl/real.h"
#include "base/settings.h"

/* The C library has kept the name's first version. */
#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

/* Another preloaded library may stand in for it as well. */
oh_dlsym *oh_next_dlsym(void)
{
    static oh_dlsym *_Atomic next;

    if (!next)
        next = ((oh_dlsym *)dlvsym(RTLD_NEXT, "dlsym", FIRST_VERSION))(RTLD_NEXT, "dlsym");
    return next;
}

static __attribute__((noinline)) void *find_wrapper(void *library, const char *name)
{
    static const struct {
        const char *name;
        void *wrapper;
        void *const *real;
    } functions[] = {
#define ENTRY(result, name, ...) {"nccl" #name, nccl##name, (void *const *)&oh_real.name},
        OH_WRAPPED(ENTRY)
#undef ENTRY
    };

    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (strcmp(name, functions[i].name) != 0 || !oh_next_dlsym()(library, name) ||
            !oh_real_found())
            continue;
        /* Again, since the search for NCCL may have left an error for dlerror. */
        void *found = oh_next_dlsym()(library, name);
        if (found == *functions[i].real)
            return functions[i].wrapper;
        if (found != functions[i].wrapper && oh_second_keep(found)) {
            oh_settings_read_log_level();
            oh_log(OH_LOG_WARN, -1,
                   "this process has opened a second NCCL, whose calls the drop-in leaves alone");
        }
    }
    return NULL;
}

void *dlsym(void *restrict handle, const char *restrict name)
{
    void *wrapper = NULL;

    if (handle != RTLD_NEXT && handle != RTLD_DEFAULT && !strncmp(name, "nccl", 4))
        wrapper = find_wrapper(handle, name);
    if (wrapper)
        return wrapper;
    return oh_next_dlsym()(handle, name);
}
