/* The driver reads its settings once, so every test runs in a process of its own. */
#ifndef SIM_TESTS_SUPPORT_H
#define SIM_TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <cuda.h>
#include <stdlib.h>
#include <unistd.h>

#include "test/sim/cudasim.h"

enum { MIB = 1 << 20, GRANULE = 2 * MIB };

void add_test(const char *name, void (*body)(void));

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_test(#name, name);                                                                     \
    }                                                                                              \
    static void name(void)

#define OK(call) assert_int_equal(call, CUDA_SUCCESS)
#define FAILS(error, call) assert_int_equal(call, CUDA_ERROR_##error)

/* Processes */

struct child {
    pid_t process;
    int socket;
};

/* Forks. `body` gets the other end of the socket. */
struct child spawn(void (*body)(int socket));
int end_of(struct child child); /* its exit status, or minus its signal */

void send_bytes(int socket, const void *data, size_t bytes);
void receive_bytes(int socket, void *data, size_t bytes);
void send_descriptor(int socket, int descriptor);
int receive_descriptor(int socket);
void meet(int socket); /* returns when the other side has called it too */

/* From here on stderr is kept, and `printed` searches it. */
void keep_stderr(void);
bool printed(const char *text);

/* The driver */

void set(const char *variable, const char *value);
CUcontext use_device(int device); /* initialises, retains and makes current */
CUstream new_stream(void);        /* non-blocking */
CUevent new_event(void);
CUdeviceptr new_zeros(size_t bytes);
volatile uint32_t *new_host_word(void); /* 0, and mapped at the same address */
uint32_t word_at(CUdeviceptr address);

CUmemAllocationProp properties_of(int device, CUmemAllocationHandleType types);
CUmemGenericAllocationHandle new_granule(int device, CUmemAllocationHandleType types);
CUresult allow(CUdeviceptr address, int device, CUmemAccess_flags flags);
CUdeviceptr map_granule(CUmemGenericAllocationHandle handle, int device);

/* Kernels. Each takes an address, a second address and a value; see kernels.c. */

struct call {
    const char *kernel;
    CUdeviceptr to, from;
    uint32_t value;
    CUstream stream;
    unsigned blocks, threads; /* 0 means 1 */
    bool dependent;
};

CUfunction kernel_named(const char *name); /* in the current context, loading all of them once */
CUresult launch(struct call call);
#define LAUNCH(...) launch((struct call){__VA_ARGS__})

/* Stores `value` from a kernel, and returns the result of waiting for it. */
CUresult store(CUdeviceptr to, uint32_t value);

/* Starts a kernel that spins until the returned word is 1. */
volatile uint32_t *block_stream(CUstream stream);

/* Whether a stream is still busy after the driver has had many chances to finish it. */
bool stays_busy(CUstream stream);

#endif
