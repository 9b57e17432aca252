/* onehop-probe: surveys a machine, tries its GPUs, and gives a verdict. */
#include <err.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plan/tuning.h"
#include "tools/children.h"
#include "tools/probe/report/report.h"
#include "tools/probe/trials/team.h"

/* The library's ten minutes are for jobs that load models, not for gating a node. */
#define DEFAULT_TIMEOUT_MS 60000

typedef struct {
    probe_options options;
    oh_settings settings;
    oh_launcher launcher;
    probe_findings *findings;
} probe;

static onehop_status survey(void *argument, int child)
{
    const probe *self = argument;

    (void)child;
    if (self->settings.timeout_ms != ONEHOP_FOREVER)
        alarm(self->settings.timeout_ms / 1000 + 1);
    return self->options.topology
               ? probe_survey_file(self->options.topology, &self->findings->survey)
               : probe_survey_host(&self->settings, &self->findings->survey);
}

static onehop_status prepare(probe *self)
{
    static oh_tuning tuning;

    OH_TRY(oh_settings_read(&self->settings));
    OH_TRY(oh_launcher_detect(&self->launcher));
    if (!oh_environment("ONEHOP_TIMEOUT"))
        self->settings.timeout_ms = DEFAULT_TIMEOUT_MS;
    if (self->settings.timeout_ms > INT32_MAX)
        self->settings.timeout_ms = ONEHOP_FOREVER;
    if (*self->settings.tuning && self->launcher.rank == 0)
        OH_TRY(oh_tuning_read(self->settings.tuning, &tuning));
    self->findings = mmap(NULL, sizeof *self->findings, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return self->findings == MAP_FAILED ? oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left")
                                        : ONEHOP_OK;
}

static onehop_status examine(probe *self)
{
    const probe_options *options = &self->options;

    if (self->launcher.world_size > 1 && !options->topology)
        return probe_run_launched(options, &self->settings, &self->launcher, self->findings);
    if (self->launcher.rank != 0)
        return ONEHOP_OK;
    onehop_status status = oh_run_children(survey, self, 1);
    if (status == ONEHOP_ERR_PEER_LOST && options->topology)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s: it is so damaged that hwloc crashed on it: %s",
                       options->topology, onehop_last_error());
    if (status && status != ONEHOP_ERR_ARGUMENT)
        return oh_fail(status, "the machine could not be surveyed: %s", onehop_last_error());
    OH_TRY(status);
    OH_TRY(probe_choose_members(self->findings, &self->settings, options->gpus));
    if (!options->topology)
        probe_run_here(options, &self->settings, self->findings);
    return ONEHOP_OK;
}

static void give_up(onehop_status status)
{
    bool is_usage = status == ONEHOP_ERR_ARGUMENT || status == ONEHOP_ERR_MISMATCH;
    char cause[OH_MESSAGE_BYTES];

    PUT(cause, "%s", onehop_last_error());
    errx(is_usage ? PROBE_EXIT_USAGE : PROBE_EXIT_FAILED, "%s", cause);
}

static int list_settings(bool as_json)
{
    oh_settings settings;
    char value[sizeof settings.tuning];
    const char *name;

    if (oh_settings_read(&settings)) {
        warnx("%s", onehop_last_error());
        return PROBE_EXIT_USAGE;
    }
    json_t *document = json_object();
    for (size_t i = 0; (name = oh_setting_show(&settings, i, value, sizeof value)); i++) {
        bool is_set = oh_environment(name);
        if (as_json)
            json_object_set_new(
                document, name,
                json_pack("{s:o, s:b}", "value", oh_text_json(value), "set", is_set));
        else
            printf("%-26s %s%s\n", name, value, is_set ? "" : *value ? " (default)" : "(unset)");
    }
    if (as_json) {
        json_dumpf(document, stdout, JSON_INDENT(2));
        putchar('\n');
    }
    json_decref(document);
    return 0;
}

static int flushed(int exit_status)
{
    if (fflush(stdout) || ferror(stdout))
        err(PROBE_EXIT_FAILED, "the report could not be written");
    return exit_status;
}

/* Under a launcher rank 0 alone gives the verdict, since another's failing could end it early. */
int main(int argc, char **argv)
{
    static probe self;
    static probe_verdict verdict;

    probe_parse_options(argc, argv, &self.options);
    if (self.options.settings)
        return flushed(list_settings(self.options.json));
    onehop_status status = prepare(&self) ?: examine(&self);
    if (!status && self.launcher.rank != 0)
        return 0;
    if (!status)
        status = probe_judge(&self.options, &self.settings, self.findings, &verdict);
    if (status)
        give_up(status);
    (self.options.json ? probe_print_json : probe_print)(&self.options, self.findings, &verdict);
    return flushed(verdict.exit_status);
}
