// Lends Java the record of the thread's context.
#include <jni.h>

enum { RECORD_BYTES = 28 };

__attribute__((visibility("default"))) _Thread_local void *volatile otel_thread_ctx_v1;
static _Thread_local _Alignas(8) unsigned char record[RECORD_BYTES];

JNIEXPORT jobject JNICALL Java_profcol_ThreadRecord_ofThisThread(JNIEnv *java, jclass owner) {
    (void)owner;
    otel_thread_ctx_v1 = record;
    return (*java)->NewDirectByteBuffer(java, record, RECORD_BYTES);
}
