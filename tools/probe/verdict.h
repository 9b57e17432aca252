/* What the findings come to. */
#ifndef PROBE_VERDICT_H
#define PROBE_VERDICT_H

#include "plan/routes.h"
#include "tools/probe/findings.h"
#include "tools/probe/options.h"

#define PROBE_MAX_OBSTACLES 24
#define PROBE_MAX_ROWS 6

/* The paths of one kind of call, by its bytes. SIZE_MAX is no limit. */
typedef struct {
    oh_collective collective;
    bool general;          /* any type and operation but a sum of bf16, fp16 or fp32 */
    size_t one_shot_bytes; /* up to this, one shot; above, two */
    size_t fallback_bytes; /* from this on, neither */
    bool is_rmsnorm;
} probe_row;

static inline const char *probe_row_name(const probe_row *row)
{
    return oh_shape_name(
        &(oh_shape){.collective = row->collective, .hidden_size = row->is_rmsnorm});
}

typedef struct {
    oh_machine machine;
    char assumption[160]; /* what is taken on trust, where nothing was tried; or "" */
    oh_routes routes;     /* without the reasons */
    char tuning_refusal[OH_MESSAGE_BYTES];
    int row_count; /* 0 where no communicator can be made */
    probe_row rows[PROBE_MAX_ROWS];
} probe_paths;

typedef struct {
    const char *id;
    char text[2 * OH_MESSAGE_BYTES];
    char cure[OH_MESSAGE_BYTES];
} probe_obstacle;

typedef struct {
    probe_paths paths;
    char summary[OH_MESSAGE_BYTES];
    int obstacle_count;
    probe_obstacle obstacles[PROBE_MAX_OBSTACLES];
    probe_trial needs[NEEDS];
    int exit_status;
} probe_verdict;

/* verdict.c. Fails only if the tuning file cannot be read. */
onehop_status probe_judge(const probe_options *options, const oh_settings *settings,
                          const probe_findings *findings, probe_verdict *verdict);

/* Finds the first pair with the worst link, by what is advertised. Needs a member. */
oh_link_kind probe_worst_link(const probe_findings *findings, int *a, int *b);

/* A rank with fewer NVLinks up than the `most` of a GPU of its model; or -1. */
int probe_find_degraded(const probe_findings *findings, int *most);

/* The best way of sharing between peers that was seen to lose stores, or else to be refused; NULL
 * if one works or none was tried. */
const probe_trial *probe_peer_failure(const probe_findings *findings);

/* paths.c */
onehop_status probe_find_paths(const oh_settings *settings, const probe_findings *findings,
                               probe_paths *paths);

/* obstacles_host.c and obstacles_links.c */
void probe_find_host_obstacles(const probe_options *options, const oh_settings *settings,
                               const probe_findings *findings, probe_verdict *verdict);
void probe_find_link_obstacles(const probe_findings *findings, probe_verdict *verdict);
/* verdict.c. For them; the format gives the obstacle's text. */
probe_obstacle *probe_add_obstacle(probe_verdict *verdict, const char *id, const char *cure,
                                   const char *format, ...) __attribute__((format(printf, 4, 5)));

/* needs.c */
probe_trial probe_weigh_need(const probe_findings *findings, probe_need need);

/* print.c and json.c */
void probe_print(const probe_options *options, const probe_findings *findings,
                 const probe_verdict *verdict);
void probe_print_json(const probe_options *options, const probe_findings *findings,
                      const probe_verdict *verdict);

/* matrix.c. As nvidia-smi has it: "X", "NV18", "PIX". With '?' for what is unknown. */
probe_word probe_matrix_cell(const probe_survey *survey, int a, int b);
const char *probe_pcie_name(probe_pcie path);
/* How many NVLinks join the two, or -1 if that is unknown. */
int probe_count_nvlinks(const probe_gpu *a, const probe_gpu *b);
void probe_print_matrix(const probe_findings *findings);

#endif
