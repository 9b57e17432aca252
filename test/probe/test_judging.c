/* What the probe's reports cannot show on a simulator: times, and how NVML is asked. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tools/probe/verdict/verdict.h"

#ifdef OH_WITH_CUDA
#include <pthread.h>

#include "topo/gpu.h"
#endif

static probe_findings findings;

static probe_pair *pair(int a, int b)
{
    return &findings.pairs[probe_pair_index(a, b)];
}

static void measure_alike(int count)
{
    findings = (probe_findings){.on_gpus = true, .count = count};
    findings.pair_count = count * (count - 1) / 2;
    for (int b = 0; b < count; b++) {
        findings.members[b].gpu = (probe_gpu){.index = b, .pci = b};
        for (int a = 0; a < b; a++)
            *pair(a, b) = (probe_pair){a,
                                       b,
                                       PAIR_OK,
                                       .link = OH_LINK_NVSWITCH,
                                       .timed = true,
                                       .latency_us = 2 + 0.1 * a,
                                       .bandwidth_gbps = 300 - 10 * b};
    }
    probe_label_members(&findings);
}

static int count_outliers(void)
{
    int count = 0;

    probe_flag_outliers(&findings);
    for (int i = 0; i < findings.pair_count; i++)
        count += findings.pairs[i].slow_latency || findings.pairs[i].slow_bandwidth;
    return count;
}

static void ordinary_spread_is_no_outlier(void **state)
{
    (void)state;
    measure_alike(8);
    assert_int_equal(count_outliers(), 0);
}

static void slow_pairs_are_flagged_and_named_and_fail_the_gate(void **state)
{
    static probe_verdict verdict;
    const oh_settings settings = {.fallback = ONEHOP_FALLBACK_NEVER};

    (void)state;
    measure_alike(8);
    pair(2, 5)->bandwidth_gbps = 120;
    pair(0, 7)->latency_us = 5;
    pair(1, 3)->latency_us = 0.5;
    assert_int_equal(count_outliers(), 2);
    assert_true(pair(2, 5)->slow_bandwidth && !pair(2, 5)->slow_latency);
    assert_true(pair(0, 7)->slow_latency && !pair(0, 7)->slow_bandwidth);

    assert_int_equal(probe_judge(&(probe_options){0}, &settings, &findings, &verdict), ONEHOP_OK);
    assert_int_equal(verdict.exit_status, 4);
    const char *text = verdict.obstacles[verdict.obstacle_count - 1].text;
    assert_non_null(strstr(text, "GPU2 and GPU5; GPU0 and GPU7."));
}

static void an_old_gpu_is_not_told_to_free_memory(void **state)
{
    static probe_verdict verdict;
    const oh_settings settings = {.fallback = ONEHOP_FALLBACK_NEVER};

    (void)state;
    measure_alike(2);
    findings.members[0].gpu.architecture = findings.members[1].gpu.architecture = 70;
    PUT(findings.stopped, "device 0 is sm_70");
    assert_int_equal(probe_judge(&(probe_options){0}, &settings, &findings, &verdict), ONEHOP_OK);
    assert_string_equal(verdict.obstacles[0].id, "old-gpu");
    assert_int_equal(verdict.exit_status, 70);
}

static void one_slow_gpu_of_four_does_not_become_the_norm(void **state)
{
    (void)state;
    measure_alike(4);
    for (int a = 0; a < 3; a++)
        pair(a, 3)->bandwidth_gbps = 100;
    assert_int_equal(count_outliers(), 3);
    assert_true(pair(0, 3)->slow_bandwidth);
}

static void a_pair_is_compared_only_with_its_like(void **state)
{
    (void)state;
    measure_alike(6);
    for (int a = 0; a < 4; a++) {
        pair(a, 5)->link = OH_LINK_PCIE;
        pair(a, 5)->bandwidth_gbps = 20;
    }
    *pair(4, 5) = (probe_pair){4, 5, PAIR_FAILED, .link = OH_LINK_NVSWITCH};
    assert_int_equal(count_outliers(), 0);
    pair(1, 5)->bandwidth_gbps = 5;
    assert_int_equal(count_outliers(), 1);
}

#ifdef OH_WITH_CUDA
static int (*real_find)(const char *, oh_nvml_device *);
static _Atomic int finds;

static int counted_find(const char *uuid, oh_nvml_device *device)
{
    finds++;
    return real_find(uuid, device);
}

static void *ask(void *gpu)
{
    oh_gpu_ask_nvml(gpu);
    return NULL;
}

static void nvml_is_asked_once_for_each_gpu_by_any_number_of_threads(void **state)
{
    enum { THREADS = 16, GPUS = 4 };
    pthread_t threads[THREADS];
    oh_gpu gpus[THREADS];

    (void)state;
    assert_null(oh_nvml_open());
    assert_int_equal(oh_cuda_open(), ONEHOP_OK);
    real_find = oh_nvml.DeviceGetHandleByUUID;
    oh_nvml.DeviceGetHandleByUUID = counted_find;
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(oh_gpu_describe(i % GPUS, &gpus[i]), ONEHOP_OK);
        assert_int_equal(pthread_create(&threads[i], NULL, ask, &gpus[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(finds, GPUS);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(oh_gpu_link(&gpus[0], &gpus[i]), i % GPUS == 0   ? OH_LINK_SAME_GPU
                                                          : i % GPUS == 1 ? OH_LINK_NVLINK
                                                                          : OH_LINK_PCIE);
}
#else
static void nvml_is_asked_once_for_each_gpu_by_any_number_of_threads(void **state)
{
    (void)state;
    skip();
}
#endif

static struct {
    int state_result, type_result, type;
    unsigned far_device;
} nvml;

static int link_state(oh_nvml_device device, unsigned link, int *active)
{
    (void)device;
    *active = 1;
    return link < 4 ? nvml.state_result : OH_NVML_ERROR_INVALID_ARGUMENT;
}

static int far_type(oh_nvml_device device, unsigned link, int *type)
{
    (void)device;
    (void)link;
    *type = nvml.type;
    return nvml.type_result;
}

static int far_address(oh_nvml_device device, unsigned link, oh_nvml_pci *pci)
{
    (void)device;
    (void)link;
    *pci = (oh_nvml_pci){.bus = 2, .device = nvml.far_device, .busId = "an address"};
    return OH_NVML_SUCCESS;
}

/* Between GPUs on buses 1 and 2 that both answer so. */
static oh_link_kind link_if(int state_result, int type_result, int type, unsigned far_device)
{
    oh_nvlinks links;

    nvml = (__typeof__(nvml)){state_result, type_result, type, far_device};
    oh_nvml = (oh_nvml_table){.DeviceGetNvLinkState = link_state,
                              .DeviceGetNvLinkRemoteDeviceType = far_type,
                              .DeviceGetNvLinkRemotePciInfo_v2 = far_address};
    oh_nvlinks_ask(NULL, 90, &links);
    return oh_nvlinks_between(&links, OH_PCI(0, 1, 0), &links, OH_PCI(0, 2, 0));
}

static void what_nvml_does_not_tell_stays_unknown(void **state)
{
    enum { GPU = 0, POWER_CPU = 1, SWITCH = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4 };

    (void)state;
    assert_int_equal(link_if(0, 0, GPU, 0), OH_LINK_NVLINK);
    assert_int_equal(link_if(0, 0, SWITCH, 0xff), OH_LINK_NVSWITCH);
    assert_int_equal(link_if(0, 0, GPU, 1), OH_LINK_PCIE);
    assert_int_equal(link_if(0, 0, POWER_CPU, 0), OH_LINK_PCIE);
    assert_int_equal(link_if(NOT_SUPPORTED, 0, GPU, 0), OH_LINK_PCIE);
    assert_int_equal(link_if(NO_PERMISSION, 0, GPU, 0), OH_LINK_UNKNOWN);
    assert_int_equal(link_if(0, NOT_SUPPORTED, GPU, 0), OH_LINK_UNKNOWN);
    assert_int_equal(link_if(0, 0, GPU, 0xff), OH_LINK_UNKNOWN);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ordinary_spread_is_no_outlier),
        cmocka_unit_test(slow_pairs_are_flagged_and_named_and_fail_the_gate),
        cmocka_unit_test(an_old_gpu_is_not_told_to_free_memory),
        cmocka_unit_test(one_slow_gpu_of_four_does_not_become_the_norm),
        cmocka_unit_test(a_pair_is_compared_only_with_its_like),
        cmocka_unit_test(nvml_is_asked_once_for_each_gpu_by_any_number_of_threads),
        cmocka_unit_test(what_nvml_does_not_tell_stays_unknown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
