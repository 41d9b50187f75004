/* Why this thread's last call failed. */
#include "library.h"

#include <stdarg.h>
#include <stdio.h>

char *reason(void) {
    static _Thread_local char text[REASON_BYTES];
    return text;
}

cudnnStatus_t fail(cudnnStatus_t status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason(), REASON_BYTES, format, arguments);
    va_end(arguments);
    return status;
}
