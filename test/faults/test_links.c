/* Links that are missing, turned off, or advertised and broken. */
#include "test/faults/scenario.h"
#include "test/faults/tamper.h"

#define SIMULATED(machine) "CUDASIM_MACHINE=" machine " "
#define TWO_CLIQUES SIMULATED("test/faults/two-cliques.json")

static void connect_with_one_rank_late(rank *self, const scenario *given)
{
    /* Longer than creation gives a link between two ranks. */
    if (self->number == 1)
        delay_next_launch(2500);
    connect_and_call(self, given);
}

static void connect_with_one_fill_late(rank *self, const scenario *given)
{
    device_open(self, self->number);
    if (self->number == 1) {
        delay_next_fill(400);
        /* Or the wait for the next copy would run a pending fill before the peer can push. */
        delay_every_copy(150);
    }
    connect_and_call(self, given);
}

const scenario link_scenarios[] = {
    {"a broken link leads all ranks down to host memory, and the pair is named", connect_and_call,
     3, "CUDASIM_BROKEN_LINK=1-2",
     SHARES_BY(HOST, "not using vmm: rank 1: stores from rank 2 did not reach rank 1",
               "not using ipc: rank 1: stores from rank 2 did not reach rank 1")},
    {"a broken link between threads leads to host memory too", connect_and_call, 8,
     "CUDASIM_BROKEN_LINK=2-7", SHARES_BY(HOST, "stores from rank 7 did not reach rank 2"),
     .layout = LAYOUT_ONE_THREAD, .is_long = true},
    {"a broken link between hosts is an error that names the pair", connect_and_call, 2,
     SIMULATED("nvl16") "CUDASIM_BROKEN_LINK=0-4",
     FAILS_WITH(UNSUPPORTED, "stores from rank 1 did not reach rank 0", "on another host"),
     .hosts = 2, .is_long = true},
    {"a broken link that no rank uses changes nothing", connect_and_call, 2,
     "CUDASIM_BROKEN_LINK=1-2", SHARES_BY(VMM)},
    {"broken multicast leaves unicast", connect_and_call, 3, "CUDASIM_BROKEN_LINK=multicast",
     SHARES_BY(VMM, "not using multicast: rank 0: stores from rank")},
    {"broken multicast leaves unicast between hosts", connect_and_call, 4,
     SIMULATED("nvl16") "CUDASIM_BROKEN_LINK=multicast", SHARES_BY(FABRIC, "not using multicast"),
     .hosts = 2, .is_long = true},
    {"a slow rank is not taken for a broken link", connect_with_one_rank_late, 2, SHARES_BY(VMM)},
    {"no push reaches a buffer before its owner has filled it", connect_with_one_fill_late, 2,
     SHARES_BY(VMM)},

    {"NCCL_P2P_DISABLE leaves host memory", connect_and_call, 3, "NCCL_P2P_DISABLE=1",
     SHARES_BY(HOST, "NCCL_P2P_DISABLE is set")},
    {"NCCL_P2P_DISABLE on one rank holds for all", connect_and_call, 3,
     .own = {[2] = "NCCL_P2P_DISABLE=1"}, SHARES_BY(HOST, "rank 2: NCCL_P2P_DISABLE is set")},
    {"ONEHOP_MULTICAST=off on one rank holds for all", connect_and_call, 3,
     .own = {[1] = "ONEHOP_MULTICAST=off"}, SHARES_BY(VMM, "rank 1: ONEHOP_MULTICAST is off")},
    {"ranks that allow no mode in common get an error", connect_and_call, 2,
     .own = {"ONEHOP_SHARING=vmm", "ONEHOP_SHARING=ipc"},
     FAILS_WITH(UNSUPPORTED, "vmm (rank 1: left out of ONEHOP_SHARING)",
                "ipc (rank 0: left out of ONEHOP_SHARING)")},

    {"PCIe with peer access takes descriptors", connect_and_call, 4, SIMULATED("pcie-p2p"),
     SHARES_BY(VMM)},
    {"PCIe without peer access takes host memory", connect_and_call, 4, SIMULATED("pcie-nop2p"),
     SHARES_BY(HOST, "no peer access to rank 1")},
    {"hosts of one NVLink domain take fabric handles", connect_and_call, 2, TWO_CLIQUES,
     SHARES_BY(FABRIC), .hosts = 2},
    {"hosts of different NVLink domains get an error", connect_and_call, 4, TWO_CLIQUES,
     FAILS_WITH(UNSUPPORTED, "rank 2 is not in the same NVLink domain"), .hosts = 4},
    {"hosts of no NVLink domain get an error", connect_and_call, 2,
     SIMULATED("test/faults/two-servers.json"),
     FAILS_WITH(UNSUPPORTED, "rank 1 is not in the same NVLink domain", "on another host"),
     .hosts = 2},
    {0},
};
