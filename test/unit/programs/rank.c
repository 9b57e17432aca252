/* One rank, with the team alone. It joins as the environment says and prints what it learns.
 * Each argument is then a step:
 *
 *     again     leave, and join once more         hold      wait for a line on stdin
 *     barrier   meet all the others               fork      leave a child behind, until stdin ends
 *     abort     fail the communicator, and exit   make      (first) make the address, and print it
 *     quiet     set ONEHOP_LOG=off, too late
 *     arrive    enter more barriers than a socket holds         wait      wait at them all
 *
 * ONEHOP_TEST_GROUP splits the job into groups of that size, at the address ONEHOP_TEST_ADDRESS.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/descriptors.h"
#include "team/launcher.h"
#include "team/team.h"

static oh_launcher launcher;
static oh_settings settings;
static oh_team *team;

static void check(onehop_status status)
{
    if (!status)
        return;
    printf("%s: %s\n", onehop_status_string(status), onehop_last_error());
    exit(1);
}

/* Prints every rank's ONEHOP_TEST_TAG, and the ranks whose descriptors arrived. */
static void join(void)
{
    const oh_join request = {launcher.rank, launcher.world_size, getenv("ONEHOP_TEST_ADDRESS"),
                             &settings, .terms = "a test"};
    const char *given = getenv("ONEHOP_TEST_TAG");
    char tag = given ? given[0] : '-';
    char tags[ONEHOP_MAX_RANKS + 1] = "";
    char reached[ONEHOP_MAX_RANKS + 1] = "";
    int fds[ONEHOP_MAX_RANKS];
    int memory = oh_descriptor_lift(memfd_create("test", MFD_CLOEXEC));

    check(oh_team_join(&request, &team));
    check(oh_team_all_gather(team, &tag, tags, 1));
    check(oh_team_all_gather_fds(team, memory, fds));
    for (int rank = 0; rank < launcher.world_size; rank++)
        reached[rank] = fds[rank] > STDERR_FILENO && !close(fds[rank]) ? 'y' : 'n';
    close(memory);
    printf("%s|%d|%d|%d|%d|%s|%s\n", launcher.name ? launcher.name : "none", launcher.rank,
           launcher.world_size, launcher.local_rank, launcher.local_size, tags, reached);
}

static void hold(void)
{
    char letter = 0;

    while (letter != '\n' && read(STDIN_FILENO, &letter, 1) > 0)
        continue;
}

static void take_step(const char *step)
{
    if (!strcmp(step, "again")) {
        oh_team_close(team);
        join();
    } else if (!strcmp(step, "barrier")) {
        check(oh_team_arrive(team));
        check(oh_team_wait(team));
    } else if (!strcmp(step, "arrive") || !strcmp(step, "wait")) {
        for (int i = 0; i < 5000; i++)
            check(*step == 'a' ? oh_team_arrive(team) : oh_team_wait(team));
    } else if (!strcmp(step, "abort")) {
        oh_team_fail(team, ONEHOP_ERR_ABORTED, launcher.rank, "rank %d gave up", launcher.rank);
        _exit(0);
    } else if (!strcmp(step, "fork")) {
        if (fork() == 0) {
            puts("forked");
            hold();
            _exit(0);
        }
    } else if (!strcmp(step, "quiet")) {
        setenv("ONEHOP_LOG", "off", 1);
    } else if (!strcmp(step, "hold")) {
        hold();
    }
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    check(oh_settings_read(&settings));
    check(oh_launcher_detect(&launcher));
    const char *group = getenv("ONEHOP_TEST_GROUP");
    if (group) {
        launcher.world_size = (int)strtol(group, NULL, 10);
        launcher.rank %= launcher.world_size;
    }
    if (argc > 1 && !strcmp(argv[1], "make")) {
        check(onehop_make_address(settings.address));
        puts(settings.address);
    }
    join();
    for (int i = 1; i < argc; i++)
        take_step(argv[i]);
    oh_team_close(team);
    return 0;
}
