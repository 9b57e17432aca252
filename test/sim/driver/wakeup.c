#include "wakeup.h"

#include "base.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct wakeup *own;
static struct locator own_locator;

struct locator locator_of(int descriptor)
{
    struct stat status = {0};
    fstat(descriptor, &status);
    return (struct locator){getpid(), descriptor, status.st_ino};
}

int locator_open(const struct locator *locator)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", locator->process, locator->descriptor);
    /* By now the number may stand for a pipe or a device, which must not be opened. */
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode) || status.st_ino != locator->inode)
        return -1;
    return open(path, O_RDWR | O_CLOEXEC);
}

static struct wakeup *map_wakeup(int descriptor)
{
    void *wakeup =
        mmap(NULL, sizeof(struct wakeup), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return wakeup == MAP_FAILED ? NULL : wakeup;
}

bool wakeup_set_up(void)
{
    int descriptor = memfd_create("cudasim-wakeup", MFD_CLOEXEC);
    if (descriptor < 0)
        return false;
    own = ftruncate(descriptor, sizeof *own) ? NULL : map_wakeup(descriptor);
    own_locator = locator_of(descriptor);
    if (!own)
        close(descriptor);
    return own;
}

struct wakeup *wakeup_own(void)
{
    return own;
}

struct locator wakeup_own_locator(void)
{
    return own_locator;
}

struct wakeup *wakeup_open(const struct locator *locator)
{
    int descriptor = locator->inode == own_locator.inode ? -1 : locator_open(locator);
    if (descriptor < 0)
        return NULL;
    struct wakeup *wakeup = map_wakeup(descriptor);
    close(descriptor);
    return wakeup;
}

void wakeup_close(struct wakeup *wakeup)
{
    if (wakeup)
        munmap(wakeup, sizeof *wakeup);
}

void wakeup_send(struct wakeup *wakeup)
{
    wakeup->count++;
    if (wakeup->sleeping && atomic_exchange(&wakeup->sleeping, 0))
        syscall(SYS_futex, &wakeup->count, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void wakeup_wait(struct wakeup *wakeup, uint32_t count, int64_t nanoseconds)
{
    const int64_t second = 1000 * MILLISECOND;
    struct timespec limit = {nanoseconds / second, nanoseconds % second};
    wakeup->sleeping = 1;
    syscall(SYS_futex, &wakeup->count, FUTEX_WAIT, count, nanoseconds < 0 ? NULL : &limit, NULL, 0);
    wakeup->sleeping = 0;
}
