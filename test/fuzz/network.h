/* The library's only network in a fuzzer: socket pairs, whose far ends say what a script says. */
#ifndef TEST_FUZZ_NETWORK_H
#define TEST_FUZZ_NETWORK_H

#include <stdbool.h>
#include <stddef.h>

#define MOST_CONNECTIONS 160
#define RANDOM_BYTE 0x5a

typedef struct {
    char said[16384]; /* to the library, all at once */
    size_t bytes;
    bool hangs_up;
    int far_end; /* once the library has dialled or accepted it; else -1 */
} connection;

typedef struct {
    connection connections[MOST_CONNECTIONS];
    int count, used;
    bool address_is_taken; /* the first bind fails */
    bool skips_waits;      /* time passes only in waits, and at once */
    char looked_up[512];   /* the latest host name */
} network;

extern network fake;

/* Closes the far ends, and forgets the script. */
void network_reset(void);

#endif
