/* Makes two communicators of one CPU rank, with 1 and 2 calls, and destroys only the first. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "onehop.h"

static pid_t parent;

/* A forked child has none of its parent's threads, which the leak check would report as running. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
__attribute__((visibility("default"))) int __lsan_is_turned_off(void);
int __lsan_is_turned_off(void) /* NOLINT(bugprone-reserved-identifier) */
{
    return getpid() != parent;
}

int main(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_comm *comms[2];
    float value = 1;

    parent = getpid();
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
