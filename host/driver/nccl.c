#include "driver/nccl.h"

#include <dlfcn.h>
#include <stdbool.h>

onehop_status oh_nccl_check(const oh_nccl_table *nccl, const char *name, int result)
{
    if (result == OH_NCCL_SUCCESS)
        return ONEHOP_OK;
    const char *detail = nccl->GetLastError(NULL);
    bool has_detail = detail && *detail;
    return oh_fail(ONEHOP_ERR_NCCL, "nccl%s failed: %s%s%s", name, nccl->GetErrorString(result),
                   has_detail ? ": " : "", has_detail ? detail : "");
}

onehop_status oh_nccl_open(const char *path, oh_nccl_table *nccl)
{
    const char *name = *path ? path : "libnccl.so.2";
    const struct {
        const char *name, *alias;
        void *slot;
    } functions[] = {
#define ENTRY(result, name, ...) {"nccl" #name, "pnccl" #name, &nccl->name},
        OH_NCCL_FUNCTIONS(ENTRY)
#undef ENTRY
    };

    nccl->library = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!nccl->library)
        return oh_fail(ONEHOP_ERR_NCCL, "no NCCL was found: %s", dlerror());
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        void **slot = functions[i].slot;
        /* The profiling alias is NCCL's own function even where the drop-in is loaded. */
        *slot = dlsym(nccl->library, functions[i].alias) ?: dlsym(nccl->library, functions[i].name);
        if (!*slot)
            return oh_fail(ONEHOP_ERR_NCCL, "%s is not NCCL 2.18 or later: it has no %s", name,
                           functions[i].name);
    }
    OH_TRY(OH_NCCL(nccl, GetVersion, &nccl->version));
    if (nccl->version < OH_NCCL_OLDEST)
        return oh_fail(ONEHOP_ERR_NCCL, "%s is not NCCL 2.18 or later: its version is %d", name,
                       nccl->version);
    return ONEHOP_OK;
}
