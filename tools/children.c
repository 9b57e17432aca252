#include "tools/children.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    _Atomic onehop_status status;
    char error[OH_MESSAGE_BYTES];
} answer;

typedef struct {
    onehop_status (*work)(void *, int);
    void *argument;
    int count, running;
    pid_t pids[ONEHOP_MAX_RANKS];
    answer *first_failure;
} children;

static void fail_first(answer *failure, onehop_status status)
{
    onehop_status none = ONEHOP_OK;

    if (status && atomic_compare_exchange_strong(&failure->status, &none, status))
        snprintf(failure->error, sizeof failure->error, "%s", onehop_last_error());
}

static void run_child(const children *self, int number, pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    onehop_status status = getppid() == parent ? self->work(self->argument, number) : ONEHOP_OK;
    fail_first(self->first_failure, status);
    _exit(status != ONEHOP_OK);
}

static void end_children(const children *self)
{
    for (int number = 0; number < self->count; number++)
        if (self->pids[number] > 0)
            kill(self->pids[number], SIGKILL);
}

static bool mark_ended(children *self, pid_t pid)
{
    for (int number = 0; number < self->count; number++) {
        if (self->pids[number] == pid) {
            self->pids[number] = 0;
            self->running--;
            return true;
        }
    }
    return false;
}

/* A shell may have left this process other children, such as the reader in `> >(tee log)`. */
static void wait_for_children(children *self)
{
    int status = 0;

    for (pid_t pid; self->running && (pid = wait(&status)) > 0;) {
        if (!mark_ended(self, pid))
            continue;
        if (WIFSIGNALED(status))
            fail_first(self->first_failure,
                       WTERMSIG(status) == SIGALRM
                           ? oh_fail(ONEHOP_ERR_TIMEOUT, "no answer came within ONEHOP_TIMEOUT")
                           : oh_fail(ONEHOP_ERR_PEER_LOST, "a process was killed by signal %d (%s)",
                                     WTERMSIG(status), strsignal(WTERMSIG(status))));
        if (status && *self->first_failure->error)
            end_children(self);
    }
}

onehop_status oh_run_children(onehop_status (*work)(void *, int), void *argument, int count)
{
    children self = {.work = work,
                     .argument = argument,
                     .count = count,
                     .first_failure = mmap(NULL, sizeof(answer), PROT_READ | PROT_WRITE,
                                           MAP_SHARED | MAP_ANONYMOUS, -1, 0)};
    pid_t parent = getpid();

    if (self.first_failure == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    signal(SIGCHLD, SIG_DFL);
    for (int number = 0; number < count; number++) {
        self.pids[number] = fork();
        if (self.pids[number] == 0)
            run_child(&self, number, parent);
        if (self.pids[number] < 0) {
            fail_first(self.first_failure,
                       oh_fail(ONEHOP_ERR_SYSTEM, "a process could not be started: %m"));
            end_children(&self);
            break;
        }
        self.running++;
    }
    wait_for_children(&self);
    onehop_status status = self.first_failure->status;
    oh_set_error("%s", self.first_failure->error);
    munmap(self.first_failure, sizeof(answer));
    return status;
}
