/* A transferer is a pair of lanes. */
#include <tensorferry/config.h>

#include "base/alloc.h"
#include "copy/lane.h"

struct ferry_transferer {
    ferry_lane uploads;
    ferry_lane downloads;
};

ferry_status ferry_transferer_create(ferry_device *device, ferry_transferer **transferer,
                                     ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(transferer, err);
    FERRY_TRY(ferry_warm_up(device, err));
    ferry_transferer *created = ferry_malloc(1, sizeof(*created), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    ferry_lane_init(&created->uploads, device, true);
    ferry_lane_init(&created->downloads, device, false);
    *transferer = created;
    return FERRY_OK;
}

ferry_lane *ferry_transferer_uploads(ferry_transferer *transferer)
{
    return transferer != NULL ? &transferer->uploads : NULL;
}

ferry_lane *ferry_transferer_downloads(ferry_transferer *transferer)
{
    return transferer != NULL ? &transferer->downloads : NULL;
}

void ferry_transferer_destroy(ferry_transferer *transferer)
{
    if (transferer == NULL)
        return;
    ferry_lane_close(&transferer->uploads);
    ferry_lane_close(&transferer->downloads);
    ferry_free(transferer);
}
