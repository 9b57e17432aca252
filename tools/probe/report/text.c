/* The report, for people. */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "base/text.h"
#include "tools/probe/report/report.h"
#include "tools/version.h"

#define LINE_WIDTH 100

static const char *or_unknown(const char *text)
{
    return *text ? text : "unknown";
}

/* Later lines start under the first one's text. */
static void print_wrapped(const char *lead, const char *text)
{
    const int indent = (int)strlen(lead);

    for (const char *at = text; *at; lead = "") {
        int length = (int)strlen(at);
        if (indent + length > LINE_WIDTH) {
            const char *space = memrchr(at, ' ', LINE_WIDTH - indent + 1);
            length = space && space > at ? (int)(space - at) : (int)strcspn(at, " ");
        }
        printf("%-*s%.*s\n", indent, lead, length, at);
        at += length + strspn(at + length, " ");
    }
}

static void print_heading(const probe_options *options, const probe_survey *survey)
{
    printf("onehop %s, %s %s", OH_VERSION_TEXT, survey->from_file ? "reading" : "on",
           survey->from_file ? options->topology : survey->host);
    if (survey->from_file && *survey->host)
        printf(" from %s", survey->host);
    printf(*survey->product ? " (%s)\n" : "%s\n", survey->product);
    printf("CPU: %s, ", *survey->cpu_model ? survey->cpu_model : "model unknown");
    if (survey->cores)
        printf("%d core%s, ", survey->cores, probe_plural(survey->cores));
    printf("%d NUMA node%s\n", survey->numa_nodes, probe_plural(survey->numa_nodes));
    if (survey->from_file)
        return;
    if (*survey->no_cuda)
        print_wrapped("CUDA: ", survey->no_cuda);
    else
        printf("CUDA: %s, driver %s\n", oh_cuda_version_words(survey->cuda_driver).text,
               or_unknown(survey->driver_release));
    if (survey->nccl)
        printf("NCCL: %s\n", oh_nccl_version_words(survey->nccl).text);
    else
        puts("NCCL: none");
}

static void print_gpus(const probe_findings *findings)
{
    const probe_survey *survey = &findings->survey;
    bool has_cuda = !survey->from_file && !*survey->no_cuda;

    putchar('\n');
    for (int i = 0; i < survey->count; i++) {
        const probe_gpu *gpu = &survey->gpus[i];
        if (!findings->shown[i])
            continue;
        printf("GPU%-3d%-12s  %-40s  ", gpu->index,
               gpu->has_pci ? probe_address(gpu->pci).text : "PCI unknown",
               *gpu->uuid ? gpu->uuid : "UUID unknown");
        if (has_cuda && gpu->ordinal == PROBE_HIDDEN)
            printf("hidden  ");
        else if (has_cuda)
            printf("cuda:%-3d", gpu->ordinal);
        printf("%s\n", *gpu->model ? gpu->model : "model unknown");
    }
    probe_print_matrix(findings);
    const oh_domain *domain = &findings->members[0].gpu.domain;
    if (domain->joined == OH_YES) {
        char cluster[OH_UUID_TEXT_BYTES];
        oh_uuid_text(domain->cluster, cluster);
        printf("NVLink domain: cluster %s, clique %u\n", cluster + strlen("GPU-"), domain->clique);
    }
}

static void print_ranks(const probe_findings *findings)
{
    printf("\nRanks:\n");
    for (int rank = 0; rank < findings->count; rank++) {
        const probe_member *member = &findings->members[rank];
        printf("  %-3d %s  %s\n", rank, findings->on_gpus ? member->label : member->host,
               member->gpu.uuid);
    }
}

static void print_trial(const char *name, const probe_trial *trial)
{
    char lead[24];
    char text[PROBE_REASON_BYTES + 8];

    PUT(lead, "  %-10s ", name);
    PUT(text, "%s%s",
        trial->works == OH_YES  ? "works"
        : trial->works == OH_NO ? "no: "
                                : "",
        trial->reason);
    print_wrapped(lead, text);
}

static void print_trials(const probe_findings *findings)
{
    printf("\nSharing memory, tried between %d processes:\n", findings->count);
    if (!findings->on_gpus) {
        print_trial("cpu", &findings->modes[ONEHOP_SHARING_CPU]);
        return;
    }
    for (onehop_sharing mode = ONEHOP_SHARING_FABRIC; mode < PROBE_MODES; mode++)
        print_trial(probe_mode_name(mode), &findings->modes[mode]);
    print_trial("multicast", &findings->multicast);
}

typedef struct {
    char text[48];
} cell;

static cell bound(const char *word, size_t bytes)
{
    cell made;

    PUT(made.text, "%s %s", word, oh_size_words(bytes).text);
    return made;
}

/* Without a fallback there is no last column. */
static void print_columns(const char *name, const char *one_shot, const char *two_shot,
                          const char *fallback)
{
    printf("  %-24s %-18s ", name, one_shot);
    if (fallback)
        printf("%-18s %s\n", two_shot, fallback);
    else
        puts(two_shot);
}

static void print_row(const probe_row *row, bool falls_back)
{
    const cell none = {"-"};
    const cell any = {"any size"};
    size_t ours = row->fallback_bytes;
    bool has_two_shots = ours && row->one_shot_bytes < ours - 1;
    cell top = ours == SIZE_MAX ? any : bound("below", ours);
    cell one_shot = !ours                 ? none
                    : !has_two_shots      ? top
                    : row->one_shot_bytes ? bound("up to", row->one_shot_bytes)
                                          : none;
    cell two_shot = !has_two_shots                            ? none
                    : ours == SIZE_MAX && row->one_shot_bytes ? bound("above", row->one_shot_bytes)
                                                              : top;
    cell fallback = ours == SIZE_MAX ? none : ours ? bound("from", ours) : any;

    print_columns(oh_is_general(&row->shape) ? "  other types and ops" : oh_shape_name(&row->shape),
                  one_shot.text, two_shot.text, falls_back ? fallback.text : NULL);
}

static void print_paths(const probe_paths *paths)
{
    const oh_routes *routes = &paths->routes;
    bool falls_back = !oh_keeps_every_call(&routes->limits);
    bool has_general = false;
    char text[OH_MESSAGE_BYTES];

    PUT(text, "Paths, by %s.", routes->basis);
    if (*paths->assumption)
        APPEND(text, " Nothing was tried: this assumes that %s.", paths->assumption);
    putchar('\n');
    print_wrapped("", text);
    print_columns("", "one-shot", "two-shot", falls_back ? oh_path_name(routes->fallback) : NULL);
    for (int row = 0; row < paths->row_count; row++) {
        print_row(&paths->rows[row], falls_back);
        has_general |= oh_is_general(&paths->rows[row].shape);
    }
    if (*routes->obstacle)
        printf("  Nothing falls back: %s.\n", routes->obstacle);
    if (falls_back && routes->has_kernels)
        puts("  Sizes of gathers, scatters and all-to-all are per rank; if uneven, the largest.");
    if (has_general)
        puts("  Other: all but bf16, fp16 and fp32 sums.");
    if (routes->keeps_fp8)
        printf("  NCCL cannot reduce fp8 here, so %s.\n",
               routes->has_kernels ? "onehop does at every size" : "such calls are refused");
}

static void print_pair(const probe_findings *findings, const probe_pair *pair, int width)
{
    char lead[256];

    PUT(lead, "  %-*s %-*s ", width, findings->members[pair->a].label, width,
        findings->members[pair->b].label);
    if (pair->state != PAIR_OK) {
        printf("%s%s: %s\n", lead, pair->state == PAIR_FAILED ? "FAILED" : "skipped", pair->reason);
        return;
    }
    printf("%s%-9s %-8s", lead, findings->on_gpus ? oh_link_name(pair->link) : "memory",
           probe_mode_name(pair->sharing));
    if (pair->timed)
        printf("%10.2f %10.1f", pair->latency_us, pair->bandwidth_gbps);
    else
        printf("%10s %10s", "-", "-");
    printf("  %s%s%s\n", pair->slow_latency || pair->slow_bandwidth ? "OUTLIER:" : "ok",
           pair->slow_latency ? " latency" : "", pair->slow_bandwidth ? " bandwidth" : "");
}

static void print_pairs(const probe_findings *findings)
{
    int width = 0;
    bool timed = false;

    for (int rank = 0; rank < findings->count; rank++)
        width = MAX(width, (int)strlen(findings->members[rank].label));
    for (int i = 0; i < findings->pair_count; i++)
        timed |= findings->pairs[i].timed;
    printf("\nTransfers, checked. %s\n",
           timed ? "Measured on all-gathers of 16 B and of 8 MiB a rank; GB/s is each way."
           : probe_is_simulated(findings)
               ? "Simulated, and a simulated time is no time."
               : "Not timed: ranks take turns on a device, or none could run.");
    printf("  %-*s %-9s %-8s%10s %10s\n", 2 * width + 1, "pair", "link", "sharing", "latency us",
           "GB/s");
    for (int a = 0; a < findings->count; a++)
        for (int b = a + 1; b < findings->count; b++)
            print_pair(findings, &findings->pairs[probe_pair_index(a, b)], width);
}

static void print_verdict(const probe_options *options, const probe_verdict *verdict)
{
    putchar('\n');
    print_wrapped("Verdict: ", verdict->summary);
    for (int i = 0; i < verdict->obstacle_count; i++) {
        print_wrapped("  * ", verdict->obstacles[i].text);
        print_wrapped("    Cure: ", verdict->obstacles[i].cure);
    }
    for (probe_need need = 0; need < NEEDS; need++) {
        const probe_trial *trial = &verdict->needs[need];
        if (options->needs[need])
            printf("Required %s: %s%s\n", probe_need_name(need),
                   trial->works == OH_YES  ? "met"
                   : trial->works == OH_NO ? "NOT MET: "
                                           : "UNKNOWN: ",
                   trial->reason);
    }
}

static void print_engines(const probe_options *options, const probe_findings *findings,
                          const probe_engines *engines)
{
    if (!engines->most_tokens) {
        if (findings->on_gpus)
            printf("\nWith a hidden size of %u (--hidden-size) in bf16, onehop takes none of an "
                   "engine's steps.\n",
                   options->hidden_size);
        return;
    }
    printf("\nWith a hidden size of %u (--hidden-size) in bf16, onehop takes steps of ",
           options->hidden_size);
    if (engines->most_tokens == SIZE_MAX)
        puts("any number of tokens.");
    else
        printf("up to %zu token%s.\n", engines->most_tokens, engines->most_tokens > 1 ? "s" : "");
    printf("To turn it on:\n  %s\n  %s\n", engines->vllm, engines->sglang);
    if (findings->on_gpus && probe_count_hosts(findings) > 1)
        printf("Add the engine's own options for %d hosts.\n", probe_count_hosts(findings));
}

void probe_print(const probe_options *options, const probe_findings *findings,
                 const probe_verdict *verdict)
{
    print_heading(options, &findings->survey);
    if (findings->survey.count)
        print_gpus(findings);
    if (findings->launched)
        print_ranks(findings);
    if (findings->tried)
        print_trials(findings);
    if (verdict->paths.row_count)
        print_paths(&verdict->paths);
    if (findings->pair_count)
        print_pairs(findings);
    print_verdict(options, verdict);
    print_engines(options, findings, &verdict->engines);
}
