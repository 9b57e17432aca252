/* The environment that puts the NCCL drop-in under a program. */
#ifndef TOOLS_RUN_PRELOAD_H
#define TOOLS_RUN_PRELOAD_H

/* Finds the drop-in in the lib folder beside this program's, and sets LD_PRELOAD and the variables
 * by which vLLM and SGLang open NCCL. Exits with a message if it cannot. */
void oh_preload_drop_in(void);

#endif
