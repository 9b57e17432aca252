/* Functions that Triton and the engines link, so that they cannot load without them, but that are
 * not simulated. cuGetProcAddress does not find them. */
#include "base.h"

enum { ERROR_NOT_SUPPORTED = 801 }; /* cuda.h would declare them with their real parameters */

#define ABSENT(name)                                                                               \
    int name(void);                                                                                \
    int name(void)                                                                                 \
    {                                                                                              \
        say(#name " is not simulated");                                                            \
        return ERROR_NOT_SUPPORTED;                                                                \
    }

ABSENT(cuCtxGetLimit)
ABSENT(cuCtxSetLimit)
ABSENT(cuTensorMapEncodeTiled)
