/* Finds the PTX in an image. */
#include "module.h"

#define FATBIN_MAGIC 0xBA55ED50U
#define WRAPPER_MAGIC 0x466243B1U
enum { KIND_PTX = 1 };

typedef struct {
    uint32_t magic, version;
    const void *fatbin;
} wrapper;

typedef struct {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
} fatbin_header;

typedef struct {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t payload_bytes;
    uint32_t compressed_bytes, unused[2], architecture;
} entry_header;

static bool starts_with(const void *image, uint32_t magic)
{
    return strncmp(image, (const char *)&magic, sizeof magic) == 0;
}

static char *copy_text(const char *text, size_t length)
{
    return memcpy(ptx_allocate(length + 1, 1), text, length);
}

static char *text_of_fatbin(const char *image, int architecture, ptx_error *error)
{
    fatbin_header header;
    memcpy(&header, image, sizeof header);
    const char *entries = image + header.header_bytes, *text = NULL;
    entry_header entry, best = {0};
    for (uint64_t at = 0; at + sizeof entry <= header.bytes;) {
        memcpy(&entry, entries + at, sizeof entry);
        at += entry.header_bytes;
        if (entry.header_bytes < sizeof entry || at > header.bytes ||
            entry.payload_bytes > header.bytes - at) {
            ptx_set_error(error, PTX_ERR_IMAGE, "an entry of the fatbin overruns it");
            return NULL;
        }
        if (entry.kind == KIND_PTX && entry.architecture <= (uint32_t)architecture &&
            entry.architecture > best.architecture) {
            best = entry;
            text = entries + at;
        }
        at += entry.payload_bytes;
    }
    if (!text)
        ptx_set_error(error, PTX_ERR_NO_BINARY, "the fatbin has no PTX for sm_%d or below",
                      architecture);
    else if (best.compressed_bytes)
        ptx_set_error(error, PTX_ERR_IMAGE, "the fatbin is compressed: build with --no-compress");
    else
        return copy_text(text, strnlen(text, best.payload_bytes));
    return NULL;
}

char *ptx_extract_text(const void *image, int architecture, ptx_error *error)
{
    if (starts_with(image, WRAPPER_MAGIC))
        image = ((const wrapper *)image)->fatbin;
    if (starts_with(image, FATBIN_MAGIC))
        return text_of_fatbin(image, architecture, error);
    if (strstr(image, ".version"))
        return copy_text(image, strlen(image));
    ptx_set_error(error, PTX_ERR_IMAGE, "the image is neither a fatbin nor PTX");
    return NULL;
}
