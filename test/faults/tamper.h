/* What the simulator cannot do: hold up, refuse or kill a process at a chosen moment. These replace
 * entries in the library's table of driver functions. */
#ifndef TEST_FAULTS_TAMPER_H
#define TEST_FAULTS_TAMPER_H

#include "test/support/rank.h"

void delay_next_launch(int ms);
void delay_next_fill(int ms);
void delay_every_copy(int ms);
void refuse_next_launch(void);
/* Takes that back, if no launch has come. */
void allow_launches(void);

/* `name` is a driver call, such as "cuMemCreate". */
void die_in(const rank *self, const char *name);

#endif
