#include "bench/failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

void bench_say(int rank, const char *format, ...)
{
    char text[2 * OH_MESSAGE_BYTES];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (rank == BENCH_NO_RANK)
        dprintf(STDERR_FILENO, "onehop-bench: %s\n", text);
    else
        dprintf(STDERR_FILENO, "onehop-bench: rank %d: %s\n", rank, text);
}

/* An error that the ranks have shared starts with whose it is: "rank 5: ". */
bool bench_tell(int rank, const char *error)
{
    char *end = NULL;
    long owner = strncmp(error, "rank ", 5) ? 0 : strtol(error + 5, &end, 10);
    bool shared = end && *end == ':';

    if (shared && rank != BENCH_NO_RANK && owner != rank)
        return false;
    bench_say(shared ? BENCH_NO_RANK : rank, "%s", error);
    return true;
}

static struct {
    FILE *stream; /* NULL unless argp is running */
    char *text;
    size_t bytes;
    int rank;
} caught;

/* argp's first line is "program: cause". */
static void tell_caught(int status, void *unused)
{
    (void)unused;
    if (!status || !caught.stream || fflush(caught.stream))
        return;
    const char *colon = strstr(caught.text, ": ");
    const char *cause = colon ? colon + 2 : caught.text;
    bench_say(caught.rank, "%.*s", (int)strcspn(cause, "\n"), cause);
}

/* argp prints and exits by itself. glibc lets a program assign the standard streams. */
void bench_parse_options_as(int rank, int argc, char **argv, bench_options *options)
{
    FILE *output = stdout;
    FILE *errors = stderr;

    caught.rank = rank;
    caught.stream = open_memstream(&caught.text, &caught.bytes);
    if (caught.stream)
        stdout = stderr = caught.stream;
    on_exit(tell_caught, NULL);
    bench_parse_options(argc, argv, options);
    stdout = output;
    stderr = errors;
    if (caught.stream)
        fclose(caught.stream);
    free(caught.text);
    caught.stream = NULL;
}
