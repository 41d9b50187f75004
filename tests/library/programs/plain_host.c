/* A host without Python, whose small threads race to make the first call, and which then forks. */
#include "layer.h"

#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wchar.h>

static cudnnHandle_t handle;

static void *work(void *number) {
    for (int round = 0; round < 300; round++)
        assert(!pool_rows(handle, 4 + 2 * (((long)number + round) % 2)));
    return NULL;
}

static void on_signal(int number) {}

static int variables(void) {
    int count = 0;
    while (environ[count]) count++;
    return count;
}

int main(void) {
    struct sigaction before[32] = {0}, after;
    pthread_t threads[6];
    pthread_attr_t small;
    int status, count = variables();
    signal(SIGTERM, on_signal);
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);
    assert(!cudnnCreate(&handle));
    assert(!dlsym(RTLD_DEFAULT, "Py_IsInitialized"));

    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    for (long at = 0; at < 6; at++) assert(!pthread_create(&threads[at], &small, work, (void *)at));
    for (int at = 0; at < 6; at++) pthread_join(threads[at], NULL);

    for (int number = 1; number < 32; number++)
        assert(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
    assert(!strcmp(setlocale(LC_CTYPE, NULL), "C") && variables() == count);

    wchar_t *(*decode_path)(const char *, size_t *) = dlsym(RTLD_DEFAULT, "Py_DecodeLocale");
    assert(decode_path("\xc3\xa9", NULL)[0] == 0xe9);

    if (!fork()) _exit(pool_rows(handle, 4) || pool_rows(handle, 8));
    assert(wait(&status) > 0 && status == 0);
    puts("undisturbed");
}
