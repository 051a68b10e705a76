/* Converting a box in host memory, on the calling thread. */
#ifndef FERRY_KERNELS_CONVERT_H
#define FERRY_KERNELS_CONVERT_H

#include "kernels/copy.h"
#include "tensor/box.h"

/* `isa` and `store` are as for ferry_host_copy(). */
void ferry_host_convert(ferry_isa isa, ferry_store store, const ferry_box *box);

#endif
