/* Moving the elements of a box that does not cast, in the order of its axes. */
#ifndef FERRY_KERNELS_MOVE_H
#define FERRY_KERNELS_MOVE_H

#include "kernels/copy.h"
#include "tensor/box.h"

/* The box is merged and not a fill, and neither end is packed. */
void ferry_host_move(ferry_isa isa, ferry_store store, const ferry_box *box);

/* The same where the source alone, or the destination alone, is packed. */
void ferry_host_unpack(const ferry_box *box);
void ferry_host_pack(const ferry_box *box);

#endif
