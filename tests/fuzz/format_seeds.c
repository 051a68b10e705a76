/* Writes the first inputs of the targets that are built from format.c. */
#include <stdlib.h>

#include "support/format_samples.h"

int main(void)
{
    return write_format_samples() ? EXIT_SUCCESS : EXIT_FAILURE;
}
