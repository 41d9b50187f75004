/* The lifetime of handles and descriptors.
 *
 * What a caller holds is a slot's number and a count of its uses. Slots are never freed, so a
 * destroyed or invented value is refused without touching memory that is not ours. */
#include "library.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 1 << 10, BLOCKS = 1 << 14, SLOTS = BLOCK * BLOCKS };

/* No address has this bit, so a garbage collector such as Go's leaves a value alone. */
#define FIRST_VALUE ((uintptr_t)1 << 62)

static const char *const KINDS[] = {
    [HANDLE] = "handle",
    [TENSOR] = "tensor descriptor",
    [FILTER] = "filter descriptor",
    [POOLING] = "pooling descriptor",
    [ACTIVATION] = "activation descriptor",
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Object *_Atomic blocks[BLOCKS];
static uintptr_t used, first_free;

static Object *slot_of(uintptr_t value) {
    Object *block = blocks[value % SLOTS / BLOCK];
    return block ? &block[value % BLOCK] : NULL;
}

static Object *take_slot(void) {
    uintptr_t value = first_free ? first_free : FIRST_VALUE + used;
    if (!first_free && used == SLOTS) return NULL;
    if (!slot_of(value)) blocks[used / BLOCK] = calloc(BLOCK, sizeof(Object));
    Object *object = slot_of(value);
    if (!object) return NULL;
    used += !first_free;
    first_free = object->next_free;
    memset(object, 0, sizeof *object);
    object->value = value + SLOTS;
    return object;
}

cudnnStatus_t create(Kind kind, void *destination, Object **object) {
    if (!destination) return fail(BAD_PARAM, "the new %s's address is null", KINDS[kind]);
    pthread_mutex_lock(&lock);
    *object = take_slot();
    pthread_mutex_unlock(&lock);
    if (!*object)
        return fail(CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED, "no room for a %s",
                    KINDS[kind]);
    (*object)->kind = kind;
    memcpy(destination, &(*object)->value, sizeof(uintptr_t));
    return OK;
}

cudnnStatus_t find(Kind kind, const void *value, const char *name, Object **object) {
    *object = slot_of((uintptr_t)value);
    if (*object && (*object)->value == (uintptr_t)value && (*object)->kind == kind) return OK;
    cudnnStatus_t status = kind == HANDLE ? CUDNN_STATUS_NOT_INITIALIZED : BAD_PARAM;
    if (!value) return fail(status, "%s is null, but must be a %s", name, KINDS[kind]);
    return fail(status, "%s is %p, but no %s has that value: was it destroyed?", name, value,
                KINDS[kind]);
}

cudnnStatus_t find_set(Kind kind, const void *value, const char *name, Object **object) {
    TRY(find(kind, value, name, object));
    return (*object)->is_set ? OK : fail(BAD_PARAM, "%s has not been set", name);
}

cudnnStatus_t destroy(Kind kind, const void *value, const char *name) {
    if (!value) return OK;
    Object *object;
    pthread_mutex_lock(&lock);
    cudnnStatus_t status = find(kind, value, name, &object);
    if (status == OK) {
        object->kind = FREE;
        object->next_free = first_free;
        first_free = object->value;
    }
    pthread_mutex_unlock(&lock);
    return status;
}
