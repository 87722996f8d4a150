// K-Means Memory and Tiered Memory, token by token as their papers give them.
#include <limits>

#include "head.h"

namespace tkv {
namespace {

constexpr float DISTANCE_RATE = 0.05F;  // how much each token counts in the gate's running mean

// A record of each change to the bank, from which training rebuilds a chunk as one parallel attention. Python's
// Journal describes its numbers: these first ones, then the item that each slot holds, then the versions.
enum JournalEntry { START, FIRST_VERSION, VERSIONS, HOLDERS };
constexpr int64_t VERSION_FIELDS = 6;

class Clusters {
public:
    Clusters(Scratch& scratch, const Head& head, int64_t position)
        : head(head),
          position(position),
          pitch(head.pitch),
          used(head.bank_used(position)),
          leaked(head.leak_rate * static_cast<double>(position % EPOCH)),
          bias(head.stats[BIAS]),
          age(head.stats[AGE]),
          keys(scratch.take(used * pitch)),
          pair(scratch.take(3 * pitch)),
          journal(reinterpret_cast<double*>(head.journal)) {}  // NOLINT(performance-no-int-to-ptr)

    void step() const {
        for (int64_t slot = 0; slot < used; ++slot) {
            if (position % EPOCH == 0) bias[slot] -= static_cast<float>(head.leak_rate * EPOCH);
            if (head.is_occupied(slot) && bias[slot] < static_cast<float>(head.log_floor + leaked)) free(slot, DEATHS);
        }
        if (used == 0) return;
        insert();
        if (head.nerode != 0 && position % head.nerode == 0) merge_alike();
    }

private:
    float squared_distance(const float* left, const float* right) const {
        Floats sums{};
        for (int64_t at = 0; at < pitch; at += LANES) {
            const Floats gap = load(left + at) - load(right + at);
            sums += gap * gap;
        }
        return total(sums);
    }

    void read_pair(const std::array<Vectors, 2>& source, int64_t index) const {
        for (const Part part : {KEYS, VALUES}) source[part].read(index, 1, pair + part * pitch);
    }

    // The demoted token takes a free slot, or else merges into the nearest.
    void insert() const {
        const int64_t token = position - head.ring - 1;
        read_pair(head.exact, head.exact_slot(token));
        head.banked[KEYS].read(0, used, keys);
        int64_t nearest = -1, vacancy = -1;
        float least = std::numeric_limits<float>::infinity();
        for (int64_t slot = 0; slot < used; ++slot) {
            if (!head.is_occupied(slot)) {
                if (vacancy < 0) vacancy = slot;
            } else if (const float gap = squared_distance(keys + slot * pitch, pair); gap < least || nearest < 0) {
                nearest = slot;
                least = gap;
            }
        }
        float& mean = head.register_numbers[0];
        const float distance = std::sqrt(least);
        const bool is_born = vacancy >= 0 && (nearest < 0 || head.gate == 0 || distance > head.gate * mean);
        ++head.event_counts[is_born ? BIRTHS : MERGES];
        if (vacancy >= 0 && !is_born) ++head.event_counts[REFUSALS];
        if (nearest >= 0) mean = mean > 0 ? mean + DISTANCE_RATE * (distance - mean) : distance;

        const int64_t slot = is_born ? vacancy : nearest;
        const float share = blend(slot, leaked, static_cast<float>(head.ring + 1));
        if (journal == nullptr) return;
        const auto start = static_cast<int64_t>(journal[START]);
        const int64_t item = token < start ? head.exact_slot(token) : head.pins + head.recent() + token - start;
        note(slot, static_cast<double>(head.bank + item), share);
    }

    // Merges the key and the value in `pair` into `slot` by mass. Returns their share.
    float blend(int64_t slot, double log_mass, float their_age) const {
        const double top = std::max<double>(bias[slot], log_mass);
        const double kept = std::exp(bias[slot] - top), added = std::exp(log_mass - top);
        const auto old = static_cast<float>(kept / (kept + added)), fresh = static_cast<float>(added / (kept + added));
        float* row = pair + 2 * pitch;
        for (const Part part : {KEYS, VALUES}) {
            head.banked[part].read(slot, 1, row);
            for (int64_t at = 0; at < pitch; ++at) row[at] = old * row[at] + fresh * pair[part * pitch + at];
            head.banked[part].write(slot, row);
        }
        age[slot] = old * age[slot] + fresh * their_age;
        bias[slot] = static_cast<float>(top + std::log(kept + added));
        return fresh;
    }

    // For each slot, the first whose logits at every probe and whose value agree with its own.
    int64_t* first_alike(Scratch& scratch) const {
        head.banked[KEYS].read(0, used, keys);
        for (int64_t slot = 0; slot < used && head.reindex != 0; ++slot) {
            const int32_t distance = head.distance_of(age[slot], 0);
            head.rotation.back(keys + slot * pitch, 1, pitch, &distance);
        }
        const int64_t lanes = round_up(head.probe_count, LANES);
        float *probes = scratch.filled(pitch * lanes), *logits = scratch.take(used * lanes);
        for (int64_t at = 0; at < head.probe_count * head.width; ++at) {
            probes[at % head.width * lanes + at / head.width] = head.probe_rows[at];
        }
        Product<float>{keys, pitch, 1, probes, used, pitch, lanes}.each(
            [=](int64_t slot, int64_t lane, Floats logit) { store(logits + slot * lanes + lane, logit); });
        float* values = scratch.take(used * pitch);
        head.banked[VALUES].read(0, used, values);

        const double value_limit = head.tv * head.tv * static_cast<double>(head.width);
        const auto agree = [&](int64_t slot, int64_t other) {
            const auto is_close = [&](float one, float another) { return std::abs(one - another) <= head.tau; };
            return head.is_occupied(slot) && head.is_occupied(other) &&
                   squared_distance(values + slot * pitch, values + other * pitch) <= value_limit &&
                   std::equal(logits + slot * lanes, logits + (slot + 1) * lanes, logits + other * lanes, is_close);
        };
        auto* firsts = scratch.filled<int64_t>(used);
        for (int64_t slot = 0; slot < used; ++slot) {
            while (firsts[slot] < slot && !agree(slot, firsts[slot])) ++firsts[slot];
        }
        return firsts;
    }

    // The Nerode merge. A slot joins the first that it agrees with, unless that one is itself joining another.
    void merge_alike() const {
        Scratch scratch;
        const int64_t* firsts = first_alike(scratch);
        for (int64_t target = 0; target < used; ++target) {
            float heaviest = bias[target];
            for (int64_t slot = target + 1; slot < used && firsts[target] == target; ++slot) {
                if (firsts[slot] != target) continue;
                read_pair(head.banked, slot);
                heaviest = std::max(heaviest, bias[slot]);
                note_slot(target, slot, blend(target, bias[slot], age[slot]));
                free(slot, NERODE_MERGES);
            }
            if (head.sums_mass == 0 && bias[target] > heaviest) {
                bias[target] = heaviest;
                note_slot(target, target, 0);
            }
        }
    }

    void free(int64_t slot, Event cause) const {
        head.free(slot);
        ++head.event_counts[cause];
        note_slot(slot, slot, 0);
    }

    // The slot `other` went into `slot`. With no share, only the statistics of `slot` changed.
    void note_slot(int64_t slot, int64_t other, float share) const {
        if (journal != nullptr) note(slot, journal[HOLDERS + other], share);
    }

    void note(int64_t slot, double item, float share) const {
        const std::array<double, VERSION_FIELDS> version{
            static_cast<double>(position), journal[HOLDERS + slot], item, share, bias[slot], age[slot]};
        const auto before = static_cast<int64_t>(journal[VERSIONS]);
        std::copy(version.begin(), version.end(), journal + HOLDERS + head.bank + before * VERSION_FIELDS);
        journal[HOLDERS + slot] = journal[FIRST_VERSION] + journal[VERSIONS]++;
    }

    const Head& head;
    int64_t position, pitch, used;
    double leaked;  // the log mass that every slot has lost since the epoch began
    float *bias, *age;
    float* keys;  // rows for the bank's keys
    float* pair;  // rows for a key, a value, and one more
    double* journal;
};

}  // namespace

void cluster(Head& head, int64_t position, const float* queries) {
    for (int64_t query = 0; query < head.group && head.nerode != 0; ++query) {
        const int64_t probe = ((position - 1) * head.group + query) % head.probe_count;
        std::copy_n(queries + query * head.pitch, head.width, head.probe_rows + probe * head.width);
    }
    Scratch scratch;
    Clusters(scratch, head, position).step();
}

}  // namespace tkv
