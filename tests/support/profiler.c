/* A profiler for NVTX to load. It prints the ranges, and at exit how many are open. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdatomic.h>
#include <stdio.h>

static atomic_ulong begun;
static atomic_ulong ended;

static nvtxDomainHandle_t create_domain(const char *name)
{
    printf("domain %s\n", name);
    return (nvtxDomainHandle_t)&begun;
}

static nvtxRangeId_t begin_span(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range)
{
    (void)domain;
    printf("range %s: %lu\n", range->message.ascii, (unsigned long)range->payload.ullValue);
    return begun++;
}

static void end_range(nvtxDomainHandle_t domain, nvtxRangeId_t range)
{
    (void)domain;
    ended += range < begun;
}

__attribute__((destructor)) static void report(void)
{
    printf("left open: %ld\n", (long)(begun - ended));
}

__attribute__((visibility("default"))) int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t find);

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t find)
{
    const NvtxExportTableCallbacks *callbacks = find(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table = NULL;
    unsigned size = 0;
    if (callbacks == NULL ||
        !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)begin_span;
    *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)end_range;
    return 1;
}
