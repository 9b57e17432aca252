/* The tuning file. What is accepted must mean the same once it has been printed and read again. */
#include <string.h>

#include "plan/tuning_text.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static oh_tuning first, second;
    onehop_status status = oh_tuning_parse((const char *)data, bytes, &first);
    char *text = NULL;
    size_t length = 0;

    if (status) {
        REQUIRE(status == ONEHOP_ERR_ARGUMENT && *onehop_last_error());
        return 0;
    }
    FILE *out = open_memstream(&text, &length);
    REQUIRE(out);
    fprintf(out, OH_TUNING_MAGIC " %d\n", OH_TUNING_VERSION);
    for (int i = 0; i < first.count; i++) {
        REQUIRE(first.places[i].start < first.places[i].end && first.places[i].end <= bytes);
        oh_tuning_print(out, &first.entries[i]);
    }
    fclose(out);
    REQUIRE(!oh_tuning_parse(text, length, &second) && second.count == first.count);
    for (int i = 0; i < first.count; i++) {
        REQUIRE(oh_tuning_find(&second, &first.entries[i].machine) == i);
        REQUIRE(!memcmp(&first.entries[i].limits, &second.entries[i].limits, sizeof(oh_limits)));
    }
    free(text);
    return 0;
}
