// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Objects in HotSpot's heap.
#pragma once
#include <spans.h>
#include <stepper.h>

#define JAVA_HEAP(walk) (&LAYOUT(walk, java_spans_layout)->heap)
#define FORWARDED 3

// Reads the start of an object into `walk->object`, and gives its address or 0. Once Shenandoah has copied an
// object, the header of the old one has the new address, and only the copy is written to.
GLOBAL u64 java_read(u32 slot, u64 object, u64 bytes) {
    struct walk *walk = walk_of(slot);
    if (!walk || !object || !read_object(walk, object, bytes))
        return 0;
    u64 mark = *(u64 *)walk->object;
    if ((mark & FORWARDED) != FORWARDED)
        return object;
    return JAVA_HEAP(walk)->moves_concurrently && read_object(walk, mark - FORWARDED, bytes)
               ? mark - FORWARDED
               : 0;
}

// Of the object that has been read last.
INLINE u32 java_class(const struct walk *walk) {
    u64 bit = JAVA_HEAP(walk)->class_bit;
    return IN_OBJECT(u64, bit / 64 * 8) >> bit % 64;
}

INLINE u64 java_decode(const struct java_heap *heap, u64 reference) {
    if (heap->reference_bytes == 8)
        return reference;
    return (u32)reference ? heap->base + ((u64)(u32)reference << heap->shift) : 0;
}

// Reads an object up to a field, if it has the field's class.
INLINE bool java_open(u32 slot, struct walk *walk, u64 object, u32 class, u32 end) {
    return java_read(slot, object, end < 16 ? 16 : end) && (!class || java_class(walk) == class);
}

// Gives what a field refers to, or 0.
GLOBAL u64 java_follow(u32 slot, u64 object, u32 class, u32 offset) {
    struct walk *walk = walk_of(slot);
    if (!walk || !java_open(slot, walk, object, class, offset + JAVA_HEAP(walk)->reference_bytes))
        return 0;
    return java_decode(JAVA_HEAP(walk), IN_OBJECT(u64, offset));
}

#define FOLLOW(object, field) java_follow(slot, object, (field).klass, (field).offset)

// Gives an address that is the same for all references to an object.
GLOBAL u64 java_identity(u32 slot, u64 object) {
    struct walk *walk = walk_of(slot);
    return walk && JAVA_HEAP(walk)->moves_concurrently ? java_read(slot, object, 8) : object;
}

// Gives the identity of what the field at an address refers to.
GLOBAL u64 java_load(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    u64 reference = 0;
    if (!walk || read_user(&reference, JAVA_HEAP(walk)->reference_bytes == 8 ? 8 : 4, address))
        return 0;
    return java_identity(slot, java_decode(JAVA_HEAP(walk), reference));
}

INLINE u64 java_static(u32 slot, const struct java_static *field) {
    return java_load(slot, java_identity(slot, user_word(field->mirror)) + field->offset);
}

// Gives the address of an array's references, and leaves their number in `scratch[0]`.
GLOBAL u64 java_open_array(u32 slot, u64 array) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    array = java_read(slot, array, JAVA_HEAP(walk)->first_reference);
    walk->scratch[0] = array ? IN_OBJECT(u32, JAVA_HEAP(walk)->array_length) : 0;
    return array + JAVA_HEAP(walk)->first_reference;
}

// Adds a string of so many characters, as Latin-1 or as UTF-16. Gives false for any other object.
GLOBAL int java_add_string(u32 slot, u64 string, u64 characters) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct java_spans_layout *java = LAYOUT(walk, java_spans_layout);
    u64 array = java_read(slot, FOLLOW(string, java->text), java->heap.first_unit + characters);
    u32 class = java_class(walk);
    u64 bytes = (u64)IN_OBJECT(u32, java->heap.array_length) << (class == java->char_array);
    u64 *text = next_words(walk, 2 * TRACE_ID_DIGITS);
    OPAQUE(bytes);
    if (!array || !text || (class != java->byte_array && class != java->char_array) ||
        bytes > 2 * TRACE_ID_DIGITS || (bytes != characters && bytes != 2 * characters) ||
        read_user(text, bytes, array + java->heap.first_unit))
        return 0;
    add_bytes(walk, bytes);
    return 1;
}
