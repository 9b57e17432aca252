/* The simulated machine and the CUDASIM_ settings. A "gpu" is a machine-wide index; a "device" is
 * an ordinal in this process. */
#ifndef SIM_MACHINE_H
#define SIM_MACHINE_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_DEVICES = 128, MAX_GPUS = 128, UUID_BYTES = 16, UUID_TEXT_BYTES = 41 };
enum { FIRST_GPU_BUS = 0x18, MAX_NVLINKS = 36 };

enum fabric { FABRIC_NONE, FABRIC_ADVERTISED, FABRIC_IMEX, FABRIC_NO_IMEX };
enum leaks { LEAKS_IGNORE, LEAKS_REPORT, LEAKS_FAIL };

struct machine {
    char name[128];
    int architecture, sms;
    uint64_t memory_bytes;
    int hosts, gpus_per_host, hosts_per_clique;
    bool peer_access, multicast, virtual_memory;
    enum fabric fabric;
    /* NVLinks lead to switches, or with a group size to the other GPUs of the group in turn. */
    int nvlinks, nvlink_group;
    int gpus_per_pcie_switch, gpus_per_host_bridge, gpus_per_socket;
    bool mig;

    int host;
    int device_count, gpu_of[MAX_DEVICES];
    uint64_t seed;
    bool broken[MAX_GPUS][MAX_GPUS], broken_multicast;
    int nvlinks_down[MAX_GPUS];
    enum leaks leaks;
    bool log, nvml;
    int cuda_version;
};

extern struct machine machine;

/* Fills `machine` from the environment, or prints why it cannot. */
bool machine_load(void);

void machine_uuid(int gpu, unsigned char uuid[UUID_BYTES]);
void machine_uuid_text(int gpu, char text[UUID_TEXT_BYTES]);
int machine_clique_of_host(int host);

/* Whether kernels on `gpu` can be given access to memory on `owner`. */
bool machine_reaches(int gpu, int owner);

/* Calls `take` on each trimmed, non-empty item of a variable's comma-separated list, until it
 * returns false. Returns whether it took them all. */
bool for_each_item(const char *variable, bool (*take)(char *item));

#endif
