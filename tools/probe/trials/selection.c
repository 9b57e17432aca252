/* --gpus */
#include <string.h>

#include "base/text.h"
#include "tools/probe/trials/findings.h"

static bool is_usable(const probe_survey *survey, const probe_gpu *gpu)
{
    return survey->from_file || gpu->ordinal != PROBE_HIDDEN;
}

/* "3", "GPU3" or the start of a UUID. */
static onehop_status find_gpu(const probe_survey *survey, oh_span name, int *position)
{
    bool prefixed = name.length > 3 && !strncasecmp(name.start, "gpu", 3);
    oh_span digits = prefixed ? (oh_span){name.start + 3, name.length - 3} : name;
    uint64_t index = 0;
    bool by_index = oh_parse_whole(digits, INT32_MAX, &index);
    int matches = 0;

    for (int i = 0; i < survey->count; i++) {
        const probe_gpu *gpu = &survey->gpus[i];
        if (by_index ? gpu->index == (int)index
                     : prefixed && !strncasecmp(gpu->uuid, name.start, name.length)) {
            *position = i;
            matches++;
        }
    }
    if (matches > 1)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "--gpus has \"%.*s\", which starts %d UUIDs",
                       name.length, name.start, matches);
    if (!matches && !survey->count)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "--gpus has \"%.*s\", but no GPU was found%s%s",
                       name.length, name.start, *survey->no_cuda ? ": " : "", survey->no_cuda);
    if (!matches)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "--gpus has \"%.*s\"; it takes numbers from 0 to %d, ranges and UUIDs, with "
                       "commas between",
                       name.length, name.start, survey->gpus[survey->count - 1].index);
    return ONEHOP_OK;
}

static onehop_status find_range(const probe_survey *survey, oh_span item, int *first, int *last)
{
    oh_span from;
    oh_span to;

    if (!oh_split(item, '-', &from, &to) || !from.length || !to.length ||
        oh_is_one_of(from, "gpu")) {
        OH_TRY(find_gpu(survey, item, first));
        *last = *first;
        return ONEHOP_OK;
    }
    OH_TRY(find_gpu(survey, from, first));
    OH_TRY(find_gpu(survey, to, last));
    if (*last < *first)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "--gpus has \"%.*s\", which runs backwards",
                       item.length, item.start);
    return ONEHOP_OK;
}

onehop_status probe_choose_gpus(const probe_survey *survey, const char *list, int *chosen,
                                int *count)
{
    bool taken[PROBE_MAX_GPUS] = {0};

    *count = 0;
    if (!list) {
        for (int i = 0; i < survey->count; i++)
            if (is_usable(survey, &survey->gpus[i]))
                chosen[(*count)++] = i;
        return ONEHOP_OK;
    }
    oh_span items = oh_trim(list);
    for (oh_span item; oh_next_item(&items, &item);) {
        int first = 0;
        int last = -1;
        OH_TRY(find_range(survey, item, &first, &last));
        for (int i = first; i <= last; i++) {
            if (taken[i])
                return oh_fail(ONEHOP_ERR_ARGUMENT, "--gpus has GPU%d twice",
                               survey->gpus[i].index);
            if (!is_usable(survey, &survey->gpus[i]))
                return oh_fail(
                    ONEHOP_ERR_ARGUMENT, "--gpus has GPU%d, but %s", survey->gpus[i].index,
                    *survey->no_cuda ? survey->no_cuda : "CUDA_VISIBLE_DEVICES hides it");
            taken[i] = true;
            chosen[(*count)++] = i;
        }
    }
    return *count ? ONEHOP_OK : oh_fail(ONEHOP_ERR_ARGUMENT, "--gpus is empty");
}
