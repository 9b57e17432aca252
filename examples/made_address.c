/* With no launcher, rank 0 makes an address and hands it to the others, as with ncclGetUniqueId.
 * Here they inherit it through fork; a file, a pipe or MPI_Bcast would do as well.
 *
 *     build/examples/made_address */
#include <stdint.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <onehop.h>

#define RANKS 3

static int run_rank(int rank, const char *address)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_comm *comm;
    int32_t square = (rank + 1) * (rank + 1);
    int32_t squares[RANKS];

    config.rank = rank;
    config.world_size = RANKS;
    config.address = address;
    config.device = ONEHOP_DEVICE_CPU;
    onehop_status status = onehop_comm_create(&config, &comm);
    if (!status)
        status = onehop_all_gather(&square, squares, 1, ONEHOP_I32, comm, NULL);
    if (status)
        fprintf(stderr, "rank %d: %s\n", rank, onehop_last_error());
    else
        printf("rank %d gathered %d %d %d\n", rank, squares[0], squares[1], squares[2]);
    onehop_comm_destroy(comm);
    return status != ONEHOP_OK;
}

int main(void)
{
    char address[ONEHOP_ADDRESS_BYTES];

    if (onehop_make_address(address)) {
        fprintf(stderr, "%s\n", onehop_last_error());
        return 1;
    }
    for (int rank = 1; rank < RANKS; rank++) {
        pid_t child = fork();
        if (child == 0)
            return run_rank(rank, address);
        if (child < 0) {
            perror("fork");
            return 1;
        }
    }

    int failed = run_rank(0, address);
    for (int status; wait(&status) > 0;)
        failed |= status != 0;
    return failed;
}
