/**
 * Transferers: an upload lane and a download lane that run beside each other and beside compute.
 *
 * A lane gives the result of doing its copies in order, and its marks are done in order. Copies
 * that touch different memory may arrive in any order, so only a mark says that data is there.
 * Queueing never waits for a copy or a stream, whatever the memory, and a lane that waits holds up
 * no other. Any number of threads may use a lane; all lanes share the one engine.
 *
 * A failure stops the lane. What is behind it fails with the same error, perhaps having begun, and
 * so does all that is queued later, until ferry_lane_reset().
 */
#ifndef TENSORFERRY_TRANSFERER_H
#define TENSORFERRY_TRANSFERER_H

#include <tensorferry/plan.h>

FERRY_BEGIN_DECLS

typedef struct ferry_transferer ferry_transferer;
typedef struct ferry_lane ferry_lane;

/**
 * A transferer has no thread or staging memory of its own. `device` may be the CPU.
 * Blocking: calls ferry_warm_up(), so that the first copy is queued as quickly as the rest.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_transferer_create(ferry_device *device,
                                                               ferry_transferer **transferer,
                                                               ferry_error *err);

/** The lane for copies to the device, from anywhere. It lasts as long as the transferer. */
FERRY_API ferry_lane *ferry_transferer_uploads(ferry_transferer *transferer);

/** The lane for copies from the device, to anywhere. */
FERRY_API ferry_lane *ferry_transferer_downloads(ferry_transferer *transferer);

/**
 * Tickets and marks outlive it.
 * Blocking: waits for both lanes first, and drops their errors.
 */
FERRY_API void ferry_transferer_destroy(ferry_transferer *transferer);

/**
 * Queues the pairs as one transfer, after checking them as ferry_copy_many() does. It follows no
 * stream of yours unless the lane was told to; see ferry_lane_follow().
 *
 * Ticket:   `ticket` may be NULL. Otherwise it gets a mark for this and all that came before.
 * Lifetime: the pairs are read during the call. Sources must stay valid and unchanged until such a
 *           mark reaches FERRY_SOURCE_FREE, and destinations valid until FERRY_DONE.
 * Errors:   nothing was queued, and the lane goes on. FERRY_E_INVALID also if a pair does not go
 *           the lane's way.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_copy(ferry_lane *lane, const ferry_pair *pairs,
                                                       size_t count, ferry_ticket **ticket,
                                                       ferry_error *err);

/** ferry_lane_copy() for plain bytes. */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_copy_bytes(ferry_lane *lane, void *dst,
                                                             const void *src, size_t bytes,
                                                             ferry_ticket **ticket,
                                                             ferry_error *err);

/** ferry_lane_copy() for one run of a reusable plan. */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_run(ferry_lane *lane, ferry_copy_plan *plan,
                                                      uint64_t dst_offset, uint64_t src_offset,
                                                      ferry_ticket **ticket, ferry_error *err);

/** Gives a ticket for everything queued so far, which the caller must release. */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_mark(ferry_lane *lane, ferry_ticket **mark,
                                                       ferry_error *err);

/**
 * Makes what is queued from now on wait until `ticket` is done, and fail if it does. It may be the
 * mark of a stream or of a lane, or any transfer, on any device, and may be released straight away.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_follow(ferry_lane *lane, ferry_ticket *ticket,
                                                         ferry_error *err);

/**
 * Waits for everything queued so far, marked or not, and for your kernels on the lane's stream.
 *
 * Blocking: until then, or the time-out. A time-out of 0 polls.
 * Errors:   FERRY_E_TIMEOUT; or the failure that stopped the lane, once all of that has ended.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_wait(ferry_lane *lane, uint64_t timeout_ns,
                                                       ferry_error *err);

/** ferry_ticket_cancel() for everything queued so far. */
FERRY_API void ferry_lane_cancel(ferry_lane *lane);

/**
 * Clears the lane's failure, if it has one. Waits that have not been met are dropped too, so repeat
 * ferry_lane_follow() before you repeat a copy.
 *
 * Blocking: first waits for the lane's copies.
 */
FERRY_API void ferry_lane_reset(ferry_lane *lane);

/**
 * Gives the lane's own stream, for your kernels. Work put there from now on follows what has been
 * queued on the lane, and comes before whatever is queued on the lane after it. The handle is
 * always the same, but CALL AGAIN AFTER QUEUEING MORE: only this call orders the stream after the
 * lane. For the CPU device it waits for the lane and gives FERRY_STREAM_NONE.
 *
 * Blocking: as ferry_ticket_order_stream().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_lane_stream(ferry_lane *lane, ferry_stream *stream,
                                                         ferry_error *err);

FERRY_END_DECLS

#endif
