/* report RESULTS MACHINE CORES: reads the jobs' rows on stdin, keeps each peer's best, prints the
 * tables, and writes them to RESULTS as JSON. */
#include <error.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/kernels.h"

#define MOST_REPEATS 99
#define LEFT_OUT "left out: "

static const char *const identity[] = {"collective", "ranks", "cores", "bytes", "input", NULL};

static double number(const json_t *row, const char *key)
{
    return json_number_value(json_object_get(row, key));
}

static const char *text(const json_t *row, const char *key)
{
    return json_string_value(json_object_get(row, key));
}

static void copy_keys(json_t *to, const json_t *from, const char *const *keys)
{
    for (; *keys; keys++)
        json_object_set(to, *keys, json_object_get(from, *keys));
}

static bool agree(const json_t *one, const json_t *other, const char *const *keys)
{
    while (*keys && json_equal(json_object_get(one, *keys), json_object_get(other, *keys)))
        keys++;
    return !*keys;
}

/* The row of `rows` for the same work as `run`, which is added if there is none. */
static json_t *row_for(json_t *rows, const json_t *run)
{
    json_t *row;
    size_t index;

    json_array_foreach(rows, index, row)
    {
        if (agree(row, run, identity))
            return row;
    }
    row = json_object();
    copy_keys(row, run, identity);
    json_object_set_new(row, "peers", json_object());
    json_array_append_new(rows, row);
    return row;
}

static int by_ratio(const void *left, const void *right)
{
    const double a = number(*(json_t *const *)left, "ratio");
    const double b = number(*(json_t *const *)right, "ratio");

    return (a > b) - (a < b);
}

/* Of the runs with the same work, peer and setting as `run`, the one with the median ratio. */
static const json_t *median_repeat(const json_t *runs, const json_t *run)
{
    static const char *const setting[] = {"peer", "setting", NULL};
    const json_t *repeats[MOST_REPEATS];
    size_t count = 0;

    for (size_t index = 0; index < json_array_size(runs) && count < MOST_REPEATS; index++) {
        const json_t *other = json_array_get(runs, index);
        if (agree(other, run, identity) && agree(other, run, setting))
            repeats[count++] = other;
    }
    qsort(repeats, count, sizeof(json_t *), by_ratio);
    return count ? repeats[(count - 1) / 2] : run;
}

/* A peer's best setting is the one where onehop's lead is least. Its own time cannot tell, since
 * the machine's state differs between jobs. */
static void keep_best(json_t *rows, const json_t *run)
{
    static const char *const of_peer[] = {"setting", "us", "onehop_us", "ratio", NULL};
    static const char *const of_row[] = {"peer",    "us",     "onehop_us",     "ratio",
                                         "setting", "p99_us", "onehop_p99_us", "cross_us",
                                         "copy_us", NULL};
    json_t *row = row_for(rows, run);
    json_t *peers = json_object_get(row, "peers");
    json_t *best = json_object_get(peers, text(run, "peer"));

    if (!best || number(run, "ratio") < number(best, "ratio")) {
        best = json_object();
        copy_keys(best, run, of_peer);
        json_object_set_new(peers, text(run, "peer"), best);
    }
    if (!text(row, "peer") || number(run, "ratio") < number(row, "ratio"))
        copy_keys(row, run, of_row);
}

static void print_work(const json_t *row)
{
    const double bytes = number(row, "bytes");
    const int unit = bytes >= 1 << 20 ? 2 : bytes >= 1 << 10;

    printf("%-15s %5.0f %5.4g %-3s", text(row, "collective"), number(row, "ranks"),
           bytes / (1 << 10 * unit), (const char *[]){"B", "KiB", "MiB"}[unit]);
}

/* A figure that was not taken reads as 0. */
static void print_time(double us)
{
    if (us > 0)
        printf(" %9.*f", us < 10 ? 2 : us < 100, us);
    else
        printf(" %9s", "-");
}

static void print_ratio(double ratio)
{
    if (ratio > 0)
        printf(" %8.*fx", ratio < 100 ? 2 : 0, ratio);
    else
        printf(" %9s", "-");
}

static void print_heads(const char *title, const char *const *heads)
{
    printf("\n%s\n%-15s %5s %9s", title, "collective", "ranks", "size");
    for (; *heads; heads++)
        printf(" %9s", *heads);
    putchar('\n');
}

static void print_peers(const json_t *rows, const char *input, const char *title)
{
    const char *const heads[] = {"onehop",  "p99",      "best MPI",      "p99",
                                 "ratio",   "intelmpi", "openmpi5",      "mpich5",
                                 "openmpi", "mpich",    " best setting", NULL};
    json_t *row;
    size_t index;

    json_array_foreach(rows, index, row)
    {
        if (strcmp(text(row, "input"), input) != 0)
            continue;
        if (title)
            print_heads(title, heads);
        title = NULL;
        print_work(row);
        print_time(number(row, "onehop_us"));
        print_time(number(row, "onehop_p99_us"));
        print_time(number(row, "us"));
        print_time(number(row, "p99_us"));
        print_ratio(number(row, "ratio"));
        for (const char *const *peer = heads + 5; peer[1]; peer++)
            print_ratio(number(json_object_get(json_object_get(row, "peers"), *peer), "ratio"));
        printf("  %s %s", text(row, "peer"), text(row, "setting"));
        if (number(row, "cores") < number(row, "ranks"))
            printf(", on %.0f cores", number(row, "cores"));
        putchar('\n');
    }
}

static void print_profile(const json_t *rows)
{
    const char *title =
        "Beside bare loops: one that moves each line between the cores, and a local copy";
    json_t *row;
    size_t index;

    json_array_foreach(rows, index, row)
    {
        if (strcmp(text(row, "input"), "profiled") != 0)
            continue;
        if (title)
            print_heads(title,
                        (const char *[]){"onehop", "crossing", "copy", "best MPI", "ratio", NULL});
        title = NULL;
        print_work(row);
        print_time(number(row, "onehop_us"));
        print_time(number(row, "cross_us"));
        print_time(number(row, "copy_us"));
        print_time(number(row, "us"));
        print_ratio(number(row, "ratio"));
        putchar('\n');
    }
}

/* keys[0] is a time, and the rest are ratios. */
static void print_own(const json_t *rows, const char *title, const char *const *keys)
{
    json_t *row;
    size_t index;

    if (json_array_size(rows))
        print_heads(title, keys);
    json_array_foreach(rows, index, row)
    {
        print_work(row);
        print_time(number(row, keys[0]));
        for (const char *const *key = keys + 1; *key; key++)
            print_ratio(number(row, *key));
        putchar('\n');
    }
}

static void print_tables(const json_t *results)
{
    const json_t *rows = json_object_get(results, "rows");
    const json_t *left_out = json_object_get(results, "left_out");

    printf("Measured on %s (%.0f cores), with %s. Times are microseconds a call.\n"
           "A ratio is an MPI's time over onehop's in the same job, at that MPI's best setting.\n",
           text(results, "machine"), number(results, "cores"), text(results, "isa"));
    for (size_t index = 0; index < json_array_size(left_out); index++)
        printf("Left out: %s.\n", json_string_value(json_array_get(left_out, index)));
    print_peers(rows, "rewritten", "fp32, with the input rewritten before each call");
    print_peers(rows, "untouched", "fp32, with the input untouched");
    print_profile(rows);
    print_own(json_object_get(results, "types"), "16-bit sums, over fp32's time for the same bytes",
              (const char *[]){"fp32_us", "bf16", "fp16", NULL});
    print_own(json_object_get(results, "scaling"), "Time a byte, over that of the smallest size",
              (const char *[]){"onehop_us", "per_byte", NULL});
}

static void read_runs(json_t *results)
{
    json_t *runs = json_array();
    char *line = NULL;
    size_t room = 0;

    while (getline(&line, &room, stdin) > 0) {
        json_t *run = json_loads(line, 0, NULL);
        json_t *table = run ? json_object_get(results, text(run, "table")) : NULL;

        if (!strncmp(line, LEFT_OUT, strlen(LEFT_OUT))) {
            const char *what = line + strlen(LEFT_OUT);
            json_array_append_new(json_object_get(results, "left_out"),
                                  json_stringn(what, strcspn(what, "\n")));
        } else if (!json_is_array(table)) {
            fputs(line, stderr); /* an MPI's own message */
        } else if (text(run, "peer")) {
            json_array_append(runs, run);
        } else {
            json_object_del(run, "table");
            json_array_append(table, run);
        }
        json_decref(run);
    }
    for (size_t index = 0; index < json_array_size(runs); index++)
        keep_best(json_object_get(results, "rows"),
                  median_repeat(runs, json_array_get(runs, index)));
    json_decref(runs);
    free(line);
}

int main(int argc, char **argv)
{
    const oh_cpu_kernels *kernels;
    oh_settings settings;

    if (argc != 4)
        error(2, 0, "give the file to write, the machine's name and its cores");
    if (oh_settings_read(&settings) || oh_cpu_select(settings.isa, &kernels))
        error(1, 0, "%s", onehop_last_error());
    json_t *results = json_pack("{s:s, s:s, s:i, s:s, s:[], s:[], s:[], s:[]}", "kind", "compare",
                                "machine", argv[2], "cores", (int)strtol(argv[3], NULL, 10), "isa",
                                kernels->name, "left_out", "rows", "types", "scaling");
    read_runs(results);
    if (json_dump_file(results, argv[1], JSON_REAL_PRECISION(4)))
        error(1, 0, "cannot write %s", argv[1]);
    print_tables(results);
    json_decref(results);
    return 0;
}
