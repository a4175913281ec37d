// Lends JavaScript the record of the thread's context.
#include <node_api.h>

enum { RECORD_BYTES = 28 };

__attribute__((visibility("default"))) _Thread_local void *volatile otel_thread_ctx_v1;
static _Thread_local _Alignas(8) unsigned char record[RECORD_BYTES];

NAPI_MODULE_INIT() {
    napi_value buffer = NULL;
    (void)exports;
    otel_thread_ctx_v1 = record;
    napi_create_external_arraybuffer(env, record, RECORD_BYTES, NULL, NULL, &buffer);
    return buffer;
}
