#include "support.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { MAX_TESTS = 256, HANG_SECONDS = 60 };

static struct CMUnitTest tests[MAX_TESTS];
static size_t test_count;
static void (*test_body)(void);
static int kept_stderr = -1;

struct child spawn(void (*body)(int socket))
{
    int sockets[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    fflush(NULL);
    pid_t process = fork();
    assert_true(process >= 0);
    close(sockets[process != 0]);
    if (process)
        return (struct child){process, sockets[0]};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGSEGV, SIG_DFL);
    set("CMOCKA_TEST_ABORT", "1"); /* a failure must end the child, not resume the list of tests */
    alarm(HANG_SECONDS);
    body(sockets[1]);
    exit(0);
}

int end_of(struct child child)
{
    int status;
    assert_int_equal(waitpid(child.process, &status, 0), child.process);
    close(child.socket);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void send_bytes(int socket, const void *data, size_t bytes)
{
    assert_int_equal(send(socket, data, bytes, 0), bytes);
}

void receive_bytes(int socket, void *data, size_t bytes)
{
    assert_int_equal(recv(socket, data, bytes, MSG_WAITALL), bytes);
}

static int pass_descriptor(int socket, int descriptor)
{
    char byte = 0;
    struct iovec data = {&byte, 1};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    assert_int_equal(descriptor < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0),
                     1);
    memcpy(&descriptor, CMSG_DATA(&control.header), sizeof descriptor);
    return descriptor;
}

void send_descriptor(int socket, int descriptor)
{
    pass_descriptor(socket, descriptor);
}

int receive_descriptor(int socket)
{
    return pass_descriptor(socket, -1);
}

void meet(int socket)
{
    char byte = 0;
    send_bytes(socket, &byte, 1);
    receive_bytes(socket, &byte, 1);
}

void keep_stderr(void)
{
    dup2(kept_stderr, STDERR_FILENO);
}

static const char *kept_text(void)
{
    static char text[1 << 14];
    ssize_t bytes = pread(kept_stderr, text, sizeof text - 1, 0);
    text[bytes > 0 ? bytes : 0] = 0;
    return text;
}

bool printed(const char *text)
{
    return strstr(kept_text(), text);
}

void set(const char *variable, const char *value)
{
    setenv(variable, value, 1);
}

static void run_body(int socket)
{
    (void)socket;
    test_body();
}

static void run_isolated(void **state)
{
    test_body = (void (*)(void)) * state;
    kept_stderr = memfd_create("stderr", 0);
    int status = end_of(spawn(run_body));
    if (status)
        fprintf(stderr, "%s\n", kept_text());
    close(kept_stderr);
    assert_int_equal(status, 0);
}

void add_test(const char *name, void (*body)(void))
{
    if (test_count == MAX_TESTS)
        abort();
    tests[test_count++] = (struct CMUnitTest){name, run_isolated, NULL, NULL, (void *)body};
}

int main(int argc, char **argv)
{
    clearenv();
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests("simulated driver", tests, test_count, NULL, NULL) != 0;
}
