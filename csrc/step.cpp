#include "step.h"

#include <new>

#include "attend.h"

namespace tkv {
namespace {

constexpr int64_t FEW_QUERIES = 12;  // that are quicker one by one than across the lanes

// A chunk's inputs to one head, as rows that are not rotated yet.
struct Inputs {
    int64_t tokens;
    float* queries;              // [tokens * group], scaled
    std::array<float*, 2> rows;  // by Part
    float softcap;
    const float* sink_logits;  // [group], or null
};

// Takes one head of one row through its tokens, a chunk at a time.
class Job {
public:
    Job(Scratch& scratch, const tkv_span& span, const tkv_head& record)
        : span(span),
          record(record),
          head(scratch, *span.layer, record, span.arena),
          position(span.position),
          end(span.position + span.tokens),
          scores(span.scores != nullptr ? span.scores + head.index * span.scores_step : nullptr),
          is_mirrored(span.tokens > CHUNK && (head.bank == 0 || head.block > 1)),
          mirror(is_mirrored ? Mirror(scratch, head, end) : Mirror()) {}

    void run(const tkv_step& step) {
        while (position < end) {
            int64_t tokens = std::min(end - position, head.bank > 0 ? head.block - position % head.block : CHUNK);
            if (position < head.pins) tokens = std::min(tokens, head.pins - position);
            Scratch scratch;
            const int64_t first = span.first + position - span.position, asked = tokens * head.group;
            const Inputs inputs = read(scratch, step, first, tokens);
            float* out = scratch.take(asked * head.pitch);
            if (span.tape != nullptr) put_on_tape(inputs);
            take_chunk(inputs, out);
            for (int64_t query = 0; query < asked; ++query) {
                const Vectors target = vectors_of(step.out, head.index * head.group + query % head.group, first);
                target.write(query / head.group, out + query * head.pitch);
            }
        }
    }

    // Takes the first tokens of a chunk again. No one reads the output, so only a head that counts attention attends.
    void replay(TapedChunk& chunk) {
        Scratch scratch;
        const float* sinks = chunk.sink_logits.empty() ? nullptr : chunk.sink_logits.data();
        float* out = head.stats[ATTENTION] != nullptr ? scratch.take(span.tokens * head.group * head.pitch) : nullptr;
        take_chunk({span.tokens, chunk.queries.data(), {chunk.keys.data(), chunk.values.data()}, chunk.softcap, sinks},
                   out);
    }

private:
    // One head of an input or the output, from a token on, which is counted among those of all rows.
    Vectors vectors_of(const tkv_tensor& tensor, int64_t index, int64_t token) const {
        uint8_t* first = tensor.data + index * tensor.head_bytes + token * tensor.token_bytes;
        return {first, tensor.token_bytes, tensor.format, head.width};
    }

    Inputs read(Scratch& scratch, const tkv_step& step, int64_t first, int64_t tokens) const {
        const int64_t group = head.group, asked = tokens * group, pitch = head.pitch;
        float* queries = scratch.take(asked * pitch);
        const std::array<float*, 2> rows{scratch.take(tokens * pitch), scratch.take(tokens * pitch)};
        vectors_of(step.keys, head.index, first).read(0, tokens, rows[KEYS]);
        vectors_of(step.values, head.index, first).read(0, tokens, rows[VALUES]);
        for (int64_t query = 0; query < asked; ++query) {
            vectors_of(step.queries, head.index * group + query % group, first)
                .read(query / group, 1, queries + query * pitch);
        }
        const auto scale = static_cast<float>(step.scale);
        for (int64_t at = 0; at < asked * pitch; ++at) queries[at] *= scale;
        as_halves(queries, asked, step.neighbours);
        as_halves(rows[KEYS], tokens, step.neighbours);
        const float* sinks = step.sink_logits != nullptr ? step.sink_logits + head.index * group : nullptr;
        return {tokens, queries, rows, static_cast<float>(step.softcap), sinks};
    }

    void put_on_tape(const Inputs& inputs) {
        TapedChunk& chunk = span.tape->tracks[head.layer * span.tape->heads + head.index].emplace_back();
        const int64_t numbers = inputs.tokens * head.pitch;
        chunk.span = {span.layer, span.arena, position, 0, inputs.tokens, nullptr, 0, nullptr};
        chunk.head = &record;
        chunk.softcap = inputs.softcap;
        if (inputs.sink_logits != nullptr)
            chunk.sink_logits.assign(inputs.sink_logits, inputs.sink_logits + head.group);
        chunk.queries.assign(inputs.queries, inputs.queries + numbers * head.group);
        chunk.keys.assign(inputs.rows[KEYS], inputs.rows[KEYS] + numbers);
        chunk.values.assign(inputs.rows[VALUES], inputs.rows[VALUES] + numbers);
        head.undo = &chunk.overwritten;
        save_before(inputs.tokens);
    }

    // All that a chunk can overwrite, but for the few bank slots that a fold picks, which it saves itself.
    void save_before(int64_t tokens) const {
        const auto save = [&]<class Number>(Number* field, int64_t count) {
            head.undo->save(field, count * int64_t{sizeof(Number)});
        };
        for (int64_t each = 0; each < tokens; ++each) {
            for (const Vectors& part : head.exact) save(part.at(head.exact_slot(position + each)), part.stride);
        }
        if (head.bank == 0) return;
        const int64_t used = head.bank_used(position + tokens);
        const bool ends_block = (position + tokens) % head.block == 0, clusters = head.kind == TKV_CLUSTER;
        save(head.ring_received, head.recent());
        save(head.probe_rows, head.probe_count * head.width);
        save(head.register_numbers, clusters ? 1 : head.width + NOVELTY_REGISTERS);
        save(head.event_counts, REFUSALS + 1);
        for (int stat = 0; stat < STATS; ++stat) {
            if (ends_block || stat == ATTENTION) save(head.stats[stat], clusters ? head.bank : used);
        }
        if (clusters) head.save_slots(0, head.bank);
    }

    // It fills the rows `out`. If that is null, the tokens are stored and do not attend.
    void take_chunk(const Inputs& inputs, float* out) {
        Scratch scratch;
        const int64_t tokens = inputs.tokens;
        const Chunk chunk = stage(scratch, inputs);
        const bool are_few = head.pitch == head.width && (tokens == 1 || tokens * head.group <= FEW_QUERIES);
        if (out != nullptr) are_few ? attend_few(head, chunk, out) : attend_many(head, chunk, mirror, out);
        for (int64_t each = 0; each < tokens; ++each) {
            const int64_t slot = head.exact_slot(position + each);
            for (const Part part : {KEYS, VALUES}) {
                std::memcpy(head.exact[part].at(slot), chunk.fresh[part].at(each), head.exact_bytes);
            }
            slot < head.pins ? head.stamps[PINNED].expire(slot) : head.stamps[RING].expire(slot - head.pins);
        }
        position += tokens;
        if (head.bank == 0) return;

        const bool ends_block = position % head.block == 0;
        if (ends_block) age_bank();
        head.kind == TKV_FOLD ? fold(head, position, inputs.queries, tokens, scores)
                              : cluster(head, position, inputs.queries);
        if (ends_block) close_block();
    }

    // Rotates the inputs in place. The keys and values are attended to as they will be stored, so that results do not
    // depend on where steps end.
    Chunk stage(Scratch& scratch, const Inputs& inputs) const {
        const auto [tokens, queries, rows, softcap, sinks] = inputs;
        const int64_t pitch = head.pitch;
        Chunk chunk{position, tokens, queries, queries, {}, softcap, sinks, 0};
        if (head.reindex != 0) {
            rotate_within_block(scratch, chunk, queries);
        } else {
            rotate_to_positions(scratch, chunk, queries);
            head.rotation.to_position(rows[KEYS], tokens, pitch, static_cast<double>(position), 1);
        }
        for (const Part part : {KEYS, VALUES}) {
            chunk.fresh[part] = {scratch.take<uint8_t>(tokens * head.exact_bytes), head.exact_bytes, head.dtype,
                                 head.width};
            for (int64_t each = 0; each < tokens; ++each) chunk.fresh[part].write(each, rows[part] + each * pitch);
        }
        return chunk;
    }

    // Where keys are stored unrotated, queries are rotated as if their block ended at position 0.
    void rotate_within_block(Scratch& scratch, Chunk& chunk, float* queries) const {
        const int64_t asked = chunk.tokens * head.group, block = head.block;
        const auto rotate = [&](float* rows, int64_t lead) {
            auto* distances = scratch.take<int32_t>(asked);
            for (int64_t query = 0; query < asked; ++query) {
                distances[query] = static_cast<int32_t>(lead + block - 1 - (position + query / head.group) % block);
            }
            head.rotation.back(rows, asked, head.pitch, distances);
        };
        chunk.lead = is_mirrored ? ((end - 1) / block - position / block) * block % MOST_LEAD : 0;
        if (chunk.lead > 0) {
            float* led = copy_of(scratch, queries, asked);
            rotate(led, chunk.lead);
            chunk.queries = chunk.pin_queries = led;
        }
        rotate(queries, 0);
    }

    void rotate_to_positions(Scratch& scratch, Chunk& chunk, float* queries) const {
        const int64_t asked = chunk.tokens * head.group, pitch = head.pitch;
        if (head.pins > 0 && position + chunk.tokens > head.pins_held_from) {
            const int64_t moving = std::max<int64_t>(0, head.pins_held_from - position) * head.group;
            float* held = copy_of(scratch, queries, asked);
            head.rotation.to_position(held, moving, pitch, static_cast<double>(position), head.group);
            const auto held_at = static_cast<double>(head.pins_held_at);
            head.rotation.to_position(held + moving * pitch, asked - moving, pitch, held_at, asked);
            chunk.pin_queries = held;
        }
        head.rotation.to_position(queries, asked, pitch, static_cast<double>(position), head.group);
    }

    float* copy_of(Scratch& scratch, const float* rows, int64_t count) const {
        float* copy = scratch.take(count * head.pitch);
        std::copy_n(rows, count * head.pitch, copy);
        return copy;
    }

    void as_halves(float* rows, int64_t count, int64_t pairs) const {
        if (pairs == 0) return;
        Scratch scratch;
        const float* given = copy_of(scratch, rows, count);
        for (int64_t row = 0; row < count * head.pitch; row += head.pitch) {
            for (int64_t pair = 0; pair < pairs; ++pair) {
                rows[row + pair] = given[row + 2 * pair];
                rows[row + pairs + pair] = given[row + 2 * pair + 1];
            }
        }
    }

    void age_bank() const {
        const float* __restrict bias = head.stats[BIAS];
        float* __restrict age = head.stats[AGE];
        const auto block = static_cast<float>(head.block);
        for (int64_t slot = 0, used = head.bank_used(position - 1); slot < used; ++slot) {
            age[slot] += bias[slot] > FREE / 2 ? block : 0;
        }
    }

    // Slots go before they would pass the model's own sliding window.
    void close_block() const {
        if (head.ring_received != nullptr) std::fill_n(head.ring_received, head.recent(), 0.0F);
        if (position + head.block <= head.window) return;
        for (int64_t slot = 0, used = head.bank_used(position); slot < used; ++slot) {
            if (head.is_occupied(slot) && head.stats[AGE][slot] > static_cast<float>(head.window - head.block)) {
                head.free(slot);
                ++head.event_counts[DEATHS];
            }
        }
    }

    const tkv_span& span;
    const tkv_head& record;
    Head head;
    int64_t position, end;
    const float* scores;
    bool is_mirrored;
    Mirror mirror;
};

// Undoes the chunks that go past `position`, and replays those tokens of the oldest that come before it.
void take_back(std::vector<TapedChunk>& track, int64_t position) {
    for (auto chunk = track.rbegin(); chunk != track.rend(); ++chunk) {
        if (chunk->span.position + chunk->span.tokens <= position) break;
        chunk->overwritten.restore();
        chunk->span.tokens = position - chunk->span.position;
        Scratch scratch;
        if (chunk->span.tokens > 0) Job(scratch, chunk->span, *chunk->head).replay(*chunk);
    }
    track.clear();
}

}  // namespace

int64_t count_jobs(const tkv_step& step) {
    return step.rows > 0 ? step.rows * std::ssize(step.spans->layer->heads) : 0;
}

void run_job(const tkv_step& step, int64_t job) {
    Scratch scratch;
    const tkv_span& span = step.spans[job % step.rows];
    Job(scratch, span, span.layer->heads[job / step.rows]).run(step);
}

}  // namespace tkv

bool tkv_attend(const tkv_step* step, int64_t threads, tkv_pool pool) {
    return tkv::Team::run(
        tkv::count_jobs(*step), [&](int64_t job) { tkv::run_job(*step, job); }, threads, pool);
}

tkv_tape* tkv_tape_new(int64_t layers, int64_t heads) {
    try {
        return new tkv_tape{heads, std::vector<std::vector<tkv::TapedChunk>>(layers * heads)};
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

void tkv_tape_free(tkv_tape* tape) { delete tape; }

bool tkv_take_back(tkv_tape* tape, int64_t position, int64_t threads, tkv_pool pool) {
    const auto job = [&](int64_t track) { tkv::take_back(tape->tracks[track], position); };
    return tkv::Team::run(std::ssize(tape->tracks), job, threads, pool);
}
