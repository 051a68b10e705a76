#include "streams.h"

bool streams_have(const stream_set *set, stream_ref ref)
{
    for (int i = 0; i < set->count; i++) {
        if (set->items[i].gpu == ref.gpu && set->items[i].stream == ref.stream)
            return true;
    }
    return false;
}

bool streams_add(stream_set *set, stream_ref ref)
{
    if (streams_have(set, ref))
        return true;
    if (set->count == COUNT_OF(set->items))
        return fail(FERRY_E_UNSUPPORTED, "the tensors are on more than %d streams", set->count);
    set->items[set->count++] = ref;
    return true;
}

bool streams_add_all(stream_set *set, const stream_set *more)
{
    for (int i = 0; i < more->count; i++) {
        if (!streams_add(set, more->items[i]))
            return false;
    }
    return true;
}

static bool order_after(ferry_stream stream, stream_ref other)
{
    ferry_ticket *mark = NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_status status = ferry_stream_mark(other.gpu, other.stream, &mark, &call.err);
    if (status == FERRY_OK)
        status = ferry_ticket_order_stream(mark, stream, &call.err);
    ferry_ticket_release(mark);
    return blocking_end(&call, status);
}

/* NULL stands for the default stream of every GPU. */
bool streams_join(const stream_set *set, ferry_stream *joined)
{
    *joined = NULL;
    for (int i = 0; i < set->count && *joined == NULL; i++)
        *joined = set->items[i].stream;
    for (int i = 0; i < set->count; i++) {
        if (set->items[i].stream != *joined && !order_after(*joined, set->items[i]))
            return false;
    }
    return true;
}
