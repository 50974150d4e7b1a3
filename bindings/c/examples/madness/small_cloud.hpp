// As much of a Cloud as BatchTransport needs, for a MADNESS that has none. Include it first, in one
// source file.
#ifndef SMALL_CLOUD_HPP
#define SMALL_CLOUD_HPP

// An older MADNESS defines the statics of a WorldObject only with this.
#define WORLD_INSTANTIATE_STATIC_TEMPLATES
#include <batch_transport/madness.hpp>

struct SmallCloud {
    explicit SmallCloud(madness::World &world) : batches(world, this) {}

    // Every rank fills this alike.
    std::map<long, ProcessID> owners;
    madness::BatchTransport batches;

    ProcessID batch_owner(long record) const { return owners.at(record); }

    template <class Value>
    void store(long record, const Value &value) {
        madness::batch_bytesT bytes;
        madness::archive::VectorOutputArchive archive(bytes);
        archive &value;
        batches.store(record, bytes);
    }

    // A failed fetch throws here, in the caller's task.
    template <class Value>
    static Value load(const madness::BatchView &view) {
        if (!view.found())
            MADNESS_EXCEPTION("the owner has no such record", 0);
        madness::archive::BatchInputArchive archive(view);
        Value value;
        archive &value;
        return value;
    }
};

#endif
