/* Telling, from their content, which segments a parking holds already. */
#ifndef FERRY_PARK_CHANGES_H
#define FERRY_PARK_CHANGES_H

#include "engine/submit.h"
#include "park/parking.h"

/*
 * Hashes the list's segments, each on its own device, after making the parking's key if it has
 * none. Those of a GPU that has no kernels, or no room for the key, are left without a hash.
 */
ferry_status ferry_parked_list_hash(ferry_parked_list *list, ferry_parking *parking,
                                    const ferry_streams *streams, ferry_error *err);

/* Gives each segment of `list` the copy that `old` has of the same bytes, if there is one. */
ferry_status ferry_parked_list_match(ferry_parked_list *list, const ferry_parked_list *old,
                                     ferry_error *err);

#endif
