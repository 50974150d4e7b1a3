#include "schedule.h"

static bool precedes(const struct event *a, const struct event *b) {
    return a->due != b->due ? a->due < b->due : a->serial < b->serial;
}

void schedule_add(struct schedule *schedule, struct event event) {
    if (schedule->length == schedule->capacity) {
        schedule->capacity = 2 * schedule->capacity + 16;
        schedule->events = reallocarray(schedule->events, schedule->capacity, sizeof event);
        if (!schedule->events)
            die("out of memory");
    }
    event.serial = schedule->added++;
    struct event *events = schedule->events;
    size_t hole = schedule->length++;
    for (; hole && precedes(&event, &events[(hole - 1) / 2]); hole = (hole - 1) / 2)
        events[hole] = events[(hole - 1) / 2];
    events[hole] = event;
}

bool schedule_take(struct schedule *schedule, nanos time, struct event *event) {
    struct event *events = schedule->events;
    if (!schedule->length || events[0].due > time)
        return false;
    *event = events[0];
    struct event last = events[--schedule->length];
    size_t hole = 0;
    for (size_t child; (child = 2 * hole + 1) < schedule->length; hole = child) {
        if (child + 1 < schedule->length && precedes(&events[child + 1], &events[child]))
            child++;
        if (!precedes(&events[child], &last))
            break;
        events[hole] = events[child];
    }
    events[hole] = last;
    return true;
}

nanos schedule_first_after(const struct schedule *schedule, nanos time) {
    nanos first = 0;
    for (size_t i = 0; i < schedule->length; i++) {
        nanos due = schedule->events[i].due;
        if (due > time && (!first || due < first))
            first = due;
    }
    return first;
}

size_t schedule_count_due(const struct schedule *schedule, nanos time) {
    size_t due = 0;
    for (size_t i = 0; i < schedule->length; i++)
        due += schedule->events[i].due <= time;
    return due;
}
