/* The quantizer's calls. */
#include "base/alloc.h"
#include "engine/job.h"
#include "quantize/runners.h"

static ferry_status run(ferry_sheaf *sheaf, ferry_ticket **ticket, ferry_error *err)
{
    const bool blocks = ticket == NULL || sheaf->count == 0 ||
                        (sheaf->options.flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0;
    ferry_ticket *done = NULL; /* made first, so that nothing can fail after the work */
    if (blocks && ticket != NULL)
        FERRY_TRY(ferry_stream_mark(ferry_cpu(), FERRY_STREAM_NONE, &done, err));

    ferry_status status = FERRY_OK;
    if (sheaf->gpu != NULL)
        status = ferry_sheaf_run_on_gpu(sheaf, blocks ? NULL : ticket, err);
    else if (sheaf->count > 0)
        status = ferry_sheaf_run_on_host(sheaf, blocks ? NULL : ticket, err);
    if (status == FERRY_OK && done != NULL)
        *ticket = done;
    else
        ferry_ticket_release(done);
    return status;
}

static ferry_status code(const ferry_matrix *matrices, size_t count,
                         const ferry_quantize_options *options, bool is_decoding,
                         ferry_ticket **ticket, ferry_error *err)
{
    ferry_sheaf sheaf;
    FERRY_TRY(ferry_sheaf_read(&sheaf, matrices, count, options, is_decoding, err));
    const ferry_range range = ferry_range_begin(is_decoding ? "unquantize" : "quantize", 0);
    const ferry_status status = run(&sheaf, ticket, err);
    ferry_range_end(range);
    ferry_free(sheaf.leaves);
    return status;
}

ferry_status ferry_quantize(const ferry_matrix *matrices, size_t count,
                            const ferry_quantize_options *options, ferry_error *err)
{
    return code(matrices, count, options, false, NULL, err);
}

ferry_status ferry_unquantize(const ferry_matrix *matrices, size_t count,
                              const ferry_quantize_options *options, ferry_error *err)
{
    return code(matrices, count, options, true, NULL, err);
}

ferry_status ferry_quantize_async(const ferry_matrix *matrices, size_t count,
                                  const ferry_quantize_options *options, ferry_ticket **ticket,
                                  ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    return code(matrices, count, options, false, ticket, err);
}

ferry_status ferry_unquantize_async(const ferry_matrix *matrices, size_t count,
                                    const ferry_quantize_options *options, ferry_ticket **ticket,
                                    ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    return code(matrices, count, options, true, ticket, err);
}
