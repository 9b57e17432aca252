// One module holds every kernel.
#include "all_gather.cu"
#include "all_reduce.cu"
#include "reduce_scatter.cu"
#include "rmsnorm.cu"
