/* The caller forks a supervisor, which forks the ranks. A process that is killed cannot clean up
 * after itself, so each of the two does it for the other. All stay in the caller's process group,
 * where the terminal treats them as one job. */
#include "tools/run/spawn.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/digest.h"
#include "team/launcher.h"

/* After a failure, the others get this long to say what they saw, and as long again after SIGTERM.
 */
#define SHUTDOWN_MS 1500

#define COMPLAIN(format, ...)                                                                      \
    fprintf(stderr, "%s: " format "\n", program_invocation_short_name, __VA_ARGS__)

#define STOP_SIGNALS 3
static const int stop_signals[STOP_SIGNALS] = {SIGTSTP, SIGTTIN, SIGTTOU};

typedef struct {
    int count;
    const oh_cpu_sets *sets; /* NULL: no rank is bound */
    char *const *argv;
    pid_t caller;
    sigset_t relayed, awaited, original_mask;
    pid_t pids[ONEHOP_MAX_RANKS]; /* 0 once it has ended */
    int running;
    int failures[ONEHOP_MAX_RANKS]; /* wait statuses */
    int failure;                    /* the one that becomes the job's */
    bool ending;                    /* from here on, a rank's death is our own doing */
} job;

static void set_number(const char *name, int value)
{
    char text[16];

    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

/* Returns only if the program could not be run. */
static void become_rank(const job *self, int rank)
{
    set_number("ONEHOP_RANK", rank);
    if (self->sets && !oh_cpu_sets_enter(self->sets, rank))
        COMPLAIN("rank %d runs unbound: %s", rank, strerror(errno));
    if (rank > 0) {
        close(STDIN_FILENO);
        open("/dev/null", O_RDONLY);
    }
    sigprocmask(SIG_SETMASK, &self->original_mask, NULL);
    execvp(self->argv[0], self->argv);
}

/* Returns 0, or the job's exit status. The pipe closes on exec, or else carries the reason. */
static int start_rank(job *self, int rank)
{
    pid_t supervisor = getpid();
    int report[2];
    int error = 0;
    pid_t pid = pipe2(report, O_CLOEXEC) ? -1 : fork();

    if (pid < 0) {
        COMPLAIN("cannot start rank %d: %s", rank, strerror(errno));
        return CANNOT_START;
    }
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() == supervisor)
            become_rank(self, rank);
        error = errno;
        _exit(write(report[1], &error, sizeof error) < 0 ? CANNOT_START : 0);
    }
    close(report[1]);
    bool failed = read(report[0], &error, sizeof error) > 0;
    close(report[0]);
    if (failed) {
        COMPLAIN("cannot run %s: %s", self->argv[0], strerror(error));
        return error == ENOENT ? 127 : 126;
    }
    self->pids[rank] = pid;
    self->running++;
    return 0;
}

static int start_ranks(job *self)
{
    oh_digest identity;
    char hex[OH_HEX_BYTES];
    int status = 0;

    if (oh_random(&identity)) {
        COMPLAIN("%s", onehop_last_error());
        return CANNOT_START;
    }
    oh_digest_hex(&identity, hex);
    setenv("ONEHOP_JOB", hex, 1);
    set_number("ONEHOP_WORLD_SIZE", self->count);
    for (int rank = 0; !status && rank < self->count; rank++)
        status = start_rank(self, rank);
    return status;
}

static void signal_ranks(const job *self, int number)
{
    for (int rank = 0; rank < self->count; rank++)
        if (self->pids[rank])
            kill(self->pids[rank], number);
}

/* A killed rank's peers can exit before it is reaped, so a kill counts as the earlier failure. */
static void reap(job *self)
{
    int status;

    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (int rank = 0; rank < self->count; rank++) {
            if (self->pids[rank] != pid)
                continue;
            self->pids[rank] = 0;
            self->running--;
            if (!status || self->ending)
                continue;
            self->failures[rank] = status;
            if (!self->failure || (WIFSIGNALED(status) && !WIFSIGNALED(self->failure)))
                self->failure = status;
        }
    }
}

static void supervise(job *self)
{
    int64_t deadline = OH_NEVER;

    while (self->running && getppid() == self->caller) {
        int64_t left = oh_earlier(deadline, oh_deadline(50)) - oh_running_ns();
        struct timespec limit = oh_timespec(left > 0 ? left : 0);
        siginfo_t info;
        int number = sigtimedwait(&self->awaited, &info, &limit);

        if (number > 0 && sigismember(&self->relayed, number) && info.si_pid == self->caller)
            signal_ranks(self, number);
        reap(self);
        if (self->failure && deadline == OH_NEVER)
            deadline = oh_deadline(SHUTDOWN_MS);
        if (!oh_has_passed(deadline))
            continue;
        if (self->ending)
            return;
        self->ending = true;
        signal_ranks(self, SIGTERM);
        signal_ranks(self, SIGCONT);
        deadline = oh_deadline(SHUTDOWN_MS);
    }
}

/* Kills our children, and theirs as they fall to us, until none is left. */
static void kill_descendants(void)
{
    while (waitpid(-1, NULL, WNOHANG) >= 0) {
        DIR *processes = opendir("/proc");
        int killed = 0;

        if (!processes)
            return;
        for (struct dirent *entry; (entry = readdir(processes));) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid > 0 && oh_parent_of(pid) == getpid())
                killed += !kill(pid, SIGKILL);
        }
        closedir(processes);
        if (!killed)
            return;
        while (killed--)
            wait(NULL);
    }
}

static int exit_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

/* One line for all the ranks that ended this way, which are then cleared. The order of the exits
 * does not show whose fault it was: a rank may leave its communicator long before it exits. */
static void report_alike(job *self, int status)
{
    char ranks[ONEHOP_MAX_RANKS * sizeof ", 71"];
    size_t used = 0;
    int count = 0;

    for (int rank = 0; rank < self->count; rank++) {
        if (self->failures[rank] != status)
            continue;
        self->failures[rank] = 0;
        used += snprintf(ranks + used, sizeof ranks - used, "%s%d", count++ ? ", " : "", rank);
    }
    const char *noun = count > 1 ? "ranks" : "rank";
    if (WIFSIGNALED(status))
        COMPLAIN("%s %s %s killed by signal %d (%s)", noun, ranks, count > 1 ? "were" : "was",
                 WTERMSIG(status), strsignal(WTERMSIG(status)));
    else
        COMPLAIN("%s %s exited with status %d", noun, ranks, WEXITSTATUS(status));
}

static int run_job(job *self)
{
    sigset_t mask;

    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGCONT); /* which wakes a stopped job too */
    for (int i = 0; i < STOP_SIGNALS; i++)
        sigdelset(&self->awaited, stop_signals[i]);
    sigorset(&mask, &self->awaited, &self->original_mask);
    sigprocmask(SIG_SETMASK, &mask, NULL);

    int status = start_ranks(self);
    if (!status)
        supervise(self);
    signal_ranks(self, SIGKILL);
    kill_descendants();
    for (int rank = 0; rank < self->count; rank++)
        if (self->failures[rank])
            report_alike(self, self->failures[rank]);
    return status ? status : exit_status(self->failure);
}

static bool is_descendant(pid_t pid)
{
    do
        pid = oh_parent_of(pid);
    while (pid > 1 && pid != getpid());
    return pid == getpid();
}

/* Job control is for the whole job, not the ranks alone. A process in another group may be
 * orphaned, and Linux would then drop any stop signal but SIGSTOP. */
static void signal_descendants(int in_our_group, int elsewhere)
{
    DIR *processes = opendir("/proc");

    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && is_descendant(pid))
            kill(pid, getpgid(pid) == getpgrp() ? in_our_group : elsewhere);
    }
    if (processes)
        closedir(processes);
}

/* Stops the job and then this process, as the signal would have. Returns once it is continued. */
static void suspend(int number, bool has_reached_group)
{
    sigset_t one;

    signal_descendants(has_reached_group ? 0 : number, SIGSTOP);
    sigemptyset(&one);
    sigaddset(&one, number);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &one, NULL);
    sigprocmask(SIG_BLOCK, &one, NULL);
}

/* Ctrl-C and its like come from the kernel, and have reached the ranks already. */
static int relay_until_end(const job *self, pid_t supervisor)
{
    int status = 0;

    while (waitpid(supervisor, &status, WNOHANG) == 0) {
        siginfo_t info;
        int number = sigwaitinfo(&self->awaited, &info);

        if (number <= 0 || number == SIGCHLD)
            continue;
        if (sigismember(&self->relayed, number)) {
            if (info.si_code != SI_KERNEL || number == SIGHUP)
                kill(supervisor, number);
            continue;
        }
        if (number != SIGCONT)
            suspend(number, info.si_code == SI_KERNEL);
        signal_descendants(SIGCONT, SIGCONT);
    }
    if (WIFSIGNALED(status))
        kill_descendants();
    return exit_status(status);
}

static oh_cpu_sets *place_ranks(int count, oh_binding binding, bool report)
{
    if (binding == OH_BIND_NONE && !report)
        return NULL;
    oh_cpu_sets *sets = oh_cpu_sets_choose(binding, count);
    if (!sets)
        COMPLAIN("the ranks run unbound, because hwloc cannot read this machine: %s",
                 strerror(errno));
    else if (report)
        oh_cpu_sets_report(sets);
    return sets;
}

int oh_spawn_ranks(int count, oh_binding binding, bool report, char *const argv[])
{
    static const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    job self = {.count = count, .argv = argv, .caller = getpid()};

    if (count < 1 || count > ONEHOP_MAX_RANKS) {
        COMPLAIN("the number of ranks is %d; it must be 1 to %d", count, ONEHOP_MAX_RANKS);
        return CANNOT_START;
    }
    oh_cpu_sets *sets = place_ranks(count, binding, report);
    self.sets = binding == OH_BIND_NONE ? NULL : sets;
    sigemptyset(&self.relayed);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaddset(&self.relayed, signals[i]);
    self.awaited = self.relayed;
    sigaddset(&self.awaited, SIGCHLD);
    sigaddset(&self.awaited, SIGCONT);
    for (int i = 0; i < STOP_SIGNALS; i++)
        sigaddset(&self.awaited, stop_signals[i]);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, exit statuses would be lost */
    sigprocmask(SIG_BLOCK, &self.awaited, &self.original_mask);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);

    pid_t supervisor = fork();
    if (supervisor == 0)
        _exit(run_job(&self));
    if (supervisor < 0)
        COMPLAIN("cannot start the job: %s", strerror(errno));
    int status = supervisor < 0 ? CANNOT_START : relay_until_end(&self, supervisor);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    sigprocmask(SIG_SETMASK, &self.original_mask, NULL);
    oh_cpu_sets_free(sets);
    return status;
}
