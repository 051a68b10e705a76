/*
 * Tensors that several ranks have saved in pieces. A piece is a tensor of a shard, with a name such
 * as "w[512:1024/2048,0:64/64]", which gives for each axis its indexes and the whole tensor's size.
 * Names have that meaning only under an index that has the section below.
 */
#ifndef FERRY_CHECKPOINT_PIECES_H
#define FERRY_CHECKPOINT_PIECES_H

#include <tensorferry/sharded.h>

#include "checkpoint/checkpoint.h"

/* The section of the index is {"version": 1, "metadata": {strings}}. */
#define FERRY_SECTION_KEY "tensorferry"

enum {
    FERRY_SECTION_VERSION = 1
};

/*
 * Checks a piece, and gives the entry to store for it, whose name the caller frees. The name stays
 * NULL if there is nothing to store.
 */
ferry_status ferry_piece_entry(const ferry_piece *piece, ferry_entry *entry, ferry_error *err);

/* Replaces the entries of pieces with those of their tensors, which the pieces must tile. */
ferry_status ferry_checkpoint_join_pieces(ferry_checkpoint *checkpoint, ferry_error *err);

/* Checks an index's section, takes its metadata, and joins the pieces. */
ferry_status ferry_checkpoint_read_section(ferry_checkpoint *checkpoint, const json_t *section,
                                           ferry_error *err);

#endif
