// Pending work, and the log of a program that has asked for none.
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

static const bt_request TOO_NEW = {.key = {.number = 1}, .options = BT_VERSION, .version = 6};

static bool lists(const bt_transport *transport, int kind, uint32_t peer, const char *words) {
    bt_pending_list *list;
    OK(bt_transport_pending(transport, &list));
    const bt_pending *it = bt_pending_list_at(list, 0);
    const bool does = it && strstr(it->state, words);
    if (does) {
        CHECK(it->kind == kind && it->peer == peer && !it->key.name && it->key.number == 1);
        CHECK(it->has_version && it->version == 6 && it->age > 0 && it->bytes == 0);
        CHECK(strstr(it->text, it->state) && !bt_pending_list_at(list, 1));
    }
    bt_pending_list_free(list);
    return does;
}

static void both_ends_list_a_wait(void) {
    bt_future *future;
    OK(bt_fetch(reader, &TOO_NEW, &future));
    EVENTUALLY(lists(reader, BT_PENDING_FETCH, 0, "has only version 5"));
    CHECK(lists(owner, BT_PENDING_REQUEST, 1, "has only version 5"));
    bt_future_free(future);
    CHECK(!lists(reader, 0, 0, "") && !bt_pending_list_at(NULL, 0));
}

// Says whether a new process that waits too long writes `words` to stderr.
static bool writes(const char *level, const char *words) {
    int ends[2], status;
    CHECK(pipe(ends) == 0);
    const pid_t child = fork();
    if (child == 0) {
        bt_future *future;
        dup2(ends[1], 2);
        setenv("BATCH_TRANSPORT_LOG", level, 1);
        setenv("BATCH_TRANSPORT_REPORT_AFTER", "10ms", 1);
        open_pair();
        OK(bt_fetch(reader, &TOO_NEW, &future));
        bt_future_wait(future, 0.7, NULL);
        close_pair();
        _exit(0);
    }
    close(ends[1]);
    char text[1 << 14] = "";
    FILE *errors = fdopen(ends[0], "r");
    CHECK(fread(text, 1, sizeof text - 1, errors) < sizeof text - 1 && fclose(errors) == 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    return strstr(text, words);
}

static void warnings_reach_stderr_and_the_variable_sets_the_level(void) {
    CHECK(writes("", "batch-transport: WARN: rank 1 still waits: fetch of key 1, version 6,"));
    CHECK(!writes("", "is open") && writes(" Info", "is open") && !writes("off", "waits"));
}

int main(void) {
    // First, since the log starts at the first opening.
    RUN(warnings_reach_stderr_and_the_variable_sets_the_level);
    RUN_PAIR(both_ends_list_a_wait);
}
