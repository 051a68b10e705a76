/* The quantizer's calls. */
#include "base/alloc.h"
#include "base/trace.h"
#include "quantize/request.h"

static ferry_status run(ferry_quantize_request *request, ferry_ticket **ticket, ferry_error *err)
{
    const bool blocks = ticket == NULL || request->count == 0 ||
                        (request->options.flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0;
    ferry_ticket *done = NULL; /* made first, so that nothing can fail after the work */
    if (blocks && ticket != NULL)
        FERRY_TRY(ferry_stream_mark(ferry_cpu(), FERRY_STREAM_NONE, &done, err));

    ferry_status status = FERRY_OK;
    if (request->gpu != NULL)
        status = ferry_quantize_on_gpu(request, blocks ? NULL : ticket, err);
    else if (request->count > 0)
        status = ferry_quantize_on_host(request, blocks ? NULL : ticket, err);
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
    ferry_quantize_request request;
    ferry_status status =
        ferry_quantize_request_read(&request, matrices, count, options, is_decoding, err);
    const ferry_trace_span span = ferry_trace_begin(is_decoding ? "unquantize" : "quantize", 0);
    if (status == FERRY_OK)
        status = run(&request, ticket, err);
    ferry_trace_end(span);
    ferry_free(request.items);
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
