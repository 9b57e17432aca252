#include "tools/run/preload.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/settings.h"
#include "tools/run/spawn.h"

#define SEPARATORS ": " /* of LD_PRELOAD, which has no way to escape them */

/* The build tree and an installation both have bin and lib side by side. */
static char *find_library(const char *name)
{
    char *prefix = realpath("/proc/self/exe", NULL);
    char *path;

    if (!prefix)
        err(CANNOT_START, "cannot tell where this program is");
    for (char *slash, up = 0; up < 2 && (slash = strrchr(prefix, '/')); up++)
        *slash = '\0';
    if (asprintf(&path, "%s/lib/%s", prefix, name) < 0)
        err(CANNOT_START, "cannot name the drop-in");
    if (access(path, R_OK))
        err(CANNOT_START, "--nccl needs %s, which is built only with nvcc", path);
    free(prefix);
    return path;
}

/* A path with a space goes into LD_PRELOAD as a bare name, which the loader then searches for. */
static const char *preloadable(const char *path)
{
    const char *name = strrchr(path, '/') + 1;
    const char *old = oh_environment("LD_LIBRARY_PATH");
    char *list;

    if (!strpbrk(path, SEPARATORS))
        return path;
    if (strpbrk(path, ":;"))
        errx(CANNOT_START, "the loader cannot take a path with a colon or a semicolon: %s", path);
    if (asprintf(&list, "%s%s%.*s", old ?: "", old ? ":" : "", (int)(name - 1 - path), path) < 0 ||
        setenv("LD_LIBRARY_PATH", list, 1))
        err(CANNOT_START, "cannot set LD_LIBRARY_PATH");
    free(list);
    return name;
}

/* A preloaded NCCL must come after us. Anything else keeps its place: a sanitizer must be first. */
static void add_to_preload(const char *path)
{
    const char *old = oh_environment("LD_PRELOAD");
    char *list;

    old = old ? old : "";
    const char *rest = strstr(old, "nccl");
    while (rest && rest > old && !strchr(SEPARATORS, rest[-1]))
        rest--;
    int made = rest ? asprintf(&list, "%.*s%s:%s", (int)(rest - old), old, path, rest)
                    : asprintf(&list, "%s%s%s", old, *old ? ":" : "", path);
    if (made < 0 || setenv("LD_PRELOAD", list, 1))
        err(CANNOT_START, "cannot set LD_PRELOAD");
    free(list);
}

static void set_unless_chosen(const char *name, const char *path)
{
    const char *chosen = oh_environment(name);

    if (!chosen && setenv(name, path, 1))
        err(CANNOT_START, "cannot set %s", name);
    if (chosen && !strstr(chosen, "libonehop-nccl-path.so"))
        warnx("%s is set, so calls through it go straight to that NCCL. To have onehop take them, "
              "unset it and put its file in LD_PRELOAD",
              name);
}

void oh_preload_drop_in(void)
{
    char *preloaded = find_library("libonehop-nccl.so");
    char *opened = find_library("libonehop-nccl-path.so");

    add_to_preload(preloadable(preloaded));
    set_unless_chosen("VLLM_NCCL_SO_PATH", opened);
    set_unless_chosen("SGLANG_NCCL_SO_PATH", opened);
    free(preloaded);
    free(opened);
}
