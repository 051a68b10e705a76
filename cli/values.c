/* Typed metadata as JSON. */
#include "cli/cli.h"

#include <math.h>

/* JSON has no infinity, and jansson no integer past 63 bits, so those are written as strings. */
static json_t *float_json(double number)
{
    return isfinite(number) ? json_real(number) : json_sprintf("%f", number);
}

static json_t *unsigned_json(uint64_t number)
{
    return number <= INT64_MAX ? json_integer((json_int_t)number)
                               : json_sprintf("%" PRIu64, number);
}

static json_t *number_json(const ferry_value *value, size_t index)
{
#define AT(type) (((const type *)value->data)[index])
    switch (value->dtype) {
    case FERRY_BOOL:
        return json_boolean(AT(bool));
    case FERRY_U8:
        return json_integer(AT(uint8_t));
    case FERRY_I8:
        return json_integer(AT(int8_t));
    case FERRY_U16:
        return json_integer(AT(uint16_t));
    case FERRY_I16:
        return json_integer(AT(int16_t));
    case FERRY_U32:
        return json_integer(AT(uint32_t));
    case FERRY_I32:
        return json_integer(AT(int32_t));
    case FERRY_U64:
        return unsigned_json(AT(uint64_t));
    case FERRY_I64:
        return json_integer(AT(int64_t));
    case FERRY_F32:
        return float_json(AT(float));
    default:
        return float_json(AT(double));
    }
#undef AT
}

/* A string that is not UTF-8 becomes null. */
static json_t *string_json(const ferry_value *value)
{
    json_error_t fault;
    json_t *string = json_pack_ex(&fault, 0, "s%", value->data, value->count);
    return string == NULL && json_error_code(&fault) == json_error_invalid_utf8 ? json_null()
                                                                                : string;
}

static json_t *value_json(const ferry_value *value) // NOLINT(misc-no-recursion): at most 64 deep
{
    if (value->kind == FERRY_VALUE_STRING)
        return string_json(value);
    if (value->kind == FERRY_VALUE_NUMBER)
        return number_json(value, 0);
    const bool is_list = value->kind == FERRY_VALUE_LIST;
    const ferry_value *items = value->data;
    json_t *array = json_array();
    for (size_t i = 0; i < value->count; i++) {
        json_t *item = is_list ? value_json(&items[i]) : number_json(value, i);
        if (json_array_append_new(array, item) != 0) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

int cli_read_value(const ferry_checkpoint *checkpoint, const char *key, json_t **json)
{
    ferry_value *value = NULL;
    ferry_error error;
    if (ferry_checkpoint_read_value(checkpoint, key, &value, &error) != FERRY_OK)
        return cli_fail(&error);
    *json = value_json(value);
    ferry_value_free(value);
    return *json != NULL ? CLI_OK : cli_fail_for_memory();
}

json_t *cli_left_out(const ferry_checkpoint *checkpoint)
{
    json_t *objects = json_object();
    const char *name = NULL;
    const char *what = NULL;
    for (size_t i = 0; ferry_checkpoint_left_out(checkpoint, i, &name, &what); i++) {
        if (json_object_set_new(objects, name, json_string(what)) != 0) {
            json_decref(objects);
            return NULL;
        }
    }
    return objects;
}

void cli_print_left_out(json_t *objects)
{
    const char *name = NULL;
    json_t *what = NULL;
    json_object_foreach (objects, name, what) {
        fputs("left out ", stdout);
        cli_print_escaped(stdout, name);
        fputs(": ", stdout);
        cli_print_escaped(stdout, json_string_value(what));
        putchar('\n');
    }
}
