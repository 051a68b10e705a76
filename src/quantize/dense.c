#include "quantize/dense.h"

#include "base/alloc.h"
#include "base/sort.h"
#include "plan/locator.h"

ferry_status ferry_dense_locate(const ferry_view *view, ferry_extent *extent, ferry_region *region,
                                ferry_error *err)
{
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(view, &bytes, err));
    if (view->file != NULL || view->layout != NULL || !ferry_view_is_dense(view))
        return ferry_fail(err, FERRY_E_INVALID, "it must be dense, row-major and in memory");
    FERRY_TRY(ferry_view_extent(view, bytes, extent, err));
    const bool is_read_whole = view->dtype >= FERRY_F16 && view->dtype <= FERRY_F64;
    if (is_read_whole && extent->begin % (uint64_t)ferry_view_unit_bytes(view) != 0)
        return ferry_fail(err, FERRY_E_INVALID, "its address is not aligned for %s",
                          ferry_dtype_name(view->dtype));
    FERRY_TRY(ferry_find_region(extent->begin, region, err));
    return ferry_region_check(region, extent, err);
}

static void search(const ferry_use *uses, const ferry_keyed *order, size_t count, size_t clash[2])
{
    const ferry_use *furthest[2] = {NULL, NULL}; /* by whether it is written */
    for (size_t i = 0; i < count; i++) {
        const ferry_use *u = &uses[order[i].index];
        for (int is_written = !u->is_written; is_written < 2; is_written++) {
            const ferry_use *other = furthest[is_written];
            if (other != NULL && other->extent.end > u->extent.begin) {
                clash[0] = order[i].index;
                clash[1] = (size_t)(other - uses);
                return;
            }
        }
        if (furthest[u->is_written] == NULL || furthest[u->is_written]->extent.end < u->extent.end)
            furthest[u->is_written] = u;
    }
}

ferry_status ferry_find_clash(const ferry_use *uses, size_t count, size_t clash[2],
                              ferry_error *err)
{
    ferry_keyed *order = ferry_malloc(count + 1, 2 * sizeof(*order), err);
    if (order == NULL)
        return FERRY_E_NOMEM;
    size_t used = 0;
    for (size_t i = 0; i < count; i++) {
        if (uses[i].extent.end != 0)
            order[used++] = (ferry_keyed){uses[i].extent.begin, i};
    }
    ferry_sort(order, order + used, used);
    clash[0] = clash[1] = 0;
    search(uses, order, used, clash);
    ferry_free(order);
    return FERRY_OK;
}
