/*
 * Running a request that is not empty. With `ticket` NULL both return when the work is done. Either
 * may take over the leaves, and then sets them to NULL.
 */
#ifndef FERRY_QUANTIZE_RUNNERS_H
#define FERRY_QUANTIZE_RUNNERS_H

#include "quantize/request.h"

ferry_status ferry_quantize_on_host(ferry_quantize_request *request, ferry_ticket **ticket,
                                    ferry_error *err);

ferry_status ferry_quantize_on_gpu(ferry_quantize_request *request, ferry_ticket **ticket,
                                   ferry_error *err);

#endif
