/* Naming the things that people pass as a checkpoint by mistake. */
#ifndef FERRY_FORMATS_SNIFF_H
#define FERRY_FORMATS_SNIFF_H

#include "formats/safetensors/json.h"

/*
 * Fails if the file starts like a known kind of file, saying that it is not `expected`. Ask only
 * about a file that is known to be wrong: a header's length can look like a magic number.
 */
ferry_status ferry_refuse_foreign(const ferry_file *file, const char *expected, ferry_error *err);

#endif
