// From the exact layout in which a row begins, its opening, to the quantised one that it keeps.
#include "merge.h"

namespace tkv {
namespace {

constexpr int64_t STRETCH = 512;
constexpr double SPREAD_FLOOR = 0.02;  // of the mean variance, for a dimension that happens not to vary in the opening

template <class Value>
void copy_field(const Value* from, int64_t count, Value* to) {
    if (from != nullptr && to != nullptr) std::copy_n(from, count, to);
}

// Stores each dimension's centre and spread. The pinned tokens are left out, since they are unlike any other.
void measure_ranges(const Head& from, const Head& to, Part part, int64_t position) {
    Scratch scratch;
    const int64_t width = from.width, used = from.bank_used(position);
    const int64_t first = std::max<int64_t>(1, from.pins), end = std::min(position, from.pins + from.recent());
    const auto samples = static_cast<double>(used + end - first);
    float* row = scratch.take(from.pitch);
    double *means = scratch.filled<double>(width), *variances = scratch.filled<double>(width);
    for (int64_t each = 0; each < used + end - first; ++each) {
        each < used ? from.banked[part].read(each, 1, row) : from.exact[part].read(first + each - used, 1, row);
        for (int64_t at = 0; at < width; ++at) {
            means[at] += row[at];
            variances[at] += double{row[at]} * row[at];
        }
    }
    double overall = 0, largest = 0;
    for (int64_t at = 0; at < width; ++at) {
        means[at] /= samples;
        variances[at] = greater(0.0, variances[at] / samples - means[at] * means[at]);
        overall += variances[at] / static_cast<double>(width);
        largest = std::max(largest, variances[at]);
    }
    const double floor = SPREAD_FLOOR * overall + LEAST_SCALE;
    for (int64_t at = 0; at < width; ++at) row[at] = static_cast<float>(means[at]);
    to.stored_ranges.write(int64_t{2} * part, row);
    for (int64_t at = 0; at < width; ++at)
        row[at] = static_cast<float>(std::sqrt((variances[at] + floor) / (largest + floor)));
    to.stored_ranges.write(int64_t{2} * part + 1, row);
}

// Each stretch of the text shrinks to its share by itself, or the work would grow as the square of the budget.
void fill_bank(const Head& from, const Head& to, int64_t used) {
    const int64_t kept = std::min(used, to.bank), stretches = std::min(kept, blocks_for(used, STRETCH));
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
        Scratch scratch;
        const int64_t first = used * stretch / stretches, count = used * (stretch + 1) / stretches - first;
        const int64_t target = kept * stretch / stretches;
        Slots slots(scratch, to, count, count);
        for (int64_t slot = 0; slot < count; ++slot) slots.hold(slot, from.banked, first + slot);
        for (int stat = 0; stat < STATS; ++stat) {
            if (from.stats[stat] != nullptr) std::copy_n(from.stats[stat] + first, count, slots.stats[stat]);
        }
        slots.shrink(kept * (stretch + 1) / stretches - target);
        slots.store(target);
    }
}

void repack(const tkv_layer& from_layer, uint8_t* from_arena, const tkv_layer& to_layer, const tkv_head& record,
            uint8_t* to_arena, int64_t position) {
    Scratch scratch;
    const auto is_same = [&](const tkv_head& other) { return other.index == record.index; };
    const Head from(scratch, from_layer, *std::find_if(from_layer.heads.begin(), from_layer.heads.end(), is_same),
                    from_arena);
    const Head unmeasured(scratch, to_layer, record, to_arena);
    for (const Part part : {KEYS, VALUES}) {
        const int64_t slots = from.pins + std::min(from.recent(), unmeasured.recent());
        copy_field(from.exact[part].data, slots * from.exact_bytes, unmeasured.exact[part].data);
        if (unmeasured.stored_ranges.data != nullptr) measure_ranges(from, unmeasured, part, position);
    }
    const Head to(scratch, to_layer, record, to_arena);  // with the ranges as they were stored
    copy_field(from.ring_received, from.recent(), to.ring_received);
    copy_field(from.probe_rows, from.probe_count * from.width, to.probe_rows);
    copy_field(from.register_numbers, from.width + NOVELTY_REGISTERS, to.register_numbers);
    copy_field(from.event_counts, REFUSALS + 1, to.event_counts);
    fill_bank(from, to, from.bank_used(position));
}

}  // namespace
}  // namespace tkv

bool tkv_repack(const tkv_layer* from, uint8_t* from_arena, const tkv_layer* to, uint8_t* to_arena, int64_t position,
                int64_t threads, tkv_pool pool) {
    const auto job = [&](int64_t head) { tkv::repack(*from, from_arena, *to, to->heads[head], to_arena, position); };
    return tkv::Team::run(std::ssize(to->heads), job, threads, pool);
}
