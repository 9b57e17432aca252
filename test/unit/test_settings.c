#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/settings.h"

static oh_settings with(const char *name, const char *value)
{
    oh_settings settings;

    clearenv();
    setenv(name, value, 1);
    if (oh_settings_read(&settings))
        fail_msg("%s", onehop_last_error());
    return settings;
}

static void blank_means_unset(void **state)
{
    oh_settings settings = with("ONEHOP_TIMEOUT", " \r");

    (void)state;
    assert_int_equal(settings.timeout_ms, 600000);
    assert_int_equal(settings.fallback, ONEHOP_FALLBACK_NCCL);
    assert_int_equal(settings.algorithm, OH_ALGORITHM_AUTO);
    assert_int_equal(settings.sharing, 0x1f);
    assert_true(settings.multicast && settings.dependent_launch && !settings.p2p_disabled);
    assert_string_equal(settings.address, "");
    assert_int_equal(settings.log_level, OH_LOG_WARN);
}

static void times_take_units(void **state)
{
    static const struct {
        const char *text;
        int64_t milliseconds;
    } cases[] = {
        {"30", 30000},          {"30s", 30000},
        {" 500 MS\r\n", 500},   {"10min", 600000},
        {"1.5", 1500},          {".25s", 250},
        {"2 hours", 7200000},   {"0.0001", 1},
        {"-1", ONEHOP_FOREVER}, {"Forever", ONEHOP_FOREVER},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_int_equal(with("ONEHOP_TIMEOUT", cases[i].text).timeout_ms, cases[i].milliseconds);
}

static void sizes_take_units(void **state)
{
    static const struct {
        const char *text;
        size_t bytes;
    } cases[] = {
        {"0", 0},
        {"65536", 65536},
        {"64K", 65536},
        {"64 KiB", 65536},
        {"1.5m", 1572864},
        {"12b", 12},
        {"8GB\r", 8589934592},
        {"18446744073709551615", SIZE_MAX},
    };
    size_t bytes;

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_int_equal(oh_parse_bytes("--size", cases[i].text, &bytes), ONEHOP_OK);
        assert_int_equal(bytes, cases[i].bytes);
        assert_int_equal(with("ONEHOP_MAX_BUFFER_BYTES", cases[i].text).max_buffer_bytes, bytes);
    }
    assert_int_equal(oh_parse_bytes("--size", "", &bytes), ONEHOP_ERR_ARGUMENT);
    assert_non_null(strstr(onehop_last_error(), "--size"));
}

static void words_may_be_typed_in_any_way(void **state)
{
    (void)state;
    assert_int_equal(with("ONEHOP_ALGORITHM", "one-shot").algorithm, OH_ALGORITHM_ONE_SHOT);
    assert_int_equal(with("ONEHOP_ALGORITHM", "TWO_SHOT\r").algorithm, OH_ALGORITHM_TWO_SHOT);
    assert_int_equal(with("ONEHOP_ALGORITHM", " OneShot").algorithm, OH_ALGORITHM_ONE_SHOT);
    assert_int_equal(with("ONEHOP_CPU_ISA", "AVX-512").isa, OH_ISA_AVX512);
    assert_int_equal(with("ONEHOP_FALLBACK", "Never").fallback, ONEHOP_FALLBACK_NEVER);
    assert_int_equal(with("ONEHOP_FALLBACK", "default").fallback, ONEHOP_FALLBACK_NCCL);
    assert_int_equal(with("ONEHOP_SHARING", "VMM, ipc,").sharing,
                     1 << ONEHOP_SHARING_VMM | 1 << ONEHOP_SHARING_IPC);
    assert_false(with("ONEHOP_MULTICAST", "False").multicast);
    assert_true(with("ONEHOP_MULTICAST", "0").dependent_launch);
    assert_false(with("ONEHOP_DEPENDENT_LAUNCH", "off").dependent_launch);
    assert_true(with("NCCL_P2P_DISABLE", "1").p2p_disabled);
    assert_int_equal(with("ONEHOP_FIRST_EPOCH", "0xFFFFfff0").first_epoch, 0xfffffff0);
    assert_int_equal(with("ONEHOP_FIRST_EPOCH", "4294967295").first_epoch, UINT32_MAX);
    assert_string_equal(with("ONEHOP_TOKEN", " Two Words\r\n").token, "Two Words");
    assert_int_equal(with("ONEHOP_LOG", "INFO").log_level, OH_LOG_INFO);
}

static void nccls_settings_are_read_as_nccl_reads_them(void **state)
{
    static const struct {
        const char *text;
        oh_distance level;
    } levels[] = {{"LOC", OH_LOC}, {"NVL", OH_NVL}, {"NVB", OH_NVL}, {"PIX", OH_PIX},
                  {"PXB", OH_PXB}, {"PHB", OH_PHB}, {"SYS", OH_SYS}, {"0", OH_LOC},
                  {"1", OH_PIX},   {"2", OH_PXB},   {"3", OH_PHB},   {"5", OH_SYS},
                  {"-1", OH_SYS},  {"near", OH_SYS}};

    (void)state;
    for (size_t i = 0; i < sizeof levels / sizeof *levels; i++)
        assert_int_equal(with("NCCL_P2P_LEVEL", levels[i].text).p2p_level, levels[i].level);
    assert_true(with("NCCL_P2P_DISABLE", "0x1").p2p_disabled);
    assert_false(with("NCCL_P2P_DISABLE", "2").p2p_disabled);
    assert_true(with("NCCL_NVLS_ENABLE", "2").nvls);
    assert_false(with("NCCL_NVLS_ENABLE", "off").nvls);
    assert_true(with("NCCL_CUMEM_ENABLE", "-2").cumem);
}

static void the_environment_comes_before_nccls_files(void **state)
{
    char home[] = "/tmp/onehop-home-XXXXXX";
    char path[64];
    oh_settings settings;

    (void)state;
    snprintf(path, sizeof path, "%s/.nccl.conf", mkdtemp(home));
    FILE *file = fopen(path, "w");
    fputs("#NCCL_CUMEM_ENABLE=0\nNCCL_NVLS_ENABLE=0\r\nNCCL_NVLS_ENABLE=1\nNCCL_SOCKET_IFNAME=ib0",
          file);
    fclose(file);
    settings = with("HOME", home);
    assert_true(settings.cumem && !settings.nvls);
    assert_string_equal(settings.interface, "ib0");
    setenv("NCCL_NVLS_ENABLE", "1", 1);
    assert_true(!oh_settings_read(&settings) && settings.nvls);
    setenv("NCCL_CONF_FILE", "/nonexistent", 1);
    assert_true(!oh_settings_read(&settings) && !*settings.interface);
    assert_false(with("NCCL_CONF_FILE", path).nvls);
    assert_false(remove(path) || remove(home));
}

static void a_bad_value_is_refused_and_shown_with_its_name(void **state)
{
    static const char *const cases[][2] = {
        {"ONEHOP_TIMEOUT", "0"},
        {"ONEHOP_TIMEOUT", "-5"},
        {"ONEHOP_TIMEOUT", "3 fortnights"},
        {"ONEHOP_TIMEOUT", "1.2.3"},
        {"ONEHOP_TIMEOUT", "1,5"},
        {"ONEHOP_TIMEOUT", "9999999999999999h"},
        {"ONEHOP_MAX_BUFFER_BYTES", "1.5"},
        {"ONEHOP_MAX_BUFFER_BYTES", "K"},
        {"ONEHOP_MAX_BUFFER_BYTES", "18446744073709551616"},
        {"ONEHOP_MAX_BUFFER_BYTES", "16777216T"},
        {"ONEHOP_FIRST_EPOCH", "4294967296"},
        {"ONEHOP_FIRST_EPOCH", "0x10000000000000000"},
        {"ONEHOP_ALGORITHM", "one"},
        {"ONEHOP_SHARING", "vmm,nvlink"},
        {"ONEHOP_SHARING", ","},
        {"ONEHOP_SHARING", "cpu"},
        {"ONEHOP_SHARING", "vmm,CPU"},
        {"ONEHOP_MULTICAST", "-1"},
        {"ONEHOP_LOG", "loud"},
    };
    oh_settings settings;

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        clearenv();
        setenv(cases[i][0], cases[i][1], 1);
        assert_int_equal(oh_settings_read(&settings), ONEHOP_ERR_ARGUMENT);
        assert_non_null(strstr(onehop_last_error(), cases[i][0]));
        assert_non_null(strstr(onehop_last_error(), cases[i][1]));
    }
}

static void a_token_that_is_too_long_is_refused_but_not_shown(void **state)
{
    oh_settings settings;
    char token[sizeof settings.token + 1] = "";

    (void)state;
    memset(token, 'z', sizeof token - 1);
    assert_string_equal(with("ONEHOP_TOKEN", token + 1).token, token + 1);
    setenv("ONEHOP_TOKEN", token, 1);
    assert_int_equal(oh_settings_read(&settings), ONEHOP_ERR_ARGUMENT);
    assert_null(strstr(onehop_last_error(), "zz"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blank_means_unset),
        cmocka_unit_test(times_take_units),
        cmocka_unit_test(sizes_take_units),
        cmocka_unit_test(words_may_be_typed_in_any_way),
        cmocka_unit_test(nccls_settings_are_read_as_nccl_reads_them),
        cmocka_unit_test(the_environment_comes_before_nccls_files),
        cmocka_unit_test(a_bad_value_is_refused_and_shown_with_its_name),
        cmocka_unit_test(a_token_that_is_too_long_is_refused_but_not_shown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
