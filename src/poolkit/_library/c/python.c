/* Starts Python, or joins the host's, to plan a call that the look-up does not have.
 *
 * Nothing here needs Python's headers or links to it, so one library serves a host with or
 * without a Python, and costs nothing until its first call. */
#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "settings.h"

#define MISSING CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING

enum { FILE_INPUT = 257, STACK_BYTES = 16 << 20 };

typedef struct {
    int failed;
    const char *function, *message;
    int exit_code;
} PyStatus;

/* Several times the size of any version's PyConfig, which only Python's own functions touch. It
 * serves as a PyPreConfig too, whose eighth integer has been `utf8_mode` since Python 3.8. */
typedef union {
    int64_t words[512];
    struct {
        int others[7], utf8_mode;
    };
} Config;

#define EACH_FUNCTION(X)                                                      \
    X(int, Py_IsInitialized, (void))                                          \
    X(void, PyPreConfig_InitIsolatedConfig, (Config *))                       \
    X(PyStatus, Py_PreInitialize, (Config *))                                 \
    X(void, PyConfig_InitIsolatedConfig, (Config *))                          \
    X(PyStatus, PyConfig_SetBytesArgv, (Config *, intptr_t, char **))         \
    X(PyStatus, Py_InitializeFromConfig, (Config *))                          \
    X(void, PyConfig_Clear, (Config *))                                       \
    X(void *, PyImport_ImportModule, (const char *))                          \
    X(void *, PyEval_SaveThread, (void))                                      \
    X(int, PyGILState_Ensure, (void))                                         \
    X(void, PyGILState_Release, (int))                                        \
    X(int, Py_AtExit, (void (*)(void)))                                       \
    X(void *, PyDict_New, (void))                                             \
    X(void *, PyDict_GetItemString, (void *, const char *))                   \
    X(void *, PyRun_StringFlags, (const char *, int, void *, void *, void *)) \
    X(void *, PyObject_CallFunction, (void *, const char *, ...))             \
    X(void *, PyObject_Repr, (void *))                                        \
    X(const char *, PyUnicode_AsUTF8, (void *))                               \
    X(int, PyErr_ExceptionMatches, (void *))                                  \
    X(void, PyErr_Fetch, (void **, void **, void **))                         \
    X(void, PyErr_Clear, (void))                                              \
    X(void, PyErr_SetInterrupt, (void))                                       \
    X(void, Py_DecRef, (void *))

static struct {
#define DECLARE(result, name, parameters) result(*name) parameters;
    EACH_FUNCTION(DECLARE)
    void **PyExc_KeyboardInterrupt;
} py;

static pthread_once_t opened = PTHREAD_ONCE_INIT;
static bool is_ours;
static Natives connected;
static void *_Atomic planner;

/* Why Python can never be used in this process, if so. */
static const char *_Atomic lasting_failure;

const Natives *natives(void) { return planner && !lasting_failure ? &connected : NULL; }

static void give_up(const char *what, const char *why) {
    char *text;
    lasting_failure = asprintf(&text, "%s: %s", what, why) < 0 ? what : text;
}

static void on_exit_of_python(void) { lasting_failure = "the program's own Python has ended"; }

/* Our Python runs on threads of ours. Their stacks are large enough for the compiler, and neither
 * they nor the threads that NumPy starts take the host's signals. */
static bool on_our_thread(void *(*work)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t attributes;
    sigset_t all, before;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&thread, &attributes, work, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (started) pthread_join(thread, NULL);
    return started;
}

/* An isolated Python leaves the locale, the standard streams and the environment alone. It finds
 * its home from the program that it is told it is. */
static void *start_python(void *unused) {
    Config config;
    char *program = PYTHON_PROGRAM;
    struct sigaction on_interrupt;
    sigaction(SIGINT, NULL, &on_interrupt);
    py.PyPreConfig_InitIsolatedConfig(&config);
    config.utf8_mode = 1; /* or the default locale would make file names ASCII */
    PyStatus status = py.Py_PreInitialize(&config);
    py.PyConfig_InitIsolatedConfig(&config);
    if (!status.failed) status = py.PyConfig_SetBytesArgv(&config, 1, &program);
    if (!status.failed) status = py.Py_InitializeFromConfig(&config);
    py.PyConfig_Clear(&config);
    if (status.failed) {
        give_up(PYTHON_PROGRAM " did not start", status.message ? status.message : "it exited");
        return unused;
    }
    /* Even so, the first import of `signal` takes SIGINT if nobody has. Get that over, and undo it.
     */
    py.Py_DecRef(py.PyImport_ImportModule("signal"));
    py.PyErr_Clear();
    if (on_interrupt.sa_handler == SIG_DFL) sigaction(SIGINT, &on_interrupt, NULL);
    py.PyEval_SaveThread();
    return unused;
}

static void open_python(void) {
    void *library = RTLD_DEFAULT;
    if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized")) {
        is_ours = !dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
        /* NumPy's modules look for Python's functions in the global scope. */
        library = dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_GLOBAL);
        if (!library) return give_up("Python could not be loaded", dlerror());
    }
#define RESOLVE(result, name, parameters) \
    if (!(py.name = dlsym(library, #name))) return give_up("Python lacks a function", #name);
    EACH_FUNCTION(RESOLVE)
    RESOLVE(, PyExc_KeyboardInterrupt, )
    if (is_ours && !on_our_thread(start_python, NULL))
        give_up("Python did not start", "there is no thread for it");
}

/* Turns the pending exception into the call's status. Ctrl-C is left for the host to see. */
static void take_exception(Call *call) {
    void *type, *value, *traceback;
    bool interrupted = py.PyErr_ExceptionMatches(*py.PyExc_KeyboardInterrupt);
    py.PyErr_Fetch(&type, &value, &traceback);
    void *text = py.PyObject_Repr(value ? value : type);
    const char *characters = text ? py.PyUnicode_AsUTF8(text) : NULL;
    snprintf(call->reason, REASON_BYTES, "%s", characters ? characters : "an exception in Python");
    py.PyErr_Clear();
    py.Py_DecRef(text), py.Py_DecRef(type), py.Py_DecRef(value), py.Py_DecRef(traceback);
    call->status = CUDNN_STATUS_INTERNAL_ERROR;
    if (interrupted)
        py.PyErr_SetInterrupt();
    else if (!planner)
        give_up("poolkit could not be imported", call->reason);
}

/* Two threads may both do this, to the same end. A lock could deadlock with the host's GIL. */
static void connect_planner(void) {
    void *scope = py.PyDict_New();
    void *ran = scope ? py.PyRun_StringFlags(BOOTSTRAP, FILE_INPUT, scope, scope, NULL) : NULL;
    void *found = NULL;
    if (ran) {
        void *connect = py.PyDict_GetItemString(scope, "connect");
        found = py.PyObject_CallFunction(connect, "Lyi", (long long)&connected, SETTINGS, is_ours);
    }
    if (found && !atomic_exchange(&planner, found)) py.Py_AtExit(on_exit_of_python);
    py.Py_DecRef(ran), py.Py_DecRef(scope);
}

static void *plan(void *call) {
    int state = py.PyGILState_Ensure();
    if (!planner) connect_planner();
    void *done = planner ? py.PyObject_CallFunction(planner, "L", (long long)call) : NULL;
    if (!done) take_exception(call);
    py.Py_DecRef(done);
    py.PyGILState_Release(state);
    return NULL;
}

cudnnStatus_t ask_python(Call *call) {
    pthread_once(&opened, open_python);
    if (lasting_failure) return fail(MISSING, "%s", lasting_failure);
    /* To start it here would take it from the host, whose own start would then do nothing. */
    if (!py.Py_IsInitialized())
        return fail(MISSING,
                    "the program has its own Python, which must be running to plan a call");
    call->status = OK;
    if (!is_ours)
        plan(call);
    else if (!on_our_thread(plan, call))
        return fail(CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED, "no thread to plan on");
    if (lasting_failure) return fail(MISSING, "%s", lasting_failure);
    return call->status == OK ? OK : fail(call->status, "%s", call->reason);
}
