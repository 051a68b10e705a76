#include "kernels/cast.h"

#include "base/numbers.h"
#include "kernels/element.h"

enum {
    /* Small enough that reading the next block overlaps with writing the last. */
    BLOCK = 512
};

static void choose_double_loops(ferry_cast *cast, const ferry_loops *loops, ferry_dtype to,
                                ferry_dtype from, bool scales)
{
    if (!ferry_is_wide(from)) {
        cast->reads[0] = from != FERRY_F32 ? loops->to_floats[from] : NULL;
        cast->reads[1] = loops->floats_to_doubles;
    } else if (from != FERRY_F64) {
        const bool rounds_again = !scales && to != FERRY_F64;
        cast->reads[0] = rounds_again ? loops->to_odd_doubles[from] : loops->to_doubles[from];
    }
    cast->scale = scales ? loops->scale_doubles : NULL;
    if (ferry_is_wide(to)) {
        cast->writes[1] = loops->from_doubles[to];
    } else {
        cast->writes[0] = to != FERRY_F32 ? loops->doubles_to_odd_floats : NULL;
        cast->writes[1] = to != FERRY_F32 ? loops->from_floats[to] : loops->doubles_to_floats;
    }
}

ferry_cast ferry_cast_between(ferry_isa isa, ferry_dtype to, ferry_dtype from, bool scales)
{
    const ferry_loops *loops = ferry_loops_for(isa);
    ferry_cast cast = {.isa = isa,
                       .dst_bytes = (size_t)ferry_dtype_bits(to) / 8,
                       .src_bytes = (size_t)ferry_dtype_bits(from) / 8};
    const ferry_via via = ferry_via_for(to, from, scales);
    if (via == FERRY_VIA_DOUBLE) {
        choose_double_loops(&cast, loops, to, from, scales);
    } else if (via == FERRY_VIA_FLOAT) {
        cast.reads[0] = from != FERRY_F32 ? loops->to_floats[from] : NULL;
        cast.scale = scales ? loops->scale_floats : NULL;
        cast.writes[1] = loops->from_floats[to];
    } else {
        cast.reads[0] = cast.src_bytes < 8 ? loops->to_integers[from] : NULL;
        cast.writes[1] = loops->from_integers[to];
    }
    return cast;
}

/* Two buffers for intermediate values. Each loop writes to the one that it does not read. */
typedef struct buffers {
    _Alignas(FERRY_CACHE_LINE) char memory[2][BLOCK * sizeof(double)];
} buffers;

static char *other_than(buffers *b, const char *used)
{
    return used == b->memory[0] ? b->memory[1] : b->memory[0];
}

static const char *pass(ferry_cast_loop *loop, buffers *b, const char *from, size_t count)
{
    if (loop == NULL)
        return from;
    char *to = other_than(b, from);
    loop(to, from, count);
    return to;
}

void ferry_cast_run(const ferry_cast *cast, ferry_store store, char *dst, const char *src,
                    size_t count, const ferry_affine *affines, bool is_per_value)
{
    buffers b;
    /* A short first block lets all the others be whole cache lines. */
    const size_t head = -(uintptr_t)dst % FERRY_CACHE_LINE / cast->dst_bytes;
    size_t block = head > 0 && count > BLOCK ? head : BLOCK;
    for (size_t done = 0; done < count; done += block, block = BLOCK) {
        block = ferry_min(block, count - done);
        const char *values = src + done * cast->src_bytes;
        char *target = dst + done * cast->dst_bytes;
        for (size_t at = 0; at < block * cast->src_bytes; at += FERRY_CACHE_LINE)
            ferry_prefetch_to_l2((uintptr_t)values + at + FERRY_CONVERT_AHEAD);

        values = pass(cast->reads[1], &b, pass(cast->reads[0], &b, values, block), block);
        if (cast->scale != NULL) {
            char *scaled = other_than(&b, values);
            cast->scale(scaled, values, block, affines + (is_per_value ? done : 0), is_per_value);
            values = scaled;
        }
        values = pass(cast->writes[0], &b, values, block);
        if (store == FERRY_STORE_CACHED)
            cast->writes[1](target, values, block);
        else
            ferry_host_copy(cast->isa, store, target, pass(cast->writes[1], &b, values, block),
                            block * cast->dst_bytes);
    }
}
