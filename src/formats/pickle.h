/*
 * A Python pickle, read as data. What unpickling would import is a name here, and what it would
 * call is an object that records the name and the arguments.
 */
#ifndef FERRY_FORMATS_PICKLE_H
#define FERRY_FORMATS_PICKLE_H

#include "formats/limits.h"
#include "formats/reader.h"

typedef enum ferry_pickled_kind {
    FERRY_PICKLED_ABSENT, /* what a look-up gives if it finds nothing */
    FERRY_PICKLED_NONE,
    FERRY_PICKLED_BOOL,
    FERRY_PICKLED_INT,
    FERRY_PICKLED_BIG_INT, /* past 64 bits */
    FERRY_PICKLED_FLOAT,
    FERRY_PICKLED_TEXT,
    FERRY_PICKLED_BYTES,
    FERRY_PICKLED_TUPLE,
    FERRY_PICKLED_LIST,
    FERRY_PICKLED_SET,
    FERRY_PICKLED_DICT,
    FERRY_PICKLED_GLOBAL,     /* a class or a function */
    FERRY_PICKLED_OBJECT,     /* the result of a call, which may have items too */
    FERRY_PICKLED_PERSISTENT, /* a reference to something outside the pickle, by its `arguments` */
} ferry_pickled_kind;

/* Values refer to each other by their indexes, and may do so in cycles. Index 0 is absent. */
typedef uint32_t ferry_pickled_id;

typedef struct ferry_pickled {
    ferry_pickled_kind kind;
    uint32_t count; /* of its items */
    uint32_t first; /* the indexes of its first and last item, or 0 */
    uint32_t last;
    union {
        int64_t integer; /* also of a bool */
        uint32_t text;   /* see ferry_pickle_text() */
        struct {
            ferry_pickled_id module; /* both are texts */
            ferry_pickled_id name;
        };
        struct {
            ferry_pickled_id callable;
            ferry_pickled_id arguments;
            ferry_pickled_id state;
        };
    };
} ferry_pickled;

typedef struct ferry_pickled_item {
    ferry_pickled_id key; /* absent in a sequence */
    ferry_pickled_id value;
    uint32_t next;
} ferry_pickled_item;

/* Zero is empty. */
typedef struct ferry_pickle {
    ferry_pickled *values;
    size_t value_count;
    size_t value_capacity;
    ferry_pickled_item *items;
    size_t item_count;
    size_t item_capacity;
    char *texts;
    size_t text_bytes;
    size_t text_capacity;
} ferry_pickle;

/*
 * Adds the pickle that starts at the reader's position, and ends before the offset `end`. Messages
 * do not name the file. The caller frees `pickle`, also after a failure.
 */
ferry_status ferry_pickle_read(ferry_pickle *pickle, ferry_reader *reader, uint64_t end,
                               ferry_header_counts *total, ferry_pickled_id *root,
                               ferry_error *err);

void ferry_pickle_free(ferry_pickle *pickle);

#define FERRY_FOR_EACH_ITEM(item, pickle, id)                                                      \
    for (const ferry_pickled_item *(item) = &(pickle)->items[(pickle)->values[id].first];          \
         (item) != (pickle)->items; (item) = &(pickle)->items[(item)->next])

static inline bool ferry_pickle_is(const ferry_pickle *pickle, ferry_pickled_id id,
                                   ferry_pickled_kind kind)
{
    return pickle->values[id].kind == kind;
}

/* NULL for any other kind, and for a text that holds a NUL or is past FERRY_MAX_NAME_BYTES. */
static inline const char *ferry_pickle_text(const ferry_pickle *pickle, ferry_pickled_id id)
{
    const ferry_pickled *value = &pickle->values[id];
    return value->kind == FERRY_PICKLED_TEXT && value->text != 0 ? pickle->texts + value->text
                                                                 : NULL;
}

static inline bool ferry_pickle_text_is(const ferry_pickle *pickle, ferry_pickled_id id,
                                        const char *wanted)
{
    const char *text = ferry_pickle_text(pickle, id);
    return text != NULL && strcmp(text, wanted) == 0;
}

/* It takes `index` steps. */
ferry_pickled_id ferry_pickle_item(const ferry_pickle *pickle, ferry_pickled_id id, size_t index);

/* The name of a global of `module`, or NULL for any other value. */
const char *ferry_pickle_global_in(const ferry_pickle *pickle, ferry_pickled_id id,
                                   const char *module);

/* Such as "int" or "argparse.Namespace". */
ferry_short_name ferry_pickle_type_name(const ferry_pickle *pickle, ferry_pickled_id id);

/* Such as "torch.float32". */
ferry_short_name ferry_pickle_global_name(const ferry_pickle *pickle, ferry_pickled_id id);

#endif
