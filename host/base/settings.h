/* The one table of settings. NCCL's are read from wherever NCCL reads them. */
#ifndef OH_BASE_SETTINGS_H
#define OH_BASE_SETTINGS_H

#include <stdbool.h>

#include "base/log.h"
#include "onehop.h"

typedef enum { OH_ALGORITHM_AUTO, OH_ALGORITHM_ONE_SHOT, OH_ALGORITHM_TWO_SHOT } oh_algorithm;
typedef enum { OH_ISA_AUTO, OH_ISA_SCALAR, OH_ISA_NEON, OH_ISA_AVX2, OH_ISA_AVX512 } oh_isa;

/* How far apart two GPUs of a host are, in NCCL's words. NVL is NVLink. */
typedef enum { OH_LOC, OH_NVL, OH_PIX, OH_PXB, OH_PHB, OH_SYS } oh_distance;

/* "agreed" marks what must be the same on every rank. */
typedef struct {
    char address[ONEHOP_ADDRESS_BYTES]; /* ONEHOP_ADDRESS, or "" */
    char token[128];                    /* ONEHOP_TOKEN, or "" */
    char interface[128];                /* NCCL_SOCKET_IFNAME, or "" */
    char host_id[64];                   /* ONEHOP_HOST_ID: overrides which ranks share a host */
    char tuning[1024];                  /* ONEHOP_TUNING, or "" */
    char nccl_library[1024];            /* ONEHOP_NCCL_LIBRARY, or "" */
    int64_t timeout_ms;                 /* ONEHOP_TIMEOUT; positive, or ONEHOP_FOREVER */
    int64_t warn_ms;                    /* ONEHOP_WARN_AFTER; likewise */
    onehop_fallback fallback;           /* ONEHOP_FALLBACK; never _DEFAULT; agreed */
    size_t max_buffer_bytes;            /* ONEHOP_MAX_BUFFER_BYTES, or 0; agreed */
    oh_algorithm algorithm;             /* ONEHOP_ALGORITHM, for all-reduce; agreed */
    uint32_t first_epoch;               /* ONEHOP_FIRST_EPOCH, to test wrapping; agreed */
    unsigned sharing;        /* ONEHOP_SHARING: a bit per onehop_sharing that may be tried */
    bool p2p_disabled;       /* NCCL_P2P_DISABLE */
    oh_distance p2p_level;   /* NCCL_P2P_LEVEL: the furthest GPU whose memory may be used */
    bool shm_disabled;       /* NCCL_SHM_DISABLE */
    bool cumem, nvls, mnnvl; /* NCCL_CUMEM_ENABLE, NCCL_NVLS_ENABLE, NCCL_MNNVL_ENABLE */
    char clique[64];         /* NCCL_MNNVL_CLIQUE_ID, or "" */
    bool graph_mixing;       /* NCCL_GRAPH_MIXING_SUPPORT */
    bool implicit_order;     /* NCCL_LAUNCH_ORDER_IMPLICIT */
    bool multicast;          /* ONEHOP_MULTICAST, default on */
    bool dependent_launch;   /* ONEHOP_DEPENDENT_LAUNCH, default on */
    bool multi_host;         /* ONEHOP_MULTI_HOST: every rank of every host has the drop-in */
    oh_isa isa;              /* ONEHOP_CPU_ISA */
    oh_log_level log_level;  /* ONEHOP_LOG */
} oh_settings;

/* Reads the environment afresh, and sets the log's level. A bad value is ONEHOP_ERR_ARGUMENT,
 * naming the variable; the others are still read. */
onehop_status oh_settings_read(oh_settings *settings);
/* Only that, for a line that is logged before any communicator is made. */
void oh_settings_read_log_level(void);

/* Which setting rules out a way of sharing, or multicast, as a sentence; or NULL. A p2p_level above
 * OH_LOC is for the caller to apply. */
const char *oh_sharing_opt_out(const oh_settings *settings, onehop_sharing mode);
const char *oh_multicast_opt_out(const oh_settings *settings);

/* The variable's value, or NULL if it is unset or blank. */
const char *oh_environment(const char *name);

/* Gives the name of setting `index`, or NULL past the last, and writes its value as it would be
 * typed. One that may hold a secret is not shown. */
const char *oh_setting_show(const oh_settings *settings, size_t index, char *text, size_t size);

/* The agreed settings as they would be typed, one to a term: "ONEHOP_ALGORITHM=auto". */
#define OH_AGREED_SETTINGS 4
#define OH_TERM_BYTES 80
void oh_settings_agreed(const oh_settings *settings, char terms[][OH_TERM_BYTES]);

/* A byte count as people type it: "65536", "64K", "64 KiB", "1.5m". Units are powers of 1024.
 * `what` names the flag or variable in the error. */
onehop_status oh_parse_bytes(const char *what, const char *text, size_t *bytes);

#endif
