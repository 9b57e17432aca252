/* A function of the real runtime that is not simulated. A definition elsewhere takes its place. */
#include "test/sim/driver/base.h"

enum { ERROR_NOT_SUPPORTED = 801 };

int report(int result);

#define ABSENT(name)                                                                               \
    __attribute__((weak)) int name(void)                                                           \
    {                                                                                              \
        say(#name " is not simulated");                                                            \
        return report(ERROR_NOT_SUPPORTED);                                                        \
    }
