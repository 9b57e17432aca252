/* The public structs start with their size, so that they can grow. */
#ifndef OH_API_SIZED_H
#define OH_API_SIZED_H

#include "base/error.h"

/* Accepts the struct as this version knows it, or a later version's with its new fields zero. */
static inline onehop_status oh_check_struct(const void *given, size_t known, const char *name,
                                            const char *initialiser)
{
    enum { LARGEST_STRUCT = 1024 };

    if (!given)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the %s is null", name);
    size_t size = *(const size_t *)given;
    if (size < known || size > LARGEST_STRUCT)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the %s's size is %zu, not %zu: start from %s", name,
                       size, known, initialiser);
    for (size_t i = known; i < size; i++)
        if (((const char *)given)[i])
            return oh_fail(ONEHOP_ERR_UNSUPPORTED,
                           "the %s sets a field that this version of onehop does not have", name);
    return ONEHOP_OK;
}

#endif
