/* The files that a library needs beside a model's weights: its config, tokenizer and so on. */
#ifndef FERRY_CHECKPOINT_COMPANIONS_H
#define FERRY_CHECKPOINT_COMPANIONS_H

#include "checkpoint/destination.h"

/* Copies those that the folder at `path` lacks from the folder that `origin` describes. */
ferry_status ferry_companions_copy(const ferry_origin *origin, const char *path, bool is_durable,
                                   ferry_error *err);

#endif
