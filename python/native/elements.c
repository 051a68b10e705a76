#include "elements.h"

static const struct {
    element e;
    uint8_t code;
    const char *format;
} elements[] = {
    {{FERRY_F32, false}, DL_FLOAT, "f"},
    {{FERRY_BF16, false}, DL_BFLOAT, NULL},
    {{FERRY_F16, false}, DL_FLOAT, "e"},
    {{FERRY_F64, false}, DL_FLOAT, "d"},
    {{FERRY_I64, false}, DL_INT, "l"},
    {{FERRY_I32, false}, DL_INT, "i"},
    {{FERRY_I16, false}, DL_INT, "h"},
    {{FERRY_I8, false}, DL_INT, "b"},
    {{FERRY_U64, false}, DL_UINT, "L"},
    {{FERRY_U32, false}, DL_UINT, "I"},
    {{FERRY_U16, false}, DL_UINT, "H"},
    {{FERRY_U8, false}, DL_UINT, "B"},
    {{FERRY_BOOL, false}, DL_BOOL, "?"},
    {{FERRY_C64, false}, DL_COMPLEX, "Zf"},
    {{FERRY_F64, true}, DL_COMPLEX, "Zd"},
    {{FERRY_F8_E4M3FN, false}, DL_F8_E4M3FN, NULL},
    {{FERRY_F8_E5M2, false}, DL_F8_E5M2, NULL},
    {{FERRY_F8_E8M0, false}, DL_F8_E8M0FNU, NULL},
    {{FERRY_F8_E4M3FNUZ, false}, DL_F8_E4M3FNUZ, NULL},
    {{FERRY_F8_E5M2FNUZ, false}, DL_F8_E5M2FNUZ, NULL},
    {{FERRY_F6_E2M3, false}, DL_F6_E2M3FN, NULL},
    {{FERRY_F6_E3M2, false}, DL_F6_E3M2FN, NULL},
    {{FERRY_F4_E2M1, false}, DL_F4_E2M1FN, NULL},
};

int element_bits(element e)
{
    return ferry_dtype_bits(e.dtype) << e.is_complex128;
}

static bool find(int code, Py_ssize_t bits, element *e)
{
    for (size_t i = 0; i < COUNT_OF(elements); i++) {
        *e = elements[i].e;
        if (elements[i].code == code && element_bits(*e) == bits)
            return true;
    }
    return false;
}

static size_t row_of(element e)
{
    size_t i = 0;
    while (elements[i].e.dtype != e.dtype || elements[i].e.is_complex128 != e.is_complex128)
        i++;
    return i;
}

bool element_from_dlpack(dl_dtype dtype, element *e)
{
    return find(dtype.code, dtype.bits, e) ||
           fail(FERRY_E_UNSUPPORTED, "its dtype, DLPack's code %d with %d bits, is not supported",
                dtype.code, dtype.bits);
}

dl_dtype element_to_dlpack(element e)
{
    return (dl_dtype){elements[row_of(e)].code, (uint8_t)element_bits(e), 1};
}

static int code_of(const char *format)
{
    if (format[0] == '\0' || format[1] != '\0')
        return strcmp(format, "Zf") == 0 || strcmp(format, "Zd") == 0 ? DL_COMPLEX : -1;
    return strchr("efd", *format)       ? DL_FLOAT
           : strchr("bhilqn", *format)  ? DL_INT
           : strchr("BHILQNc", *format) ? DL_UINT
           : *format == '?'             ? DL_BOOL
                                        : -1;
}

bool element_from_format(const char *format, Py_ssize_t bytes, element *e)
{
    return find(code_of(format + strspn(format, "@=<>!")), bytes * 8, e) ||
           fail(FERRY_E_UNSUPPORTED, "its buffer's format, \"%s\", is not supported", format);
}

const char *element_format(element e)
{
    return elements[row_of(e)].format;
}
