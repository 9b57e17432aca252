/* The members as running ranks. They keep a bootstrap of their own, which outlives whatever fails
 * on the GPUs. */
#ifndef PROBE_TRIALS_TEAM_H
#define PROBE_TRIALS_TEAM_H

#include "team/launcher.h"
#include "team/team.h"
#include "tools/probe/options.h"
#include "tools/probe/trials/findings.h"

typedef struct {
    int rank;
    oh_team *team;
    const oh_settings *settings;
    probe_findings *findings; /* all ranks come to have the same trials and pairs */
} probe_team;

/* team.c */

/* Starts a process for each member, and runs the trials and the check. `findings` must be shared
 * memory. If they cannot be finished, findings->stopped says why. */
void probe_run_here(const probe_options *options, const oh_settings *settings,
                    probe_findings *findings);

/* The same as one rank of a launcher's, which first surveys its host and meets the others. */
onehop_status probe_run_launched(const probe_options *options, const oh_settings *settings,
                                 const oh_launcher *launcher, probe_findings *findings);

/* sharing.c. Collective: tries each way of sharing memory on all the members together. */
onehop_status probe_try_modes(const probe_team *team);

/* A fresh address for a communicator that this rank will lead. */
onehop_status probe_make_address(bool across_hosts, char address[ONEHOP_ADDRESS_BYTES]);

/* Creates a communicator on this member's device, with only the sharing modes in the mask. */
onehop_status probe_connect(const probe_team *team, onehop_config *config, unsigned modes,
                            onehop_comm **comm);

/* Turns the last error into a reason: only the part about `mode` if there is one, and with labels
 * for ranks. Rank r is member ranks[r], or r if that is NULL. Gives whether there was such a part.
 */
bool probe_take_reason(const probe_findings *findings, onehop_sharing mode, const int *ranks,
                       char reason[PROBE_REASON_BYTES]);

bool probe_tells_of_lost_stores(const char *reason);

/* pairs.c. Collective. */
onehop_status probe_check_pairs(const probe_team *team);

#endif
