/* A host that embeds a Python of its own, which has no poolkit, and pools before, in and after it.
 */
#include "layer.h"

void Py_InitializeEx(int);
int Py_IsInitialized(void), PyRun_SimpleString(const char *), Py_FinalizeEx(void);

int main(void) {
    cudnnHandle_t handle;
    assert(!cudnnCreate(&handle));
    assert(pool_rows(handle, 4) && !Py_IsInitialized());
    print_last_error();

    Py_InitializeEx(1);
    assert(!PyRun_SimpleString("import sys; before = [*sys.path], {*globals(), 'before'}"));
    assert(!pool_rows(handle, 4)); /* with the GIL held */
    assert(!PyRun_SimpleString("assert before == (sys.path, {*globals()})"));

    assert(!Py_FinalizeEx());
    assert(pool_rows(handle, 4));
    print_last_error();
}
