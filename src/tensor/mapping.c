#include "tensor/mapping.h"

#include "tensor/mapper.h"

/* Not inlined, so that plain strides do not pay for this large stack frame. */
__attribute__((noinline)) static ferry_status map_digits(const ferry_mapping *mapping,
                                                         ferry_error *err)
{
    ferry_geometry geometries[2];
    mapper m;
    FERRY_TRY(ferry_mapper_map_elements(&m, mapping, geometries, err));
    return m.geometries[FERRY_DST] != NULL ? ferry_mapper_fill_padding(&m) : FERRY_OK;
}

ferry_status ferry_map(const ferry_mapping *mapping, ferry_error *err)
{
    const bool is_one_box = mapping->views[FERRY_DST]->layout == NULL &&
                            mapping->views[FERRY_SRC]->layout == NULL && mapping->blocks == NULL;
    return is_one_box ? ferry_map_strides(mapping, err) : map_digits(mapping, err);
}
