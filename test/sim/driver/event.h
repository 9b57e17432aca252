#ifndef SIM_EVENT_H
#define SIM_EVENT_H

#include "graph.h"

struct event {
    struct object object;
    bool timed;
    struct operation *record; /* the latest, unless that was captured */
    void *capture;            /* the handle of the graph in which it was last recorded, or NULL */
    struct node_set nodes;
};

#endif
