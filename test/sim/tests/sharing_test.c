/* Memory shared between processes, and multicast. */
#include "support.h"

#include <poll.h>
#include <signal.h>

#define DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define FABRIC CU_MEM_HANDLE_TYPE_FABRIC
#define LAZY CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

/* Exports two zeros; answers a 5 in the first with a 6 in the second; frees them when told. */
static void export_ipc(int socket)
{
    use_device(0);
    CUdeviceptr memory = new_zeros(8);
    CUipcMemHandle handle;
    OK(cuIpcGetMemHandle(&handle, memory));
    OK(LAUNCH(.kernel = "await", .from = memory, .value = 5));
    OK(LAUNCH(.kernel = "store", .to = memory + 4, .value = 6));
    send_bytes(socket, &handle, sizeof handle);
    meet(socket);
    OK(cuMemFree(memory));
    meet(socket);
}

static CUresult import_ipc(struct child exporter, CUdeviceptr *memory)
{
    CUipcMemHandle handle;
    use_device(1);
    receive_bytes(exporter.socket, &handle, sizeof handle);
    return cuIpcOpenMemHandle(memory, handle, LAZY);
}

TEST(kernels_of_two_processes_talk_through_ipc_until_the_owner_frees)
{
    keep_stderr();
    struct child exporter = spawn(export_ipc);
    CUdeviceptr memory;
    OK(import_ipc(exporter, &memory));
    OK(store(memory, 5));
    OK(LAUNCH(.kernel = "await", .from = memory + 4, .value = 6));
    assert_int_equal(word_at(memory + 4), 6); /* while the exporter's host sits in a read */
    meet(exporter.socket);
    meet(exporter.socket);
    FAILS(ILLEGAL_ADDRESS, store(memory, 1));
    assert_int_equal(end_of(exporter), 0);
}

TEST(an_ipc_mapping_outlives_a_killed_exporter)
{
    struct child exporter = spawn(export_ipc);
    CUdeviceptr memory;
    OK(import_ipc(exporter, &memory));
    kill(exporter.process, SIGKILL);
    assert_int_equal(end_of(exporter), -SIGKILL);
    OK(store(memory, 9));
    assert_int_equal(word_at(memory), 9);
    OK(cuIpcCloseMemHandle(memory));
    FAILS(INVALID_VALUE, cuIpcCloseMemHandle(memory));
}

TEST(ipc_needs_the_base_of_an_ordinary_allocation_and_another_process)
{
    use_device(0);
    CUdeviceptr memory = new_zeros(1024);
    CUdeviceptr other;
    CUipcMemHandle handle = {0};
    FAILS(INVALID_VALUE, cuIpcOpenMemHandle(&other, handle, LAZY));
    FAILS(INVALID_VALUE, cuIpcGetMemHandle(&handle, memory + 512));
    FAILS(INVALID_VALUE, cuIpcGetMemHandle(&handle, map_granule(new_granule(0, 0), 0)));
    OK(cuMemAllocAsync(&other, 4, NULL));
    FAILS(INVALID_VALUE, cuIpcGetMemHandle(&handle, other));
    OK(cuIpcGetMemHandle(&handle, memory));
    FAILS(INVALID_CONTEXT, cuIpcOpenMemHandle(&other, handle, LAZY));
}

TEST(ipc_needs_peer_access)
{
    set("CUDASIM_MACHINE", "pcie-nop2p");
    CUdeviceptr memory;
    FAILS(PEER_ACCESS_UNSUPPORTED, import_ipc(spawn(export_ipc), &memory));
}

TEST(ipc_does_not_cross_hosts)
{
    set("CUDASIM_MACHINE", "nvl16");
    struct child exporter = spawn(export_ipc);
    set("CUDASIM_HOST", "1");
    CUdeviceptr memory;
    FAILS(INVALID_HANDLE, import_ipc(exporter, &memory));
}

static void export_both_ways(int socket)
{
    use_device(0);
    CUmemGenericAllocationHandle handle = new_granule(0, DESCRIPTOR | FABRIC);
    OK(store(map_granule(handle, 0), 41));
    CUmemFabricHandle fabric;
    int descriptor;
    OK(cuMemExportToShareableHandle(&fabric, handle, FABRIC, 0));
    OK(cuMemExportToShareableHandle(&descriptor, handle, DESCRIPTOR, 0));
    send_descriptor(socket, descriptor);
    send_bytes(socket, &fabric, sizeof fabric);
    pause();
}

static CUresult import_descriptor(int socket, CUmemGenericAllocationHandle *handle)
{
    int descriptor = receive_descriptor(socket);
    CUresult result =
        cuMemImportFromShareableHandle(handle, (void *)(intptr_t)descriptor, DESCRIPTOR);
    close(descriptor);
    return result;
}

TEST(fabric_handles_cross_hosts_and_descriptors_do_not)
{
    set("CUDASIM_MACHINE", "nvl16");
    struct child exporter = spawn(export_both_ways);
    set("CUDASIM_HOST", "3");
    use_device(2);
    CUmemGenericAllocationHandle handle;
    CUmemFabricHandle fabric;
    FAILS(INVALID_VALUE, import_descriptor(exporter.socket, &handle));
    receive_bytes(exporter.socket, &fabric, sizeof fabric);
    OK(cuMemImportFromShareableHandle(&handle, &fabric, FABRIC));
    assert_int_equal(word_at(map_granule(handle, 2)), 41);
}

TEST(only_requested_and_permitted_handle_types_can_be_exported)
{
    use_device(0);
    int advertised;
    OK(cuDeviceGetAttribute(&advertised, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 0));
    assert_int_equal(advertised, 1);
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = properties_of(0, FABRIC);
    FAILS(NOT_PERMITTED, cuMemCreate(&handle, GRANULE, &properties, 0));
    int descriptor;
    FAILS(INVALID_VALUE,
          cuMemExportToShareableHandle(&descriptor, new_granule(0, 0), DESCRIPTOR, 0));
}

static CUresult create_team(CUmemGenericAllocationHandle *team, unsigned devices)
{
    CUmulticastObjectProp properties = {devices, 2 * GRANULE, DESCRIPTOR, 0};
    return cuMulticastCreate(team, &properties);
}

static CUdeviceptr bind_granule(CUmemGenericAllocationHandle team, int device)
{
    CUmemGenericAllocationHandle memory = new_granule(device, DESCRIPTOR);
    OK(cuMulticastBindMem(team, 0, memory, 0, GRANULE, 0));
    return map_granule(memory, device);
}

static void join_team(int socket)
{
    use_device(1);
    CUmemGenericAllocationHandle team;
    OK(import_descriptor(socket, &team));
    OK(cuMulticastAddDevice(team, 1));
    meet(socket);
    CUdeviceptr own = bind_granule(team, 1);
    meet(socket);
    meet(socket);
    assert_int_equal(word_at(own + 5000), 77);
}

TEST(binding_waits_for_the_whole_team_and_a_multicast_store_reaches_it_all)
{
    struct child member = spawn(join_team);
    use_device(0);
    CUmemGenericAllocationHandle team;
    int descriptor;
    OK(create_team(&team, 2));
    OK(cuMemExportToShareableHandle(&descriptor, team, DESCRIPTOR, 0));
    send_descriptor(member.socket, descriptor);
    meet(member.socket);
    assert_int_equal(poll(&(struct pollfd){member.socket, POLLIN, 0}, 1, 50), 0);
    OK(cuMulticastAddDevice(team, 0));
    CUdeviceptr own = bind_granule(team, 0);
    meet(member.socket);
    OK(LAUNCH(.kernel = "multicast", .to = map_granule(team, 0) + 5000, .value = 77));
    assert_int_equal(word_at(own + 5000), 77);
    meet(member.socket);
    assert_int_equal(end_of(member), 0);
}

static CUmemGenericAllocationHandle team_of_two(void)
{
    CUmemGenericAllocationHandle team;
    use_device(0);
    OK(create_team(&team, 2));
    OK(cuMulticastAddDevice(team, 0));
    FAILS(INVALID_VALUE, cuMulticastAddDevice(team, 0));
    OK(cuMulticastAddDevice(team, 1));
    return team;
}

TEST(multicast_refuses_what_the_manual_forbids)
{
    keep_stderr();
    CUmemGenericAllocationHandle team = team_of_two();
    CUmemGenericAllocationHandle other;
    FAILS(INVALID_VALUE, create_team(&other, 1));
    FAILS(INVALID_VALUE, cuMulticastAddDevice(team, 2));
    FAILS(INVALID_VALUE, cuMulticastBindMem(team, 0, new_granule(2, DESCRIPTOR), 0, GRANULE, 0));
    FAILS(INVALID_VALUE, cuMulticastBindMem(team, 0, new_granule(0, 0), 0, GRANULE, 0));
    FAILS(INVALID_VALUE, cuMulticastBindMem(team, 0, new_granule(0, DESCRIPTOR), 0, MIB, 0));
    bind_granule(team, 0);
    bind_granule(team, 1);
    FAILS(INVALID_VALUE, cuMulticastUnbind(team, 0, 0, 2 * GRANULE));
    CUdeviceptr everyone = map_granule(team, 0);
    FAILS(INVALID_VALUE, cuMemsetD8(everyone, 0, 4));
    FAILS(ILLEGAL_ADDRESS, store(everyone, 1));
}

TEST(a_multicast_store_needs_memory_on_every_device)
{
    keep_stderr();
    CUmemGenericAllocationHandle team = team_of_two();
    bind_granule(team, 0);
    bind_granule(team, 1);
    CUdeviceptr everyone = map_granule(team, 0);
    OK(LAUNCH(.kernel = "multicast", .to = everyone, .value = 1));
    OK(cuCtxSynchronize());
    OK(cuMulticastUnbind(team, 1, 0, GRANULE));
    OK(LAUNCH(.kernel = "multicast", .to = everyone, .value = 2));
    FAILS(ILLEGAL_ADDRESS, cuCtxSynchronize());
}

TEST(broken_multicast_swallows_only_multicast_stores)
{
    set("CUDASIM_BROKEN_LINK", "multicast");
    CUmemGenericAllocationHandle team = team_of_two();
    bind_granule(team, 0);
    CUdeviceptr peer = bind_granule(team, 1);
    OK(allow(peer, 0, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    OK(store(peer, 1));
    OK(LAUNCH(.kernel = "multicast", .to = map_granule(team, 0), .value = 2));
    assert_int_equal(word_at(peer), 1);
}

TEST(pcie_cards_have_no_multicast)
{
    set("CUDASIM_MACHINE", "pcie-p2p");
    use_device(0);
    CUmemGenericAllocationHandle team;
    FAILS(NOT_SUPPORTED, create_team(&team, 2));
}
