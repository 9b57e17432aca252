// One module holds every collective's kernels.
#include "collectives.cuh"
#include "list.h"
#include "rmsnorm.cuh"

OH_EACH_KERNEL(OH_KERNEL)
