/* Which library a model folder is for, and what that library calls the checkpoint in it. */
#ifndef FERRY_CHECKPOINT_CONVENTION_H
#define FERRY_CHECKPOINT_CONVENTION_H

#include "checkpoint/listing.h"
#include "checkpoint/names.h"

#define FERRY_CONFIG_FILE "config.json"

typedef struct ferry_convention {
    const char *library;
    const char *stem;        /* of its safetensors files' names */
    const char *pickle_stem; /* of its ".bin" files' names */
    bool reads_shards;
    bool prefers_index; /* if a folder has both the index and the single file */
} ferry_convention;

extern const ferry_convention ferry_transformers;
extern const ferry_convention ferry_diffusers;
extern const ferry_convention ferry_peft;

/* What a folder's files say about the checkpoint that belongs there. Zero means unknown. */
typedef struct ferry_folder_facts {
    const ferry_convention *convention; /* NULL if no file points to a library */
    ferry_file_name configured;         /* the file or index that config.json names, or empty */
    bool has_config;
    bool is_quantized; /* by its config */
} ferry_folder_facts;

ferry_status ferry_folder_examine(const ferry_listing *folder, ferry_folder_facts *facts,
                                  ferry_error *err);

#endif
