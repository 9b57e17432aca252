#include "tools/probe/settings.h"

#include <err.h>
#include <stdio.h>

#include "base/settings.h"
#include "tools/origin.h"
#include "tools/probe/options.h"

int probe_list_settings(bool as_json)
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
            printf("%-24s %s%s\n", name, value, is_set ? "" : *value ? " (default)" : "(unset)");
    }
    if (as_json) {
        json_dumpf(document, stdout, JSON_INDENT(2));
        putchar('\n');
    }
    json_decref(document);
    return 0;
}
