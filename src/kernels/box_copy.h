/* Copying the elements of a box that does not cast, in the order of its axes. */
#ifndef FERRY_KERNELS_BOX_COPY_H
#define FERRY_KERNELS_BOX_COPY_H

#include "kernels/copy.h"
#include "tensor/box.h"

/* The box is merged and not a fill, and neither end is packed. */
void ferry_host_copy_box(ferry_isa isa, ferry_store store, const ferry_box *box);

/* Like ferry_host_copy_box(), where only the source, or only the destination, is packed. */
void ferry_host_unpack(const ferry_box *box);
void ferry_host_pack(const ferry_box *box);

#endif
