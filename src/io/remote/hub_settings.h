/* The settings of the Hugging Face hub's own client. */
#ifndef FERRY_IO_REMOTE_HUB_SETTINGS_H
#define FERRY_IO_REMOTE_HUB_SETTINGS_H

#include "io/remote/settings.h"

typedef struct ferry_hub_settings {
    ferry_http_settings http;
    char *endpoint; /* with no slash at its end */
    char *cache;    /* the folder */
    bool is_offline;
} ferry_hub_settings;

/* The caller frees the settings, also after a failure. */
ferry_status ferry_hub_settings_read(ferry_hub_settings *settings, ferry_error *err);

void ferry_hub_settings_free(ferry_hub_settings *settings);

#endif
