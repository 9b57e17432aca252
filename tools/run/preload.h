/* The environment that puts the NCCL drop-in under a program. */
#ifndef TOOLS_RUN_PRELOAD_H
#define TOOLS_RUN_PRELOAD_H

/* Finds the drop-in in the lib folder beside this program's, and puts it in LD_PRELOAD. Exits with
 * a message if it cannot. */
void oh_preload_drop_in(void);

#endif
