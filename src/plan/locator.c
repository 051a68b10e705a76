#include "plan/locator.h"

#include <string.h>

void ferry_locator_init(ferry_locator *locator, const ferry_topology *topology)
{
    locator->topology = topology;
    locator->last_on_gpu = (ferry_region){0};
    memset(locator->is_filled, 0, sizeof(locator->is_filled));
}

static bool holds(uint64_t begin, uint64_t end, const ferry_extent *extent)
{
    return begin <= extent->begin && extent->end <= end;
}

static ferry_status check_region(const ferry_region *region, const ferry_extent *extent,
                                 ferry_error *err)
{
    if (region->place != FERRY_PLACE_DEVICE || holds(region->begin, region->end, extent))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "it runs %" PRIu64 " bytes past the end of its allocation on cuda:%d",
                      extent->end - region->end, region->gpu);
}

ferry_status ferry_view_locate(const ferry_view *view, uint64_t bytes, ferry_extent *extent,
                               ferry_region *region, ferry_error *err)
{
    FERRY_TRY(ferry_view_extent(view, bytes, extent, err));
    FERRY_TRY(ferry_find_region(extent->begin, region, err));
    return check_region(region, extent, err);
}

/* The driver's answer. It is not asked about a range within the last GPU allocation. */
static ferry_status find_exactly(ferry_locator *locator, const ferry_extent *extent,
                                 ferry_region *region, ferry_error *err)
{
    const ferry_region *last = &locator->last_on_gpu;
    if (holds(last->begin, last->end, extent) &&
        holds(last->mapped_begin, last->mapped_end, extent)) {
        *region = *last;
        return FERRY_OK;
    }
    FERRY_TRY(locator->topology->find_region(extent->begin, region, err));
    if (region->place == FERRY_PLACE_DEVICE)
        locator->last_on_gpu = *region;
    return FERRY_OK;
}

ferry_status ferry_locator_find(ferry_locator *locator, const ferry_extent *extent, bool use_cached,
                                ferry_location *location, ferry_error *err)
{
    const uint64_t granule = extent->begin / FERRY_GRANULE;
    const size_t at = granule % FERRY_LOCATOR_ENTRIES;
    const uint64_t bit = UINT64_C(1) << at % 64;
    ferry_region *region = &locator->entries[at].region;

    const bool is_known = use_cached && (locator->is_filled[at / 64] & bit) != 0 &&
                          locator->entries[at].granule == granule &&
                          (region->place != FERRY_PLACE_DEVICE ||
                           holds(region->mapped_begin, region->mapped_end, extent));
    if (!is_known) {
        FERRY_TRY(find_exactly(locator, extent, region, err));
        locator->entries[at].granule = granule;
        locator->is_filled[at / 64] |= bit;
        FERRY_TRY(check_region(region, extent, err));
    }

    const bool is_device = region->place == FERRY_PLACE_DEVICE;
    const bool is_inside = holds(region->begin, region->end, extent);
    *location = (ferry_location){
        .gpu = is_device ? locator->topology->gpu(region->gpu) : NULL,
        .pinned_by =
            region->place == FERRY_PLACE_PINNED ? locator->topology->gpu(region->gpu) : NULL,
        .allocation = is_inside ? region->begin : 0,
        .is_pinned = is_inside && region->place == FERRY_PLACE_PINNED,
        .is_pageable = !is_known && region->place == FERRY_PLACE_PAGEABLE,
        .begin = granule * FERRY_GRANULE,
        .end = (granule + 1) * FERRY_GRANULE,
    };
    if (is_inside || is_device) {
        location->begin = is_inside ? region->begin : region->mapped_begin;
        location->end = is_inside ? region->end : region->mapped_end;
    }
    return FERRY_OK;
}
