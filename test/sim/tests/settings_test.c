#include "support.h"

#include <nvml.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static int attribute(CUdevice_attribute which)
{
    int value;
    OK(cuDeviceGetAttribute(&value, which, 0));
    return value;
}

static int gpu_of(CUdevice device)
{
    CUuuid uuid;
    OK(cuDeviceGetUuid(&uuid, device));
    return uuid.bytes[15];
}

static int device_count(void)
{
    int count;
    OK(cuDeviceGetCount(&count));
    return count;
}

static void set_machine_file(const char *json)
{
    int file = memfd_create("machine", 0);
    char path[64];
    assert_true(dprintf(file, "%s", json) > 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    set("CUDASIM_MACHINE", path);
}

TEST(the_default_is_eight_simulated_h100s)
{
    int count;
    char name[128];
    FAILS(NOT_INITIALIZED, cuDeviceGetCount(&count));
    OK(cuInit(0));
    OK(cuDeviceGetName(name, sizeof name, 7));
    assert_true(strstr(name, "H100") && strstr(name, "simulated"));
    assert_int_equal(device_count(), 8);
    assert_int_equal(attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED), 1);
    FAILS(INVALID_DEVICE, cuDeviceGetName(name, sizeof name, 8));
}

TEST(settings_choose_the_machine_the_host_and_the_sms)
{
    set("CUDASIM_MACHINE", " NVL72\r\n");
    set("CUDASIM_HOST", "17");
    set("CUDASIM_SMS", "3");
    OK(cuInit(0));
    assert_int_equal(device_count(), 4);
    assert_int_equal(gpu_of(3), 71);
    assert_int_equal(attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), 3);
}

TEST(visible_devices_reorder_by_ordinal_or_uuid_up_to_the_first_bad_entry)
{
    set("CUDA_VISIBLE_DEVICES", "3,GPU-51d00005-0000-4000-8000-000000000005,GPU-51d00001,9,0");
    OK(cuInit(0));
    assert_int_equal(device_count(), 3);
    assert_int_equal(gpu_of(0) * 100 + gpu_of(1) * 10 + gpu_of(2), 351);
}

TEST(hiding_every_device_fails_init)
{
    set("CUDA_VISIBLE_DEVICES", "");
    FAILS(NO_DEVICE, cuInit(0));
}

TEST(a_bad_setting_fails_init_and_is_named)
{
    static const char *const bad[][3] = {
        {"CUDASIM_MACHINE", "h900", "h900.json"},
        {"CUDASIM_HOST", "1", "CUDASIM_HOST"},
        {"CUDASIM_SEED", "-4", "CUDASIM_SEED"},
        {"CUDASIM_SMS", "0", "CUDASIM_SMS"},
        {"CUDASIM_LEAKS", "maybe", "CUDASIM_LEAKS"},
        {"CUDASIM_BROKEN_LINK", "1-8", "CUDASIM_BROKEN_LINK"},
        {"CUDASIM_FAIL", "cuMemAloc", "cuMemAloc"},
        {"CUDASIM_FAIL", "cuMemAlloc:OOPS", "OOPS"},
        {"CUDASIM_FAIL", "cuMemAlloc@0", "@0"},
    };
    keep_stderr();
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        set(bad[i][0], bad[i][1]);
        FAILS(INVALID_VALUE, cuInit(0));
        assert_true(printed(bad[i][2]));
        unsetenv(bad[i][0]);
    }
    set_machine_file("{\"name\": \"X\", \"architecture\": 90, \"sms\": 1, \"memory_mib\": 1,"
                     "\"gpus_per_host\": 1, \"multicats\": true}");
    FAILS(INVALID_VALUE, cuInit(0));
    assert_true(printed("multicats"));
}

TEST(calls_fail_on_request)
{
    set("CUDASIM_FAIL", "cuMemAlloc:CUDA_ERROR_OUT_OF_MEMORY@2, cuStreamCreate");
    use_device(0);
    CUdeviceptr address;
    CUstream stream;
    OK(cuMemAlloc(&address, 4));
    OK(cuMemAllocAsync(&address, 4, NULL));
    FAILS(OUT_OF_MEMORY, cuMemAlloc(&address, 4));
    OK(cuMemAlloc(&address, 4));
    FAILS(UNKNOWN, cuStreamCreate(&stream, 0));
    FAILS(UNKNOWN, cuStreamCreate(&stream, 0));
}

static void leak_a_stream(int socket)
{
    (void)socket;
    use_device(0);
    new_stream();
}

static void release_everything(int socket)
{
    leak_a_stream(socket);
    assert_int_equal(cudasim_live("streams"), 1);
    OK(cuDevicePrimaryCtxRelease(0));
}

TEST(leaks_are_reported_at_exit)
{
    keep_stderr();
    set("CUDASIM_LEAKS", "fail");
    assert_int_equal(end_of(spawn(release_everything)), 0);
    assert_false(printed("leaked"));
    assert_int_equal(end_of(spawn(leak_a_stream)), 97);
    assert_true(printed("leaked streams: 1"));
}

TEST(entry_points_follow_the_version_asked_for)
{
    keep_stderr();
    use_device(0);
    CUdriverProcAddressQueryResult status;
    void *function;
    OK(cuGetProcAddress("cuMemAlloc", &function, 12000, 0, &status));
    assert_ptr_equal(function, cuMemAlloc_v2);
    OK(cuGetProcAddress("cuCtxSynchronize", &function, 12000, 0, &status));
    assert_ptr_equal(function, cuCtxSynchronize);
    OK(cuGetProcAddress("cuCtxSynchronize", &function, 13000, 0, &status));
    assert_ptr_equal(function, cuCtxSynchronize_v2);
    OK(cuGetProcAddress("cuMulticastCreate", &function, 12000, 0, &status));
    assert_true(!function && status == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    OK(cuGetProcAddress("cuMemAlloc_v2", &function, 12000, 0, &status));
    assert_true(!function && status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    OK(cuGetProcAddress("cuMemAlloc", &function, 2000, 0, &status));
    FAILS(INVALID_CONTEXT, ((CUresult(*)(void))function)());
    assert_true(printed("legacy"));
}

static nvmlGpuFabricInfoV_t fabric_of(const char *uuid)
{
    nvmlDevice_t device;
    nvmlGpuFabricInfoV_t info = {.version = nvmlGpuFabricInfo_v2};
    assert_int_equal(nvmlDeviceGetHandleByUUID(uuid, &device), NVML_ERROR_UNINITIALIZED);
    assert_int_equal(nvmlInit_v2(), NVML_SUCCESS);
    assert_int_equal(nvmlDeviceGetHandleByUUID(uuid, &device), NVML_SUCCESS);
    assert_int_equal(nvmlDeviceGetGpuFabricInfoV(device, &info), NVML_SUCCESS);
    assert_int_equal(info.state, NVML_GPU_FABRIC_STATE_COMPLETED);
    return info;
}

TEST(nvml_shows_no_cluster_on_a_single_host)
{
    assert_memory_equal(fabric_of("GPU-51d00002-0000-4000-8000-000000000002").clusterUuid,
                        (char[16]){0}, 16);
}

TEST(nvml_shows_which_gpus_an_nvlink_joins)
{
    set("CUDASIM_MACHINE", "nvlink-pairs");
    assert_int_equal(nvmlInitWithFlags(0), NVML_SUCCESS);
    nvmlDevice_t first;
    nvmlDevice_t other;
    nvmlGpuP2PStatus_t status;
    nvmlDeviceGetHandleByIndex(0, &first);
    for (unsigned index = 1; index < 4; index++) {
        nvmlDeviceGetHandleByIndex(index, &other);
        assert_int_equal(nvmlDeviceGetP2PStatus(first, other, NVML_P2P_CAPS_INDEX_NVLINK, &status),
                         NVML_SUCCESS);
        assert_int_equal(status == NVML_P2P_STATUS_OK, index == 1);
    }
}

TEST(nvml_shows_the_cluster_and_clique_of_this_hosts_gpus)
{
    set_machine_file("{\"name\": \"X\", \"architecture\": 100, \"sms\": 1, \"memory_mib\": 8,"
                     "\"gpus_per_host\": 2, \"hosts\": 4, \"hosts_per_clique\": 2,"
                     "\"fabric\": \"imex\"}");
    set("CUDASIM_HOST", "2");
    nvmlGpuFabricInfoV_t info = fabric_of("GPU-51d00005-0000-4000-8000-000000000005");
    assert_memory_not_equal(info.clusterUuid, (char[16]){0}, 16);
    assert_int_equal(info.cliqueId, 2);
    nvmlDevice_t device;
    assert_int_equal(nvmlDeviceGetHandleByUUID("GPU-51d00000-0000-4000-8000-000000000000", &device),
                     NVML_ERROR_NOT_FOUND);
}
