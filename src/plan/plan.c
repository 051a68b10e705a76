#include "plan/plan.h"

#include <string.h>

#include "base/alloc.h"

ferry_status ferry_plan_add_aux(ferry_plan *plan, const void *data, size_t bytes, uint32_t *record,
                                ferry_error *err)
{
    const size_t words = bytes / sizeof(*plan->aux);
    if (words > UINT32_MAX - plan->aux_words)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "the transfer has too many conversions: split it into several calls");
    FERRY_TRY(FERRY_RESERVE(plan->aux, plan->aux_capacity, plan->aux_words + words, err));
    if (data != NULL && bytes > 0)
        memcpy(plan->aux + plan->aux_words, data, bytes);
    *record = (uint32_t)plan->aux_words;
    plan->aux_words += words;
    return FERRY_OK;
}

void ferry_plan_clear(ferry_plan *plan)
{
    for (size_t i = 0; i < plan->group_count; i++) {
        ferry_file_close(plan->groups[i].dst.file);
        ferry_file_close(plan->groups[i].src.file);
        ferry_file_close(plan->groups[i].decoded);
    }
    plan->group_count = plan->run_count = plan->chunk_count = plan->access_count = 0;
    plan->aux_words = 0;
    plan->bytes = plan->routes = plan->gpus = plan->pinning_gpus = plan->slot_bytes = 0;
    plan->is_recycled = true;
}

void ferry_plan_free(ferry_plan *plan)
{
    ferry_plan_clear(plan);
    ferry_free(plan->groups);
    ferry_free(plan->runs);
    ferry_free(plan->chunks);
    ferry_free(plan->accesses);
    ferry_free(plan->aux);
    ferry_free(plan->workspace);
    *plan = (ferry_plan){0};
}
