#include "test/faults/tamper.h"

#include <string.h>

#include "driver/cuda.h"

static PFN_cuLaunchKernelEx_v11060 real_launch;
static PFN_cuMemsetD32Async_v3020 real_fill;
static PFN_cuMemcpyHtoDAsync_v3020 real_copy;
static int delay_ms, copy_delay_ms;
static const rank *victim;

static CUresult launch_late(const CUlaunchConfig *config, CUfunction kernel, void **parameters,
                            void **extra)
{
    sleep_ms(delay_ms);
    oh_cu.LaunchKernelEx = real_launch;
    return real_launch(config, kernel, parameters, extra);
}

static CUresult refuse_launch(void)
{
    oh_cu.LaunchKernelEx = real_launch;
    return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

void refuse_next_launch(void)
{
    real_launch = oh_cu.LaunchKernelEx;
    oh_cu.LaunchKernelEx = (PFN_cuLaunchKernelEx_v11060)(void (*)(void))refuse_launch;
}

void allow_launches(void)
{
    oh_cu.LaunchKernelEx = real_launch;
}

void delay_next_launch(int ms)
{
    delay_ms = ms;
    real_launch = oh_cu.LaunchKernelEx;
    oh_cu.LaunchKernelEx = launch_late;
}

static CUresult fill_late(CUdeviceptr memory, unsigned word, size_t count, CUstream stream)
{
    sleep_ms(delay_ms);
    oh_cu.MemsetD32Async = real_fill;
    return real_fill(memory, word, count, stream);
}

void delay_next_fill(int ms)
{
    delay_ms = ms;
    real_fill = oh_cu.MemsetD32Async;
    oh_cu.MemsetD32Async = fill_late;
}

static CUresult copy_late(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    sleep_ms(copy_delay_ms);
    return real_copy(to, from, bytes, stream);
}

void delay_every_copy(int ms)
{
    copy_delay_ms = ms;
    real_copy = oh_cu.MemcpyHtoDAsync;
    oh_cu.MemcpyHtoDAsync = copy_late;
}

/* It never returns, so it can stand in for a function of any type. */
static void die(void)
{
    rank_kill(victim, victim->number);
}

void die_in(const rank *self, const char *name)
{
    victim = self;
#define REPLACE(member, version)                                                                   \
    oh_cu.member = strcmp(name, "cu" #member) ? oh_cu.member : (PFN_cu##member##_v##version)die;
    OH_CUDA_FUNCTIONS(REPLACE)
}
