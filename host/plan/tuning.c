#include "plan/tuning.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plan/tuning_text.h"

#define LARGEST_FILE (256 << 10)

typedef struct {
    char text[LARGEST_FILE + 1];
    size_t bytes;
    oh_tuning tuning;
} document;

static onehop_status fail_system(const char *verb, const char *path)
{
    return oh_fail(ONEHOP_ERR_ARGUMENT, "cannot %s the tuning file %s: %m", verb, path);
}

static onehop_status load(const char *path, document *loaded)
{
    struct stat about;

    /* Opening a pipe would wait for its writer. */
    if (stat(path, &about) == 0 && !S_ISREG(about.st_mode))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the tuning file %s is not a regular file", path);
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_system("read", path);
    loaded->bytes = fread(loaded->text, 1, sizeof loaded->text, file);
    onehop_status status = ferror(file) ? fail_system("read", path) : ONEHOP_OK;
    fclose(file);
    OH_TRY(status);
    if (loaded->bytes > LARGEST_FILE)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the tuning file %s is over the limit of %d KiB", path,
                       LARGEST_FILE >> 10);
    if (oh_tuning_parse(loaded->text, loaded->bytes, &loaded->tuning))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the tuning file %s is refused: %s", path,
                       onehop_last_error());
    return ONEHOP_OK;
}

static onehop_status new_document(document **made)
{
    *made = calloc(1, sizeof **made);
    return *made ? ONEHOP_OK : oh_fail(ONEHOP_ERR_SYSTEM, "no memory for the tuning file");
}

onehop_status oh_tuning_read(const char *path, oh_tuning *tuning)
{
    document *loaded;

    OH_TRY(new_document(&loaded));
    onehop_status status = load(path, loaded);
    if (!status)
        *tuning = loaded->tuning;
    free(loaded);
    return status;
}

/* The old text, with the entry's lines in place of its namesake's, or at the end. */
static void compose(FILE *file, const document *old, const oh_tuning_entry *entry)
{
    int index = oh_tuning_find(&old->tuning, &entry->machine);
    size_t start = index < 0 ? old->bytes : old->tuning.places[index].start;
    size_t end = index < 0 ? old->bytes : old->tuning.places[index].end;

    if (!old->bytes)
        fprintf(file, OH_TUNING_MAGIC " %d\n", OH_TUNING_VERSION);
    fwrite(old->text, 1, start, file);
    if (index < 0)
        fputs(start && old->text[start - 1] != '\n' ? "\n\n" : "\n", file);
    oh_tuning_print(file, entry);
    fwrite(old->text + end, 1, old->bytes - end, file);
}

/* A file that is missing or empty is one to start. */
static onehop_status load_if_any(const char *path, document *old)
{
    struct stat about;

    if (stat(path, &about) == 0 ? S_ISREG(about.st_mode) && !about.st_size : errno == ENOENT)
        return ONEHOP_OK;
    return load(path, old);
}

onehop_status oh_tuning_check_extensible(const char *path)
{
    document *old;

    OH_TRY(new_document(&old));
    onehop_status status = load_if_any(path, old);
    free(old);
    return status;
}

static onehop_status rewrite(const char *path, document *old, const oh_tuning_entry *entry)
{
    struct stat about;
    mode_t permissions = stat(path, &about) ? 0644 : about.st_mode & 0777;
    char draft[PATH_MAX + 8];

    OH_TRY(load_if_any(path, old));
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file)
        return fail_system("write", path);
    compose(file, old, entry);
    bool written = !fflush(file) && !ferror(file) && !fchmod(fd, permissions) && !fsync(fd);
    /* Reading it back refuses what would pass a limit, or an entry that the format cannot hold. */
    onehop_status status = written ? load(draft, old) : fail_system("write", path);
    fclose(file);
    if (!status && rename(draft, path))
        status = fail_system("write", path);
    if (status)
        unlink(draft);
    return status;
}

/* The machines of a fleet may tune into one file at once. The lock is its folder's, since the file
 * itself is replaced; where the file system has no locks, the last writer wins. */
static int lock_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    char folder[PATH_MAX];

    snprintf(folder, sizeof folder, "%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0)
        flock(fd, LOCK_EX);
    return fd;
}

onehop_status oh_tuning_save(const char *path, const oh_tuning_entry *entry)
{
    char target[PATH_MAX];
    document *old;

    OH_TRY(new_document(&old));
    path = realpath(path, target) ?: path;
    int lock = lock_folder(path);
    onehop_status status = rewrite(path, old, entry);
    if (lock >= 0)
        close(lock);
    free(old);
    return status;
}
