/* Makes two communicators of one CPU rank, with 1 and 2 calls, and destroys only the first. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "onehop.h"

int main(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_comm *comms[2];
    float value = 1;

    config.device = ONEHOP_DEVICE_CPU;
    if (onehop_comm_create(&config, &comms[0]) || onehop_comm_create(&config, &comms[1]))
        return 1;
    for (int call = 0; call < 3; call++)
        if (onehop_all_reduce(&value, &value, 1, ONEHOP_F32, ONEHOP_SUM, comms[call > 0], NULL))
            return 1;
    if (fork() == 0)
        exit(0);
    wait(NULL);
    return onehop_comm_destroy(comms[0]);
}
