/**
 * TensorFerry moves tensors between files, host memory and GPUs. This header brings in the rest.
 *
 * Unless a declaration or its header says otherwise:
 *
 * Threads:  a call may be made on any thread, several may use one handle at once, and each thread's
 *           CUDA context is left as it was found. The call that ends a handle must be its last.
 * Lifetime: arguments are read during the call and not kept. A handle that comes through an output
 *           is the caller's to end. A pointer that is returned lasts as long as the argument.
 * Blocking: a call waits for no transfer, stream or disk. The first use of a GPU or of the engine
 *           sets it up; see ferry_warm_up().
 * Errors:   outputs are written only on success, and `err`, which may be NULL, only on failure.
 * Options:  the pointer may be NULL, and a zero field means its default. A struct with any field
 *           set must have `struct_size` set to its sizeof, which lets later versions add fields.
 *
 * A handle is ended by one of three verbs, each of which does nothing for NULL. After `release` and
 * `close`, work that uses the object goes on, and keeps it alive. `destroy` ends the object itself.
 * A call named `_async` starts what its namesake does, and returns before that is done.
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
#include <tensorferry/iterator.h>
#include <tensorferry/layout.h>
#include <tensorferry/metadata.h>
#include <tensorferry/offload.h>
#include <tensorferry/park.h>
#include <tensorferry/pinned.h>
#include <tensorferry/placement.h>
#include <tensorferry/plan.h>
#include <tensorferry/prefetch.h>
#include <tensorferry/quantize.h>
#include <tensorferry/rows.h>
#include <tensorferry/save.h>
#include <tensorferry/scratch.h>
#include <tensorferry/sharded.h>
#include <tensorferry/snapshot.h>
#include <tensorferry/stats.h>
#include <tensorferry/status.h>
#include <tensorferry/sync.h>
#include <tensorferry/tensor.h>
#include <tensorferry/ticket.h>
#include <tensorferry/transferer.h>
#include <tensorferry/view.h>

#endif
