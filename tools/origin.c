#include "tools/origin.h"

#include <alloca.h>
#include <iconv.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "tools/version.h"

void oh_host_name(char name[OH_HOST_BYTES])
{
    struct utsname system = {0};

    uname(&system);
    snprintf(name, OH_HOST_BYTES, "%s", system.nodename);
}

bool oh_is_simulated(const char *model)
{
    return strcasestr(model, "simulated");
}

oh_words oh_cuda_version_words(int version)
{
    oh_words words;

    snprintf(words.text, sizeof words.text, "%d.%d", version / 1000, version % 1000 / 10);
    return words;
}

oh_words oh_nccl_version_words(int version)
{
    oh_words words;

    snprintf(words.text, sizeof words.text, "%d.%d.%d", version / 10000, version / 100 % 100,
             version % 100);
    return words;
}

json_t *oh_versions_json(int cuda_driver, int nccl)
{
    struct utsname system = {0};

    uname(&system);
    return json_pack("{ss so ss? ss?}", "onehop", OH_VERSION_TEXT, "linux",
                     oh_text_json(system.release), "cuda_driver",
                     cuda_driver ? oh_cuda_version_words(cuda_driver).text : NULL, "nccl",
                     nccl ? oh_nccl_version_words(nccl).text : NULL);
}

json_t *oh_text_json(const char *text)
{
    size_t left = strlen(text);
    size_t room = left;
    char *valid = alloca(room + 1);
    char *end = valid;
    iconv_t filter = iconv_open("UTF-8//IGNORE", "UTF-8");

    iconv(filter, (char **)&text, &left, &end, &room);
    iconv_close(filter);
    return json_stringn(valid, end - valid) ?: json_null();
}
