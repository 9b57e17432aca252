#include "bench/report/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

static onehop_status refuse(const char *path)
{
    return oh_fail(ONEHOP_ERR_SYSTEM, "%s cannot be written: %m", path);
}

/* Makes the file that will take the place of `path`, with the same permissions. */
static int open_draft(const char *path, char draft[PATH_MAX])
{
    struct stat old;

    snprintf(draft, PATH_MAX, "%s.%d.new", path, (int)getpid());
    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0 && stat(path, &old) == 0)
        fchmod(fd, old.st_mode & 0777);
    return fd;
}

static bool is_replaceable(const char *path)
{
    struct stat found;

    return lstat(path, &found) || S_ISREG(found.st_mode);
}

onehop_status bench_check_writable(const char *path)
{
    char draft[PATH_MAX];
    struct stat found;

    if (stat(path, &found) == 0 && S_ISDIR(found.st_mode))
        return oh_fail(ONEHOP_ERR_SYSTEM, "%s cannot be written: it is a folder", path);
    if (!is_replaceable(path))
        return access(path, W_OK) ? refuse(path) : ONEHOP_OK;
    if (access(path, W_OK) && errno != ENOENT)
        return refuse(path);
    int fd = open_draft(path, draft);
    if (fd < 0)
        return refuse(path);
    close(fd);
    unlink(draft);
    return ONEHOP_OK;
}

static bool write_and_close(int fd, const char *text)
{
    bool written = dprintf(fd, "%s", text) >= 0;

    return close(fd) == 0 && written;
}

onehop_status bench_write_file(const char *path, const char *text)
{
    char draft[PATH_MAX];
    bool replaces = is_replaceable(path);
    int fd = replaces ? open_draft(path, draft) : open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);

    if (fd < 0)
        return refuse(path);
    if (write_and_close(fd, text) && (!replaces || rename(draft, path) == 0))
        return ONEHOP_OK;
    onehop_status status = refuse(path);
    if (replaces)
        unlink(draft);
    return status;
}
