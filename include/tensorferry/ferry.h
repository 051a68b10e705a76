/**
 * TensorFerry moves tensors between files, host memory and GPUs. This header brings in the rest.
 *
 * Unless a declaration says otherwise:
 *  - A call may be made from any thread, and leaves that thread's CUDA context as it found it.
 *  - Arguments are read during the call and not kept. Outputs are written only on success.
 *  - `err` may be NULL. It is written only on failure.
 *  - An options pointer may be NULL, and a zero field means its default. A struct with any field
 *    set must have `struct_size` set to its sizeof, which lets later versions add fields.
 *  - Passing NULL to a release, close, destroy or free call does nothing.
 */
#ifndef TENSORFERRY_FERRY_H
#define TENSORFERRY_FERRY_H

#include <tensorferry/batch.h>
#include <tensorferry/checkpoint.h>
#include <tensorferry/config.h>
#include <tensorferry/convert.h>
#include <tensorferry/copy.h>
#include <tensorferry/device.h>
#include <tensorferry/file.h>
#include <tensorferry/layout.h>
#include <tensorferry/offload.h>
#include <tensorferry/pinned.h>
#include <tensorferry/placement.h>
#include <tensorferry/plan.h>
#include <tensorferry/prefetch.h>
#include <tensorferry/quantize.h>
#include <tensorferry/save.h>
#include <tensorferry/scratch.h>
#include <tensorferry/stats.h>
#include <tensorferry/status.h>
#include <tensorferry/sync.h>
#include <tensorferry/tensor.h>
#include <tensorferry/ticket.h>
#include <tensorferry/transferer.h>
#include <tensorferry/view.h>

#endif
