#include "memory.h"

#include "base.h"
#include "context.h"
#include "entry.h"
#include "multicast.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>
#include <wchar.h>

enum { PAGE = 4096, WORD_PAGES = 64, HEADER_BYTES = 256 };

#define MAGIC UINT64_C(0x316d697361647563)
#define HAS_PATTERN (UINT64_C(1) << 32)

_Static_assert(sizeof(struct memory_header) <= HEADER_BYTES, "the bitmap follows the header");

static LIST_HEAD(, memory) memories;
static SLIST_HEAD(, memory) to_wake;

static uint64_t bitmap_bytes(uint64_t bytes)
{
    return howmany(bytes, (uint64_t)PAGE * WORD_PAGES) * sizeof(uint64_t);
}

static uint64_t data_offset(uint64_t bytes)
{
    return round_up(HEADER_BYTES + bitmap_bytes(bytes) * (1 + WORD_PAGES), PAGE);
}

/* Takes the descriptor, also on failure. */
static struct memory *map_memory(int descriptor, uint64_t bytes)
{
    static uint64_t next_physical = PAGE;
    char *base = mmap(NULL, data_offset(bytes) + bytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_NORESERVE, descriptor, 0);
    if (base == MAP_FAILED) {
        close(descriptor);
        return NULL;
    }
    struct memory *memory = allocate(sizeof *memory);
    *memory = (struct memory){.references = 1,
                              .locator = locator_of(descriptor),
                              .physical = next_physical,
                              .header = (void *)base,
                              .filled = (void *)(base + HEADER_BYTES),
                              .patterns = (void *)(base + HEADER_BYTES + bitmap_bytes(bytes)),
                              .data = base + data_offset(bytes)};
    next_physical += round_up(bytes, PAGE);
    LIST_INSERT_HEAD(&memories, memory, link);
    return memory;
}

static void make_shared_lock(pthread_mutex_t *lock)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

CUresult memory_create(struct context *device, uint64_t bytes, unsigned handle_types,
                       struct memory **result)
{
    REQUIRE(!device || bytes <= machine.memory_bytes - device->used_bytes, OUT_OF_MEMORY,
            "the device is full");
    int descriptor = memfd_create("cudasim-memory", MFD_CLOEXEC);
    REQUIRE(descriptor >= 0, OUT_OF_MEMORY, "no file descriptor is free");
    if (ftruncate(descriptor, (off_t)(data_offset(bytes) + round_up(bytes, PAGE)))) {
        close(descriptor);
        return REFUSE(CUDA_ERROR_OUT_OF_MEMORY, "the host refuses a file this large");
    }
    struct memory *memory = map_memory(descriptor, bytes);
    REQUIRE(memory, OUT_OF_MEMORY, "the host refuses a mapping this large");
    *memory->header = (struct memory_header){.magic = MAGIC,
                                             .bytes = bytes,
                                             .gpu = device ? device->gpu : NO_GPU,
                                             .host = machine.host,
                                             .handle_types = handle_types,
                                             .wakeup = wakeup_own_locator()};
    make_shared_lock(&memory->header->lock);
    memory->charged = device;
    if (device)
        device->used_bytes += bytes;
    *result = memory;
    return CUDA_SUCCESS;
}

static struct memory *find_known(uint64_t inode)
{
    for (struct memory *memory = LIST_FIRST(&memories); memory; memory = LIST_NEXT(memory, link))
        if (memory->locator.inode == inode)
            return memory_retain(memory);
    return NULL;
}

struct memory *memory_import(int descriptor)
{
    struct memory_header header;
    if (pread(descriptor, &header, sizeof header, 0) != sizeof header || header.magic != MAGIC)
        return NULL;
    struct memory *memory = find_known(locator_of(descriptor).inode);
    if (memory)
        return memory;
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    memory = copy < 0 ? NULL : map_memory(copy, header.bytes);
    if (memory)
        memory->wakeup = wakeup_open(&header.wakeup);
    return memory;
}

struct memory *memory_open(const struct locator *locator)
{
    struct memory *memory = find_known(locator->inode);
    int descriptor = memory ? -1 : locator_open(locator);
    if (descriptor >= 0) {
        memory = memory_import(descriptor);
        close(descriptor);
    }
    return memory;
}

struct memory *memory_retain(struct memory *memory)
{
    memory->references++;
    return memory;
}

void memory_release(struct memory *memory) // NOLINT(misc-no-recursion): a team holds no teams
{
    if (!memory || --memory->references)
        return;
    if (memory->must_wake)
        memory_wake_owners();
    if (memory->team)
        team_free(memory->team);
    uint64_t bytes = memory->header->bytes;
    if (memory->charged)
        memory->charged->used_bytes -= bytes;
    LIST_REMOVE(memory, link);
    wakeup_close(memory->wakeup);
    munmap(memory->header, data_offset(bytes) + bytes);
    close(memory->locator.descriptor);
    free(memory);
}

void fill_pattern(char *address, uint64_t bytes, uint32_t pattern)
{
    char *end = address + bytes;
    for (; address < end && (uintptr_t)address % 4; address++)
        *address = (char)(pattern >> 8 * ((uintptr_t)address % 4));
    size_t words = (size_t)(end - address) / 4;
    _Static_assert(sizeof(wchar_t) == sizeof pattern, "wmemset is a memset of 32-bit words");
    wmemset((wchar_t *)address, (wchar_t)pattern, words);
    memcpy(address + 4 * words, &pattern, (size_t)(end - address) % 4);
}

static void lock_pages(struct memory *memory)
{
    /* A process that was killed here left its page unmarked, so that page is filled again. */
    if (pthread_mutex_lock(&memory->header->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&memory->header->lock);
}

static bool is_filled(const struct memory *memory, uint64_t page)
{
    return memory->filled[page / WORD_PAGES] >> page % WORD_PAGES & 1;
}

static void fill_page(struct memory *memory, uint64_t page, bool keep_contents)
{
    if (is_filled(memory, page))
        return;
    lock_pages(memory);
    if (keep_contents && !is_filled(memory, page)) {
        uint64_t *words = (uint64_t *)(memory->data + page * PAGE);
        uint64_t state = machine.seed ^ (memory->physical + page) << 8 ^ memory->header->gpu;
        if (memory->patterns[page] & HAS_PATTERN)
            fill_pattern((char *)words, PAGE, (uint32_t)memory->patterns[page]);
        else
            for (size_t i = 0; i < PAGE / sizeof *words; i++)
                words[i] = next_random(&state);
    }
    memory->filled[page / WORD_PAGES] |= UINT64_C(1) << page % WORD_PAGES;
    pthread_mutex_unlock(&memory->header->lock);
}

void memory_reach(struct memory *memory, uint64_t offset, uint64_t *start, uint64_t *end)
{
    uint64_t page = offset / PAGE;
    fill_page(memory, page, true);
    unsigned bit = page % WORD_PAGES;
    uint64_t holes = ~memory->filled[page / WORD_PAGES];
    uint64_t above = holes >> bit;
    uint64_t below = holes << (WORD_PAGES - 1 - bit);
    uint64_t first = page + 1 - (below ? (unsigned)__builtin_clzll(below) : bit + 1);
    uint64_t last = page + (above ? (unsigned)__builtin_ctzll(above) : WORD_PAGES - bit);
    *start = MAX(*start, first * PAGE);
    *end = MIN(*end, last * PAGE);
}

static bool covers(uint64_t offset, uint64_t bytes, uint64_t page)
{
    return offset <= page * PAGE && (page + 1) * PAGE <= offset + bytes;
}

char *memory_touch(struct memory *memory, uint64_t offset, uint64_t bytes, bool overwrite)
{
    for (uint64_t page = offset / PAGE; page * PAGE < offset + bytes; page++)
        fill_page(memory, page, !overwrite || !covers(offset, bytes, page));
    return memory->data + offset;
}

void memory_set(struct memory *memory, uint64_t offset, uint64_t bytes, uint32_t pattern)
{
    /* The two ends may be parts of pages, whose other bytes must stay. */
    uint64_t end = offset + bytes;
    if (offset % PAGE)
        fill_page(memory, offset / PAGE, true);
    if (end % PAGE)
        fill_page(memory, end / PAGE, true);
    lock_pages(memory);
    for (uint64_t page = offset / PAGE; page * PAGE < end; page++) {
        uint64_t from = MAX(offset, page * PAGE);
        if (is_filled(memory, page))
            fill_pattern(memory->data + from, MIN(end, (page + 1) * PAGE) - from, pattern);
        else
            memory->patterns[page] = HAS_PATTERN | pattern;
    }
    pthread_mutex_unlock(&memory->header->lock);
}

void memory_note_store(struct memory *memory)
{
    if (!memory->wakeup || memory->must_wake)
        return;
    memory->must_wake = true;
    SLIST_INSERT_HEAD(&to_wake, memory, wake_link);
}

void memory_wake_owners(void)
{
    for (struct memory *memory; (memory = SLIST_FIRST(&to_wake));) {
        SLIST_REMOVE_HEAD(&to_wake, wake_link);
        memory->must_wake = false;
        wakeup_send(memory->wakeup);
    }
}
