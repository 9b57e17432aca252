/* The report, for people and for programs. */
#ifndef PROBE_REPORT_REPORT_H
#define PROBE_REPORT_REPORT_H

#include "tools/probe/verdict/verdict.h"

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
