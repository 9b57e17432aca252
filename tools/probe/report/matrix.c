/* The link matrix, as `nvidia-smi topo -m` lays it out. */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "tools/probe/report/report.h"

static const struct {
    const char *name, *meaning;
} paths[] = {
    {"?", "unknown"},
    {"PIX", "PCIe, through at most one switch"},
    {"PXB", "PCIe, through several switches"},
    {"PHB", "PCIe, through a host bridge"},
    {"NODE", "PCIe, between host bridges of one NUMA node"},
    {"SYS", "PCIe, and the link between NUMA nodes"},
};

const char *probe_pcie_name(probe_pcie path)
{
    return paths[path].name;
}

int probe_count_nvlinks(const probe_gpu *a, const probe_gpu *b)
{
    oh_link_kind link = probe_nvlink_between(a, b);

    if (link == OH_LINK_PCIE)
        return 0;
    if (link == OH_LINK_UNKNOWN || a->links_uncounted || b->links_uncounted)
        return -1;
    if (link == OH_LINK_NVSWITCH)
        return MIN(a->nvlinks.to_switches, b->nvlinks.to_switches);
    return MAX(oh_nvlinks_to(&a->nvlinks, b->pci), oh_nvlinks_to(&b->nvlinks, a->pci));
}

probe_word probe_matrix_cell(const probe_survey *survey, int a, int b)
{
    const probe_gpu *one = &survey->gpus[a];
    const probe_gpu *other = &survey->gpus[b];
    oh_link_kind link = probe_nvlink_between(one, other);
    int count = probe_count_nvlinks(one, other);
    probe_pcie path = survey->pcie[a][b];
    probe_word cell;

    if (a == b)
        PUT(cell.text, "X");
    else if (count > 0)
        PUT(cell.text, "NV%d", count);
    else if (link <= OH_LINK_NVLINK)
        PUT(cell.text, "NV");
    else if (link == OH_LINK_UNKNOWN)
        PUT(cell.text, "%s?", path ? paths[path].name : "");
    else
        PUT(cell.text, "%s", path ? paths[path].name : "PCIE");
    return cell;
}

/* Explains only what the matrix has. */
static void print_legend(const probe_findings *findings)
{
    bool has_path[PCIE_SYS + 1] = {0};
    bool has_nvlink = false;
    bool has_doubt = false;
    bool has_bare_pcie = false;

    for (int a = 0; a < findings->survey.count; a++) {
        for (int b = 0; b < a; b++) {
            if (!findings->shown[a] || !findings->shown[b])
                continue;
            probe_word cell = probe_matrix_cell(&findings->survey, a, b);
            bool is_nvlink = !strncmp(cell.text, "NV", 2);
            has_nvlink |= is_nvlink;
            has_path[findings->survey.pcie[a][b]] |= !is_nvlink;
            has_doubt |= strchr(cell.text, '?') != NULL;
            has_bare_pcie |= !strcmp(cell.text, "PCIE");
        }
    }
    if (has_nvlink)
        puts("  NV#   a bond of # NVLinks");
    for (probe_pcie path = PCIE_PIX; path <= PCIE_SYS; path++)
        if (has_path[path])
            printf("  %-5s %s\n", paths[path].name, paths[path].meaning);
    if (has_bare_pcie)
        puts("  PCIE  PCIe, by an unknown path");
    if (has_doubt)
        puts("  ?     whether there is NVLink is unknown");
}

void probe_print_matrix(const probe_findings *findings)
{
    const probe_survey *survey = &findings->survey;
    int width = (int)strlen("CPU Affinity");

    printf("\n%-6s", "");
    for (int a = 0; a < survey->count; a++) {
        if (findings->shown[a]) {
            printf("GPU%-3d", survey->gpus[a].index);
            width = MAX(width, (int)strlen(survey->gpus[a].cpus));
        }
    }
    printf(" %-*s  NUMA Affinity\n", width, "CPU Affinity");
    for (int a = 0; a < survey->count; a++) {
        const probe_gpu *gpu = &survey->gpus[a];
        if (!findings->shown[a])
            continue;
        printf("GPU%-3d", gpu->index);
        for (int b = 0; b < survey->count; b++)
            if (findings->shown[b])
                printf("%-6s", a == b ? " X" : probe_matrix_cell(survey, a, b).text);
        printf(" %-*s  %s\n", width, *gpu->cpus ? gpu->cpus : "unknown",
               *gpu->numa ? gpu->numa : "unknown");
    }
    print_legend(findings);
}
