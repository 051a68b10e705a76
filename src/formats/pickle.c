/* The stack machine of pickle protocols 1 to 5, as Python's pickletools module describes it. */
#include "formats/pickle.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/numbers.h"

enum opcode {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    POP = '0',
    POP_MARK = '1',
    DUP = '2',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    INT = 'I',
    BININT = 'J',
    BININT1 = 'K',
    LONG = 'L',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINSTRING = 'T',
    SHORT_BINSTRING = 'U',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    DICT = 'd',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    LIST = 'l',
    OBJ = 'o',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    LONG4 = 0x8b,
    SHORT_BINUNICODE = 0x8c,
    BINUNICODE8 = 0x8d,
    BINBYTES8 = 0x8e,
    EMPTY_SET = 0x8f,
    ADDITEMS = 0x90,
    FROZENSET = 0x91,
    NEWOBJ_EX = 0x92,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
    BYTEARRAY8 = 0x96,
};

/* The size of the number that follows an opcode. */
static const uint8_t operand_bytes[256] = {
    [BINBYTES] = 4,  [SHORT_BINBYTES] = 1,  [BINBYTES8] = 8,        [BYTEARRAY8] = 8,
    [BINSTRING] = 4, [SHORT_BINSTRING] = 1, [BINUNICODE] = 4,       [BINUNICODE8] = 8,
    [BININT] = 4,    [BININT1] = 1,         [BININT2] = 2,          [BINFLOAT] = 8,
    [LONG1] = 1,     [LONG4] = 4,           [BINGET] = 1,           [LONG_BINGET] = 4,
    [BINPUT] = 1,    [LONG_BINPUT] = 4,     [SHORT_BINUNICODE] = 1, [PROTO] = 1,
    [FRAME] = 8,
};

enum {
    NEWEST_PROTOCOL = 5
};

typedef struct id_array {
    uint32_t *at;
    size_t count;
    size_t capacity;
} id_array;

typedef struct machine {
    ferry_pickle *pickle;
    ferry_reader *reader;
    uint64_t start;
    uint64_t end;
    id_array stack;
    id_array marks; /* heights of the stack */
    id_array memo;
    size_t memo_count; /* of its places that are set */
    ferry_error *err;
} machine;

static ferry_status refuse(const machine *m, const char *fault)
{
    return ferry_fail(m->err, FERRY_E_FORMAT, "the pickle is damaged at its byte %" PRIu64 ": %s",
                      m->reader->at - m->start, fault);
}

/* ---- The input ---- */

static ferry_status check_room(const machine *m, uint64_t bytes)
{
    if (bytes > m->end - m->reader->at)
        return ferry_fail(m->err, FERRY_E_FORMAT,
                          "the pickle is cut short; download or copy the file again");
    if (m->reader->at - m->start + bytes > FERRY_MAX_HEADER_BYTES)
        return ferry_refuse_past_limit("the pickle", FERRY_MAX_HEADER_BYTES, "bytes", m->err);
    return FERRY_OK;
}

static ferry_status read_number(machine *m, size_t bytes, uint64_t *number)
{
    FERRY_TRY(check_room(m, bytes));
    return ferry_reader_number(m->reader, bytes, number, m->err);
}

/* `line` has room for FERRY_MAX_NAME_BYTES and a NUL. */
static ferry_status read_line(machine *m, char *line)
{
    for (size_t length = 0; length <= FERRY_MAX_NAME_BYTES; length++) {
        uint64_t byte = 0;
        FERRY_TRY(read_number(m, 1, &byte));
        line[length] = (char)(byte != '\n' ? byte : 0);
        if (byte == '\n')
            return FERRY_OK;
    }
    return refuse(m, "a line does not end");
}

/* ---- The stack ---- */

static ferry_status append(id_array *array, size_t id, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(array->at, array->capacity, array->count + 1, err));
    array->at[array->count++] = (uint32_t)id;
    return FERRY_OK;
}

static ferry_status add_value(ferry_pickle *p, ferry_pickled value, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(p->values, p->value_capacity, p->value_count + 1, err));
    p->values[p->value_count++] = value;
    return FERRY_OK;
}

static ferry_status push(machine *m, ferry_pickled value)
{
    FERRY_TRY(add_value(m->pickle, value, m->err));
    return append(&m->stack, m->pickle->value_count - 1, m->err);
}

/* Gives the top `count` values, which must all be above the latest mark. */
static ferry_status peek(const machine *m, size_t count, const ferry_pickled_id **top)
{
    const size_t floor = m->marks.count > 0 ? m->marks.at[m->marks.count - 1] : 0;
    if (count > m->stack.count - floor)
        return refuse(m, "the stack has too few values");
    *top = m->stack.at + m->stack.count - count;
    return FERRY_OK;
}

/* The values stay readable until the next push. */
static ferry_status pop(machine *m, size_t count, const ferry_pickled_id **top)
{
    FERRY_TRY(peek(m, count, top));
    m->stack.count -= count;
    return FERRY_OK;
}

/* Removes the latest mark, and counts the values above it. */
static ferry_status pop_mark(machine *m, size_t *count)
{
    if (m->marks.count == 0)
        return refuse(m, "there is no mark");
    *count = m->stack.count - m->marks.at[--m->marks.count];
    return FERRY_OK;
}

/* ---- Scalars ---- */

static ferry_status push_integer(machine *m, ferry_pickled_kind kind, int64_t integer)
{
    return push(m, (ferry_pickled){.kind = kind, .integer = integer});
}

static ferry_status push_unread(machine *m, ferry_pickled_kind kind, uint64_t bytes)
{
    FERRY_TRY(check_room(m, bytes));
    m->reader->at += bytes;
    return push(m, (ferry_pickled){.kind = kind});
}

static ferry_status push_long(machine *m, uint64_t bytes)
{
    if (bytes > sizeof(int64_t))
        return push_unread(m, FERRY_PICKLED_BIG_INT, bytes);
    uint64_t bits = 0;
    FERRY_TRY(read_number(m, bytes, &bits));
    const uint64_t sign = bytes > 0 ? UINT64_C(1) << (8 * bytes - 1) : 0;
    return push_integer(m, FERRY_PICKLED_INT, (int64_t)((bits ^ sign) - sign));
}

/* Protocol 1 writes large integers in decimal, and bools as "00" and "01". */
static ferry_status push_decimal(machine *m)
{
    char line[FERRY_MAX_NAME_BYTES + 1];
    FERRY_TRY(read_line(m, line));
    const int64_t integer = strtoll(line, NULL, 10);
    if (line[0] == '0' && (line[1] == '0' || line[1] == '1'))
        return push_integer(m, FERRY_PICKLED_BOOL, integer);
    const bool overflows = integer == INT64_MAX || integer == INT64_MIN;
    return push_integer(m, overflows ? FERRY_PICKLED_BIG_INT : FERRY_PICKLED_INT, integer);
}

static ferry_status push_text(machine *m, const char *text, size_t bytes)
{
    ferry_pickle *p = m->pickle;
    if (memchr(text, '\0', bytes) != NULL)
        return push(m, (ferry_pickled){.kind = FERRY_PICKLED_TEXT});
    const size_t start = ferry_max(p->text_bytes, 1); /* 0 stands for a text that is not kept */
    FERRY_TRY(FERRY_RESERVE(p->texts, p->text_capacity, start + bytes + 1, m->err));
    *(char *)mempcpy(p->texts + start, text, bytes) = '\0';
    p->text_bytes = start + bytes + 1;
    return push(m, (ferry_pickled){.kind = FERRY_PICKLED_TEXT, .text = (uint32_t)start});
}

static ferry_status read_text(machine *m, uint64_t bytes)
{
    if (bytes > FERRY_MAX_NAME_BYTES)
        return push_unread(m, FERRY_PICKLED_TEXT, bytes);
    const char *text = NULL;
    FERRY_TRY(check_room(m, bytes));
    FERRY_TRY(ferry_reader_take(m->reader, bytes, &text, m->err));
    return push_text(m, text, bytes);
}

/* ---- Containers ---- */

static ferry_status add_items(machine *m, ferry_pickled_id id, const ferry_pickled_id *ids,
                              size_t count, bool has_keys)
{
    ferry_pickle *p = m->pickle;
    const size_t step = has_keys ? 2 : 1;
    if (count % step != 0)
        return refuse(m, "a key has no value");
    FERRY_TRY(FERRY_RESERVE(p->items, p->item_capacity, p->item_count + count, m->err));
    ferry_pickled *container = &p->values[id];
    for (size_t i = 0; i < count; i += step) {
        const uint32_t index = (uint32_t)p->item_count++;
        p->items[index] =
            (ferry_pickled_item){.key = has_keys ? ids[i] : 0, .value = ids[i + step - 1]};
        *(container->count++ == 0 ? &container->first : &p->items[container->last].next) = index;
        container->last = index;
    }
    return FERRY_OK;
}

/* Replaces the top `count` values with a container of them. */
static ferry_status collect(machine *m, ferry_pickled_kind kind, size_t count)
{
    const ferry_pickled_id *top = NULL;
    const ferry_pickled_id id = (ferry_pickled_id)m->pickle->value_count;
    FERRY_TRY(pop(m, count, &top));
    FERRY_TRY(add_value(m->pickle, (ferry_pickled){.kind = kind}, m->err));
    FERRY_TRY(add_items(m, id, top, count, kind == FERRY_PICKLED_DICT));
    return append(&m->stack, id, m->err);
}

static ferry_status collect_marked(machine *m, ferry_pickled_kind kind)
{
    size_t count = 0;
    FERRY_TRY(pop_mark(m, &count));
    return collect(m, kind, count);
}

/* Moves the top `count` values into the container below them, which is a `kind` or an object. */
static ferry_status extend(machine *m, ferry_pickled_kind kind, size_t count)
{
    const ferry_pickled_id *top = NULL;
    FERRY_TRY(peek(m, count + 1, &top));
    if (!ferry_pickle_is(m->pickle, top[0], kind) &&
        !ferry_pickle_is(m->pickle, top[0], FERRY_PICKLED_OBJECT))
        return refuse(m, "items are added to a value that takes none");
    m->stack.count -= count;
    return add_items(m, top[0], top + 1, count, kind == FERRY_PICKLED_DICT);
}

static ferry_status extend_marked(machine *m, ferry_pickled_kind kind)
{
    size_t count = 0;
    FERRY_TRY(pop_mark(m, &count));
    return extend(m, kind, count);
}

/* ---- Globals and objects ---- */

static ferry_status make_global(machine *m)
{
    const ferry_pickled_id *top = NULL;
    FERRY_TRY(pop(m, 2, &top));
    if (ferry_pickle_text(m->pickle, top[0]) == NULL ||
        ferry_pickle_text(m->pickle, top[1]) == NULL)
        return refuse(m, "a global has no name");
    return push(m, (ferry_pickled){.kind = FERRY_PICKLED_GLOBAL, .module = top[0], .name = top[1]});
}

static ferry_status read_global(machine *m)
{
    char line[FERRY_MAX_NAME_BYTES + 1];
    for (int part = 0; part < 2; part++) {
        FERRY_TRY(read_line(m, line));
        FERRY_TRY(push_text(m, line, strlen(line)));
    }
    return make_global(m);
}

static ferry_status make_object(machine *m)
{
    const ferry_pickled_id *top = NULL;
    FERRY_TRY(pop(m, 2, &top));
    return push(
        m, (ferry_pickled){.kind = FERRY_PICKLED_OBJECT, .callable = top[0], .arguments = top[1]});
}

static ferry_status set_state(machine *m, ferry_pickled_id id, ferry_pickled_id state)
{
    if (!ferry_pickle_is(m->pickle, id, FERRY_PICKLED_OBJECT))
        return refuse(m, "a state is given to a value that takes none");
    m->pickle->values[id].state = state;
    return FERRY_OK;
}

/* The keyword arguments become its first state, so that a tensor among them is found. */
static ferry_status make_object_with_keywords(machine *m)
{
    const ferry_pickled_id *top = NULL;
    FERRY_TRY(pop(m, 1, &top));
    const ferry_pickled_id keywords = top[0];
    FERRY_TRY(make_object(m));
    return set_state(m, m->stack.at[m->stack.count - 1], keywords);
}

/* An old-style class of Python 2, and its arguments. */
static ferry_status make_marked_object(machine *m)
{
    size_t count = 0;
    FERRY_TRY(pop_mark(m, &count));
    FERRY_TRY(count > 0 ? collect(m, FERRY_PICKLED_TUPLE, count - 1)
                        : refuse(m, "no class is given"));
    return make_object(m);
}

/* ---- The memo ---- */

static ferry_status remember(machine *m, uint64_t index)
{
    const ferry_pickled_id *top = NULL;
    FERRY_TRY(peek(m, 1, &top));
    if (index > m->reader->at - m->start || index > FERRY_MAX_PICKLE_STEPS)
        return refuse(m, "a place in the memo is out of range");
    while (m->memo.count <= index)
        FERRY_TRY(append(&m->memo, 0, m->err));
    m->memo_count += m->memo.at[index] == 0;
    m->memo.at[index] = top[0];
    return FERRY_OK;
}

static ferry_status recall(machine *m, uint64_t index)
{
    if (index >= m->memo.count || m->memo.at[index] == 0)
        return refuse(m, "a place in the memo is empty");
    return append(&m->stack, m->memo.at[index], m->err);
}

/* ---- Running ---- */

static ferry_status execute(machine *m, enum opcode opcode, uint64_t operand)
{
    const ferry_pickled_id *top = NULL;
    size_t count = 0;
    switch (opcode) {
    case PROTO:
        return operand <= NEWEST_PROTOCOL ? FERRY_OK : refuse(m, "its protocol is unknown");
    case FRAME:
    case STOP:
        return FERRY_OK;
    case MARK:
        return append(&m->marks, m->stack.count, m->err);
    case POP:
        return pop(m, 1, &top);
    case POP_MARK:
        FERRY_TRY(pop_mark(m, &count));
        return pop(m, count, &top);
    case DUP:
        FERRY_TRY(peek(m, 1, &top));
        return append(&m->stack, top[0], m->err);
    case BINPUT:
    case LONG_BINPUT:
        return remember(m, operand);
    case MEMOIZE:
        return remember(m, m->memo_count);
    case BINGET:
    case LONG_BINGET:
        return recall(m, operand);

    case NONE:
        return push_unread(m, FERRY_PICKLED_NONE, 0);
    case NEWTRUE:
    case NEWFALSE:
        return push_integer(m, FERRY_PICKLED_BOOL, opcode == NEWTRUE);
    case BININT:
    case BININT1:
    case BININT2:
        return push_integer(m, FERRY_PICKLED_INT, (int32_t)operand);
    case LONG1:
    case LONG4:
        return push_long(m, operand);
    case INT:
    case LONG:
        return push_decimal(m);
    case BINFLOAT:
        return push_unread(m, FERRY_PICKLED_FLOAT, 0);
    case BINSTRING:
    case SHORT_BINSTRING:
    case BINUNICODE:
    case SHORT_BINUNICODE:
    case BINUNICODE8:
        return read_text(m, operand);
    case BINBYTES:
    case SHORT_BINBYTES:
    case BINBYTES8:
    case BYTEARRAY8:
        return push_unread(m, FERRY_PICKLED_BYTES, operand);

    case EMPTY_TUPLE:
        return collect(m, FERRY_PICKLED_TUPLE, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return collect(m, FERRY_PICKLED_TUPLE, opcode - TUPLE1 + 1U);
    case TUPLE:
        return collect_marked(m, FERRY_PICKLED_TUPLE);
    case EMPTY_LIST:
        return collect(m, FERRY_PICKLED_LIST, 0);
    case LIST:
        return collect_marked(m, FERRY_PICKLED_LIST);
    case APPEND:
        return extend(m, FERRY_PICKLED_LIST, 1);
    case APPENDS:
        return extend_marked(m, FERRY_PICKLED_LIST);
    case EMPTY_DICT:
        return collect(m, FERRY_PICKLED_DICT, 0);
    case DICT:
        return collect_marked(m, FERRY_PICKLED_DICT);
    case SETITEM:
        return extend(m, FERRY_PICKLED_DICT, 2);
    case SETITEMS:
        return extend_marked(m, FERRY_PICKLED_DICT);
    case EMPTY_SET:
        return collect(m, FERRY_PICKLED_SET, 0);
    case FROZENSET:
        return collect_marked(m, FERRY_PICKLED_SET);
    case ADDITEMS:
        return extend_marked(m, FERRY_PICKLED_SET);

    case GLOBAL:
        return read_global(m);
    case STACK_GLOBAL:
        return make_global(m);
    case REDUCE:
    case NEWOBJ:
        return make_object(m);
    case NEWOBJ_EX:
        return make_object_with_keywords(m);
    case OBJ:
        return make_marked_object(m);
    case BUILD:
        FERRY_TRY(peek(m, 2, &top));
        m->stack.count--;
        return set_state(m, top[0], top[1]);
    case BINPERSID:
        FERRY_TRY(pop(m, 1, &top));
        return push(m, (ferry_pickled){.kind = FERRY_PICKLED_PERSISTENT, .arguments = top[0]});
    }
    return refuse(m, "the opcode is not one that torch.save() writes");
}

static ferry_status run(machine *m, ferry_header_counts *total, ferry_pickled_id *root)
{
    ferry_pickle *p = m->pickle;
    if (p->value_count == 0) {
        FERRY_TRY(add_value(p, (ferry_pickled){0}, m->err));
        FERRY_TRY(FERRY_RESERVE(p->items, p->item_capacity, 1, m->err));
        p->items[p->item_count++] = (ferry_pickled_item){0};
    }
    FERRY_TRY(FERRY_RESERVE(m->stack.at, m->stack.capacity, 1, m->err));
    uint64_t steps = 0;
    for (uint64_t opcode = 0; opcode != STOP;) {
        if (++steps > FERRY_MAX_PICKLE_STEPS)
            return ferry_refuse_past_limit("the pickle", FERRY_MAX_PICKLE_STEPS, "opcodes", m->err);
        uint64_t operand = 0;
        FERRY_TRY(read_number(m, 1, &opcode));
        FERRY_TRY(read_number(m, operand_bytes[opcode], &operand));
        FERRY_TRY(execute(m, (enum opcode)opcode, operand));
    }
    const ferry_pickled_id *top = NULL;
    FERRY_TRY(pop(m, 1, &top));
    *root = top[0];
    const ferry_header_counts counts = {.bytes = m->reader->at - m->start, .values = steps};
    return ferry_counts_add(total, &counts, m->err);
}

ferry_status ferry_pickle_read(ferry_pickle *pickle, ferry_reader *reader, uint64_t end,
                               ferry_header_counts *total, ferry_pickled_id *root, ferry_error *err)
{
    machine m = {.pickle = pickle, .reader = reader, .start = reader->at, .end = end, .err = err};
    const ferry_status status = run(&m, total, root);
    ferry_free(m.stack.at);
    ferry_free(m.marks.at);
    ferry_free(m.memo.at);
    return status;
}

void ferry_pickle_free(ferry_pickle *pickle)
{
    ferry_free(pickle->values);
    ferry_free(pickle->items);
    ferry_free(pickle->texts);
}

/* ---- Looking at the result ---- */

ferry_pickled_id ferry_pickle_item(const ferry_pickle *pickle, ferry_pickled_id id, size_t index)
{
    FERRY_FOR_EACH_ITEM (item, pickle, id) {
        if (index-- == 0)
            return item->value;
    }
    return 0;
}

const char *ferry_pickle_global_in(const ferry_pickle *pickle, ferry_pickled_id id,
                                   const char *module)
{
    const ferry_pickled *value = &pickle->values[id];
    return value->kind == FERRY_PICKLED_GLOBAL &&
                   ferry_pickle_text_is(pickle, value->module, module)
               ? ferry_pickle_text(pickle, value->name)
               : NULL;
}

ferry_short_name ferry_pickle_global_name(const ferry_pickle *pickle, ferry_pickled_id id)
{
    if (ferry_pickle_is(pickle, id, FERRY_PICKLED_PERSISTENT)) /* a module's class, before 1.6 */
        id = ferry_pickle_item(pickle, pickle->values[id].arguments, 1);
    if (!ferry_pickle_is(pickle, id, FERRY_PICKLED_GLOBAL))
        return ferry_shorten("object");
    const char *module = ferry_pickle_text(pickle, pickle->values[id].module);
    const bool is_built_in = strcmp(module, "builtins") == 0 || strcmp(module, "__builtin__") == 0;
    char name[2 * (FERRY_MAX_NAME_BYTES + 1)];
    snprintf(name, sizeof(name), "%s%s%s", is_built_in ? "" : module, is_built_in ? "" : ".",
             ferry_pickle_text(pickle, pickle->values[id].name));
    return ferry_shorten(name);
}

ferry_short_name ferry_pickle_type_name(const ferry_pickle *pickle, ferry_pickled_id id)
{
    static const char *const kinds[] = {
        [FERRY_PICKLED_ABSENT] = "nothing", [FERRY_PICKLED_NONE] = "None",
        [FERRY_PICKLED_BOOL] = "bool",      [FERRY_PICKLED_INT] = "int",
        [FERRY_PICKLED_BIG_INT] = "int",    [FERRY_PICKLED_FLOAT] = "float",
        [FERRY_PICKLED_TEXT] = "str",       [FERRY_PICKLED_BYTES] = "bytes",
        [FERRY_PICKLED_TUPLE] = "tuple",    [FERRY_PICKLED_LIST] = "list",
        [FERRY_PICKLED_SET] = "set",        [FERRY_PICKLED_DICT] = "dict",
    };
    /* These functions only make an object of another name. NULL: their first argument has it. */
    static const struct {
        const char *function;
        const char *type;
    } makers[] = {
        {"_codecs.encode", "bytes"},
        {"copy_reg._reconstructor", NULL},
        {"copyreg._reconstructor", NULL},
        {"numpy._core.multiarray._reconstruct", NULL},
        {"numpy.core.multiarray._reconstruct", NULL},
    };
    const ferry_pickled *value = &pickle->values[id];
    if (value->kind < FERRY_COUNT_OF(kinds))
        return ferry_shorten(kinds[value->kind]);
    if (value->kind != FERRY_PICKLED_OBJECT)
        return ferry_pickle_global_name(pickle, id);
    const ferry_short_name called = ferry_pickle_global_name(pickle, value->callable);
    for (size_t i = 0; i < FERRY_COUNT_OF(makers); i++) {
        if (strcmp(called.text, makers[i].function) == 0)
            return makers[i].type != NULL
                       ? ferry_shorten(makers[i].type)
                       : ferry_pickle_global_name(pickle,
                                                  ferry_pickle_item(pickle, value->arguments, 0));
    }
    return called;
}
