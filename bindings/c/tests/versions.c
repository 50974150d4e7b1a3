// Exact versions, publications and keys.
#include "pair.h"

static const bt_key KEY = {.number = 2};

static void publish_text(uint64_t version, uint32_t keep, const char *text) {
    OK(bt_publish(owner, &(bt_publication){.key = KEY, .version = version, .keep = keep,
                                           .data = text, .len = strlen(text)}));
}

static bt_status get_version(uint64_t version, bt_batch **batch) {
    return bt_get(reader, &(bt_request){.key = KEY, .options = BT_VERSION, .version = version},
                  batch);
}

static bool has_text(uint64_t version, const char *text) {
    bt_batch *batch;
    OK(get_version(version, &batch));
    const bool has = bt_batch_meta(batch).version == version &&
                     bt_batch_len(batch) == strlen(text) &&
                     memcmp(bt_batch_data(batch), text, strlen(text)) == 0;
    bt_batch_free(batch);
    return has;
}

static void a_version_is_waited_for_then_kept_then_gone(void) {
    bt_future *future;
    bt_batch *batch;
    publish_text(1, 2, "one");
    OK(bt_fetch(reader, &(bt_request){.key = KEY, .options = BT_VERSION, .version = 2}, &future));
    CHECK(bt_future_wait(future, 0.02, NULL) == BT_PENDING);
    publish_text(2, 2, "two");
    publish_text(3, 2, "three");
    OK(bt_future_wait(future, BT_FOREVER, &batch));
    CHECK(memcmp(bt_batch_data(batch), "two", 3) == 0);
    bt_batch_free(batch), bt_future_free(future);

    CHECK(has_text(2, "two") && has_text(3, "three"));
    CHECK(get_version(1, &batch) == BT_CHANGED && bt_last_error_peer() == 0);
    publish_text(4, 0, "");
    CHECK(has_text(4, "") && get_version(3, &batch) == BT_CHANGED);
}

static void a_lower_version_replaces_those_from_it_up(void) {
    bt_batch *batch;
    publish_text(1, 9, "one");
    publish_text(5, 9, "five");
    publish_text(3, 9, "three");
    CHECK(has_text(1, "one") && has_text(3, "three"));
    bt_request five = {.key = KEY, .options = BT_VERSION | BT_DEADLINE, .version = 5};
    five.deadline = 0.02;
    CHECK(bt_get(reader, &five, &batch) == BT_TIMEOUT);
    publish_text(5, 9, "again");
    CHECK(has_text(5, "again"));
}

static void a_version_needs_its_option_and_excludes_min_version(void) {
    bt_batch *batch;
    FAILS(bt_get(reader, &(bt_request){.version = 1}, &batch), BT_INVALID_INPUT, "lack BT_VERSION");
    FAILS(bt_get(reader, &(bt_request){.options = BT_VERSION | BT_MIN_VERSION}, &batch),
          BT_INVALID_INPUT, "more than one");
    CHECK(bt_last_error_peer() == -1);
}

static void a_publication_takes_any_one_source(void) {
    static atomic_int released;
    static char one[] = "one", two[] = "two";
    bt_publication each[4] = {{.data = one, .len = 3, .release = count, .context = &released}};
    bt_batch *batch;
    OK(bt_buffer_concat(owner, (bt_segment[]){{one, 3}, {NULL, 0}, {two, 3}}, 3, &each[1].buffer));
    OK(bt_writer_new(owner, &each[2].writer));
    OK(bt_writer_write(each[2].writer, two, 3));
    OK(bt_get(reader, &(bt_request){.key = BIG_REQUEST.key, .options = BT_META_ONLY}, &batch));
    each[3].batch = batch;
    for (int index = 0; index < 4; index++) {
        each[index].key = KEY, each[index].version = index, each[index].keep = 4;
        OK(bt_publish(owner, &each[index]));
    }
    bt_batch_free(batch);
    CHECK(has_text(0, "one") && has_text(1, "onetwo") && has_text(2, "two") && has_text(3, ""));
    CHECK(released == 0);
    OK(bt_remove(owner, KEY, NULL));
    EVENTUALLY(released == 1);
}

static void a_refused_publication_still_takes_its_sources(void) {
    atomic_int released = 0;
    bt_publication all = {.data = "x", .len = 1, .release = count, .context = &released};
    OK(bt_buffer_new(owner, 1, &all.buffer));
    OK(bt_writer_new(owner, &all.writer));
    FAILS(bt_publish(owner, &all), BT_INVALID_INPUT, "exactly one");
    CHECK(released == 1);
    FAILS(bt_publish(owner, &(bt_publication){.key = KEY}), BT_INVALID_INPUT, "exactly one");
    FAILS(bt_publish(owner, &(bt_publication){.len = 1}), BT_INVALID_INPUT, "data is NULL");
}

static void keys_come_in_order_and_outlive_the_transport(void) {
    bt_key_list *list;
    CHECK(bt_keys(reader, &list) == BT_OK && bt_key_list_len(list) == 0);
    bt_key_list_free(list);
    OK(bt_publish_copy(owner, (bt_key){"b\0c", 3, 0}, 0, "", 0));
    OK(bt_publish_copy(owner, bt_key_name(""), 0, "", 0));
    publish_text(1, 2, "one");
    publish_text(2, 2, "two");
    OK(bt_keys(owner, &list));
    bt_close(owner);
    owner = NULL;
    const bt_key *keys = bt_key_list_data(list);
    CHECK(bt_key_list_len(list) == 4 && !keys[0].name && keys[0].number == 1);
    CHECK(keys[1].number == 2 && strcmp(keys[2].name, "") == 0);
    CHECK(keys[3].name_len == 3 && memcmp(keys[3].name, "b\0c", 4) == 0);
    bt_key_list_free(list);
}

int main(void) {
    RUN_PAIR(a_version_is_waited_for_then_kept_then_gone);
    RUN_PAIR(a_lower_version_replaces_those_from_it_up);
    RUN_PAIR(a_version_needs_its_option_and_excludes_min_version);
    RUN_PAIR(a_publication_takes_any_one_source);
    RUN_PAIR(a_refused_publication_still_takes_its_sources);
    RUN_PAIR(keys_come_in_order_and_outlive_the_transport);
    return 0;
}
