#pragma once
#include <stddef.h>

// Publishes a copy of an encoded ProcessContext. Gives 0, or -1 with errno set. One caller at a time.
__attribute__((visibility("hidden"))) int publish_process_context(const char *payload, size_t size);
