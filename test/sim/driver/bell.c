#include "bell.h"

#include "base.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct bell *own;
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

static struct bell *map_bell(int descriptor)
{
    void *bell = mmap(NULL, sizeof(struct bell), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return bell == MAP_FAILED ? NULL : bell;
}

bool bell_set_up(void)
{
    int descriptor = memfd_create("cudasim-bell", MFD_CLOEXEC);
    if (descriptor < 0)
        return false;
    own = ftruncate(descriptor, sizeof *own) ? NULL : map_bell(descriptor);
    own_locator = locator_of(descriptor);
    if (!own)
        close(descriptor);
    return own;
}

struct bell *bell_own(void)
{
    return own;
}

struct locator bell_own_locator(void)
{
    return own_locator;
}

struct bell *bell_open(const struct locator *locator)
{
    int descriptor = locator->inode == own_locator.inode ? -1 : locator_open(locator);
    if (descriptor < 0)
        return NULL;
    struct bell *bell = map_bell(descriptor);
    close(descriptor);
    return bell;
}

void bell_close(struct bell *bell)
{
    if (bell)
        munmap(bell, sizeof *bell);
}

void bell_ring(struct bell *bell)
{
    bell->rings++;
    if (bell->sleeping && atomic_exchange(&bell->sleeping, 0))
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void bell_wait(struct bell *bell, uint32_t rings, int64_t nanoseconds)
{
    const int64_t second = 1000 * MILLISECOND;
    struct timespec limit = {nanoseconds / second, nanoseconds % second};
    bell->sleeping = 1;
    syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, nanoseconds < 0 ? NULL : &limit, NULL, 0);
    bell->sleeping = 0;
}
