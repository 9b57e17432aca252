/* Ranks that a launcher started need no configuration but the device.
 *
 *     onehop-run -n 4 build/examples/launcher      (or mpirun, srun, torchrun --no-python) */
#include <stdio.h>

#include <onehop.h>

int main(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_comm *comm;

    config.device = ONEHOP_DEVICE_CPU;
    if (onehop_comm_create(&config, &comm) || onehop_comm_info(comm, &info)) {
        fprintf(stderr, "%s\n", onehop_last_error());
        return 1;
    }

    float values[2] = {1, (float)info.rank};
    onehop_status status = onehop_all_reduce(values, values, 2, ONEHOP_F32, ONEHOP_SUM, comm, NULL);
    if (status)
        fprintf(stderr, "%s\n", onehop_last_error());
    else
        printf("rank %d of %d: the sums are %g and %g\n", info.rank, info.world_size, values[0],
               values[1]);

    onehop_comm_destroy(comm);
    return status != ONEHOP_OK;
}
