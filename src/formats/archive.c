/* A zip archive is PyTorch's or NumPy's, and only its members tell which. */
#include "formats/format.h"

#include <string.h>

#include "formats/numpy.h"
#include "formats/pytorch.h"

/* The second is how an archive with no members starts. */
static bool sniff(const char *head)
{
    return memcmp(head, "PK\x03\x04", 4) == 0 || memcmp(head, "PK\x05\x06", 4) == 0;
}

static ferry_status list_members(ferry_zip *zip, ferry_header_counts *total, ferry_entry_list *list,
                                 ferry_error *err)
{
    ferry_zip_member *pickle = ferry_pytorch_zip_find_pickle(zip);
    if (pickle != NULL)
        return ferry_pytorch_zip_list(zip, pickle, total, list, err);
    if (ferry_npz_is(zip))
        return ferry_npz_list(zip, total, list, err);
    return ferry_fail(err, FERRY_E_FORMAT,
                      "it is a zip archive, but has neither PyTorch's data.pkl nor an npy file");
}

static ferry_status list_entries(ferry_file *file, ferry_header_counts *total,
                                 ferry_entry_list *list, ferry_error *err)
{
    ferry_zip zip;
    ferry_status status = ferry_zip_open(&zip, file, total, err);
    if (status == FERRY_OK)
        status = list_members(&zip, total, list, err);
    ferry_zip_close(&zip);
    return ferry_blame_file(file, status, err);
}

const ferry_file_format ferry_archive = {.sniff = sniff, .list = list_entries};
