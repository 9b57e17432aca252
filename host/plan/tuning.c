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

static onehop_status rewrite(const char *path, document *old, const oh_tuning_entry *entry)
{
    struct stat about = {.st_mode = 0644};
    char draft[PATH_MAX + 8];

    if (stat(path, &about) == 0 ? about.st_size > 0 || !S_ISREG(about.st_mode) : errno != ENOENT)
        OH_TRY(load(path, old));
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file)
        return fail_system("write", path);
    compose(file, old, entry);
    bool written =
        !fflush(file) && !ferror(file) && !fchmod(fd, about.st_mode & 0777) && !fsync(fd);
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

static void describe(const oh_machine *machine, char text[OH_BASIS_BYTES])
{
    snprintf(text, OH_BASIS_BYTES, "%d ranks on %s with %s%s links", machine->world_size,
             machine->model, oh_link_name(machine->link), machine->multicast ? " multicast" : "");
}

static void say_why_none_fits(const char *path, const oh_tuning *tuning, const oh_machine *machine)
{
    char wanted[OH_BASIS_BYTES];
    char other[OH_BASIS_BYTES] = "no machine";
    int nearest = 0;

    for (int i = 0; i < tuning->count; i++)
        if (!strcasecmp(tuning->entries[i].machine.model, machine->model))
            nearest = i;
    describe(machine, wanted);
    if (tuning->count)
        describe(&tuning->entries[nearest].machine, other);
    oh_set_error("the tuning file %s is refused: it has no entry for %s; it has %s for %s", path,
                 wanted, tuning->count > 1 ? "others, one" : "one", other);
}

onehop_status oh_find_limits(const char *path, const oh_machine *machine, oh_limits *limits,
                             char basis[OH_BASIS_BYTES], bool *refused)
{
    const char *source = "the model fitted to published figures";
    char key[OH_BASIS_BYTES];
    document *loaded = NULL;
    onehop_status status = ONEHOP_OK;

    *limits = oh_fit_limits(machine);
    *refused = false;
    if (*path) {
        OH_TRY(new_document(&loaded));
        status = load(path, loaded);
    }
    /* Where only one side can run a call, there is nothing to measure. */
    if (loaded && !status && machine->link != OH_LINK_NONE) {
        int index = oh_tuning_find(&loaded->tuning, machine);
        *refused = index < 0;
        if (*refused) {
            say_why_none_fits(path, &loaded->tuning, machine);
        } else {
            *limits = loaded->tuning.entries[index].limits;
            source = "the tuning file's measurements";
        }
    }
    free(loaded);
    if (machine->link == OH_LINK_SAME_GPU)
        oh_keep_every_call(limits);
    describe(machine, key);
    snprintf(basis, OH_BASIS_BYTES, "%s, for %.140s", source, key);
    return status;
}
