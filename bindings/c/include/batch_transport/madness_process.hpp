// The transport that all the Clouds of a process share. Include madness.hpp instead of this.
#ifndef BATCH_TRANSPORT_MADNESS_PROCESS_HPP
#define BATCH_TRANSPORT_MADNESS_PROCESS_HPP

#include <algorithm>
#include <cstring>
#include <madness/world/MADworld.h>
#include <mutex>
#include <numeric>

#include "../batch_transport.hpp"

namespace batch_transport::detail {

// How the ranks of one world are reached.
struct Reach {
    std::shared_ptr<Transport> transport;
    // The transport's number for each of the world's ranks.
    std::vector<std::uint32_t> ranks;
};

// There is one transport, unless a world has ranks that the first one lacked, or wants shorter reads.
// Each is opened by all its ranks together, so they all choose the same one for a world.
class ProcessTransports {
public:
    static ProcessTransports &instance() {
        // Never destroyed, since a process that exits without MPI_Finalize must not wait for others.
        static ProcessTransports &only = *new ProcessTransports;
        return only;
    }

    std::shared_ptr<const Reach> reach(madness::World &world, std::size_t chunk, Settings settings) {
        chunk = std::min(chunk, USUAL_CHUNK);
        if (auto known = find(world, chunk)) {
            if (!settings.empty())
                MADNESS_EXCEPTION("the transport is already open: give its settings before the "
                                  "first Cloud is made", 0);
            return known;
        }
        {
            // A further transport has the settings of the last, unless it is given others.
            const std::lock_guard lock(mutex_);
            settings.insert(settings.begin(), settings_.begin(), settings_.end());
        }
        const Settings given = settings;
        if (chunk < USUAL_CHUNK)
            settings.push_back("chunk=" + std::to_string(chunk));
        auto transport = std::make_shared<Transport>(call<bt_transport *>(
            bt_open_all_gather, c_settings(settings).data(), std::uint32_t(world.rank()),
            std::uint32_t(world.size()), all_gather, &world));
        {
            const std::lock_guard lock(mutex_);
            settings_ = given;
            if (opened_.empty())
                shut_down_with_mpi();
            opened_.push_back({std::move(transport), world.mpi.comm().Get_group(), chunk});
        }
        return find(world, chunk);
    }

private:
    static constexpr std::size_t USUAL_CHUNK = 1 << 20;

    struct Opened {
        std::shared_ptr<Transport> transport;
        SafeMPI::Group group;
        std::size_t chunk;
    };

    std::shared_ptr<const Reach> find(madness::World &world, std::size_t chunk) {
        const std::lock_guard lock(mutex_);
        if (last_ && last_wanted_ == std::pair(world.id(), chunk))
            return last_;
        std::vector<int> ours(std::size_t(world.size())), theirs(ours.size());
        std::iota(ours.begin(), ours.end(), 0);
        for (const Opened &it : opened_) {
            world.mpi.comm().Get_group().Translate_ranks(world.size(), ours.data(), it.group,
                                                         theirs.data());
            if (it.chunk == chunk && !std::count(theirs.begin(), theirs.end(), MPI_UNDEFINED)) {
                last_wanted_ = {world.id(), chunk};
                return last_ = std::make_shared<Reach>(
                           Reach{it.transport, {theirs.begin(), theirs.end()}});
            }
        }
        return nullptr;
    }

    // MADNESS's own collectives run tasks while they wait, and are safe at any level of MPI threads.
    static int all_gather(void *context, const void *mine, void *all, std::size_t len) noexcept {
        madness::World &world = *static_cast<madness::World *>(context);
        unsigned char *bytes = static_cast<unsigned char *>(all);
        std::memset(bytes, 0, len * std::size_t(world.size()));
        std::memcpy(bytes + len * std::size_t(world.rank()), mine, len);
        world.gop.sum(bytes, len * std::size_t(world.size()));
        return 0;
    }

    // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
    static void shut_down_with_mpi() {
        const auto shut_down = [](MPI_Comm, int, void *, void *) {
            ProcessTransports &all = instance();
            for (const Opened &it : std::exchange(all.opened_, {}))
                bt_shutdown(it.transport->c_handle());
            all.last_.reset();
            return int(MPI_SUCCESS);
        };
        using namespace SafeMPI;
        SAFE_MPI_GLOBAL_MUTEX;
        int key = MPI_KEYVAL_INVALID;
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, shut_down, &key, nullptr);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
        MPI_Comm_free_keyval(&key);
    }

    std::mutex mutex_;
    std::vector<Opened> opened_;
    Settings settings_;
    // A program makes its Clouds in one world, again and again.
    std::pair<unsigned long, std::size_t> last_wanted_;
    std::shared_ptr<const Reach> last_;
};

inline std::shared_ptr<const Reach> reach(madness::World &world, std::size_t chunk,
                                          const Settings &settings) {
    return ProcessTransports::instance().reach(world, chunk, settings);
}

} // namespace batch_transport::detail

#endif
