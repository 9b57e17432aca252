/* The limits of one SM, from the programming guide's table of compute capabilities. */
#ifndef SIM_DEVICE_H
#define SIM_DEVICE_H

enum {
    WARP_THREADS = 32,
    MAX_BLOCK_THREADS = 1024,
    MAX_BLOCK_DEPTH = 64,
    MAX_GRID_HEIGHT = 65535,
    SM_REGISTERS = 65536,
    DEFAULT_SHARED_BYTES = 48 << 10
};

struct sm_limits {
    int threads, blocks;
    int shared_bytes, reserved_shared_bytes; /* the latter for each block */
};

struct sm_limits sm_limits(void);

#endif
