/* The files that a library needs beside a model's weights: its config, tokenizer and so on. */
#ifndef FERRY_CHECKPOINT_SAVE_COMPANIONS_H
#define FERRY_CHECKPOINT_SAVE_COMPANIONS_H

#include "checkpoint/save/destination.h"

/* Copies such files from the origin's folder to the folder at `path`, unless they exist there. */
ferry_status ferry_companions_copy(const ferry_origin *origin, const char *path, bool is_durable,
                                   ferry_error *err);

/*
 * For a folder whose weights have had their scales applied. Renames "quantization_config" in its
 * config.json, since that would make a library look for codes and scales.
 */
ferry_status ferry_companions_retire_quantization(const char *path, bool is_durable,
                                                  ferry_error *err);

#endif
