#include "base/trace.h"

#ifdef FERRY_WITH_NVTX

#include <nvtx3/nvToolsExt.h>
#include <pthread.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static nvtxDomainHandle_t domain; /* NULL unless a profiler is attached */

static void create_domain(void)
{
    domain = nvtxDomainCreateA("TensorFerry");
}

ferry_trace_span ferry_trace_begin(const char *name, uint64_t bytes)
{
    pthread_once(&once, create_domain);
    if (domain == NULL)
        return 0;
    const nvtxEventAttributes_t attributes = {
        .version = NVTX_VERSION,
        .size = sizeof(attributes),
        .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
        .payload.ullValue = bytes,
        .messageType = NVTX_MESSAGE_TYPE_ASCII,
        .message.ascii = name,
    };
    return nvtxDomainRangeStartEx(domain, &attributes) + 1; /* since its ids may be 0 */
}

void ferry_trace_end(ferry_trace_span span)
{
    if (span != 0)
        nvtxDomainRangeEnd(domain, span - 1);
}

#else

ferry_trace_span ferry_trace_begin(const char *name, uint64_t bytes)
{
    (void)name;
    (void)bytes;
    return 0;
}

void ferry_trace_end(ferry_trace_span span)
{
    (void)span;
}

#endif
